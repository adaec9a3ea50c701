//! Admits requests, or refuses them with a time to retry after.

use std::time::{Duration, Instant};

use whisperq_protocol::Priority;

use super::share::HIGHER_SHARE;
use super::{Admitted, Class, Excess, Held, Scheduler, Ticket};

/// Safety factor on an estimated wait. A refusal can be retried elsewhere, while a time-out wastes the work.
const WAIT_MARGIN: f64 = 1.25;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Busy {
    pub limit: Limit,
    pub retry_after: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Limit {
    Depth(Excess),
    Bytes(Excess),
    Deadline { needed: Duration, left: Duration },
}

/// What a request turns out to need, once its audio has been opened.
#[derive(Clone, Copy, Debug)]
pub struct Demand {
    pub cost: usize,
    /// Bytes beyond those that the request was admitted with.
    pub bytes: usize,
    pub deadline: Option<Instant>,
}

impl<T> Scheduler<T> {
    pub fn admit(
        &mut self,
        now: Instant,
        priority: Priority,
        class: Class,
        bytes: usize,
    ) -> Result<Ticket, Busy> {
        // Both quotas are asked before either refuses, so that both keep room for low priority.
        let has_place = self.places.admit(now, priority, self.held_places(), 1);
        let has_bytes = self.bytes.admit(now, priority, bytes_of(self.requests.values()), bytes);
        has_place.map_err(|excess| self.busy(Limit::Depth(excess)))?;
        has_bytes.map_err(|excess| self.busy(Limit::Bytes(excess)))?;
        Ok(self.register(Admitted { priority, class, bytes, remaining: 0, deadline: None }))
    }

    pub(super) fn register(&mut self, request: Admitted) -> Ticket {
        let ticket = Ticket(self.next_id());
        self.requests.insert(ticket, request);
        ticket
    }

    pub fn check_room(&self, now: Instant, priority: Priority, bytes: usize) -> Result<(), Busy> {
        let has_place = self.places.check(now, priority, self.held_places(), 1);
        has_place.map_err(|excess| self.busy(Limit::Depth(excess)))?;
        let has_bytes = self.bytes.check(now, priority, bytes_of(self.requests.values()), bytes);
        has_bytes.map_err(|excess| self.busy(Limit::Bytes(excess)))
    }

    fn held_places(&self) -> Held {
        let queued = self.requests.values().filter(|request| !request.class.is_live());
        queued.fold(Held::default(), |held, request| held.with(request.priority, 1))
    }

    /// Whether a first window would be reached in time. The check needs nothing of the audio, so a refusal
    /// costs little and does not depend on the audio's length.
    pub fn check_wait(&self, priority: Priority, class: Class, max_wait: Duration) -> Result<(), Busy> {
        self.check_time(priority, class, 0, max_wait)
    }

    /// A refused request must still be released. A lone request is never refused.
    pub fn size(&mut self, now: Instant, ticket: Ticket, demand: Demand) -> Result<(), Busy> {
        let Some(&Admitted { priority, class, bytes, .. }) = self.requests.get(&ticket) else {
            return Ok(());
        };
        let Demand { cost, deadline, .. } = demand;
        let bytes = bytes + demand.bytes;
        let streams = self.requests.values().filter(|request| request.class == Class::Stream);
        let held = bytes_of(self.sized().chain(streams));
        self.bytes.admit(now, priority, held, bytes).map_err(|excess| self.busy(Limit::Bytes(excess)))?;
        if let Some(deadline) = deadline {
            self.check_time(priority, class, cost, deadline.saturating_duration_since(now))?;
        }
        self.requests.insert(ticket, Admitted { priority, class, bytes, remaining: cost.max(1), deadline });
        if class == Class::Job {
            self.job_cost = Some(self.job_cost.map_or(cost, |mean| (15 * mean + cost) / 16));
        }
        Ok(())
    }

    /// The engine's time for the files that have been admitted.
    pub fn backlog(&self) -> Duration {
        self.pace.time(self.remaining_costs().sum())
    }

    /// The engine's time for so many jobs like the latest ones.
    pub fn time_for_jobs(&self, count: usize) -> Duration {
        self.pace.time(self.job_cost.unwrap_or(self.window_cost()).saturating_mul(count))
    }

    /// A request that is not sized yet counts as one window.
    fn remaining_costs(&self) -> impl Iterator<Item = usize> {
        let files = self.requests.values().filter(|request| !request.class.is_live());
        files.map(|request| if request.remaining == 0 { self.window_cost() } else { request.remaining })
    }

    /// Requests that are not sized yet are checked against the others when they are.
    fn sized(&self) -> impl Iterator<Item = &Admitted> {
        self.requests.values().filter(|request| request.remaining > 0)
    }

    fn check_time(&self, priority: Priority, class: Class, cost: usize, left: Duration) -> Result<(), Busy> {
        // Requests share the engine, so a longer one delays this one only for as long as this one runs.
        let max_delay = cost.max(self.window_cost());
        let rivals = self.sized().filter(|other| (other.priority, other.class) <= (priority, class));
        let (equal, higher): (Vec<_>, Vec<_>) = rivals.partition(|other| other.priority == priority);
        let delay = |rivals: Vec<&Admitted>| rivals.iter().map(|other| other.remaining.min(max_delay)).sum();
        let [equal, higher]: [usize; 2] = [equal, higher].map(delay);
        // Each priority is sure of its share, whatever waits above it.
        let ahead = equal + higher.min((HIGHER_SHARE + 1) * equal.max(max_delay));
        let wait = self.time_beside_streams(priority, ahead);
        // A request whose own work does not fit its deadline would not be helped by a retry.
        let own_time =
            Some(self.time_beside_streams(priority, cost)).filter(|time| *time < left).unwrap_or_default();
        let needed = wait.mul_f64(WAIT_MARGIN) + own_time;
        if needed <= left {
            return Ok(());
        }
        let retry_after = (needed - left).max(self.pace.time(max_delay)).min(wait);
        Err(Busy { limit: Limit::Deadline { needed, left }, retry_after })
    }

    fn window_cost(&self) -> usize {
        self.models.iter().map(|model| model.capacity.window_cost).max().unwrap_or(0)
    }

    /// There is room again when the shortest request ends, having shared the engine with the next.
    pub(super) fn busy(&self, limit: Limit) -> Busy {
        let mut costs: Vec<usize> = self.remaining_costs().collect();
        costs.sort_unstable();
        // The speaker models' rows hold no request of their own.
        let capacities = self.models.iter().map(|model| &model.capacity).filter(|it| it.window_cost > 0);
        let rows = capacities.map(|it| it.rows).sum();
        let shared = costs.iter().take(rows).map(|cost| (*cost).min(costs[0].max(self.window_cost())));
        Busy { limit, retry_after: self.pace.time(shared.sum()) }
    }
}

pub(super) fn bytes_of<'a>(requests: impl Iterator<Item = &'a Admitted>) -> Held {
    requests.fold(Held::default(), |held, request| {
        let live = held.live + if request.class.is_live() { request.bytes } else { 0 };
        Held { live, ..held.with(request.priority, request.bytes) }
    })
}
