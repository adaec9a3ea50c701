//! Parakeet as graphs of stock ggml operations: on GPUs, and on CPUs without tuned kernels.

mod net;
mod pass;

use std::sync::Arc;

use rayon::ThreadPool;
use whisperq_model::{EngineInfo, Fault, Spectrogram};

use super::model::Model;
use super::model::frames::MAX_FRAMES;
use super::network::weights::Product;
use super::network::{Backend, Encoded, encoded_frames};
use crate::ggml::{Device, Error, Workspace};
use crate::ops::Ops;
use crate::ops::graph::{FEW_ROWS, GgmlOps, passes};
use net::Net;

/// A pass of this size fills the largest GPU, and is within the 32 bits that CUDA's kernels index with.
const MAX_PASS_FRAMES: usize = 12 * MAX_FRAMES;
/// Padding of up to this many frames costs less than another pass.
const CHEAP_PADDING: usize = 256;

pub struct Graphs {
    net: Net,
    /// The most frames in a pass of the encoder, unless it has one window.
    pub(super) pass_frames: usize,
    workspace: Workspace,
}

impl Graphs {
    pub fn load(
        model: Arc<Model>,
        device: Device,
        pool: &ThreadPool,
        info: &mut EngineInfo,
    ) -> Result<Self, Error> {
        let bytes_per_frame = pass::bytes_per_frame(&model.config.encoder);
        let pass_frames = if device.is_gpu() {
            MAX_PASS_FRAMES.min((info.memory_budget / 2).min(device.largest_buffer()) / bytes_per_frame)
        } else {
            0
        };
        info.memory_budget = info.memory_budget.saturating_sub(pass_frames.max(MAX_FRAMES) * bytes_per_frame);
        let workspace = Workspace::new(&device);
        Ok(Self { net: Net::upload(model, &device, pool)?, pass_frames, workspace })
    }
}

impl Backend for Graphs {
    fn encode(&mut self, windows: &[Arc<Spectrogram>]) -> Result<Vec<Encoded>, Fault> {
        let lengths: Vec<usize> = windows.iter().map(|window| encoded_frames(window)).collect();
        let mut encoded = vec![Vec::new(); windows.len()];
        for indices in passes(&lengths, pass::FRAME_TILE, self.pass_frames, CHEAP_PADDING) {
            let pass: Vec<_> = indices.iter().map(|index| &*windows[*index]).collect();
            let frames = pass::run(&self.net, &pass, &mut self.workspace)?;
            indices.into_iter().zip(frames).for_each(|(index, frames)| encoded[index] = frames);
        }
        Ok(encoded)
    }

    fn multiply(&mut self, product: Product, rows: &[f32]) -> Result<Vec<f32>, Fault> {
        let net = &self.net;
        let [width, outputs] = product.sizes(&net.model.config);
        let count = rows.len() / width;
        // CUDA is far faster with many rows if they are even in number.
        let spare = usize::from(count > FEW_ROWS && count % 2 == 1);
        let (program, (input, output)) = self.workspace.build(16, |graph| {
            let (input, x) = graph.input(width, count + spare);
            (input, graph.output(GgmlOps { net, graph }.linear(&net.weights.transducer[product.index()], &x)))
        })?;
        program.write(input, [rows, &rows[..spare * width]]);
        Ok(program.run()?.read(output, 0..count * outputs))
    }

    fn pass_frames(&self) -> usize {
        self.pass_frames
    }
}
