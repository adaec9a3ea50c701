//! Admission and micro-batching, as a state machine without I/O or a clock.
//!
//! A request is admitted, is sized once its length is known, pushes windows, and is released. The
//! driver calls `expire` and `poll` whenever anything has changed and at `next_wake`, and reports
//! each window that leaves the engine to `finish`. `order` states the policy, and `batch` applies it.
//! `share` divides the time among priorities, and among a worker's models, each of which has an engine.
//! `quota` divides the queue's room among priorities, and `live` admits streams.

mod admission;
mod batch;
mod estimate;
mod live;
mod order;
mod quota;
mod share;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

pub use admission::{Busy, Demand, Limit};
pub use batch::{Batch, Reason};
use estimate::{Decoding, Pace};
pub use order::Class;
use order::Rank;
pub use quota::{Excess, Held, Quota};
use share::{Credits, Shares};
use whisperq_protocol::language::Language;
use whisperq_protocol::{Priority, Task};

/// The `batch` and `queue` settings that the scheduler reads.
#[derive(Clone, Debug)]
pub struct Settings {
    pub max_wait: Duration,
    pub max_encode: Duration,
    pub starvation: Duration,
    pub max_depth: usize,
    pub max_bytes: usize,
}

/// What one model's engine can hold.
#[derive(Clone, Debug)]
pub struct Capacity {
    pub batch_size: usize,
    /// Windows in the engine at once.
    pub rows: usize,
    /// Their bytes.
    pub memory: usize,
    /// Of the model's longest window.
    pub window_cost: usize,
}

/// An admitted request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Ticket(u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Lane {
    /// Its place among the worker's models.
    pub model: usize,
    /// `None` for windows that need detection.
    pub language: Option<Language>,
    pub task: Task,
}

/// A window as the scheduler sees it.
pub struct Work<T> {
    pub lane: Lane,
    /// As its model reckons it, in a unit that all models share.
    pub cost: usize,
    /// Its bytes in the engine.
    pub bytes: usize,
    /// The length of the recording that it is from, in seconds.
    pub recording_s: f64,
    pub payload: T,
}

pub struct Scheduler<T> {
    settings: Settings,
    /// By model.
    capacities: Vec<Capacity>,
    places: Quota,
    bytes: Quota,
    shares: Shares,
    requests: BTreeMap<Ticket, Admitted>,
    /// Each in order of arrival, and none empty.
    lanes: BTreeMap<Lane, Vec<Queued<T>>>,
    running: BTreeMap<u64, Running>,
    pace: Pace,
    /// By model.
    decoding: Vec<Decoding>,
    /// By model, in seconds of its engine's time.
    owed_to_background: Vec<f64>,
    /// By model.
    credits: Vec<Credits>,
    /// How many of `requests` are streams, and how many partials.
    streams: usize,
    partials: usize,
    /// The seconds that finals owe to other work, and whether they stand back until those are paid.
    owed_by_finals: f64,
    finals_pay: bool,
    next_id: u64,
}

struct Admitted {
    priority: Priority,
    class: Class,
    bytes: usize,
    /// The cost of its audio that has not yet left the engine.
    remaining: usize,
    deadline: Option<Instant>,
}

struct Queued<T> {
    id: u64,
    ticket: Ticket,
    rank: Rank,
    since: Instant,
    overdue_at: Instant,
    work: Work<T>,
}

struct Running {
    model: usize,
    ticket: Ticket,
    rank: Rank,
    cost: usize,
    bytes: usize,
    /// The decoder's clock when it started.
    joined: Duration,
}

impl<T> Scheduler<T> {
    /// `took` and `cost` are those of a trial window, and start the estimates of time.
    pub fn new(settings: Settings, capacities: Vec<Capacity>, took: Duration, cost: usize) -> Self {
        let mut scheduler = Self {
            places: Quota::new(settings.max_depth),
            bytes: Quota::new(settings.max_bytes),
            settings,
            shares: Shares::default(),
            owed_to_background: Vec::new(),
            credits: Vec::new(),
            decoding: Vec::new(),
            capacities: Vec::new(),
            requests: BTreeMap::new(),
            lanes: BTreeMap::new(),
            running: BTreeMap::new(),
            pace: Pace::new(took, cost),
            streams: 0,
            partials: 0,
            owed_by_finals: 0.0,
            finals_pay: false,
            next_id: 0,
        };
        capacities.into_iter().for_each(|capacity| scheduler.add_model(capacity));
        scheduler
    }

    /// It gets the next index.
    pub fn add_model(&mut self, capacity: Capacity) {
        self.capacities.push(capacity);
        self.shares.add_model();
        self.owed_to_background.push(0.0);
        self.credits.push(Credits::default());
        self.decoding.push(Decoding::default());
    }

    /// Work of a request that has been released is dropped.
    pub fn push(&mut self, now: Instant, ticket: Ticket, work: Work<T>) {
        let Some(request) = self.requests.get(&ticket) else { return };
        let (rank, overdue_at) = (Rank::of(request, &work, self.streams > 0), self.overdue_at(now, request));
        let queued = Queued { id: self.next_id(), ticket, rank, since: now, overdue_at, work };
        self.lanes.entry(queued.work.lane).or_default().push(queued);
    }

    /// The model that the latest `poll` chose. Its engine takes the batch, if there was one, and then a step.
    pub fn model(&self) -> usize {
        self.shares.current
    }

    /// That engine has encoded the batch that `poll` gave, if any, and taken the turn that `turn` gave.
    /// Its windows finish afterwards.
    pub fn record(&mut self, encoding: Duration, step: Duration) {
        self.pace.spent(encoding + step);
        // To the windows of other models, all of it is time in which they stand still.
        for (model, decoding) in self.decoding.iter_mut().enumerate() {
            decoding.spent(if model == self.shares.current { step } else { encoding + step });
        }
        self.record_turn(encoding + step);
        self.record_finals_debt(encoding + step);
    }

    /// A window has left the engine, with a result or a fault. Gives its part of the engine's time.
    pub fn finish(&mut self, window: u64) -> Duration {
        if let Some(running) = self.running.get(&window).filter(|running| !running.rank.is_background()) {
            self.decoding[running.model].completed(running.joined);
        }
        self.remove(window)
    }

    fn remove(&mut self, window: u64) -> Duration {
        let Some(running) = self.running.remove(&window) else { return Duration::ZERO };
        if let Some(request) = self.requests.get_mut(&running.ticket) {
            request.remaining = request.remaining.saturating_sub(running.cost);
        }
        self.pace.completed(running.cost, self.running.values().map(|other| other.cost).sum())
    }

    /// The request has been answered. Its windows go at the next `expire`.
    pub fn release(&mut self, ticket: Ticket) {
        match self.requests.remove(&ticket).map(|request| request.class) {
            Some(Class::Stream) => self.streams -= 1,
            Some(Class::Partial) => self.partials -= 1,
            _ => {}
        }
    }

    /// Drops the windows of requests that are released or past their deadline, and returns those
    /// that the engine must cancel.
    pub fn expire(&mut self, now: Instant) -> Vec<u64> {
        let wanted = |ticket: Ticket| {
            self.requests
                .get(&ticket)
                .is_some_and(|request| request.deadline.is_none_or(|deadline| now < deadline))
        };
        self.lanes.retain(|_, lane| {
            lane.retain(|queued| wanted(queued.ticket));
            !lane.is_empty()
        });
        let cancelled: Vec<u64> =
            self.running.iter().filter(|(_, running)| !wanted(running.ticket)).map(|(id, _)| *id).collect();
        cancelled.iter().for_each(|id| _ = self.remove(*id));
        cancelled
    }

    /// When `poll` may give a batch although nothing else has happened.
    pub fn next_wake(&self) -> Option<Instant> {
        self.lanes.values().map(|lane| lane[0].since + self.settings.max_wait).min()
    }

    pub fn depth(&self) -> usize {
        self.requests.len() - self.streams - self.partials
    }

    fn running_on(&self, model: usize) -> impl Iterator<Item = &Running> {
        self.running.values().filter(move |running| running.model == model)
    }

    fn deadline(&self, ticket: Ticket) -> Option<Instant> {
        self.requests.get(&ticket)?.deadline
    }

    fn next_id(&mut self) -> u64 {
        self.next_id += 1;
        self.next_id
    }
}
