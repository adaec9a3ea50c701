//! OpenAI's Whisper, with two engines: `engine` runs many windows in one forward pass, and `whispercpp` runs one.
//!
//! `model` is the converted file and `network` the forward pass. The arithmetic is done by tuned kernels in `cpu`,
//! or by stock ggml operations in `graph`. `row` follows one window through detection, decoding and fallbacks,
//! `rules` chooses its tokens, and `align` times them.

mod align;
mod capabilities;
mod cpu;
mod engine;
#[cfg(feature = "fake")]
mod fake;
mod graph;
mod model;
mod network;
mod probe;
mod row;
mod rules;
mod segments;
#[cfg(test)]
mod tests;
mod whispercpp;

use std::sync::Arc;

use anyhow::Result;

use crate::common::{BatchedEngine, EngineLoader, PreparedModel, Settings, Shape, Verdict};
use crate::ggml::Device;
use crate::ops::TensorFile;
use model::Dims;
pub use model::Model;

pub const SHAPES: &[Shape] = &[
    Shape { name: "turbo", generate: |layers| Ok(Arc::new(Model::generated(Dims::TURBO, layers)?)) },
    Shape { name: "large-v3", generate: |layers| Ok(Arc::new(Model::generated(Dims::LARGE_V3, layers)?)) },
];

impl PreparedModel for Model {
    fn name(&self) -> &str {
        &self.name
    }

    fn file(&self) -> &TensorFile {
        &self.file
    }

    fn quantised_bytes(&self) -> Option<usize> {
        cpu::weight_bytes(self)
    }

    fn load(self: Arc<Self>, device: Device, settings: &Settings) -> Result<Box<dyn BatchedEngine>> {
        Ok(Box::new(engine::Batched::load(self, device, settings)?))
    }

    fn compare_with_cpu(self: Arc<Self>, speech: &[f32], settings: &Settings) -> Result<Verdict> {
        probe::compare_with_cpu(self, speech, settings)
    }

    fn whisper_cpp(self: Arc<Self>) -> Option<EngineLoader> {
        Some(Box::new(|device, settings| Ok(Box::new(whispercpp::WhisperCpp::load(self, device, settings)?))))
    }

    #[cfg(feature = "fake")]
    fn load_fake(self: Arc<Self>, settings: &Settings) -> Option<Box<dyn whisperq_model::Engine>> {
        Some(Box::new(fake::Fake::from_environment(self, settings)?))
    }
}
