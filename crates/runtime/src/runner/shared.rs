//! The state that the inference thread shares with those who give it work.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock, mpsc};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use tokio::sync::Notify;
use tokio::sync::mpsc::UnboundedSender;
use tracing::Span;
use whisperq_core::schedule::Scheduler;
use whisperq_model::{Engine, EngineInfo, Fault, Hypothesis, Piece, VoiceEngine, Window, WindowId};
use whisperq_protocol::Error;

use crate::telemetry::METRICS;

/// The reported throughput is that of this much time.
pub const THROUGHPUT_PERIOD: Duration = Duration::from_secs(60);

/// Runs on the inference thread, since an engine stays on the thread that loaded it.
pub type LoadEngines = Box<dyn FnOnce() -> anyhow::Result<Vec<Box<dyn Engine>>> + Send>;

pub type LoadVoices = Box<dyn FnOnce() -> anyhow::Result<Box<dyn VoiceEngine>> + Send>;

/// The scheduler's index of the speaker models, which have it whether they are loaded or not. The speech models follow.
pub const VOICES: usize = 0;
pub const FIRST_SPEECH_MODEL: usize = 1;

/// What is loaded while the thread runs.
pub enum Addition {
    Engines(LoadEngines),
    Voices(LoadVoices),
}

pub struct Submission {
    pub id: WindowId,
    pub job: Job,
    pub queued: Instant,
    pub request: Span,
    /// The span of the stage that the job is in.
    pub stage: Span,
}

pub enum Job {
    Transcribe { window: Arc<Window>, results: UnboundedSender<Outcome> },
    FindVoices { samples: Arc<[f32]>, results: UnboundedSender<Outcome<Vec<Piece>>> },
}

impl Job {
    pub fn seconds(&self) -> f64 {
        match self {
            Self::Transcribe { window, .. } => window.seconds(),
            Self::FindVoices { samples, .. } => whisperq_protocol::seconds(samples.len()),
        }
    }
}

pub struct Outcome<T = Hypothesis> {
    /// The id that the window was submitted with.
    pub id: WindowId,
    pub result: Result<T, Fault>,
    pub entered: Entered,
    /// The window's part of the engine's time.
    pub took: Duration,
}

impl<T> Outcome<T> {
    pub fn into_result(self) -> Result<T, Error> {
        self.result.map_err(|fault| Error::internal(fault.to_string()))
    }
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
    /// What a sample is to the scheduler, once the speaker models are loaded.
    pub voices_scale: OnceLock<f64>,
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
    pub additions: Vec<(Addition, mpsc::Sender<anyhow::Result<()>>)>,
    /// When recent windows finished, and their seconds of audio.
    pub finished: VecDeque<(Instant, f64)>,
}

impl Shared {
    pub fn cost(&self, template: &Window, samples: usize) -> usize {
        let Models { engines, cost_scales } = self.models();
        let own = engines[template.model].model.cost(samples, template.language());
        (own as f64 * cost_scales[template.model]) as usize
    }

    pub fn voices_cost(&self, samples: usize) -> usize {
        (samples as f64 * self.voices_scale.get().unwrap_or(&0.0)) as usize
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
