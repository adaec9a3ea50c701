//! The state that the inference thread shares with those who give it work.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock, mpsc};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use tokio::sync::Notify;
use tokio::sync::mpsc::UnboundedSender;
use tracing::Span;
use whisperq_core::schedule::Scheduler;
use whisperq_model::{Engine, EngineInfo, Fault, Hypothesis, Window, WindowId};

use crate::telemetry::METRICS;

/// The reported throughput is that of this much time.
pub const THROUGHPUT_PERIOD: Duration = Duration::from_secs(60);

/// Runs on the inference thread, since an engine stays on the thread that loaded it.
pub type LoadEngines = Box<dyn FnOnce() -> anyhow::Result<Vec<Box<dyn Engine>>> + Send>;

pub struct Submission {
    pub id: WindowId,
    pub window: Arc<Window>,
    pub queued: Instant,
    pub request: Span,
    /// The span of the stage that the window is in.
    pub stage: Span,
    pub results: UnboundedSender<Outcome>,
}

pub struct Outcome {
    /// The id that the window was submitted with.
    pub id: WindowId,
    pub result: Result<Hypothesis, Fault>,
    pub entered: Entered,
    /// The window's part of the engine's time.
    pub took: Duration,
}

/// When a window entered the engine, and in a batch of how many.
#[derive(Clone, Copy)]
pub struct Entered {
    pub at: Instant,
    pub batch_size: usize,
}

/// Each list has an entry for each model.
#[derive(Clone, Default)]
pub struct Models {
    pub engines: Vec<EngineInfo>,
    /// What a unit of a model's own cost is to the scheduler.
    pub cost_scales: Vec<f64>,
}

pub struct Shared {
    pub first_models: Models,
    /// The first models and those that `Runner::adder` brought.
    pub all_models: OnceLock<Models>,
    /// The seconds for one of the scheduler's units in the trial at start-up.
    pub trial_pace: f64,
    pub queue_bytes: usize,
    pub state: Mutex<State>,
    pub changed: Condvar,
    pub depth_changed: Notify,
}

pub struct State {
    pub scheduler: Scheduler<Submission>,
    /// When the engine began the call that it is in.
    pub busy_since: Option<Instant>,
    pub stopping: bool,
    /// Models to load before the next step, and who waits for them.
    pub addition: Option<(LoadEngines, mpsc::Sender<anyhow::Result<()>>)>,
    /// When recent windows finished, and their seconds of audio.
    pub finished: VecDeque<(Instant, f64)>,
}

impl Shared {
    pub fn cost(&self, template: &Window, samples: usize) -> usize {
        let Models { engines, cost_scales } = self.models();
        let own = engines[template.model].model.cost(samples, template.language());
        (own as f64 * cost_scales[template.model]) as usize
    }

    pub fn models(&self) -> &Models {
        self.all_models.get().unwrap_or(&self.first_models)
    }

    pub fn add_to_depth(&self, admitted: i64) {
        METRICS.queue_depth.add(admitted, &[]);
        self.depth_changed.notify_one();
    }

    pub fn update(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.state.lock());
        self.changed.notify_one();
    }
}
