//! The order of work.
//!
//! Windows go by rank: the caller's priority, then requests before jobs, then short recordings before
//! long ones. Within a rank the cheaper goes first. A window that has waited for `batch.starvation_s`, or
//! for a third of the time to its deadline, is overdue and goes before all others of its priority, oldest
//! first. A lower priority leads a batch whenever it has had less than a ninth of the work.
//! Long recordings and low priority are background work, which never takes the engine's last rows and
//! gets a quarter of its time while other work runs. A batch is cut short where it would make one of
//! its own windows, or a running one in the foreground, miss its deadline.
//!
//! The finals of live streams go before all of that, in order, and the shares divide the time that they leave. Only
//! if they have left none for seconds do they wait, for a tenth of the time. Partials follow high priority, in order,
//! and start only while no final waits or runs. While a stream is open, all work below high priority is background work.

use std::time::{Duration, Instant};

use whisperq_model::StepScope;

use super::{Class, Queued, Rank, Scheduler};

/// The engine's time for other work, for each second of background work.
const FOREGROUND_SHARE: f64 = 3.0;
/// Safety factor on the mean decode time, for windows with many tokens.
const DECODE_TIME_MARGIN: u32 = 2;

impl<T> Scheduler<T> {
    /// `window` is an id that `poll` gave.
    pub fn is_background(&self, window: u64) -> bool {
        self.running.get(&window).is_some_and(|running| running.rank.is_background())
    }

    /// How many more background windows may run.
    pub(super) fn background_room(&self, model: usize) -> usize {
        let rows = self.models[model].capacity.rows;
        let reserved = rows.div_ceil(if self.streams > 0 { 2 } else { 8 });
        (rows - reserved).max(1).saturating_sub(self.background_rows(model))
    }

    /// Which windows the next step of `model` advances.
    pub fn scope(&self) -> StepScope {
        let model = self.model();
        let is_contested = self.runs_foreground(model) && self.background_rows(model) > 0;
        if is_contested && (self.models[model].owed_to_background <= 0.0 || self.runs_final(model)) {
            StepScope::Foreground
        } else {
            StepScope::All
        }
    }

    /// Whether background work is getting the time that it is owed. With an engine whose windows end in the step
    /// after their batch, that can happen only between batches.
    pub(super) fn is_catching_up(&self, model: usize) -> bool {
        let is_owed = self.models[model].owed_to_background > 0.0;
        is_owed && !self.runs_foreground(model) && self.background_rows(model) > 0
    }

    pub(super) fn record_shares(&mut self, busy: Duration) {
        let model = self.model();
        if self.runs_final(model) {
            // Finals compete only with another model's finals.
            if (0..self.models.len()).any(|other| other != model && self.has_finals_on(other)) {
                self.shares.spent(busy, 1.0);
            }
            return;
        }
        let has_foreground =
            self.runs_foreground(model) || self.queued_on(model).any(|queued| !queued.rank.is_background());
        let owed = self.models[model].owed_to_background;
        self.models[model].owed_to_background = match self.scope() {
            _ if self.background_rows(model) == 0 => 0.0,
            StepScope::Foreground => owed + busy.as_secs_f64() / FOREGROUND_SHARE,
            StepScope::All if has_foreground => owed - busy.as_secs_f64(),
            StepScope::All => (owed - busy.as_secs_f64()).max(0.0),
        };
        self.shares.spent(busy, if has_foreground { 1.0 } else { FOREGROUND_SHARE });
    }

    fn runs_foreground(&self, model: usize) -> bool {
        self.running_on(model).any(|running| !running.rank.is_background())
    }

    fn background_rows(&self, model: usize) -> usize {
        self.running_on(model).filter(|running| running.rank.is_background()).count()
    }

    /// How many of these windows can be encoded without endangering the deadline of one of them or of one
    /// that runs. The first waits only for those that are more urgent, and a final for none.
    ///
    /// The decoder is paused while a batch is encoded, so under load a window with many words could
    /// time out with nearly all of its work done. Instead batches shrink as its deadline comes near.
    pub(super) fn affordable(&self, now: Instant, batch: &[&Queued<T>]) -> usize {
        // A partial's deadline only says when it is no longer wanted.
        let deadline = |ticket, rank: Rank| {
            self.requests.get(&ticket)?.deadline.filter(|_| rank.class != Class::Partial)
        };
        let running = self.running.values().filter(|running| !running.rank.is_background());
        let mut earliest = running.filter_map(|running| deadline(running.ticket, running.rank)).min();
        let models = self.running.values().map(|running| running.model);
        let models = models.chain(batch.first().map(|queued| queued.work.lane.model));
        let decoding = models.map(|model| self.models[model].decode_time.mean).max().unwrap_or_default();
        let mut cost = 0;
        let is_safe = |(index, queued): &(usize, &&Queued<T>)| {
            cost += queued.work.cost;
            let done = now + self.pace.time(cost) + DECODE_TIME_MARGIN * decoding;
            let endangered = earliest.filter(|deadline| *deadline < done);
            let own = deadline(queued.ticket, queued.rank);
            earliest = earliest.into_iter().chain(own).min();
            queued.rank.is_final()
                || endangered.is_none_or(|deadline| *index == 0 && own.is_some_and(|own| own <= deadline))
        };
        batch.iter().enumerate().take_while(is_safe).count()
    }
}
