//! Many windows in one forward pass. Batches are encoded together and then join the running
//! decode, from which a finished row leaves at once.
//!
//! `features` turns samples into the encoder's input, `forward` is the model, `rules` chooses
//! tokens and `row` follows one window through detection, decoding and retries, and `align` times its
//! tokens. The arithmetic is done by a `Backend`: tuned kernels in `cpu`, or stock ggml operations in `graph`.

mod align;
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

use std::collections::VecDeque;
use std::sync::Arc;

use anyhow::{Result, bail};
use rayon::ThreadPool;
use rayon::prelude::*;

use super::{About, Engine, Fault, Heard, Turn, WINDOW_SAMPLES, Window, WindowId, memory};
use crate::ggml::Device;
use crate::model::{Model, POSITIONS, Token};
use crate::protocol::seconds;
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

    /// Does the next part of `encode` for one window, and returns whether that was the last.
    fn encode_part(&mut self, window: &(Slot, Features)) -> Result<bool, Fault> {
        self.encode(std::slice::from_ref(window)).map(|()| true)
    }

    /// Returns, for each feed, the scores for the token after its last.
    fn decode(&mut self, feeds: &[Feed]) -> Result<Vec<Scores>, Fault>;

    /// Returns each alignment head's attention scores: a row of the first `positions` for each token.
    fn watch(&mut self, feed: Feed, positions: usize) -> Result<Vec<Vec<f32>>, Fault>;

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
    /// A CPU takes several times as long over a full window as over a whole short request, so it
    /// encodes bulk windows a part in each step.
    defers: bool,
    deferred: VecDeque<(Slot, Option<Features>)>,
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
        let defers = !device.is_gpu();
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
        let mel = Mel::new(&model.file.mel_filters);
        Ok(Self { about, mel, model, pool, backend, slots, defers, deferred: VecDeque::new() })
    }

    /// Times the tokens that another engine heard. No window may be running.
    pub fn align_only(&mut self, window: &Window, heard: &mut Heard) -> Result<(), Fault> {
        if heard.segments.is_empty() {
            return Ok(());
        }
        let aligned =
            self.encode(&[(0, window)], self.about.folds).and_then(|()| self.align(0, window, heard));
        self.backend.release(0);
        aligned
    }

    fn align(&mut self, slot: Slot, window: &Window, heard: &mut Heard) -> Result<(), Fault> {
        const STEP: usize = WINDOW_SAMPLES / POSITIONS;
        let special = &self.model.vocab.special;
        let mut tokens = vec![special.start];
        tokens.extend(row::instruction(heard.language, window.task, special));
        // A token is looked for while the one before it is read.
        let first = tokens.len();
        tokens.push(special.no_timestamps);
        tokens.extend(heard.tokens().map(|spoken| spoken.token));
        tokens.truncate(self.model.dims().context);

        let samples = heard.resume_at.unwrap_or(window.samples.len());
        let positions = samples.div_ceil(STEP).max(1);
        let feed = Feed { slot, position: 0, tokens: &tokens, opening: false, sampling: false };
        let heads = self.backend.watch(feed, positions)?;
        let onsets = self.pool.install(|| align::onsets(heads, positions, first));
        let time = |index: usize| seconds(onsets.get(index).map_or(samples, |onset| onset * STEP));
        for (index, spoken) in heard.segments.iter_mut().flat_map(|segment| &mut segment.tokens).enumerate() {
            spoken.time = Some(time(index)..time(index + 1));
        }
        Ok(())
    }

    /// `Err` has the window that failed.
    fn encode_deferred(&mut self) -> Result<(), (WindowId, Fault)> {
        let Some((slot, features)) = self.deferred.pop_front() else { return Ok(()) };
        let Some((id, row)) = &self.slots[slot] else { return Ok(()) };
        let (id, mel, samples, fold) = (*id, &self.mel, &row.window.samples, self.about.folds);
        let window =
            (slot, features.unwrap_or_else(|| self.pool.install(|| Features::new(mel, samples, fold))));
        match self.backend.encode_part(&window) {
            Ok(true) => {}
            Ok(false) => self.deferred.push_front((slot, Some(window.1))),
            Err(fault) => {
                self.vacate(slot);
                return Err((id, fault));
            }
        }
        Ok(())
    }

    fn encode(&mut self, windows: &[(Slot, &Window)], fold: bool) -> Result<(), Fault> {
        let mel = &self.mel;
        let prepare = |(slot, window): &(Slot, &Window)| (*slot, Features::new(mel, &window.samples, fold));
        let features: Vec<_> = self.pool.install(|| windows.par_iter().map(prepare).collect());
        self.backend.encode(&features)
    }

    fn vacate(&mut self, slot: Slot) {
        self.slots[slot] = None;
        self.deferred.retain(|(deferred, _)| *deferred != slot);
        self.backend.release(slot);
    }

    fn advance(&mut self, slot: Slot, fed: usize, scores: &Scores) -> Option<Result<Heard, Fault>> {
        let (_, row) = self.slots[slot].as_mut()?;
        let window = row.window.clone();
        match row.advance(fed, scores, &self.model.vocab) {
            Ok(Next::Continue) => None,
            Ok(Next::Unfold) => self.encode(&[(slot, &window)], false).err().map(Err),
            Ok(Next::Done(mut heard)) if window.align && !heard.segments.is_empty() => {
                Some(self.align(slot, &window, &mut heard).map(|()| heard))
            }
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
        let (later, now): (Vec<_>, Vec<_>) =
            placed.iter().partition(|(_, window)| window.bulk && self.defers);
        if let Err(fault) = self.encode(&now, self.about.folds) {
            now.iter().for_each(|(slot, _)| self.backend.release(*slot));
            return Err(fault);
        }
        self.deferred.extend(later.into_iter().map(|(slot, _)| (slot, None)));
        for ((slot, _), (id, window)) in placed.iter().zip(batch) {
            let folded = self.about.positions(window.samples.len()) < POSITIONS;
            self.slots[*slot] = Some((*id, Row::new(window.clone(), folded, &self.model)));
        }
        Ok(())
    }

    fn step(&mut self, turn: Turn) -> Vec<(WindowId, Result<Heard, Fault>)> {
        if turn == Turn::All && !self.deferred.is_empty() {
            return Vec::from_iter(self.encode_deferred().err().map(|(id, fault)| (id, Err(fault))));
        }
        let shortest_run = self.backend.shortest_run();
        let running = self.slots.iter().enumerate().filter_map(|(slot, row)| Some((slot, row.as_ref()?)));
        let running = running.filter(|(_, (_, row))| turn.includes(&row.window));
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
