//! What has come from a stream's caller, and when. The inbox is filled while the stream works, because a transport's
//! own buffer may have no limit in bytes.

use std::pin::pin;
use std::time::{Duration, Instant};

use futures_util::{Stream, StreamExt};
use parking_lot::Mutex;
use tokio::sync::Notify;
use whisperq_core::session::live::{Intake, PIECE_S, Piece};
use whisperq_core::streams::Arrivals;
use whisperq_protocol::Error;
use whisperq_protocol::live::{Format, Frame};

pub struct Inbox {
    format: Format,
    intake: Mutex<Intake>,
    pub arrivals: Mutex<Arrivals>,
    pub changed: Notify,
}

impl Inbox {
    pub fn new(format: Format, intake: Intake) -> Self {
        let arrivals = Arrivals::new(Instant::now(), format.seconds(intake.received()));
        Self { format, intake: intake.into(), arrivals: arrivals.into(), changed: Notify::new() }
    }

    /// Returns only with an error.
    pub async fn fill(&self, frames: impl Stream<Item = Result<Frame, Error>>) -> Error {
        let mut frames = pin!(frames);
        while let Some(frame) = frames.next().await {
            if let Err(error) = frame.and_then(|frame| self.add(frame)) {
                return error;
            }
        }
        // Frames may have been lost, which must not be taken for silence.
        Error::internal("the worker's connection to the caller broke; resume")
    }

    pub fn add(&self, frame: Frame) -> Result<(), Error> {
        let mut intake = self.intake.lock();
        intake.add(frame)?;
        self.arrivals.lock().record(Instant::now(), self.format.seconds(intake.received()));
        self.changed.notify_one();
        Ok(())
    }

    /// Ends the utterance of a caller that has stopped sending.
    pub fn commit_overdue(&self) -> Result<(), Error> {
        self.arrivals.lock().due = None;
        self.intake.lock().add(Frame { commit: true, ..Frame::default() })
    }

    pub fn take(&self) -> Option<Piece> {
        self.intake.lock().take(self.format.bytes(PIECE_S.start), self.format.bytes(PIECE_S.end))
    }

    pub fn settle(&self, offset: u64) {
        self.intake.lock().settled = offset;
        self.arrivals.lock().settle(self.format.seconds(offset));
    }

    /// The offset of the audio's end.
    pub fn received(&self) -> u64 {
        self.intake.lock().received()
    }

    /// What was wrong with the frames.
    pub fn warnings(&self) -> Vec<String> {
        self.intake.lock().warnings.clone()
    }

    pub fn ahead_s(&self) -> f64 {
        self.arrivals.lock().ahead_s
    }

    pub fn lag(&self, end_s: f64) -> Option<Duration> {
        self.arrivals.lock().lag(Instant::now(), end_s)
    }
}
