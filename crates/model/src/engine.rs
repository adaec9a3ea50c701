//! The interface of an inference back end.

use std::sync::Arc;

use crate::{FeatureExtractor, Hypothesis, SpeechModel, Window, WindowId};

/// Runs one model, synchronously and on the thread that loaded it.
pub trait Engine {
    fn info(&self) -> &EngineInfo;

    /// Takes in a micro-batch, whole or not at all. At most `EngineInfo::rows` windows run at once.
    fn start(&mut self, batch: &[(WindowId, Arc<Window>)]) -> Result<(), Fault>;

    /// Advances running windows a little and returns those that finished.
    fn step(&mut self, scope: StepScope) -> Vec<Finished>;

    fn cancel(&mut self, id: WindowId);
}

pub type Finished = (WindowId, Result<Hypothesis, Fault>);

/// Which running windows a step advances.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum StepScope {
    All,
    /// Windows that are not `Window::background`.
    Foreground,
}

impl StepScope {
    pub fn includes(self, window: &Window) -> bool {
        self == Self::All || !window.background
    }
}

/// What the scheduler, the sessions and the log need to know of an engine.
#[derive(Clone)]
pub struct EngineInfo {
    /// For logs and status. Behaviour depends on `Capabilities`.
    pub name: &'static str,
    pub device: String,
    pub model: Arc<dyn SpeechModel>,
    /// The most windows in a micro-batch.
    pub batch_size: usize,
    /// The most windows that run at once.
    pub rows: usize,
    /// Set if windows should come with their `spectrogram`, because the device would otherwise wait for it.
    pub mel: Option<Arc<dyn FeatureExtractor>>,
    /// Bytes that running windows may take together.
    pub memory_budget: usize,
    pub bytes_per_window: usize,
    pub bytes_per_position: usize,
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
    pub fn not_a_number() -> Self {
        Self::Failed("the model's output for this audio is not a number".into())
    }
}
