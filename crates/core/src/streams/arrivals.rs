//! When a stream's audio arrived, and what that says about its caller.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

/// Arrivals are noted no more often than this.
const STEP: Duration = Duration::from_millis(20);
const MAX_ARRIVALS: usize = 4096;
/// A final has no lag worth reporting if the audio is this many seconds further on than the clock explains.
const EARLY_S: f64 = 2.0;
/// Audio that comes this many times faster than it is spoken puts a caller ahead, by at most so many seconds. A caller
/// that has sent a backlog and then speaks live soon falls back.
const AHEAD_PACE: f64 = 1.5;
const AHEAD_CAP_S: f64 = 75.0;
/// The next frame or burst may be this many times as long as the last, and come this much later still.
const LONGER: f64 = 1.25;
const JITTER: Duration = Duration::from_millis(500);

pub struct Arrivals {
    /// When the latest message came.
    pub latest: Instant,
    /// How far the caller had run ahead of the clock at `latest`.
    pub ahead_s: f64,
    /// When a caller that is still speaking will have sent more. `None` before any audio, and once it has been acted on.
    pub due: Option<Instant>,
    /// The end of the audio so far.
    received_s: f64,
    /// How many seconds of audio had come by when.
    history: VecDeque<(f64, Instant)>,
}

impl Arrivals {
    /// A stream that resumes begins at `start_s`.
    pub fn new(now: Instant, start_s: f64) -> Self {
        Self { latest: now, ahead_s: 0.0, due: None, received_s: start_s, history: VecDeque::new() }
    }

    /// A message has come, after which the audio ends at `received_s`.
    pub fn record(&mut self, now: Instant, received_s: f64) {
        let still_ahead = (self.ahead_s - AHEAD_PACE * (now - self.latest).as_secs_f64()).max(0.0);
        self.ahead_s = AHEAD_CAP_S.min(still_ahead + received_s - self.received_s);
        if received_s > self.received_s {
            // Audio that comes at once, in one frame or in many, puts its caller ahead by its length.
            self.due = Some(now + Duration::from_secs_f64(LONGER * self.ahead_s) + JITTER);
        }
        self.latest = now;
        self.received_s = received_s;
        match self.history.back_mut() {
            Some((seconds, at)) if now - *at < STEP || *seconds == received_s => *seconds = received_s,
            _ => self.history.push_back((received_s, now)),
        }
        if self.history.len() > MAX_ARRIVALS {
            self.history.pop_front();
        }
    }

    /// Forgets the audio before `settled_s`, for which no final will come.
    pub fn settle(&mut self, settled_s: f64) {
        let stale = self.history.partition_point(|(seconds, _)| *seconds < settled_s);
        self.history.drain(..stale);
    }

    /// The time since the audio up to `end_s` came, if the caller is speaking live.
    pub fn lag(&self, now: Instant, end_s: f64) -> Option<Duration> {
        let (_, arrived) = self.history.iter().find(|(seconds, _)| *seconds >= end_s - 1e-3)?;
        let lag = now - *arrived;
        (self.received_s - end_s <= lag.as_secs_f64() + EARLY_S).then_some(lag)
    }
}
