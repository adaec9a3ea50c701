//! Parakeet as graphs of stock ggml operations: on GPUs, and on CPUs without tuned kernels.
//!
//! Only spectrograms and row numbers go to the device, and only each step's choices come back.

mod net;
mod pass;
mod step;

use std::sync::Arc;

use rayon::ThreadPool;
use whisperq_model::{EngineInfo, Fault, Spectrogram};

use super::model::Model;
use super::model::frames::MAX_FRAMES;
use super::network::{Backend, Encoded, Feed, Scores, Slot, encoded_frames};
use crate::ggml::{Device, Workspace};
use crate::ops::graph::passes;
use net::Net;
use step::Stepper;

/// A pass of this size fills the largest GPU, and is within the 32 bits that CUDA's kernels index with.
const MAX_PASS_FRAMES: usize = 12 * MAX_FRAMES;
/// Padding of up to this many frames costs less than another pass.
const CHEAP_PADDING: usize = 256;
/// The paths of this many windows are within the rows that CUDA's kernels take.
const MAX_SLOTS: usize = 1024;

pub struct Graphs {
    net: Net,
    /// The most frames in a pass of the encoder, unless it has one window.
    pass_frames: usize,
    workspace: Workspace,
    pub(super) stepper: Stepper,
}

impl Graphs {
    /// Lowers `info.rows` to what fits the memory budget.
    pub fn load(
        model: Arc<Model>,
        device: Device,
        pool: &ThreadPool,
        info: &mut EngineInfo,
    ) -> anyhow::Result<Self> {
        let bytes_per_frame = pass::bytes_per_frame(&model.config.encoder);
        let pass_frames = if device.pads() {
            MAX_PASS_FRAMES.min((info.memory_budget / 2).min(device.largest_buffer()) / bytes_per_frame)
        } else {
            0
        };
        info.memory_budget = info.memory_budget.saturating_sub(pass_frames.max(MAX_FRAMES) * bytes_per_frame);
        info.bytes_per_window += Net::bytes_per_slot(&model.config);
        info.rows = info.rows.min(info.memory_budget / info.bytes_per_window).clamp(1, MAX_SLOTS);
        let workspace = Workspace::new(&device);
        let stepper = Stepper::new(&device)?;
        // The start-up check has two windows.
        let net = Net::upload(model, device, pool, info.rows.max(2))?;
        Ok(Self { net, pass_frames, workspace, stepper })
    }
}

impl Backend for Graphs {
    fn encode(&mut self, windows: &[(Slot, Arc<Spectrogram>)]) -> Result<Vec<Encoded>, Fault> {
        if windows.iter().any(|(slot, _)| *slot >= self.net.slots) {
            return Err(Fault::OutOfMemory);
        }
        let lengths: Vec<usize> = windows.iter().map(|(_, window)| encoded_frames(window)).collect();
        let unchecked = |((slot, _), frames): (&(Slot, _), &usize)| Encoded {
            slot: *slot,
            frames: *frames,
            is_finite: false,
        };
        let mut encoded: Vec<Encoded> = windows.iter().zip(&lengths).map(unchecked).collect();
        for indices in passes(&lengths, pass::FRAME_TILE, self.pass_frames, CHEAP_PADDING) {
            let pass: Vec<_> = indices.iter().map(|index| &windows[*index]).collect();
            let sums = pass::run(&self.net, &pass, &mut self.workspace)?;
            indices.into_iter().zip(sums).for_each(|(index, sum)| encoded[index].is_finite = sum.is_finite());
        }
        Ok(encoded)
    }

    fn frames(&self, Encoded { slot, frames, .. }: Encoded) -> Vec<f32> {
        self.net.frames.read(slot * MAX_FRAMES..slot * MAX_FRAMES + frames)
    }

    fn begin_decode(&mut self) {
        self.stepper.fits_next = true;
    }

    fn step(&mut self, feeds: &[Feed]) -> Result<Vec<Scores>, Fault> {
        Ok(self.stepper.run(&self.net, feeds)?)
    }

    fn pass_frames(&self) -> usize {
        self.pass_frames
    }

    fn step_operations(&self) -> usize {
        self.stepper.program().map_or(0, |program| program.operations())
    }
}
