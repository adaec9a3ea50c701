//! What a worker does with one delivery of a job, as a state machine without I/O or a clock.
//!
//! The driver performs each `Action` and reports an `Event`, until the action is `End`. Three rules keep a job safe:
//!
//! - A job is acknowledged only once the bucket holds a result that settles it.
//! - An attempt is recorded before it runs, because a crash leaves no time to write it.
//! - A write names the revision that it replaces, so a worker that was paused cannot undo the work of others.

#[cfg(test)]
mod tests;

use std::time::Duration;

use super::records::Mark;

pub const RETRY_DELAY: Duration = Duration::from_secs(1);
/// A frozen worker may read the answer to its check of the stream so late that the stream has been recreated since.
const MAX_CHECK_AGE: Duration = Duration::from_secs(2);

/// Each action names the events that answer it. One that `is_cancellable` may also end in `Cancelled`, and one that
/// uses JetStream in `Failed`. A write that has failed may have taken effect all the same.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Action {
    /// Read the job's key in the results bucket: `Result`.
    ReadResult,
    /// Ask whether the job's stream is still the one that it was queued in: `Stream`.
    CheckStream,
    /// Take over the stored result if it is a success for the same request and audio: `Done` or `NotReusable`.
    Reuse,
    /// Read the job's attempt record: `Attempts`.
    ReadAttempts,
    /// Ask the worker that began the last attempt whether it still runs the job, as it may out of turn: `RunsElsewhere` or `Done`.
    AskPeer,
    /// Take a place in the queue, with no other job beside it if `exclusive`: `Done`, `Busy` or `Stopping`.
    Admit { exclusive: bool },
    /// Write the attempt record: `Recorded`.
    BeginAttempt { count: usize, revision: u64 },
    /// Transcribe: `Done`, `InternalError`, `Busy`, `Stopping` or `Crashed`.
    Run,
    /// Restore the attempt count after a run that ended in `busy` or a shutdown: `Recorded`.
    UndoAttempt { count: usize, revision: u64, delay: Duration },
    /// Leave the queue and build the result: `Done`.
    Conclude(Verdict),
    /// Write the result: `Done`.
    Store { revision: u64 },
    /// Wait for `RETRY_DELAY`, holding the result: `Done` or `Stopping`.
    Pause,
    /// Delete the stored result's `delete_after` audio, and publish that result: `Done`.
    Announce,
    /// Let go of the job.
    End(Ending),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ending {
    /// The job has a stored result. `may_acknowledge` makes the last check.
    Acknowledge,
    /// The job is delivered again after this long.
    GiveBack(Duration),
}

/// Where a job's result comes from.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verdict {
    Answered,
    Reused,
    Cancelled,
    UnknownVersion,
    GivenUp { attempts: usize },
}

#[derive(Clone, Copy, Debug)]
pub enum Event {
    Done,
    Failed,
    Cancelled,
    Result { mark: Option<Mark>, revision: u64 },
    Stream { is_current: bool },
    NotReusable,
    Attempts { count: usize, revision: u64 },
    RunsElsewhere { retry_after: Duration },
    Recorded { revision: u64 },
    InternalError,
    Busy { retry_after: Duration },
    Stopping,
    Crashed,
}

impl Action {
    pub fn is_cancellable(self) -> bool {
        use Action::*;
        matches!(
            self,
            Reuse | ReadAttempts | AskPeer | Admit { .. } | BeginAttempt { .. } | Run | UndoAttempt { .. }
        )
    }
}

#[derive(Default)]
pub struct Policy {
    job: Mark,
    max_attempts: usize,
    is_known_version: bool,
    has_stored_result: bool,
    result_revision: u64,
    /// The attempts that were on record before this delivery.
    attempts: usize,
    attempts_revision: u64,
    /// Whether this delivery holds a result that it has yet to store.
    is_storing: bool,
    has_failed_to_store: bool,
}

impl Policy {
    pub const FIRST: Action = Action::ReadResult;

    pub fn new(job: Mark, max_attempts: usize, is_known_version: bool) -> Self {
        Self { job, max_attempts, is_known_version, ..Self::default() }
    }

    /// The action that follows when `action` has ended in `event`.
    pub fn next(&mut self, action: Action, event: Event) -> Action {
        use Action::*;
        match (action, event) {
            (_, Event::Cancelled) => Conclude(Verdict::Cancelled),

            (ReadResult, Event::Result { mark, revision }) => {
                self.has_stored_result = mark.is_some();
                self.result_revision = revision;
                match mark {
                    Some(mark) if mark == self.job => Announce,
                    Some(mark) if mark.settles(self.job) => End(Ending::Acknowledge),
                    // A later job of the same id has a lower sequence if the stream has been recreated.
                    Some(mark) if mark.queued_at_us > self.job.queued_at_us => CheckStream,
                    _ => self.when_unsettled(),
                }
            }
            (CheckStream, Event::Stream { is_current: true }) => self.when_unsettled(),
            (CheckStream, Event::Stream { is_current: false }) => End(Ending::Acknowledge),
            (Reuse, Event::Done) => Conclude(Verdict::Reused),
            (Reuse, Event::NotReusable) => self.when_not_reusable(),

            (ReadAttempts, Event::Attempts { count, revision }) => {
                self.attempts = count;
                self.attempts_revision = revision;
                if count == 0 { Admit { exclusive: false } } else { AskPeer }
            }
            (AskPeer, Event::RunsElsewhere { retry_after }) => End(Ending::GiveBack(retry_after)),
            (AskPeer, Event::Done) if self.attempts >= self.max_attempts => {
                Conclude(Verdict::GivenUp { attempts: self.attempts })
            }
            // A job that was in a crash runs alone, so that another crash affects no other job.
            (AskPeer, Event::Done) => Admit { exclusive: true },
            (Admit { .. }, Event::Done) => {
                BeginAttempt { count: self.attempts + 1, revision: self.attempts_revision }
            }
            (Admit { .. }, Event::Busy { retry_after }) => End(Ending::GiveBack(busy_delay(retry_after))),
            (BeginAttempt { .. }, Event::Recorded { revision }) => {
                self.attempts_revision = revision;
                Run
            }

            (Run, Event::InternalError) if self.attempts + 1 < self.max_attempts => {
                End(Ending::GiveBack(RETRY_DELAY * (self.attempts as u32 + 1)))
            }
            (Run, Event::Done | Event::InternalError) => Conclude(Verdict::Answered),
            (Run, Event::Busy { retry_after }) => self.undo_attempt(busy_delay(retry_after)),
            (Run, Event::Stopping) => self.undo_attempt(RETRY_DELAY),
            (UndoAttempt { delay, .. }, Event::Recorded { .. }) => End(Ending::GiveBack(delay)),

            (Conclude(_), Event::Done) => {
                self.is_storing = true;
                self.when_unsettled()
            }
            (Store { .. }, Event::Done) => Announce,
            // The likely cause of a first failure is that another result was stored meanwhile, and that one stands.
            (Store { .. }, Event::Failed) if !self.has_failed_to_store => {
                self.has_failed_to_store = true;
                ReadResult
            }
            // The work is done, so the result is held while the server is away or full, until the worker stops.
            (_, Event::Failed) if self.is_storing => Pause,
            (Pause, Event::Done) => ReadResult,
            (Announce, _) => End(Ending::Acknowledge),

            // After a crash, a stop or a failure of JetStream, the next delivery starts from what is stored.
            _ => End(Ending::GiveBack(RETRY_DELAY)),
        }
    }

    fn when_unsettled(&self) -> Action {
        if self.is_storing {
            Action::Store { revision: self.result_revision }
        } else if self.has_stored_result {
            Action::Reuse
        } else {
            self.when_not_reusable()
        }
    }

    fn when_not_reusable(&self) -> Action {
        if self.is_known_version { Action::ReadAttempts } else { Action::Conclude(Verdict::UnknownVersion) }
    }

    fn undo_attempt(&self, delay: Duration) -> Action {
        Action::UndoAttempt { count: self.attempts, revision: self.attempts_revision, delay }
    }
}

fn busy_delay(retry_after: Duration) -> Duration {
    retry_after.clamp(RETRY_DELAY / 10, 5 * RETRY_DELAY)
}

/// An ack or a deletion names only a sequence, so in a recreated stream it would remove another job. If none is sent, the next
/// delivery finds the result and acknowledges it. `check_age` is the time since the stream was asked about.
pub fn may_acknowledge(is_stream_current: bool, check_age: Duration) -> bool {
    is_stream_current && check_age < MAX_CHECK_AGE
}
