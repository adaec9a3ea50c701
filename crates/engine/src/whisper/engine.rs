//! Many windows in one forward pass. Batches are encoded together and then join the running
//! decode, from which a finished row leaves at once.

use std::collections::VecDeque;
use std::sync::Arc;

use anyhow::Result;
use rayon::ThreadPool;
use rayon::prelude::*;
use whisperq_model::{
    Engine, EngineInfo, Fault, FeatureExtractor, Finished, Hypothesis, StepScope, Window, WindowId,
};

use super::align::{Aligner, Alignment};
use super::capabilities::Whisper;
use super::graph::Graphs;
use super::model::{Model, POSITIONS, WINDOW_SAMPLES};
use super::network::features::{Features, Folding, positions};
use super::network::mel::Mel;
use super::network::{Backend, Feed, Prefill, Slot};
use super::row::{Next, Row};
use crate::common::{BatchedEngine, Settings, Setup};
use crate::ggml::Device;
use crate::ops::cpu::Load;

/// Choosing tokens for fewer rows than this is not worth waking another thread for.
const ROWS_PER_TASK: usize = 16;

pub struct Batched {
    pub info: EngineInfo,
    pub model: Arc<Model>,
    pub mel: Arc<Mel>,
    pub folding: Folding,
    pool: Arc<ThreadPool>,
    pub backend: Box<dyn Backend>,
    pub slots: Vec<Option<(WindowId, Row)>>,
    pub is_gpu: bool,
    /// A CPU takes several times as long over a full window as over a whole short request, so it
    /// encodes background windows a part in each step.
    deferred: VecDeque<(Slot, Option<Features>)>,
    aligner: Aligner,
}

/// A row after a step.
struct Advanced {
    slot: Slot,
    window: Arc<Window>,
    next: Result<Next, Fault>,
}

impl Batched {
    pub fn load(model: Arc<Model>, device: Device, settings: &Settings) -> Result<Self> {
        let is_gpu = device.is_gpu();
        let mel = Arc::new(Mel::new(&model.header.mel_filters));
        let folding = Folding::new(settings.fold_padding, model.dims());
        let speech_model = Arc::new(Whisper::new(model.clone(), folding, true));
        let Setup { mut info, pool, tuned } =
            Setup::new(&*model, speech_model, mel.clone(), &device, settings)?;
        let backend = match tuned {
            Some(kernels) => kernels.dispatch(Load { model: &model, pool: &pool, info: &mut info }),
            None => Box::new(Graphs::load(model.clone(), device, &pool, &mut info)?),
        };
        model.file.release_pages();
        let slots = (0..info.rows).map(|_| None).collect();
        let aligner = Aligner::new(pool.clone());
        let deferred = VecDeque::new();
        Ok(Self { info, mel, folding, model, pool, backend, slots, is_gpu, deferred, aligner })
    }

    /// Times the tokens that another engine gave. No window may be running.
    pub fn align_only(&mut self, window: &Window, hypothesis: Hypothesis) -> Result<Hypothesis, Fault> {
        let alignment = Alignment::new(window, hypothesis, &self.model);
        let encoded = self.encode(&[(0, window)], self.folding);
        let head_scores = encoded.and_then(|()| self.backend.prefill(&[alignment.prefill(0)]));
        self.backend.release(0);
        let heads = head_scores?.remove(0);
        Ok(self.pool.install(|| alignment.finish(heads)))
    }

    /// Takes the spectrograms that came with the windows, and computes the others.
    fn features(&self, windows: &[&Window], folding: Folding) -> Vec<Features> {
        let prepared: Option<Vec<_>> = windows.iter().map(|window| window.spectrogram.clone()).collect();
        let mel = &self.mel;
        let compute = || windows.par_iter().map(|window| mel.spectrogram(&window.samples).into()).collect();
        let spectrograms = prepared.unwrap_or_else(|| self.pool.install(compute));
        let features = |(spectrogram, window): (_, &&Window)| {
            Features::new(spectrogram, folding.applies(window.language()))
        };
        spectrograms.into_iter().zip(windows).map(features).collect()
    }

    pub fn encode(&mut self, windows: &[(Slot, &Window)], folding: Folding) -> Result<(), Fault> {
        if windows.is_empty() {
            return Ok(());
        }
        let (slots, windows): (Vec<Slot>, Vec<&Window>) = windows.iter().copied().unzip();
        self.backend.encode(&slots.into_iter().zip(self.features(&windows, folding)).collect::<Vec<_>>())
    }

    /// Encodes the next part of a background window. Returns the window only if that fails.
    fn encode_deferred(&mut self) -> Option<Finished> {
        let (slot, features) = self.deferred.pop_front()?;
        let (_, row) = self.slots[slot].as_ref()?;
        let window =
            (slot, features.unwrap_or_else(|| self.features(&[&row.window], self.folding).remove(0)));
        match self.backend.encode_part(&window) {
            Ok(true) => {}
            Ok(false) => self.deferred.push_front((slot, Some(window.1))),
            Err(fault) => return Some((self.release(slot)?, Err(fault))),
        }
        None
    }

    fn release(&mut self, slot: Slot) -> Option<WindowId> {
        self.deferred.retain(|(deferred, _)| *deferred != slot);
        self.backend.release(slot);
        self.slots[slot].take().map(|(id, _)| id)
    }

    /// Feeds each row in `scope` its next tokens, and returns what each needs next.
    fn advance(&mut self, scope: StepScope) -> Vec<Advanced> {
        let running =
            self.slots.iter_mut().enumerate().filter_map(|(slot, row)| Some((slot, &mut row.as_mut()?.1)));
        let rows: Vec<(Slot, &mut Row)> = running.filter(|(_, row)| scope.includes(&row.window)).collect();
        if rows.is_empty() {
            return Vec::new();
        }
        let shortest_run = self.backend.shortest_run();
        let vocab = &self.model.vocab;
        let feeds: Vec<Feed> = rows.iter().map(|(slot, row)| row.feed(*slot, shortest_run)).collect();
        let fed: Vec<usize> = feeds.iter().map(|feed| feed.tokens.len()).collect();
        let scores = self.backend.decode(&feeds);
        let advance = |(index, (slot, row)): (usize, (Slot, &mut Row))| {
            let scores = scores.as_ref().map_err(Fault::clone);
            let next = scores.and_then(|scores| row.advance(fed[index], &scores[index], vocab));
            Advanced { slot, window: row.window.clone(), next }
        };
        if rows.len() < 2 * ROWS_PER_TASK {
            return rows.into_iter().enumerate().map(advance).collect();
        }
        self.pool
            .install(|| rows.into_par_iter().enumerate().with_min_len(ROWS_PER_TASK).map(advance).collect())
    }

    /// Unfolds, aligns or ends the rows that need it. Rows with the same need share a pass.
    fn finish_step(&mut self, advanced: Vec<Advanced>) -> Vec<Finished> {
        let mut finished = Vec::new();
        let mut unfolding = Vec::new();
        let mut aligning = Vec::new();
        for Advanced { slot, window, next } in advanced {
            match next {
                Ok(Next::Continue) => {}
                Ok(Next::Unfold) => unfolding.push((slot, window)),
                Ok(Next::Done(hypothesis)) if needs_alignment(&window, &hypothesis) => {
                    aligning.push((slot, Alignment::new(&window, hypothesis, &self.model)))
                }
                Ok(Next::Done(hypothesis)) => finished.push((slot, Ok(hypothesis))),
                Err(fault) => finished.push((slot, Err(fault))),
            }
        }
        let unfolding: Vec<(Slot, &Window)> =
            unfolding.iter().map(|(slot, window)| (*slot, &**window)).collect();
        if let Err(fault) = self.encode(&unfolding, Folding::Never) {
            finished.extend(unfolding.iter().map(|(slot, _)| (*slot, Err(fault.clone()))));
        }
        if !aligning.is_empty() {
            let prefills: Vec<Prefill> =
                aligning.iter().map(|(slot, alignment)| alignment.prefill(*slot)).collect();
            match self.backend.prefill(&prefills) {
                Ok(head_scores) => {
                    for ((slot, alignment), heads) in aligning.into_iter().zip(head_scores) {
                        if let Some(id) = self.release(slot) {
                            self.aligner.begin(id, alignment, heads);
                        }
                    }
                }
                Err(fault) => finished.extend(aligning.iter().map(|(slot, _)| (*slot, Err(fault.clone())))),
            }
        }
        finished.into_iter().filter_map(|(slot, outcome)| Some((self.release(slot)?, outcome))).collect()
    }
}

fn needs_alignment(window: &Window, hypothesis: &Hypothesis) -> bool {
    let lacks_timestamps =
        window.decoder.timestamps && hypothesis.decode.is_some_and(|decode| !decode.timestamps);
    (window.align || lacks_timestamps) && !hypothesis.segments.is_empty()
}

impl Engine for Batched {
    fn info(&self) -> &EngineInfo {
        &self.info
    }

    fn start(&mut self, batch: &[(WindowId, Arc<Window>)]) -> Result<(), Fault> {
        let free = (0..self.slots.len()).filter(|slot| self.slots[*slot].is_none());
        let placed: Vec<(Slot, &Window)> =
            free.zip(batch).map(|(slot, (_, window))| (slot, &**window)).collect();
        if placed.len() < batch.len() {
            return Err(Fault::OutOfMemory);
        }
        let (later, now): (Vec<_>, Vec<_>) =
            placed.iter().partition(|(_, window)| window.background && !self.is_gpu);
        if let Err(fault) = self.encode(&now, self.folding) {
            now.iter().for_each(|(slot, _)| self.backend.release(*slot));
            return Err(fault);
        }
        self.deferred.extend(later.into_iter().map(|(slot, _)| (slot, None)));
        for ((slot, _), (id, window)) in placed.iter().zip(batch) {
            let folded =
                positions(window.samples.len(), self.folding.applies(window.language())).len() < POSITIONS;
            self.slots[*slot] = Some((*id, Row::new(window.clone(), folded, &self.model)));
        }
        Ok(())
    }

    fn step(&mut self, scope: StepScope) -> Vec<Finished> {
        if scope == StepScope::All && !self.deferred.is_empty() {
            return Vec::from_iter(self.encode_deferred());
        }
        let advanced = self.advance(scope);
        // Alignments run beside a GPU's next steps, if it has any. A CPU's next step may be far off.
        let wait = !self.is_gpu || advanced.is_empty();
        let mut finished = self.finish_step(advanced);
        finished.extend(self.aligner.finished(wait).into_iter().map(|(id, hypothesis)| (id, Ok(hypothesis))));
        finished
    }

    fn cancel(&mut self, id: WindowId) {
        self.aligner.cancel(id);
        if let Some(slot) = self.slots.iter().position(|row| row.as_ref().is_some_and(|row| row.0 == id)) {
            self.release(slot);
        }
    }
}

impl BatchedEngine for Batched {
    fn mel(&self) -> &dyn FeatureExtractor {
        &*self.mel
    }

    fn warm_up(&mut self) -> Result<(), Fault> {
        let full = self.features(&[&Window::plain(vec![0.0; WINDOW_SAMPLES])], Folding::Never).remove(0);
        self.backend.warm_up(&full, self.info.rows)
    }

    fn step_operations(&self) -> usize {
        self.backend.step_operations()
    }
}
