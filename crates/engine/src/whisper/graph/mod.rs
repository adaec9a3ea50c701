//! The forward pass as graphs of stock ggml operations: on GPUs, and on CPUs without tuned kernels.
//!
//! Windows are packed at the start of the caches, and lengths are rounded up and masked, so that one
//! step's graph serves for many and a GPU can replay it. Beside the mel spectrum, only row numbers go
//! to the device: embeddings and masks are looked up there.

mod cache;
mod decode;
mod encode;
mod net;
mod ops;
mod prefill;
mod step;
#[cfg(test)]
mod tests;
mod upload;

use std::sync::Arc;

use rayon::ThreadPool;
use whisperq_model::{EngineInfo, Fault};

use super::model::Model;
use super::network::features::Features;
use super::network::{Backend, Feed, HeadScores, Prefill, Scores, Slot};
use crate::ggml::{self, Device, Workspace};
use cache::Caches;
use net::{Net, Shape};
use step::Stepper;
use upload::Parameters;

pub struct Graphs {
    net: Net,
    /// The most positions in a pass of the encoder.
    pass_positions: usize,
    /// For graphs other than a step.
    workspace: Workspace,
    stepper: Stepper,
}

impl Graphs {
    /// Lowers `info.rows` to what fits the memory budget and the device.
    pub fn load(
        model: Arc<Model>,
        device: Device,
        pool: &ThreadPool,
        info: &mut EngineInfo,
    ) -> anyhow::Result<Self> {
        let dims = *model.dims();
        let pass_positions =
            if device.pads() { encode::pass_positions(&dims, info.memory_budget / 4) } else { 0 };
        info.memory_budget = info.memory_budget.saturating_sub(encode::pass_bytes(&dims, pass_positions));
        // A window's caches, and three copies of its logits.
        info.bytes_per_window = Caches::bytes_per_window(&dims) + 3 * dims.vocab * size_of::<f32>();
        let fitting = info.memory_budget / info.bytes_per_window;
        info.rows = info.rows.min(fitting).min(Caches::most_windows(&dims)).max(1);
        let parameters = Parameters::upload(&model, &device, pool, Caches::sequences_for(info.rows))?;
        let caches = loop {
            match Caches::new(&device, &dims, info.rows) {
                Err(ggml::Error::OutOfMemory) if info.rows > 1 => info.rows /= 2,
                result => break result?,
            }
        };
        let stepper = Stepper::new(&device)?;
        let workspace = Workspace::new(&device);
        let net = Net { model, device, parameters, caches };
        Ok(Self { net, pass_positions, workspace, stepper })
    }

    /// Moves windows into freed sequences, where that lets a step have fewer rows.
    fn pack(&mut self) -> Result<(), ggml::Error> {
        let moves = self.net.caches.moves_below(self.net.round_rows(self.net.caches.windows()));
        if !moves.is_empty() {
            self.net.caches.copy(&moves, &mut self.workspace)?;
            self.net.caches.record_moves(&moves);
        }
        Ok(())
    }

    fn step(&mut self, shape: Shape, feeds: &[Feed]) -> Result<Vec<Scores>, ggml::Error> {
        self.net.caches.clear_below(shape.rows);
        self.stepper.run(&self.net, shape, feeds)
    }
}

impl Backend for Graphs {
    fn encode(&mut self, windows: &[(Slot, Features)]) -> Result<(), Fault> {
        for (slot, features) in windows {
            self.net.caches.admit(*slot, &features.bias);
        }
        let lengths: Vec<usize> = windows.iter().map(|(_, features)| features.len()).collect();
        for pass in encode::passes(&lengths, self.pass_positions) {
            let pass: Vec<_> = pass.into_iter().map(|index| &windows[index]).collect();
            encode::run(&self.net, &pass, &mut self.workspace)?;
        }
        Ok(())
    }

    fn decode(&mut self, feeds: &[Feed]) -> Result<Vec<Scores>, Fault> {
        self.pack()?;
        let mut prompts = Vec::new();
        let mut last_tokens = Vec::with_capacity(feeds.len());
        for feed in feeds {
            let (earlier, last) = feed.tokens.split_at(feed.tokens.len() - 1);
            if !earlier.is_empty() {
                prompts.push(Prefill { feed: Feed { tokens: earlier, ..*feed }, positions: 0 });
            }
            last_tokens.push(Feed { tokens: last, position: feed.position + earlier.len(), ..*feed });
        }
        self.prefill(&prompts)?;

        let used = feeds.iter().map(|feed| self.net.caches.entry(feed.slot).sequence + 1).max().unwrap_or(1);
        let scores = self.step(self.net.shape(self.net.round_rows(used), &last_tokens), &last_tokens)?;
        for (feed, scores) in last_tokens.iter().zip(&scores) {
            self.net.caches.record_step(feed.slot, feed.position + 1, scores.special[0].is_finite());
        }
        Ok(scores)
    }

    /// A feed with no positions to score only fills its cache.
    fn prefill(&mut self, prefills: &[Prefill]) -> Result<Vec<HeadScores>, Fault> {
        let mut head_scores = Vec::with_capacity(prefills.len());
        for pass in prefill::passes(prefills) {
            head_scores.extend(prefill::run(&self.net, pass, &mut self.workspace)?);
        }
        Ok(head_scores)
    }

    fn release(&mut self, slot: Slot) {
        self.net.caches.release(slot);
    }

    fn shortest_run(&self) -> usize {
        8
    }

    fn warm_up(&mut self, full: &Features, rows: usize) -> Result<(), Fault> {
        let count = (self.pass_positions / cache::AUDIO_ROOM).clamp(1, rows);
        let windows: Vec<_> = (0..count).map(|slot| (slot, full.clone())).collect();
        let encoded = self.encode(&windows);
        (0..count).for_each(|slot| self.release(slot));
        // A batch that lacks memory will be halved.
        encoded
            .or_else(|fault| if fault == Fault::OutOfMemory && count > 1 { Ok(()) } else { Err(fault) })?;
        let caches = &self.net.caches;
        self.step(Shape { rows: caches.sequences(), text: caches.text_room, audio: cache::AUDIO_ROOM }, &[])?;
        Ok(())
    }

    fn fit_next_step(&mut self) {
        self.stepper.fit_next();
    }

    fn step_operations(&self) -> usize {
        self.stepper.program().map_or(0, ggml::Program::operations)
    }
}
