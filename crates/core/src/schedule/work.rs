//! Requests and windows as the scheduler sees them.

use std::time::{Duration, Instant};

use whisperq_protocol::language::Language;
use whisperq_protocol::{Priority, Task};

/// A recording of more seconds than this is background work.
const LONG_S: f64 = 60.0;

/// An admitted request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Ticket(pub(super) u64);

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
    /// Live work has a limit of its own, and takes no place in the queue.
    pub fn is_live(self) -> bool {
        matches!(self, Self::Stream | Self::Partial)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Lane {
    /// Index into the worker's list of models.
    pub model: usize,
    /// `None` for windows that need detection.
    pub language: Option<Language>,
    pub task: Task,
}

pub struct Work<T> {
    pub lane: Lane,
    /// In a unit that all models share.
    pub cost: usize,
    /// The window's memory in the engine.
    pub bytes: usize,
    /// The length of the window's recording.
    pub recording_s: f64,
    pub payload: T,
}

pub struct Admitted {
    pub priority: Priority,
    pub class: Class,
    pub bytes: usize,
    /// The cost of the audio that has not yet left the engine. 0 until the request is sized.
    pub remaining: usize,
    pub deadline: Option<Instant>,
}

pub struct Queued<T> {
    pub id: u64,
    pub ticket: Ticket,
    pub rank: Rank,
    pub since: Instant,
    pub overdue_at: Instant,
    pub work: Work<T>,
}

impl<T> Queued<T> {
    /// A sort key: the lesser goes first. Within a rank, that is the window whose cost is nearest to `cost`.
    pub fn precedence(&self, now: Instant, cost: usize) -> impl Ord + use<T> {
        let Rank { priority, class, .. } = self.rank;
        let is_ranked = now < self.overdue_at && !class.is_live();
        let rank = is_ranked.then_some((self.rank, self.work.cost.abs_diff(cost)));
        (class != Class::Stream, priority, class == Class::Partial, rank, self.id)
    }
}

pub struct Running {
    pub model: usize,
    pub ticket: Ticket,
    pub rank: Rank,
    pub cost: usize,
    pub bytes: usize,
    /// `DecodeTime::clock` when the window started.
    pub started: Duration,
}

/// The lesser rank goes first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank {
    pub priority: Priority,
    pub class: Class,
    /// The recording is long, or streams are open.
    yields: bool,
}

impl Rank {
    pub fn of<T>(&Admitted { priority, class, .. }: &Admitted, work: &Work<T>, has_streams: bool) -> Self {
        let is_long = work.recording_s > LONG_S;
        match class {
            // A stream that is far ahead of the clock is ranked as a long file.
            Class::Stream if is_long => {
                Self { priority: Priority::Normal, class: Class::Request, yields: true }
            }
            _ => Self { priority, class, yields: is_long || (has_streams && priority != Priority::High) },
        }
    }

    pub fn yield_to_streams(&mut self) {
        self.yields |= self.priority != Priority::High;
    }

    pub fn is_final(self) -> bool {
        self.class == Class::Stream
    }

    pub fn is_background(self) -> bool {
        self.yields || self.priority == Priority::Low
    }
}
