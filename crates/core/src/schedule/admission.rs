//! Who gets in, and what those who do not are told.

use std::time::{Duration, Instant};

use whisperq_protocol::Priority;

use super::share::HIGHER_SHARE;
use super::{Admitted, Class, Excess, Held, Scheduler, Ticket};

/// Estimates err, and a refusal can be retried elsewhere while a time-out has wasted the work.
const CAUTION: f64 = 1.25;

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
    /// Beyond those that it was admitted with.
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
        let (places, held) = self.held();
        // Both hear of it, so that both keep room if it is of low priority.
        let outcomes =
            (self.places.admit(now, priority, places, 1), self.bytes.admit(now, priority, held, bytes));
        outcomes
            .0
            .map_err(Limit::Depth)
            .and(outcomes.1.map_err(Limit::Bytes))
            .map_err(|limit| self.full(limit))?;
        let ticket = Ticket(self.next_id());
        self.requests.insert(ticket, Admitted { priority, class, bytes, remaining: 0, deadline: None });
        Ok(ticket)
    }

    pub fn check_room(&self, now: Instant, priority: Priority, bytes: usize) -> Result<(), Busy> {
        let (places, held) = self.held();
        self.places.check(now, priority, places, 1).map_err(|excess| self.full(Limit::Depth(excess)))?;
        self.bytes.check(now, priority, held, bytes).map_err(|excess| self.full(Limit::Bytes(excess)))
    }

    /// The places, and the bytes.
    fn held(&self) -> (Held, Held) {
        let queued = self.requests.values().filter(|request| !request.class.is_live());
        let places = queued.fold(Held::default(), |held, request| held.with(request.priority, 1));
        (places, bytes_of(self.requests.values()))
    }

    /// Whether a first window would be reached in time. It needs nothing of the audio, so a refusal
    /// costs little and does not depend on its length.
    pub fn check_wait(&self, priority: Priority, class: Class, patience: Duration) -> Result<(), Busy> {
        self.check_time((priority, class), 0, patience)
    }

    /// A refused request must still be released. A lone request is never refused.
    pub fn size(&mut self, now: Instant, ticket: Ticket, demand: Demand) -> Result<(), Busy> {
        let Some(own) = self.requests.get(&ticket) else { return Ok(()) };
        let (priority, class, need) = (own.priority, own.class, own.bytes + demand.bytes);
        let streams = self.requests.values().filter(|request| request.class == Class::Stream);
        let held = bytes_of(self.sized().chain(streams));
        self.bytes.admit(now, priority, held, need).map_err(|excess| self.full(Limit::Bytes(excess)))?;
        if let Some(deadline) = demand.deadline {
            self.check_time((priority, class), demand.cost, deadline.saturating_duration_since(now))?;
        }
        self.requests.entry(ticket).and_modify(|request| {
            request.bytes += demand.bytes;
            (request.remaining, request.deadline) = (demand.cost.max(1), demand.deadline);
        });
        Ok(())
    }

    /// Requests that are not sized yet will be checked against the others in their turn.
    fn sized(&self) -> impl Iterator<Item = &Admitted> {
        self.requests.values().filter(|request| request.remaining > 0)
    }

    fn check_time(&self, rank: (Priority, Class), cost: usize, left: Duration) -> Result<(), Busy> {
        // Requests take turns, so a longer one delays this one only for as long as this one runs.
        let turn = cost.max(self.window_cost());
        let rivals = self.sized().filter(|other| (other.priority, other.class) <= rank);
        let (equal, higher): (Vec<_>, Vec<_>) = rivals.partition(|other| other.priority == rank.0);
        let [equal, higher] =
            [equal, higher].map(|rivals| rivals.iter().map(|other| other.remaining.min(turn)).sum::<usize>());
        // Each priority is sure of its share, whatever waits above it.
        let wait = self.time_beside_streams(rank.0, equal + higher.min((HIGHER_SHARE + 1) * equal.max(turn)));
        // If its own work cannot fit either, a quiet moment would not help it.
        let own_time =
            Some(self.time_beside_streams(rank.0, cost)).filter(|time| *time < left).unwrap_or_default();
        let needed = wait.mul_f64(CAUTION) + own_time;
        if needed <= left {
            return Ok(());
        }
        Err(Busy {
            limit: Limit::Deadline { needed, left },
            retry_after: (needed - left).max(self.pace.time(turn)).min(wait),
        })
    }

    fn window_cost(&self) -> usize {
        self.capacities.iter().map(|capacity| capacity.window_cost).max().unwrap_or(0)
    }

    /// There is room again when the shortest request ends, having shared the engine with the next.
    pub(super) fn full(&self, limit: Limit) -> Busy {
        let cost = |request: &Admitted| {
            if request.remaining == 0 { self.window_cost() } else { request.remaining }
        };
        let mut costs: Vec<usize> =
            self.requests.values().filter(|request| !request.class.is_live()).map(cost).collect();
        costs.sort_unstable();
        let shared = costs
            .iter()
            .take(self.capacities.iter().map(|capacity| capacity.rows).sum())
            .map(|cost| (*cost).min(costs[0].max(self.window_cost())));
        Busy { limit, retry_after: self.pace.time(shared.sum()) }
    }
}

pub(super) fn bytes_of<'a>(requests: impl Iterator<Item = &'a Admitted>) -> Held {
    requests.fold(Held::default(), |held, request| {
        let live = held.live + if request.class.is_live() { request.bytes } else { 0 };
        Held { live, ..held.with(request.priority, request.bytes) }
    })
}
