//! Several models, and models whose windows end in the step after their batch.

use super::*;

/// A scheduler whose requests never run out. Windows cost 1,000, which is 100 ms of encoding.
struct Simulation {
    scheduler: Scheduler<usize>,
    now: Instant,
    /// Each with its source, and the steps that it still needs.
    running: Vec<(u64, usize, usize)>,
}

struct Source {
    model: usize,
    recording_s: f64,
    steps: usize,
    step: Duration,
}

impl Simulation {
    /// Gives each source's share of the time.
    fn shares(sources: &[Source]) -> Vec<f64> {
        let (scheduler, now) = scheduler(Limits { memory: usize::MAX, max_depth: usize::MAX, ..limits() });
        let mut simulation = Self { scheduler, now, running: Vec::new() };
        for (index, source) in sources.iter().enumerate() {
            (0..6).for_each(|_| simulation.push(index, source));
        }
        let mut times = vec![Duration::ZERO; sources.len()];
        while simulation.now < now + 300_000 * MS {
            simulation.advance(sources, &mut times);
        }
        times.iter().map(|time| time.as_secs_f64() / (simulation.now - now).as_secs_f64()).collect()
    }

    fn push(&mut self, index: usize, source: &Source) {
        let ticket = self.scheduler.admit(Instant::now(), Priority::Normal, Class::Request, 0).unwrap();
        let lane = Lane { model: source.model, ..lane(index) };
        let work = Work { lane, cost: 1000, bytes: 1, recording_s: source.recording_s, payload: index };
        self.scheduler.push(self.now, ticket, work);
    }

    fn advance(&mut self, sources: &[Source], times: &mut [Duration]) {
        let batch = self.scheduler.poll(self.now);
        let mut encoding = Duration::ZERO;
        let model = self.scheduler.model();
        let scope = self.scheduler.scope();
        for (id, source) in batch.into_iter().flat_map(|batch| batch.windows) {
            assert_eq!(sources[source].model, model);
            self.running.push((id, source, sources[source].steps));
            if !self.scheduler.is_background(id) {
                (encoding, times[source]) = (encoding + 100 * MS, times[source] + 100 * MS);
            }
        }
        // As in the engines, a step for all is the background's only if there is nothing else to do.
        let is_own = |(_, source, _): &&mut (u64, usize, usize)| sources[*source].model == model;
        let (background, foreground): (Vec<_>, Vec<_>) =
            self.running.iter_mut().filter(is_own).partition(|(id, ..)| self.scheduler.is_background(*id));
        let mut step = Duration::ZERO;
        for (_, source, steps) in
            if foreground.is_empty() && scope == StepScope::All { background } else { foreground }
        {
            (step, times[*source], *steps) =
                (step + sources[*source].step, times[*source] + sources[*source].step, *steps - 1);
        }
        self.scheduler.record(encoding, step);
        self.now += (encoding + step).max(MS);
        for (id, source, _) in self.running.extract_if(.., |(.., steps)| *steps == 0).collect::<Vec<_>>() {
            self.scheduler.finish(id);
            self.push(source, &sources[source]);
        }
    }
}

const TRANSDUCER: Source = Source { model: 0, recording_s: 9.0, steps: 1, step: MS };
const TOKEN_BY_TOKEN: Source = Source { model: 1, recording_s: 9.0, steps: 100, step: MS };

#[test]
fn busy_models_get_equal_time_however_long_their_steps() {
    let shares = Simulation::shares(&[TRANSDUCER, TOKEN_BY_TOKEN]);
    assert!(shares.iter().all(|share| (0.48..0.52).contains(share)), "{shares:?}");
    assert!(Simulation::shares(&[TOKEN_BY_TOKEN])[0] > 0.99);
}

#[test]
fn a_long_recording_gets_a_quarter_beside_requests_on_either_model() {
    for model in [0, 1] {
        let shares = Simulation::shares(&[
            TRANSDUCER,
            Source { model, recording_s: 3600.0, steps: 24, step: 10 * MS },
        ]);
        assert!((0.22..0.32).contains(&shares[1]), "{model}: {shares:?}");
    }
}

#[test]
fn a_model_without_room_does_not_hold_up_another() {
    let (mut scheduler, now) = scheduler(limits());
    for _ in 0..12 {
        submit(&mut scheduler, now, Class::Request, 0, 1);
    }
    let started = std::iter::from_fn(|| scheduler.poll(now)).flat_map(|batch| batch.windows).count();
    assert_eq!(started, 8);
    let ticket = scheduler.admit(Instant::now(), Priority::Normal, Class::Request, 0).unwrap();
    let lane = Lane { model: 1, ..lane(0) };
    scheduler.push(now, ticket, Work { lane, cost: 7, bytes: 900, recording_s: 1.0, payload: 7 });
    scheduler.record(MS, MS);
    assert_eq!((costs(scheduler.poll(now + 5 * MS)).0, scheduler.model()), (vec![7], 1));
}
