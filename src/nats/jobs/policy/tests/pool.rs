//! Workers share a model of JetStream on a virtual clock. They crash, freeze and lose answers, jobs are cancelled,
//! expedited and delivered again, and the stream is recreated. Every write and every ack is checked against the promises.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::Duration;

use fastrand::Rng;

use super::super::{Action, Ending, Event, Mark, Policy, RETRY_DELAY, Verdict, may_acknowledge};
use super::MAX_ATTEMPTS;

const IDS: u8 = 3;
const WORKERS: u8 = 3;
const ACK_WAIT: Duration = Duration::from_secs(4);
/// How long deleting the stream and creating it again takes.
const RECREATION: Duration = Duration::from_secs(2);

#[derive(Clone, Copy)]
struct Job {
    id: u8,
    mark: Mark,
}

#[derive(Clone, Copy)]
struct Attempts {
    mark: Mark,
    count: usize,
    worker: u8,
}

struct Bucket<T> {
    entries: HashMap<u8, (T, u64)>,
    last_revision: u64,
}

impl<T: Copy> Bucket<T> {
    fn new() -> Self {
        Self { entries: HashMap::new(), last_revision: 0 }
    }

    fn get(&self, id: u8) -> (Option<T>, u64) {
        self.entries.get(&id).map_or((None, 0), |(value, revision)| (Some(*value), *revision))
    }

    fn put(&mut self, id: u8, value: T, revision: u64) -> Option<u64> {
        (self.get(id).1 == revision).then(|| {
            self.last_revision += 1;
            self.entries.insert(id, (value, self.last_revision));
            self.last_revision
        })
    }
}

struct Delivery {
    worker: u8,
    job: Job,
    policy: Policy,
    action: Action,
    /// The worker does nothing for this delivery before this time.
    ready_at: Duration,
    /// The worker has taken the job out of turn, and tries again by itself.
    is_expedited: bool,
    /// The worker on the attempt record, when that was read.
    last_worker: Option<u8>,
    is_recorded: bool,
    /// When the stream was asked about before the ack, and its answer.
    stream_check: Option<(Duration, bool)>,
}

impl Delivery {
    fn new(worker: u8, job: Job, ready_at: Duration, is_expedited: bool) -> Self {
        Self {
            worker,
            job,
            policy: Policy::new(job.mark, MAX_ATTEMPTS, true),
            action: Policy::FIRST,
            ready_at,
            is_expedited,
            last_worker: None,
            is_recorded: false,
            stream_check: None,
        }
    }
}

struct Pool {
    random: Rng,
    now: Duration,
    has_faults: bool,
    stream_created_us: u64,
    last_seq: u64,
    /// By sequence, with the time of each job's next delivery.
    stream: BTreeMap<u64, (Job, Duration)>,
    /// The jobs whose producers got an ack from the present stream.
    accepted: Vec<Job>,
    results: Bucket<Mark>,
    attempts: Bucket<Attempts>,
    /// The attempts that each job has begun and not undone, since its record was last lost.
    charged: HashMap<Mark, usize>,
    /// The jobs that have been charged all their attempts.
    used_up: HashSet<Mark>,
    deliveries: Vec<Delivery>,
    verdicts: Vec<Verdict>,
    /// How often a delivery found its job running at a peer.
    left_to_peers: usize,
}

impl Pool {
    fn new(seed: u64) -> Self {
        Self {
            random: Rng::with_seed(seed),
            now: Duration::ZERO,
            has_faults: true,
            stream_created_us: 0,
            last_seq: 0,
            stream: BTreeMap::new(),
            accepted: Vec::new(),
            results: Bucket::new(),
            attempts: Bucket::new(),
            charged: HashMap::new(),
            used_up: HashSet::new(),
            deliveries: Vec::new(),
            verdicts: Vec::new(),
            left_to_peers: 0,
        }
    }

    fn fault(&mut self, one_in: u32) -> bool {
        self.has_faults && self.random.u32(..one_in) == 0
    }

    fn is_current(&self, job: Job) -> bool {
        self.stream_created_us < job.mark.queued_at_us
    }

    /// Whether the bucket holds the job's result, or that of a later job with its id.
    fn is_answered(&self, job: Job) -> bool {
        self.results.get(job.id).0.is_some_and(|result| result.queued_at_us >= job.mark.queued_at_us)
    }

    fn tick(&mut self) {
        self.now += Duration::from_millis(self.random.u64(1..60));
        if self.fault(12) {
            self.submit();
        }
        if self.fault(150) {
            self.cancel();
        }
        let worker = self.random.u8(..WORKERS);
        if self.fault(40) {
            self.deliveries.retain(|delivery| delivery.worker != worker);
        }
        if self.fault(25) {
            let thaw = self.now + Duration::from_millis(self.random.u64(..12_000));
            let frozen = self.deliveries.iter_mut().filter(|delivery| delivery.worker == worker);
            frozen.for_each(|delivery| delivery.ready_at = thaw);
        }
        if self.fault(400) {
            self.recreate_stream();
        }
        if self.fault(4) {
            self.expedite(worker);
        }
        if !self.fault(2) {
            self.deliver(worker);
        }
        if let Some(index) = self.random.choice(0..self.deliveries.len())
            && self.deliveries[index].ready_at <= self.now
        {
            let delivery = self.deliveries.swap_remove(index);
            self.step(delivery);
        }
    }

    fn submit(&mut self) {
        let id = self.random.u8(..IDS);
        if self.stream.values().all(|(job, _)| job.id != id) {
            self.last_seq += 1;
            let job =
                Job { id, mark: Mark { seq: self.last_seq, queued_at_us: self.now.as_micros() as u64 } };
            self.stream.insert(job.mark.seq, (job, self.now));
            self.accepted.push(job);
        }
    }

    /// Stores a result as `Ledger::cancel` does. The notice to the workers is one of the faults in `step`.
    fn cancel(&mut self) {
        let Some(&(job, _)) = self.random.choice(self.stream.values()) else { return };
        if !self.is_answered(job) {
            self.store(job, self.results.get(job.id).1);
        }
    }

    fn recreate_stream(&mut self) {
        self.now += RECREATION;
        self.stream_created_us = self.now.as_micros() as u64;
        self.last_seq = 0;
        self.stream.clear();
        self.accepted.clear();
    }

    fn deliver(&mut self, worker: u8) {
        let Some((job, due)) = self.stream.values_mut().find(|(_, due)| *due <= self.now) else { return };
        *due = self.now + ACK_WAIT;
        let job = *job;
        self.hold(Delivery::new(worker, job, self.now, false));
    }

    fn expedite(&mut self, worker: u8) {
        let Some(&(job, _)) = self.random.choice(self.stream.values()) else { return };
        if self.attempts.get(job.id).0.is_none_or(|record| record.mark != job.mark) {
            self.hold(Delivery::new(worker, job, self.now, true));
        }
    }

    fn held(&self, worker: u8, job: Job) -> Option<&Delivery> {
        self.deliveries.iter().find(|held| held.worker == worker && held.job.mark == job.mark)
    }

    fn hold(&mut self, delivery: Delivery) {
        if self.held(delivery.worker, delivery.job).is_none() {
            self.deliveries.push(delivery);
        }
    }

    fn step(&mut self, mut delivery: Delivery) {
        let job = delivery.job;
        match (delivery.action, delivery.stream_check) {
            (Action::End(Ending::GiveBack(delay)), _) if delivery.is_expedited => {
                delivery = Delivery::new(delivery.worker, job, self.now + delay, true);
            }
            (Action::End(Ending::GiveBack(delay)), _) => {
                self.stream.entry(job.mark.seq).and_modify(|(_, due)| *due = self.now + delay);
                return;
            }
            (Action::End(Ending::Acknowledge), None) => {
                delivery.stream_check = Some((self.now, self.is_current(job)));
            }
            (Action::End(Ending::Acknowledge), Some((asked, is_current))) => {
                return self.acknowledge(job, may_acknowledge(is_current, self.now - asked));
            }
            (action, _) => {
                let uses_jetstream = !matches!(
                    action,
                    Action::AskPeer
                        | Action::Admit { .. }
                        | Action::Run
                        | Action::Conclude(_)
                        | Action::Pause
                        | Action::Announce
                );
                let interruption = if action.is_cancellable() && self.fault(60) {
                    Some(Event::Cancelled)
                } else {
                    (uses_jetstream && self.fault(8)).then_some(Event::Failed)
                };
                // An action that is interrupted may have had its effect or not.
                let event = match interruption {
                    Some(event) if self.random.bool() => event,
                    Some(event) => {
                        self.perform(&mut delivery);
                        event
                    }
                    None => self.perform(&mut delivery),
                };
                delivery.action = delivery.policy.next(action, event);
            }
        }
        self.deliveries.push(delivery);
    }

    fn perform(&mut self, delivery: &mut Delivery) -> Event {
        let job = delivery.job;
        let busy = Event::Busy { retry_after: Duration::from_millis(self.random.u64(..2000)) };
        match delivery.action {
            Action::ReadResult => {
                let (mark, revision) = self.results.get(job.id);
                Event::Result { mark, revision }
            }
            Action::CheckStream => Event::Stream { is_current: self.is_current(job) },
            Action::Reuse if self.random.u8(..4) > 0 => Event::NotReusable,
            Action::ReadAttempts => {
                let (record, revision) = self.attempts.get(job.id);
                let record = record.filter(|record| record.mark == job.mark);
                delivery.last_worker = record.map(|record| record.worker);
                Event::Attempts { count: record.map_or(0, |record| record.count), revision }
            }
            Action::AskPeer => {
                // A frozen worker does not answer.
                let peer = delivery.last_worker.and_then(|worker| self.held(worker, job));
                let is_running =
                    peer.is_some_and(|peer| peer.action == Action::Run && peer.ready_at <= self.now);
                self.left_to_peers += usize::from(is_running);
                if is_running { Event::RunsElsewhere { retry_after: ACK_WAIT } } else { Event::Done }
            }
            Action::Admit { .. } | Action::Run if self.fault(8) => busy,
            Action::Admit { .. } | Action::Run | Action::Pause if self.fault(12) => Event::Stopping,
            Action::BeginAttempt { count, revision } => {
                let Some(revision) = self.record(delivery, count, revision) else { return Event::Failed };
                let charged = self.charged.entry(job.mark).or_default();
                *charged += 1;
                assert!(*charged <= MAX_ATTEMPTS, "a job ran more often than it may");
                self.used_up.extend((*charged == MAX_ATTEMPTS).then_some(job.mark));
                delivery.is_recorded = true;
                Event::Recorded { revision }
            }
            Action::Run => {
                assert!(std::mem::take(&mut delivery.is_recorded), "a run is not on record");
                // Some jobs fail every time, even in a pool that has no other faults.
                match job.mark.seq % 4 {
                    0 => Event::Crashed,
                    1 => Event::InternalError,
                    _ => Event::Done,
                }
            }
            Action::UndoAttempt { count, revision, .. } => {
                let Some(revision) = self.record(delivery, count, revision) else { return Event::Failed };
                self.charged.entry(job.mark).and_modify(|charged| *charged -= 1);
                Event::Recorded { revision }
            }
            Action::Conclude(verdict) => {
                let was_used_up = self.used_up.contains(&job.mark);
                assert!(
                    was_used_up || !matches!(verdict, Verdict::GivenUp { .. }),
                    "a job was given up early"
                );
                self.verdicts.push(verdict);
                Event::Done
            }
            Action::Store { revision } if !self.store(job, revision) => Event::Failed,
            Action::Pause => {
                delivery.ready_at = self.now + RETRY_DELAY;
                Event::Done
            }
            Action::Announce => {
                assert!(self.is_answered(job), "a result was announced before it was stored");
                Event::Done
            }
            _ => Event::Done,
        }
    }

    /// A job of a deleted stream can overwrite the record of a later one, which resets that job's count.
    fn record(
        &mut self,
        &Delivery { job, worker, .. }: &Delivery,
        count: usize,
        revision: u64,
    ) -> Option<u64> {
        let (before, _) = self.attempts.get(job.id);
        let revision = self.attempts.put(job.id, Attempts { mark: job.mark, count, worker }, revision)?;
        if let Some(other) = before.filter(|before| before.mark != job.mark) {
            self.charged.remove(&other.mark);
        }
        Some(revision)
    }

    fn store(&mut self, job: Job, revision: u64) -> bool {
        let was_answered = self.is_answered(job);
        let is_stored = self.results.put(job.id, job.mark, revision).is_some();
        assert!(!(is_stored && was_answered), "a result replaced an earlier run's, or a later job's");
        is_stored
    }

    fn acknowledge(&mut self, job: Job, is_sent: bool) {
        assert!(self.is_answered(job), "a job was let go without a result");
        // Like a real ack, this names only a sequence.
        if is_sent
            && !self.fault(8)
            && let Some((removed, _)) = self.stream.remove(&job.mark.seq)
        {
            assert!(removed.mark == job.mark, "an ack removed another job");
        }
        if self.attempts.get(job.id).0.is_some_and(|record| record.mark == job.mark) {
            self.attempts.entries.remove(&job.id);
            self.charged.remove(&job.mark);
        }
    }
}

#[test]
fn through_crashes_freezes_and_redeliveries_every_accepted_job_gets_one_result_in_bounded_attempts() {
    let mut verdicts = Vec::new();
    let mut left_to_peers = 0;
    for seed in 0..300 {
        println!("seed {seed}");
        let mut pool = Pool::new(seed);
        (0..2500).for_each(|_| pool.tick());
        pool.has_faults = false;
        let drained = (0..5000).any(|_| {
            pool.tick();
            pool.stream.is_empty() && pool.deliveries.is_empty()
        });
        assert!(drained, "the pool did not finish its jobs");
        assert!(pool.accepted.iter().all(|job| pool.is_answered(*job)), "an accepted job was lost");
        verdicts.append(&mut pool.verdicts);
        left_to_peers += pool.left_to_peers;
    }
    assert!(left_to_peers > 0, "no job was found running at a peer");
    let given_up = Verdict::GivenUp { attempts: MAX_ATTEMPTS };
    for verdict in [Verdict::Answered, Verdict::Reused, Verdict::Cancelled, given_up] {
        assert!(verdicts.contains(&verdict), "no job was {verdict:?}");
    }
}
