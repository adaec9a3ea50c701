//! Who gets in, and what those who do not are told.

use std::time::{Duration, Instant};

use super::{Admitted, Class, Priority, Scheduler, Ticket};

/// Estimates err, and a refusal can be retried elsewhere while a time-out has wasted the work.
const CAUTION: f64 = 1.25;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Busy {
    pub limit: Limit,
    pub retry_after: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Limit {
    Depth,
    Bytes,
    Deadline,
}

/// What a request turns out to need, once its audio has been opened.
#[derive(Clone, Copy, Debug)]
pub struct Demand {
    pub cost: usize,
    /// Beyond those that it was admitted with.
    pub bytes: usize,
    pub deadline: Option<Instant>,
    pub priority: Priority,
}

impl<T> Scheduler<T> {
    pub fn admit(&mut self, class: Class, bytes: usize) -> Result<Ticket, Busy> {
        self.check_room(bytes)?;
        let ticket = Ticket(self.next_id());
        self.requests.insert(
            ticket,
            Admitted { priority: Priority::Normal, class, bytes, remaining: 0, deadline: None },
        );
        Ok(ticket)
    }

    pub fn check_room(&self, bytes: usize) -> Result<(), Busy> {
        if self.requests.len() >= self.settings.max_depth {
            return Err(self.full(Limit::Depth));
        }
        self.check_bytes(self.requests.values(), bytes)
    }

    /// Whether a first window would be reached in time. It needs nothing of the audio, so a refusal
    /// costs little and does not depend on its length.
    pub fn check_wait(&self, class: Class, patience: Duration) -> Result<(), Busy> {
        self.check_time((Priority::Normal, class), 0, patience)
    }

    /// A refused request must still be released. A lone request is never refused.
    pub fn size(&mut self, now: Instant, ticket: Ticket, demand: Demand) -> Result<(), Busy> {
        let Some(own) = self.requests.get(&ticket) else { return Ok(()) };
        self.check_bytes(self.sized(), own.bytes + demand.bytes)?;
        if let Some(deadline) = demand.deadline {
            self.check_time(
                (demand.priority, own.class),
                demand.cost,
                deadline.saturating_duration_since(now),
            )?;
        }
        self.requests.entry(ticket).and_modify(|request| {
            request.bytes += demand.bytes;
            request.remaining = demand.cost.max(1);
            (request.deadline, request.priority) = (demand.deadline, demand.priority);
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
        let wait = self.pace.time(rivals.map(|other| other.remaining.min(turn)).sum());
        // If its own work cannot fit either, a quiet moment would not help it.
        let own_time = Some(self.pace.time(cost)).filter(|time| *time < left).unwrap_or_default();
        let needed = wait.mul_f64(CAUTION) + own_time;
        if needed <= left {
            return Ok(());
        }
        Err(Busy { limit: Limit::Deadline, retry_after: (needed - left).max(self.pace.time(turn)).min(wait) })
    }

    fn check_bytes<'a>(&self, others: impl Iterator<Item = &'a Admitted>, bytes: usize) -> Result<(), Busy> {
        match others.map(|other| other.bytes).sum::<usize>() {
            held if held > 0 && held + bytes > self.settings.max_bytes => Err(self.full(Limit::Bytes)),
            _ => Ok(()),
        }
    }

    fn window_cost(&self) -> usize {
        self.capacities.iter().map(|capacity| capacity.window_cost).max().unwrap_or(0)
    }

    /// There is room again when the shortest request ends, having shared the engine with the next.
    fn full(&self, limit: Limit) -> Busy {
        let cost = |request: &Admitted| {
            if request.remaining == 0 { self.window_cost() } else { request.remaining }
        };
        let mut costs: Vec<usize> = self.requests.values().map(cost).collect();
        costs.sort_unstable();
        let shared = costs
            .iter()
            .take(self.capacities.iter().map(|capacity| capacity.rows).sum())
            .map(|cost| (*cost).min(costs[0].max(self.window_cost())));
        Busy { limit, retry_after: self.pace.time(shared.sum()) }
    }
}
