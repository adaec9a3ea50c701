//! What has come from a stream's caller, and when. It is filled while the stream works, because the NATS client's
//! buffer has no limit in bytes.

use std::collections::VecDeque;
use std::pin::pin;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::StreamExt;
use tokio::sync::Notify;
use whisperq_core::session::live::{Intake, PIECE_S, Piece};
use whisperq_protocol::Error;
use whisperq_protocol::live::{Format, Frame};

/// Arrivals are noted no more often than this.
const ARRIVAL_STEP: Duration = Duration::from_millis(20);
const MOST_ARRIVALS: usize = 4096;
/// A caller whose audio is this many seconds further on than the clock explains is not speaking live.
const EARLY_S: f64 = 2.0;
/// Audio that comes this many times faster than it is spoken puts a caller ahead, by at most so many seconds. One that
/// has sent a backlog and then speaks live soon falls back.
const AHEAD_PACE: f64 = 1.5;
const MOST_AHEAD_S: f64 = 75.0;
/// The next frame or burst may be this many times as long as the last, and come this much later still.
const LONGER: f64 = 1.25;
const JITTER: Duration = Duration::from_millis(500);

pub struct Inbox {
    format: Format,
    received: Mutex<Received>,
    pub changed: Notify,
}

struct Received {
    intake: Intake,
    latest: Instant,
    /// As of `latest`.
    ahead_s: f64,
    /// When more audio should have come. `None` before any has, and once that time has been acted on.
    due: Option<Instant>,
    /// How many seconds of audio had come by when.
    arrivals: VecDeque<(f64, Instant)>,
}

impl Inbox {
    pub fn new(format: Format, intake: Intake) -> Self {
        let received =
            Received { intake, latest: Instant::now(), ahead_s: 0.0, due: None, arrivals: VecDeque::new() };
        Self { format, received: received.into(), changed: Notify::new() }
    }

    /// How far the caller has lately run ahead of the clock.
    pub fn ahead_s(&self) -> f64 {
        self.lock().ahead_s
    }

    /// When the latest message came.
    pub fn latest(&self) -> Instant {
        self.lock().latest
    }

    /// When a caller that is still speaking will have sent more.
    pub fn due(&self) -> Option<Instant> {
        self.lock().due
    }

    /// Ends the utterance of a caller that has stopped sending.
    pub fn commit_overdue(&self) -> Result<(), Error> {
        let mut received = self.lock();
        received.due = None;
        received.intake.add(Frame { commit: true, ..Frame::default() })
    }

    /// The offset of the audio's end, and what was wrong with the messages.
    pub fn summary(&self) -> (u64, Vec<String>) {
        let intake = &self.lock().intake;
        (intake.received(), intake.warnings.clone())
    }

    pub async fn fill(&self, messages: impl futures_util::Stream<Item = Bytes>) -> Error {
        let mut messages = pin!(messages);
        while let Some(body) = messages.next().await {
            if let Err(error) = Frame::read(&body).and_then(|frame| self.add(frame)) {
                return error;
            }
        }
        Error::internal("the worker's connection to NATS broke; resume")
    }

    pub fn add(&self, frame: Frame) -> Result<(), Error> {
        let (mut received, now) = (self.lock(), Instant::now());
        let before = self.format.seconds(received.intake.received());
        received.intake.add(frame)?;
        let seconds = self.format.seconds(received.intake.received());
        let left = (received.ahead_s - AHEAD_PACE * (now - received.latest).as_secs_f64()).max(0.0);
        (received.latest, received.ahead_s) = (now, MOST_AHEAD_S.min(left + seconds - before));
        if seconds > before {
            // Audio that comes at once, in one frame or in many, puts its caller ahead by its length.
            received.due = Some(now + Duration::from_secs_f64(LONGER * received.ahead_s) + JITTER);
        }
        match received.arrivals.back_mut() {
            Some((latest, at)) if now - *at < ARRIVAL_STEP || *latest == seconds => *latest = seconds,
            _ => received.arrivals.push_back((seconds, now)),
        }
        if received.arrivals.len() > MOST_ARRIVALS {
            received.arrivals.pop_front();
        }
        self.changed.notify_one();
        Ok(())
    }

    pub fn take(&self) -> Option<Piece> {
        self.lock().intake.take(self.format.bytes(PIECE_S.start), self.format.bytes(PIECE_S.end))
    }

    pub fn settle(&self, offset: u64) {
        let mut received = self.lock();
        received.intake.settled = offset;
        let stale = received.arrivals.partition_point(|(seconds, _)| *seconds < self.format.seconds(offset));
        received.arrivals.drain(..stale);
    }

    /// Of all the audio that has come.
    fn seconds(&self) -> f64 {
        self.format.seconds(self.lock().intake.received())
    }

    /// Since the audio up to `time` came, if the caller is speaking live.
    pub fn lag(&self, time: f64) -> Option<Duration> {
        let lag = self.lock().arrivals.iter().find(|(seconds, _)| *seconds >= time - 1e-3)?.1.elapsed();
        (self.seconds() - time <= lag.as_secs_f64() + EARLY_S).then_some(lag)
    }

    fn lock(&self) -> MutexGuard<'_, Received> {
        self.received.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
