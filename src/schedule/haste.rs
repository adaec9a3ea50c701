//! Finishing before starting.
//!
//! The decoder stands still while a batch is encoded, so under load a window's few steps are spread
//! over the encoding of every window that follows it, and one with many words can take twice as long
//! as admission reckons. It would time out with nearly all of its work done. So as a deadline
//! comes near, batches shrink, and at last the engine only decodes.

use std::time::{Duration, Instant};

use super::{Queued, Scheduler};

/// A window may need this many times the usual decoding.
const WORDY: u32 = 2;

#[derive(Default)]
pub(super) struct Decoding {
    /// All the time that has gone into steps.
    pub clock: Duration,
    latest_step: Duration,
    /// How much of it passes while a window runs, over about the last 8. A window's last step is left
    /// out, since nothing can come between the steps of an engine that needs only one.
    usual: Duration,
}

impl Decoding {
    pub fn spent(&mut self, step: Duration) {
        self.clock += step;
        self.latest_step = step;
    }

    pub fn completed(&mut self, joined: Duration) {
        self.usual = (self.usual * 7 + self.clock.saturating_sub(joined + self.latest_step)) / 8;
    }
}

impl<T> Scheduler<T> {
    /// How many of these windows can be encoded without endangering one of them or one that runs.
    /// The first waits only for those that are more urgent.
    pub(super) fn affordable(&self, now: Instant, batch: &[&Queued<T>]) -> usize {
        let running = self.running.values().filter(|running| !running.bulk);
        let (mut earliest, mut cost) = (running.filter_map(|running| running.deadline).min(), 0);
        let is_safe = |(index, queued): &(usize, &&Queued<T>)| {
            cost += queued.work.cost;
            let done = now + self.pace.time(cost) + WORDY * self.decoding.usual;
            let endangered = earliest.filter(|deadline| *deadline < done);
            earliest = earliest.into_iter().chain(queued.deadline).min();
            endangered
                .is_none_or(|deadline| *index == 0 && queued.deadline.is_some_and(|own| own <= deadline))
        };
        batch.iter().enumerate().take_while(is_safe).count()
    }
}
