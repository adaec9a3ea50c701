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
mod work;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

pub use admission::{Busy, Demand, Limit};
pub use batch::{Batch, Reason};
use estimate::{DecodeTime, Pace};
pub use quota::{Excess, Held, Quota};
use share::{Credits, Shares};
use work::{Admitted, Queued, Rank, Running};
pub use work::{Class, Lane, Ticket, Work};

/// The `batch` and `queue` settings that the scheduler reads.
#[derive(Clone, Debug)]
pub struct Settings {
    pub max_wait: Duration,
    pub max_encode: Duration,
    pub starvation: Duration,
    pub max_depth: usize,
}

/// What one model's engine can hold.
#[derive(Clone, Debug, Default)]
pub struct Capacity {
    pub batch_size: usize,
    /// Windows in the engine at once.
    pub rows: usize,
    /// The bytes that running windows may take together.
    pub memory: usize,
    /// The cost of the model's longest window. It is 0 for a model that only adds to other models' windows.
    pub window_cost: usize,
}

pub struct Scheduler<T> {
    settings: Settings,
    models: Vec<Model>,
    places: Quota,
    bytes: Quota,
    shares: Shares,
    requests: BTreeMap<Ticket, Admitted>,
    /// Each lane is in order of arrival, and none is empty.
    lanes: BTreeMap<Lane, Vec<Queued<T>>>,
    running: BTreeMap<u64, Running>,
    pace: Pace,
    /// The mean cost of about the last 16 jobs.
    job_cost: Option<usize>,
    /// How many of `requests` are streams, and how many partials.
    streams: usize,
    partials: usize,
    /// The seconds that finals owe to other work, and whether they wait until those are paid.
    owed_by_finals: f64,
    finals_pay: bool,
    next_id: u64,
}

#[derive(Default)]
struct Model {
    capacity: Capacity,
    decode_time: DecodeTime,
    /// In seconds of the engine's time.
    owed_to_background: f64,
    credits: Credits,
}

impl<T> Scheduler<T> {
    /// The queue holds `max_bytes`. `took` and `cost` are those of a trial window, and start the estimates of time.
    pub fn new(
        settings: Settings,
        max_bytes: usize,
        capacities: Vec<Capacity>,
        took: Duration,
        cost: usize,
    ) -> Self {
        let mut scheduler = Self {
            places: Quota::new(settings.max_depth),
            bytes: Quota::new(max_bytes),
            settings,
            shares: Shares::default(),
            models: Vec::new(),
            requests: BTreeMap::new(),
            lanes: BTreeMap::new(),
            running: BTreeMap::new(),
            pace: Pace::new(took, cost),
            job_cost: None,
            streams: 0,
            partials: 0,
            owed_by_finals: 0.0,
            finals_pay: false,
            next_id: 0,
        };
        capacities.into_iter().for_each(|capacity| scheduler.add_model(capacity));
        scheduler
    }

    /// The model gets the next index.
    pub fn add_model(&mut self, capacity: Capacity) {
        self.models.push(Model { capacity, ..Model::default() });
        self.shares.add_model();
    }

    /// Work of a request that has been released is dropped.
    pub fn push(&mut self, now: Instant, ticket: Ticket, work: Work<T>) {
        let Some(request) = self.requests.get(&ticket) else { return };
        let rank = Rank::of(request, &work, self.streams > 0);
        let left = request.deadline.map_or(Duration::MAX, |deadline| deadline.saturating_duration_since(now));
        let overdue_at = now + self.settings.starvation.min(left / 3);
        let queued = Queued { id: self.next_id(), ticket, rank, since: now, overdue_at, work };
        self.lanes.entry(queued.work.lane).or_default().push(queued);
    }

    /// The model that the latest `poll` chose. Its engine takes the batch, if there was one, and then a step.
    pub fn model(&self) -> usize {
        self.shares.current
    }

    /// Records the time that the engine of `model` took for the latest batch, if any, and for its step. Call it before
    /// `finish` for the windows that ended in that step.
    pub fn record(&mut self, encoding: Duration, step: Duration) {
        self.pace.spent(encoding + step);
        // The windows of other models wait through both.
        for (index, model) in self.models.iter_mut().enumerate() {
            model.decode_time.spent(if index == self.shares.current { step } else { encoding + step });
        }
        self.record_shares(encoding + step);
        self.record_finals_debt(encoding + step);
    }

    /// A window has left the engine, with a result or a fault. Returns its part of the engine's time.
    pub fn finish(&mut self, window: u64) -> Duration {
        if let Some(running) = self.running.get(&window).filter(|running| !running.rank.is_background()) {
            self.models[running.model].decode_time.completed(running.started);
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
        let is_in_time = |request: &Admitted| request.deadline.is_none_or(|deadline| now < deadline);
        let wanted = |ticket: Ticket| self.requests.get(&ticket).is_some_and(is_in_time);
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

    fn queued_on(&self, model: usize) -> impl Iterator<Item = &Queued<T>> {
        self.lanes.iter().filter(move |(lane, _)| lane.model == model).flat_map(|(_, lane)| lane)
    }

    fn next_id(&mut self) -> u64 {
        self.next_id += 1;
        self.next_id
    }
}
