//! NVIDIA's Parakeet TDT: a FastConformer encoder and a token-and-duration transducer.
//!
//! `model` is the converted file and `network` the encoder. The arithmetic is done by tuned kernels in `cpu`, or by
//! stock ggml operations in `graph`. `excerpt` and `features` make the input, `transducer` steps the `search` of all
//! encoded windows together, and `hypothesis` reads the result.

mod cpu;
mod engine;
mod excerpt;
mod features;
mod graph;
mod hypothesis;
mod letters;
mod model;
mod network;
mod probe;
mod search;
#[cfg(test)]
mod tests;
mod transducer;

use std::sync::Arc;

use anyhow::Result;

use crate::common::{BatchedEngine, PreparedModel, Settings, Shape, Verdict};
use crate::ggml::Device;
use crate::ops::TensorFile;
pub use model::Model;

pub const SHAPES: &[Shape] =
    &[Shape { name: "parakeet", generate: |layers| Ok(Arc::new(Model::generated(layers)?)) }];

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
        Ok(Box::new(engine::Parakeet::load(self, device, settings)?))
    }

    fn compare_with_cpu(self: Arc<Self>, speech: &[f32], settings: &Settings) -> Result<Verdict> {
        probe::compare_with_cpu(self, speech, settings)
    }
}
