//! What a model family offers to the code that loads, checks and times engines.

use std::sync::Arc;

use anyhow::Result;
use whisperq_model::{Engine, Fault, FeatureExtractor};

use super::settings::Settings;
use crate::ggml::Device;
use crate::ops::TensorFile;
use crate::ops::cpu::kernels::{InstructionSet, Kernels};

/// The error says why the batched engine cannot be trusted on the GPU.
pub type Verdict = Result<(), String>;

pub type EngineLoader = Box<dyn FnOnce(&Device, &Settings) -> Result<Box<dyn Engine>>>;

/// A converted model.
pub trait PreparedModel: Send + Sync {
    fn name(&self) -> &str;

    fn file(&self) -> &TensorFile;

    /// The size of the weights in the tuned kernels' 8 bits. `None` if the model's shape rules those kernels out.
    fn quantised_bytes(&self) -> Option<usize>;

    fn load(self: Arc<Self>, device: Device, settings: &Settings) -> Result<Box<dyn BatchedEngine>>;

    /// Runs `speech` on the settings' device and on the CPU. The outer error is a failure to compare them.
    fn compare_with_cpu(self: Arc<Self>, speech: &[f32], settings: &Settings) -> Result<Verdict>;

    /// `None` if whisper.cpp cannot run the model.
    fn whisper_cpp(self: Arc<Self>) -> Option<EngineLoader> {
        None
    }

    #[cfg(feature = "fake")]
    fn load_fake(self: Arc<Self>, _: &Settings) -> Option<Box<dyn Engine>> {
        None
    }

    /// The tuned kernels that run the model, if the setting, the processor and its shape allow any.
    fn tuned(&self, needs_ggml: bool, kernels: Kernels) -> Option<InstructionSet> {
        InstructionSet::choose(kernels).filter(|_| !needs_ggml && self.quantised_bytes().is_some())
    }

    /// The size of the weights once they are loaded. ggml holds them as the file does.
    fn weight_bytes(&self, needs_ggml: bool, kernels: Kernels) -> usize {
        self.tuned(needs_ggml, kernels).and(self.quantised_bytes()).unwrap_or(self.file().bytes())
    }
}

/// A family's own engine, over `ops`.
pub trait BatchedEngine: Engine {
    fn mel(&self) -> &dyn FeatureExtractor;

    /// Runs the largest batch on an idle engine. CUDA aborts when its own scratch memory runs out, and that is
    /// better found before any request depends on this worker.
    fn warm_up(&mut self) -> Result<(), Fault>;

    /// The operations in the graph of the last decoder step.
    fn step_operations(&self) -> usize;

    /// Whether `Engine::step` runs all the decoder steps of a window.
    fn decodes_in_one_step(&self) -> bool {
        false
    }
}

/// The sizes of a released model, to check and time a device without downloading it.
pub struct Shape {
    pub name: &'static str,
    /// Makes a model of random weights with at most this many layers.
    pub generate: fn(usize) -> Result<Arc<dyn PreparedModel>>,
}
