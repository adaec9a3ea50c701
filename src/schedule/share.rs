//! How long recordings share the engine with short ones. Alone they have all of it; in company they
//! get a quarter of its time and never its last rows.

use std::time::Duration;

use super::Scheduler;
use crate::engine::Turn;

const SHORT_PER_BULK: f64 = 3.0;

impl<T> Scheduler<T> {
    /// Whom the engine's next step is for.
    pub fn turn(&self) -> Turn {
        if self.is_contested() && self.owed_to_bulk <= 0.0 { Turn::Short } else { Turn::All }
    }

    pub(super) fn record_turn(&mut self, busy: Duration) {
        self.owed_to_bulk = match self.turn() {
            _ if !self.is_contested() => 0.0,
            Turn::Short => self.owed_to_bulk + busy.as_secs_f64() / SHORT_PER_BULK,
            Turn::All => self.owed_to_bulk - busy.as_secs_f64(),
        };
    }

    /// How many more bulk windows may run.
    pub(super) fn bulk_room(&self) -> usize {
        let most = (self.limits.rows - self.limits.rows.div_ceil(8)).max(1);
        most.saturating_sub(self.running.values().filter(|running| running.bulk).count())
    }

    fn is_contested(&self) -> bool {
        [true, false].iter().all(|bulk| self.running.values().any(|running| running.bulk == *bulk))
    }
}
