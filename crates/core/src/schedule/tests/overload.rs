//! Sustained overload, against a model of the batched engine on a virtual clock.

use std::collections::HashMap;

use super::*;

/// Seconds, as `whisper-base` takes them on two cores.
const PER_POSITION: f64 = 0.0002;
const PER_STEP: f64 = 0.0023;
const PER_ROW: f64 = 0.00066;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(45);

struct Clip {
    ticket: Ticket,
    seconds: f64,
    steps_left: usize,
}

#[derive(Default)]
struct Tally {
    admitted: usize,
    served: usize,
    audio_s: f64,
}

/// Clips of 2 to 16 s arrive at ten times what an engine that is `slowness` times slower can take.
fn overload(seed: u64, slowness: f64, max_depth: usize, timeout: Option<Duration>) -> Tally {
    let mut random = fastrand::Rng::with_seed(seed);
    let time = |seconds: f64| Duration::from_secs_f64(seconds * slowness);
    let limits = Limits {
        max_size: 16,
        max_encode: 2000 * MS,
        starvation: 5000 * MS,
        rows: 32,
        max_depth,
        ..limits()
    };
    let mut scheduler = limits.scheduler::<Clip>(time(0.1), 400);
    let mut tally = Tally::default();
    let mut engine = HashMap::new();
    let mut deadlines = HashMap::new();
    let start = Instant::now();
    let mut now = start;
    let mut arrival = start;
    let mut finished = Vec::<(u64, Clip)>::new();
    while now < start + time(300.0) {
        while arrival <= now {
            let seconds = 2.0 + 14.0 * random.f64();
            let cost = (47.0 * seconds) as usize + 154;
            let steps_left = (seconds * (2.0 + 2.0 * random.f64())) as usize + 4;
            let deadline = arrival + timeout.unwrap_or(REQUEST_TIMEOUT + Duration::from_secs_f64(seconds));
            if let Ok(ticket) = scheduler.admit(Instant::now(), Priority::Normal, Class::Request, 0) {
                let demand = demand(cost, 0, Some(deadline));
                let in_time = scheduler.check_wait(
                    Priority::Normal,
                    Class::Request,
                    timeout.unwrap_or(REQUEST_TIMEOUT),
                );
                if in_time.and_then(|()| scheduler.size(arrival, ticket, demand)).is_ok() {
                    let payload = Clip { ticket, seconds, steps_left };
                    scheduler.push(
                        arrival,
                        ticket,
                        Work { lane: lane(0), cost, bytes: 0, recording_s: 9.0, payload },
                    );
                    deadlines.insert(ticket, deadline);
                    tally.admitted += 1;
                } else {
                    scheduler.release(ticket);
                }
            }
            arrival += time(-0.014 * (1.0 - random.f64()).ln());
        }
        for (id, clip) in finished.drain(..) {
            scheduler.finish(id);
            if deadlines.remove(&clip.ticket).is_some_and(|deadline| now < deadline) {
                tally.served += 1;
                tally.audio_s += clip.seconds;
            }
            scheduler.release(clip.ticket);
        }
        let late = deadlines.extract_if(|_, deadline| *deadline <= now);
        late.for_each(|(ticket, _)| scheduler.release(ticket));
        for id in scheduler.expire(now) {
            engine.remove(&id);
        }

        let batch = scheduler.poll(now).map_or_else(Vec::new, |batch| batch.windows);
        let cost: usize = batch.iter().map(|(id, _)| scheduler.running[id].cost).sum();
        engine.extend(batch);
        let encoding = time(PER_POSITION * cost as f64);
        let step = time(PER_STEP + PER_ROW * engine.len() as f64);
        scheduler.record(encoding, step);
        now += encoding + step;
        engine.values_mut().for_each(|clip| clip.steps_left -= 1);
        finished.extend(engine.extract_if(|_, clip| clip.steps_left == 0));
        finished.sort_by_key(|(id, _)| *id);
    }
    tally.admitted -= deadlines.len();
    tally
}

#[test]
fn when_deadlines_limit_the_queue_the_engine_still_works_for_those_who_get_an_answer() {
    // The slower engines are like larger models, whose queues fill in time long before they do in depth.
    for (seed, slowness) in [(0, 1.0), (1, 2.0), (2, 4.3), (3, 15.0)] {
        let peak = overload(seed, slowness, 40, Some(Duration::from_secs(9000)));
        let within = |seconds: f64| Some(Duration::from_secs_f64(seconds * slowness));
        // A tight deadline rules out large batches, which costs some speed.
        for (timeout, share) in [(None, 0.95), (within(6.0), 0.9), (within(3.0), 0.9), (within(2.0), 0.8)] {
            let Tally { admitted, served, audio_s } = overload(seed, slowness, 256, timeout);
            let case = format!("seed {seed}, {timeout:?}: {served} of {admitted}, {audio_s:.0} s");
            assert!(100 * served >= 99 * admitted, "{case} timed out too often");
            assert!(audio_s >= share * peak.audio_s, "{case} is too little audio");
            assert!(served as f64 >= 0.95 * peak.served as f64, "{case} favours long clips");
        }
    }
}
