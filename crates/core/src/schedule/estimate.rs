//! Running estimates of the engine's speed.

use std::time::Duration;

/// Engine time for each unit of cost, over about the last 64 windows.
pub(super) struct Pace {
    seconds: f64,
    cost: f64,
    /// Time that went into windows that have not finished yet.
    unsettled: f64,
}

impl Pace {
    pub fn new(took: Duration, cost: usize) -> Self {
        Self { seconds: took.as_secs_f64(), cost: cost.max(1) as f64, unsettled: 0.0 }
    }

    pub fn spent(&mut self, busy: Duration) {
        self.unsettled += busy.as_secs_f64();
    }

    /// A window takes the share of the unsettled time that it has of the cost in the engine.
    pub fn completed(&mut self, cost: usize, still_running: usize) -> Duration {
        const KEPT: f64 = 63.0 / 64.0;
        let share = self.unsettled * cost as f64 / (cost + still_running).max(1) as f64;
        self.unsettled -= share;
        self.seconds = self.seconds * KEPT + share;
        self.cost = self.cost * KEPT + cost as f64;
        Duration::from_secs_f64(share.max(0.0))
    }

    pub fn time(&self, cost: usize) -> Duration {
        Duration::from_secs_f64((self.seconds / self.cost * cost as f64).min(1e9))
    }
}

/// How long a window stays in one model's decoder.
#[derive(Default)]
pub(super) struct DecodeTime {
    /// All the time that has gone into steps.
    pub clock: Duration,
    latest_step: Duration,
    /// Over about the last 8 windows. A window's last step is left out,
    /// since nothing can come between the steps of an engine that needs only one.
    pub mean: Duration,
}

impl DecodeTime {
    pub fn spent(&mut self, step: Duration) {
        self.clock += step;
        self.latest_step = step;
    }

    pub fn completed(&mut self, started: Duration) {
        self.mean = (self.mean * 7 + self.clock.saturating_sub(started + self.latest_step)) / 8;
    }
}
