//! Tickets for live streams and their partials, and what streams leave to other work.

use std::time::{Duration, Instant};

use whisperq_protocol::Priority;

use super::admission::bytes_of;
use super::{Admitted, Busy, Class, Limit, Queued, Scheduler, Ticket};

/// While a stream is open, a batch stops growing when it is estimated to take this long. A final may wait for it.
const MAX_LIVE_ENCODE: Duration = Duration::from_millis(250);
/// Work below high priority is taken to run this many times slower if the streams are busy when it comes.
const SLOWDOWN: u32 = 4;
/// Finals owe other work one second for each `FINALS_SHARE` of their own, and wait once they owe `MAX_OWED_S`.
/// Streams that a worker keeps up with never owe that much.
const FINALS_SHARE: f64 = 9.0;
const MAX_OWED_S: f64 = 0.5;
const STREAM: Admitted =
    Admitted { priority: Priority::High, class: Class::Stream, bytes: 0, remaining: 0, deadline: None };

impl<T> Scheduler<T> {
    pub fn admit_stream(&mut self, bytes: usize) -> Result<Ticket, Busy> {
        let held = bytes_of(self.requests.values());
        self.bytes.check_whole(held, bytes).map_err(|excess| self.busy(Limit::Bytes(excess)))?;
        self.streams += 1;
        self.lanes.values_mut().flatten().for_each(|queued| queued.rank.yield_to_streams());
        Ok(self.register(Admitted { bytes, ..STREAM }))
    }

    /// A partial's window is dropped at the deadline.
    pub fn admit_partial(&mut self, deadline: Instant) -> Ticket {
        self.partials += 1;
        self.register(Admitted { class: Class::Partial, deadline: Some(deadline), ..STREAM })
    }

    pub(super) fn time_beside_streams(&self, priority: Priority, cost: usize) -> Duration {
        let is_slowed =
            priority != Priority::High && self.streams > 0 && (self.partials > 0 || self.has_finals());
        self.pace.time(cost) * if is_slowed { SLOWDOWN } else { 1 }
    }

    pub(super) fn max_encode(&self) -> Duration {
        if self.streams > 0 {
            self.settings.max_encode.min(MAX_LIVE_ENCODE)
        } else {
            self.settings.max_encode
        }
    }

    pub(super) fn record_finals_debt(&mut self, busy: Duration) {
        let change =
            busy.as_secs_f64() * if self.runs_final(self.model()) { 1.0 / FINALS_SHARE } else { -1.0 };
        let owed = (self.owed_by_finals + change).max(0.0);
        self.owed_by_finals = if owed > 0.0 && self.has_other_windows() { owed } else { 0.0 };
        self.finals_pay = self.owed_by_finals > if self.finals_pay { 0.0 } else { MAX_OWED_S };
    }

    /// Whether no live window may start, because finals have left other work nothing for seconds.
    pub(super) fn holds_live_work(&self) -> bool {
        self.finals_pay && self.has_other_windows()
    }

    fn has_other_windows(&self) -> bool {
        self.running.values().any(|running| !running.rank.class.is_live())
            || self.lanes.values().flatten().any(|queued| !queued.rank.class.is_live())
    }

    pub(super) fn has_finals(&self) -> bool {
        (0..self.models.len()).any(|model| self.has_finals_on(model))
    }

    /// Whether a final waits or runs.
    pub(super) fn has_finals_on(&self, model: usize) -> bool {
        self.runs_final(model) || self.waiting_finals(model).next().is_some()
    }

    pub(super) fn runs_final(&self, model: usize) -> bool {
        self.running_on(model).any(|running| running.rank.is_final())
    }

    pub(super) fn waiting_finals(&self, model: usize) -> impl Iterator<Item = &Queued<T>> {
        let may_start = self.streams > 0 && !self.holds_live_work();
        may_start.then(|| self.queued_on(model)).into_iter().flatten().filter(|queued| queued.rank.is_final())
    }
}
