//! Many windows in one forward pass. Batches are encoded together and then join the running
//! decode, from which a finished row leaves at once.
//!
//! `features` turns samples into the encoder's input, `forward` is the model, `rules` chooses
//! tokens and `row` follows one window through detection, decoding and retries. The arithmetic is
//! done by a `Backend`: tuned kernels in `cpu`, or stock ggml operations in `graph`.

#[cfg(target_arch = "x86_64")]
mod cpu;
mod features;
mod forward;
mod graph;
mod mel;
mod row;
mod rules;
mod segments;
#[cfg(test)]
mod tests;
mod weights;

use std::sync::Arc;

use anyhow::{Result, bail};
use rayon::ThreadPool;
use rayon::prelude::*;

use super::{About, Engine, Fault, Heard, Window, WindowId, memory};
use crate::ggml::Device;
use crate::model::{Model, POSITIONS, Token};
use crate::settings::{Kernels, Settings};
use features::Features;
pub use features::positions;
use mel::Mel;
use row::{Next, Row};

/// A row's place in a backend's caches.
type Slot = usize;

trait Backend {
    /// Encodes windows and keeps what the decoder needs of each in its slot.
    fn encode(&mut self, windows: &[(Slot, Features)]) -> Result<(), Fault>;

    /// Returns, for each feed, the scores for the token after its last.
    fn decode(&mut self, feeds: &[Feed]) -> Result<Vec<Scores>, Fault>;

    fn release(&mut self, slot: Slot);

    /// Runs of fewer tokens than this are cheaper fed one a step.
    fn shortest_run(&self) -> usize;
}

struct Feed<'a> {
    slot: Slot,
    /// Where `tokens` go. Whatever the slot holds from there on is forgotten.
    position: usize,
    tokens: &'a [Token],
    /// The next token opens the transcript, so a blank is suppressed too.
    opening: bool,
    /// Sampling needs every text token's logit.
    sampling: bool,
}

/// A step's logits, cut down on the device to what the rules need. Suppressed tokens are left out.
#[derive(Debug)]
struct Scores {
    best_text: Token,
    best_text_logit: f32,
    /// The log of the summed exponentials of all text logits.
    text_total: f32,
    /// The logits from the end token on: controls, languages and times.
    special: Vec<f32>,
    /// Empty unless sampling.
    text: Vec<f32>,
}

pub struct Batched {
    about: About,
    model: Arc<Model>,
    mel: Mel,
    pool: Arc<ThreadPool>,
    backend: Box<dyn Backend>,
    slots: Vec<Option<(WindowId, Row)>>,
}

impl Batched {
    pub fn load(model: Arc<Model>, device: Device, settings: &Settings) -> Result<Self> {
        let threads = rayon::ThreadPoolBuilder::new().num_threads(settings.engine.threads);
        let pool = Arc::new(threads.thread_name(|index| format!("kernels-{index}")).build()?);
        let dims = model.dims();
        // The widths of tiny, base and small; docs/performance.md has the measurements.
        let measured = matches!((dims.width, dims.encoder_layers), (384, 4) | (512, 6) | (768, 12));
        let mut about = About {
            name: "batched",
            device: device.description(),
            rows: settings.batch.rows(),
            folds: settings.engine.fold_padding.unwrap_or(measured),
            memory_budget: memory::budget(&device, &model, settings.batch.memory)?,
            bytes_per_window: 0,
            bytes_per_position: 0,
        };
        let kernels = if device.is_gpu() { Kernels::Ggml } else { settings.engine.kernels };
        #[cfg(target_arch = "x86_64")]
        let tuned = cpu::load(&model, kernels, &pool, &mut about);
        #[cfg(not(target_arch = "x86_64"))]
        let tuned = None;
        let backend: Box<dyn Backend> = match (tuned, kernels) {
            (Some(backend), _) => backend,
            (None, Kernels::Auto | Kernels::Ggml) => {
                Box::new(graph::Graphs::load(model.clone(), device, &mut about)?)
            }
            (None, _) => bail!(
                "engine.kernels asks for {kernels:?}, which this processor or this model's shape does not allow"
            ),
        };
        model.file.release_pages();
        let slots = (0..about.rows).map(|_| None).collect();
        Ok(Self { about, mel: Mel::new(&model.file.mel_filters), model, pool, backend, slots })
    }

    fn encode(&mut self, windows: &[(Slot, &Window)], fold: bool) -> Result<(), Fault> {
        let mel = &self.mel;
        let prepare = |(slot, window): &(Slot, &Window)| (*slot, Features::new(mel, &window.samples, fold));
        let features: Vec<_> = self.pool.install(|| windows.par_iter().map(prepare).collect());
        self.backend.encode(&features)
    }

    fn vacate(&mut self, slot: Slot) {
        self.slots[slot] = None;
        self.backend.release(slot);
    }

    fn advance(&mut self, slot: Slot, fed: usize, scores: &Scores) -> Option<Result<Heard, Fault>> {
        let (_, row) = self.slots[slot].as_mut()?;
        match row.advance(fed, scores, &self.model.vocab) {
            Ok(Next::Continue) => None,
            Ok(Next::Unfold(window)) => self.encode(&[(slot, &window)], false).err().map(Err),
            Ok(Next::Done(heard)) => Some(Ok(heard)),
            Err(fault) => Some(Err(fault)),
        }
    }
}

impl Engine for Batched {
    fn about(&self) -> &About {
        &self.about
    }

    fn start(&mut self, batch: &[(WindowId, Arc<Window>)]) -> Result<(), Fault> {
        let free = (0..self.slots.len()).filter(|slot| self.slots[*slot].is_none());
        let placed: Vec<(Slot, &Window)> =
            free.zip(batch).map(|(slot, (_, window))| (slot, &**window)).collect();
        if placed.len() < batch.len() {
            return Err(Fault::OutOfMemory);
        }
        if let Err(fault) = self.encode(&placed, self.about.folds) {
            placed.iter().for_each(|(slot, _)| self.backend.release(*slot));
            return Err(fault);
        }
        for ((slot, _), (id, window)) in placed.iter().zip(batch) {
            let folded = self.about.positions(window.samples.len()) < POSITIONS;
            self.slots[*slot] = Some((*id, Row::new(window.clone(), folded, &self.model)));
        }
        Ok(())
    }

    fn step(&mut self) -> Vec<(WindowId, Result<Heard, Fault>)> {
        let shortest_run = self.backend.shortest_run();
        let running = self.slots.iter().enumerate().filter_map(|(slot, row)| Some((slot, row.as_ref()?)));
        let (ids, feeds): (Vec<WindowId>, Vec<Feed>) =
            running.map(|(slot, (id, row))| (*id, row.feed(slot, shortest_run))).unzip();
        if feeds.is_empty() {
            return Vec::new();
        }
        let scores = self.backend.decode(&feeds);
        let fed: Vec<(Slot, usize)> = feeds.iter().map(|feed| (feed.slot, feed.tokens.len())).collect();
        let mut finished = Vec::new();
        for (index, (slot, count)) in fed.into_iter().enumerate() {
            let outcome = match &scores {
                Ok(scores) => self.advance(slot, count, &scores[index]),
                Err(fault) => Some(Err(fault.clone())),
            };
            if let Some(outcome) = outcome {
                self.vacate(slot);
                finished.push((ids[index], outcome));
            }
        }
        finished
    }

    fn cancel(&mut self, id: WindowId) {
        if let Some(slot) = self.slots.iter().position(|row| row.as_ref().is_some_and(|row| row.0 == id)) {
            self.vacate(slot);
        }
    }
}
