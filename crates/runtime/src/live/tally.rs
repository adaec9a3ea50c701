//! Counts a stream's audio and its end in the metrics.

use whisperq_protocol::live::{Format, Open};
use whisperq_protocol::{Error, ErrorCode};

use crate::telemetry::{METRICS, label};

/// One that is dropped before `end` counts as cancelled.
pub struct Tally {
    format: Format,
    /// Offsets: where the stream began, and how far it is settled.
    first: u64,
    pub settled: u64,
    outcome: &'static str,
}

impl Tally {
    pub fn new(open: &Open) -> Self {
        Self {
            format: open.format,
            first: open.offset,
            settled: open.offset,
            outcome: ErrorCode::Cancelled.name(),
        }
    }

    /// Counts a stream that was not opened.
    pub fn refusal(error: &Error) {
        METRICS.live_ended.add(1, &label("outcome", error.code.name()));
    }

    /// Takes each event's offset.
    pub fn settle(&mut self, offset: u64) {
        METRICS.audio.add(self.seconds(offset.saturating_sub(self.settled)), &[]);
        self.settled = offset;
    }

    /// Returns the outcome's name, and the seconds of audio.
    pub fn end(mut self, error: Option<&Error>) -> (&'static str, f64) {
        self.outcome = error.map_or("ok", |error| error.code.name());
        (self.outcome, self.seconds(self.settled.saturating_sub(self.first)))
    }

    fn seconds(&self, bytes: u64) -> f64 {
        self.format.seconds(bytes) * self.format.channels as f64
    }
}

impl Drop for Tally {
    fn drop(&mut self) {
        METRICS.live_ended.add(1, &label("outcome", self.outcome));
    }
}
