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
//! if they have left none for seconds do they stand back, for a tenth of the time. Partials follow high priority, in order, and start
//! only while no final waits or runs. While a stream is open, all work below high priority is background work.

use std::time::{Duration, Instant};

use whisperq_model::StepScope;
use whisperq_protocol::Priority;

use super::{Admitted, Queued, Scheduler, Work};

/// A recording of more seconds than this is long.
const LONG_S: f64 = 60.0;
/// The engine's time for other work, for each second of background work.
const FOREGROUND_SHARE: f64 = 3.0;
/// Safety factor on the mean decode time, for windows with many tokens.
const DECODE_TIME_MARGIN: u32 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Class {
    /// A live stream, whose windows are its finals.
    Stream,
    Request,
    Job,
    /// A pass over a stream's open utterance.
    Partial,
}

impl Class {
    /// Those have a limit of their own, and take no place in the queue.
    pub fn is_live(self) -> bool {
        matches!(self, Self::Stream | Self::Partial)
    }
}

/// The lesser goes first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Rank {
    pub priority: Priority,
    pub class: Class,
    /// It is long, or streams are open.
    gives_way: bool,
}

impl Rank {
    pub fn of<T>(request: &Admitted, work: &Work<T>, has_streams: bool) -> Self {
        let (priority, class, is_long) = (request.priority, request.class, work.recording_s > LONG_S);
        match class {
            // A stream that is far ahead of the clock is a file by another route.
            Class::Stream if is_long => {
                Self { priority: Priority::Normal, class: Class::Request, gives_way: true }
            }
            _ => Self { priority, class, gives_way: is_long || (has_streams && priority != Priority::High) },
        }
    }

    pub fn give_way_to_streams(&mut self) {
        self.gives_way |= self.priority != Priority::High;
    }

    pub fn is_final(self) -> bool {
        self.class == Class::Stream
    }

    pub fn is_background(self) -> bool {
        self.gives_way || self.priority == Priority::Low
    }
}

impl<T> Queued<T> {
    /// The lesser goes first. Within a rank, that is the window whose cost is nearest to `cost`.
    pub(super) fn precedence(&self, now: Instant, cost: usize) -> impl Ord + use<T> {
        let in_time = (now < self.overdue_at).then_some((self.rank, self.work.cost.abs_diff(cost)));
        let (Rank { priority, class, .. }, id) = (self.rank, self.id);
        (class != Class::Stream, priority, class == Class::Partial, in_time.filter(|_| !class.is_live()), id)
    }
}

impl<T> Scheduler<T> {
    pub(super) fn overdue_at(&self, now: Instant, request: &Admitted) -> Instant {
        let left = request.deadline.map_or(Duration::MAX, |deadline| deadline.saturating_duration_since(now));
        now + self.settings.starvation.min(left / 3)
    }

    /// Of a window that `poll` gave.
    pub fn is_background(&self, window: u64) -> bool {
        self.running.get(&window).is_some_and(|running| running.rank.is_background())
    }

    /// How many more background windows may run.
    pub(super) fn background_room(&self, model: usize) -> usize {
        let rows = self.capacities[model].rows;
        (rows - rows.div_ceil(if self.streams > 0 { 2 } else { 8 }))
            .max(1)
            .saturating_sub(self.running_counts(model).1)
    }

    /// Whom the next step of `model` is for.
    pub fn scope(&self) -> StepScope {
        let is_contested = matches!(self.running_counts(self.model()), (1.., 1..));
        if is_contested && (self.owed_to_background[self.model()] <= 0.0 || self.runs_final(self.model())) {
            StepScope::Foreground
        } else {
            StepScope::All
        }
    }

    /// Where a window ends in the step after its batch, background work gets its time between batches.
    pub(super) fn is_catching_up(&self, model: usize) -> bool {
        self.owed_to_background[model] > 0.0 && matches!(self.running_counts(model), (0, 1..))
    }

    pub(super) fn record_turn(&mut self, busy: Duration) {
        let (model, turn, seconds) = (self.model(), self.scope(), busy.as_secs_f64());
        if self.runs_final(model) {
            // Only another model's finals are its rivals.
            if (0..self.capacities.len()).any(|other| other != model && self.has_finals_on(other)) {
                self.shares.spent(busy, 1.0);
            }
            return;
        }
        let (foreground, background) = self.running_counts(model);
        let mut queued = self.lanes.iter().filter(|(lane, _)| lane.model == model).flat_map(|(_, lane)| lane);
        let has_foreground = foreground > 0 || queued.any(|queued| !queued.rank.is_background());
        let owed = &mut self.owed_to_background[model];
        *owed = match turn {
            _ if background == 0 => 0.0,
            StepScope::Foreground => *owed + seconds / FOREGROUND_SHARE,
            StepScope::All if has_foreground => *owed - seconds,
            StepScope::All => (*owed - seconds).max(0.0),
        };
        self.shares.spent(busy, if has_foreground { 1.0 } else { FOREGROUND_SHARE });
    }

    /// In the foreground, and in the background.
    fn running_counts(&self, model: usize) -> (usize, usize) {
        let background = self.running_on(model).filter(|running| running.rank.is_background()).count();
        (self.running_on(model).count() - background, background)
    }

    /// How many of these windows can be encoded without endangering the deadline of one of them or of one
    /// that runs. The first waits only for those that are more urgent, and a final for none.
    ///
    /// The decoder stands still while a batch is encoded, so under load a window with many words could
    /// time out with nearly all of its work done. Instead batches shrink as its deadline comes near.
    pub(super) fn affordable(&self, now: Instant, batch: &[&Queued<T>]) -> usize {
        // A partial's deadline only says when it is no longer wanted.
        let deadline = |ticket, rank: Rank| self.deadline(ticket).filter(|_| rank.class != Class::Partial);
        let running = self.running.values().filter(|running| !running.rank.is_background());
        let (mut earliest, mut cost) =
            (running.filter_map(|running| deadline(running.ticket, running.rank)).min(), 0);
        let models = self.running.values().map(|running| running.model);
        let models = models.chain(batch.first().map(|queued| queued.work.lane.model));
        let decoding = models.map(|model| self.decoding[model].usual).max().unwrap_or_default();
        let is_safe = |(index, queued): &(usize, &&Queued<T>)| {
            cost += queued.work.cost;
            let done = now + self.pace.time(cost) + DECODE_TIME_MARGIN * decoding;
            let (endangered, own) =
                (earliest.filter(|deadline| *deadline < done), deadline(queued.ticket, queued.rank));
            earliest = earliest.into_iter().chain(own).min();
            queued.rank.is_final()
                || endangered.is_none_or(|deadline| *index == 0 && own.is_some_and(|own| own <= deadline))
        };
        batch.iter().enumerate().take_while(is_safe).count()
    }
}
