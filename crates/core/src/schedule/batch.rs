//! Which windows go into the engine next.

use std::time::Instant;

use super::{Class, Lane, Queued, Running, Scheduler, Work};

pub struct Batch<T> {
    pub reason: Reason,
    /// Each window comes with the id to give `finish`.
    pub windows: Vec<(u64, T)>,
}

/// Why a batch did not wait for more.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reason {
    Size,
    Deadline,
    Memory,
}

impl Reason {
    pub fn name(self) -> &'static str {
        match self {
            Self::Size => "size",
            Self::Deadline => "deadline",
            Self::Memory => "memory",
        }
    }
}

impl<T> Scheduler<T> {
    /// Chooses the `model` that runs next, and gives its next batch if one is due and its engine has room.
    pub fn poll(&mut self, now: Instant) -> Option<Batch<T>> {
        let (urgent, others): (Vec<_>, Vec<_>) =
            self.shares.order().into_iter().partition(|model| self.has_finals_on(*model));
        for model in urgent.iter().chain(&others).copied() {
            let batch = self.batch_for(now, model);
            if self.running_on(model).next().is_some() {
                self.shares.begin(model, urgent.contains(&model));
                return batch;
            }
        }
        None
    }

    fn batch_for(&mut self, now: Instant, model: usize) -> Option<Batch<T>> {
        let capacity = &self.models[model].capacity;
        let room = capacity.batch_size.min(capacity.rows - self.running_on(model).count());
        if room == 0 {
            return None;
        }
        let held: &[Class] = if self.holds_live_work() {
            &[Class::Stream, Class::Partial]
        } else if self.partials > 0 && self.has_finals() {
            &[Class::Partial]
        } else {
            &[]
        };
        let (lead, reason) = self.first_final(now, model).or_else(|| self.lead(now, model, held))?;
        let chosen = self.gather(now, lead, room, held);
        let ids: Vec<u64> =
            chosen.iter().take(self.affordable(now, &chosen)).map(|queued| queued.id).collect();
        let lane = lead.work.lane;
        (!ids.is_empty()).then(|| Batch { reason, windows: self.dispatch(lane, &ids) })
    }

    /// A final waits for others to join its batch only if no other work could begin meanwhile.
    fn first_final(&self, now: Instant, model: usize) -> Option<(&Queued<T>, Reason)> {
        let first = self.waiting_finals(model).min_by_key(|queued| queued.id)?;
        let due = self.due(now, &self.lanes[&first.work.lane], model);
        Some((first, due.or((self.depth() > 0).then_some(Reason::Deadline))?))
    }

    /// The window that the next batch is built around. Windows of the `held` classes may not start.
    fn lead(&self, now: Instant, model: usize, held: &[Class]) -> Option<(&Queued<T>, Reason)> {
        if self.is_catching_up(model) {
            return None;
        }
        let own = self.lanes.iter().filter(|(lane, _)| lane.model == model);
        let due = own.filter_map(|(_, lane)| Some((lane, self.due(now, lane, model)?)));
        let candidates = due.flat_map(|(lane, reason)| lane.iter().map(move |queued| (queued, reason)));
        let background_room = self.background_room(model);
        let candidates = candidates.filter(|(queued, _)| background_room > 0 || !queued.rank.is_background());
        let candidates = candidates.filter(|(queued, _)| !held.contains(&queued.rank.class));
        let is_owed = |queued: &Queued<T>| self.models[model].credits.is_owed(queued.rank.priority);
        candidates.min_by_key(|(queued, _)| (!is_owed(queued), queued.precedence(now, 0)))
    }

    fn due(&self, now: Instant, lane: &[Queued<T>], model: usize) -> Option<Reason> {
        let capacity = &self.models[model].capacity;
        if lane.len() >= capacity.batch_size.min(capacity.rows) {
            Some(Reason::Size)
        } else if lane.iter().map(|queued| queued.work.bytes).sum::<usize>() >= self.free_memory(model) {
            Some(Reason::Memory)
        } else {
            (now >= lane[0].since + self.settings.max_wait).then_some(Reason::Deadline)
        }
    }

    fn free_memory(&self, model: usize) -> usize {
        let used = self.running_on(model).map(|running| running.bytes).sum();
        self.models[model].capacity.memory.saturating_sub(used)
    }

    /// The lead and those nearest to it in length. If the lead does not fit nothing overtakes it,
    /// so that room comes free; an idle engine takes it whatever its size.
    fn gather(&self, now: Instant, lead: &Queued<T>, room: usize, held: &[Class]) -> Vec<&Queued<T>> {
        let mut lane: Vec<&Queued<T>> = self.lanes[&lead.work.lane].iter().collect();
        lane.sort_by_key(|queued| (queued.id != lead.id, queued.precedence(now, lead.work.cost)));
        let model = lead.work.lane.model;
        lane.retain(|queued| !held.contains(&queued.rank.class));
        let mut background_rows = 0..self.background_room(model);
        lane.retain(|queued| !queued.rank.is_background() || background_rows.next().is_some());
        let free = self.free_memory(model);
        let mut cost = 0;
        let mut bytes = 0;
        let fitting = lane.into_iter().take(room).take_while(|queued| {
            cost += queued.work.cost;
            bytes += queued.work.bytes;
            if queued.id == lead.id {
                bytes <= free || self.running_on(model).next().is_none()
            } else {
                bytes <= free && self.pace.time(cost) <= self.max_encode()
            }
        });
        fitting.collect()
    }

    fn dispatch(&mut self, lane: Lane, chosen: &[u64]) -> Vec<(u64, T)> {
        let waiting = self.lanes.entry(lane).or_default();
        let leaving: Vec<_> = waiting.extract_if(.., |queued| chosen.contains(&queued.id)).collect();
        self.lanes.retain(|_, waiting| !waiting.is_empty());
        let shares = |queued: &&Queued<T>| !queued.rank.is_final();
        let costs: Vec<_> =
            leaving.iter().filter(shares).map(|queued| (queued.rank.priority, queued.work.cost)).collect();
        let staying = self.queued_on(lane.model).filter(shares).map(|queued| queued.rank.priority).collect();
        self.models[lane.model].credits.record(&costs, &staying);
        let started = self.models[lane.model].decode_time.clock;
        let start = |Queued { id, ticket, rank, work: Work { cost, bytes, payload, .. }, .. }| {
            self.running.insert(id, Running { model: lane.model, ticket, rank, cost, bytes, started });
            (id, payload)
        };
        leaving.into_iter().map(start).collect()
    }
}
