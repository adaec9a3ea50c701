//! Windows of audio in, hypotheses out.
//!
//! `window` and `hypothesis` are what goes in and comes out, `capabilities` is what a model says of
//! itself, and `fallback` is how an engine asks whether to decode again. None of them is Whisper's
//! alone. `batched` and `whispercpp` are Whisper's engines and `parakeet` is Parakeet's, over `model`, `ops`
//! and `ggml`.

#![doc(hidden)]

mod batched;
mod capabilities;
mod check;
mod environment;
#[cfg(feature = "fake")]
mod fake;
mod fallback;
mod ggml;
pub mod https;
mod hypothesis;
mod load;
mod memory;
mod model;
mod ops;
mod parakeet;
mod settings;
mod spectrogram;
mod timing;
mod whisper;
mod whispercpp;
mod window;

use std::sync::Arc;

pub use capabilities::{Capabilities, SpeechModel, Translation};
pub use check::{report_free_memory, report_verdict};
pub use environment::{expanded, user_cache_dir, variable};
pub use fallback::{Fallback, FallbackPolicy};
pub use hypothesis::{DecodeStats, Hypothesis, Segment, Token};
pub use load::{Stage, load};
pub use model::{Dims, Freshness, Model, Prepared, TokenId, fetch_file, is_id};
pub use parakeet::Keywords;
pub use settings::{EngineKind, Kernels, Memory, ModelSettings, Settings};
pub use spectrogram::FeatureExtractor;
pub use timing::{Workload, time};
use whisper::WINDOW_SAMPLES;
pub use window::{Window, WindowId};

/// A synchronous back end. It stays on the thread that loaded it.
pub trait Engine {
    fn info(&self) -> &EngineInfo;

    /// Takes in a micro-batch, whole or not at all. At most `EngineInfo::rows` windows run at once.
    fn start(&mut self, batch: &[(WindowId, Arc<Window>)]) -> Result<(), Fault>;

    /// Advances running windows a little and returns those that finished.
    fn step(&mut self, turn: Turn) -> Vec<(WindowId, Result<Hypothesis, Fault>)>;

    fn cancel(&mut self, id: WindowId);
}

type Outcome = (WindowId, Result<Hypothesis, Fault>);

/// Which windows a step is for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Turn {
    All,
    /// Those that are not `Window::background`.
    Foreground,
}

impl Turn {
    fn includes(self, window: &Window) -> bool {
        self == Self::All || !window.background
    }
}

/// What the scheduler, the sessions and the log need to know of an engine.
#[derive(Clone)]
pub struct EngineInfo {
    pub name: &'static str,
    pub device: String,
    pub model: Arc<dyn SpeechModel>,
    /// The most windows in a micro-batch, and in the engine.
    pub batch_size: usize,
    pub rows: usize,
    /// If it is there, windows should come with their `spectrogram`: the device would wait for it.
    pub mel: Option<Arc<dyn FeatureExtractor>>,
    /// Bytes that running windows may take together.
    pub memory_budget: usize,
    bytes_per_window: usize,
    bytes_per_position: usize,
}

impl EngineInfo {
    /// What a running window of this cost takes of `memory_budget`.
    pub fn bytes(&self, cost: usize) -> usize {
        self.bytes_per_window + self.bytes_per_position * cost
    }
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Fault {
    #[error("the engine is out of memory")]
    OutOfMemory,
    #[error("{0}")]
    Failed(String),
}

impl Fault {
    fn not_a_number() -> Self {
        Self::Failed("the model's output for this audio is not a number".into())
    }
}

impl From<ggml::Error> for Fault {
    fn from(error: ggml::Error) -> Self {
        match error {
            ggml::Error::OutOfMemory => Self::OutOfMemory,
            other => Self::Failed(other.to_string()),
        }
    }
}
