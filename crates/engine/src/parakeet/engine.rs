//! Encodes batches of windows, decodes them together, and retries those that came out empty.

use std::sync::Arc;

use anyhow::Result;
use rayon::ThreadPool;
use rayon::prelude::*;
use whisperq_model::{
    Engine, EngineInfo, Fault, FeatureExtractor, Finished, Hypothesis, Spectrogram, SpeechModel, StepScope,
    Window, WindowId,
};
use whisperq_protocol::language::Language;

use super::excerpt::Excerpt;
use super::features::Mel;
use super::graph::Graphs;
use super::model::Model;
use super::model::frames::MAX_FRAMES;
use super::model::vocab::Scripts;
use super::network::{Backend, Encoded, Slot};
use super::transducer::Bias;
use super::{hypothesis, letters, transducer};
use crate::common::{BatchedEngine, Settings, Setup};
use crate::ggml::Device;
use crate::ops::cpu::Load;
use crate::ops::split_by_size;

/// Encoded background windows wait until there are this many, and then share the transducer's steps.
const DECODED_TOGETHER: usize = 6;

/// A window, and the part of it that the model is given.
pub struct Attempt {
    id: WindowId,
    window: Arc<Window>,
    excerpt: Excerpt,
    /// The excerpt's, if it came with the window.
    spectrogram: Option<Arc<Spectrogram>>,
}

impl Attempt {
    pub fn first((id, window): &(WindowId, Arc<Window>)) -> Self {
        Self {
            id: *id,
            window: window.clone(),
            excerpt: Excerpt::first(window),
            spectrogram: window.spectrogram.clone(),
        }
    }

    /// The retry, or `None` if it would be the same as the first attempt.
    fn second(&self) -> Option<Self> {
        let excerpt = Excerpt::second(&self.window);
        (excerpt != self.excerpt).then(|| Self {
            id: self.id,
            window: self.window.clone(),
            excerpt,
            spectrogram: None,
        })
    }

    fn has_failed(&self, hypothesis: &Hypothesis) -> bool {
        self.window.fallback.is_some_and(|policy| policy.has_failed(&self.window, hypothesis))
    }

    fn languages<'a>(&'a self, model: &'a Model) -> &'a [Language] {
        let given = &self.window.languages;
        if given.is_empty() { &model.capabilities().languages } else { given }
    }

    /// A word or two can sound like any language, and the caller may know better. So they cannot be written in a script
    /// that the window's languages lack.
    fn bias(&self, model: &Model) -> Bias<'_> {
        let suppressed = if self.excerpt.is_brief() {
            Scripts::foreign_to(self.languages(model))
        } else {
            Scripts::default()
        };
        Bias { keywords: self.window.keyword_search(), suppressed }
    }
}

pub struct Parakeet {
    pub info: EngineInfo,
    pub model: Arc<Model>,
    pub mel: Arc<Mel>,
    pub pool: Arc<ThreadPool>,
    pub backend: Box<dyn Backend>,
    has_gpu_shapes: bool,
    /// A CPU takes several times as long over a full window as over a whole short request, so it encodes
    /// background windows a layer in each step.
    deferred: Vec<Attempt>,
    unfinished: Option<Unfinished>,
    encoded: Vec<(Attempt, Encoded)>,
}

/// Deferred windows that are being encoded.
struct Unfinished {
    /// A cancelled window leaves `None`.
    windows: Vec<Option<Attempt>>,
    spectrograms: Vec<Arc<Spectrogram>>,
    next_part: usize,
}

impl Parakeet {
    pub fn load(model: Arc<Model>, device: Device, settings: &Settings) -> Result<Self> {
        let has_gpu_shapes = device.pads();
        let mel = Arc::new(Mel::new(model.config.encoder.num_mel_bins));
        let Setup { mut info, pool, tuned } =
            Setup::new(&*model, model.clone(), mel.clone(), &device, settings)?;
        // On a GPU a step ends all windows, so only one batch is ever running.
        if has_gpu_shapes && settings.max_size.is_none() {
            info.batch_size = info.rows;
        }
        info.bytes_per_window = 2 * model.config.logits() * size_of::<f32>();
        info.bytes_per_position = (model.config.decoder_hidden_size + 8 * mel.bins()) * size_of::<f32>();
        let backend = match tuned {
            Some(kernels) => kernels.dispatch(Load { model: &model, pool: &pool, info: &mut info }),
            None => Box::new(Graphs::load(model.clone(), device, &pool, &mut info)?),
        };
        let (deferred, encoded) = Default::default();
        Ok(Self { info, model, mel, pool, backend, has_gpu_shapes, deferred, unfinished: None, encoded })
    }

    /// Takes the spectrograms that came with the windows, and computes the others.
    pub fn spectrograms(&self, attempts: &[Attempt]) -> Vec<Arc<Spectrogram>> {
        let mel = &self.mel;
        let given = |attempt: &Attempt| attempt.spectrogram.clone();
        let of = |attempt: &Attempt| {
            given(attempt)
                .unwrap_or_else(|| mel.spectrogram(&attempt.excerpt.samples(&attempt.window)).into())
        };
        let all_given: Option<Vec<_>> = attempts.iter().map(given).collect();
        all_given.unwrap_or_else(|| self.pool.install(|| attempts.par_iter().map(of).collect()))
    }

    /// Gives each spectrogram a slot that no window in `encoded` has.
    fn with_slots(&self, spectrograms: Vec<Arc<Spectrogram>>) -> Vec<(Slot, Arc<Spectrogram>)> {
        let free = (0..).filter(|slot| self.encoded.iter().all(|(_, encoded)| encoded.slot != *slot));
        free.zip(spectrograms).collect()
    }

    /// The results last until the next encoding, unless they are put in `encoded`.
    pub fn encode(&mut self, attempts: &[Attempt]) -> Result<Vec<Encoded>, Fault> {
        self.backend.encode(&self.with_slots(self.spectrograms(attempts)))
    }

    /// Encodes the next layer of some background windows. Returns the windows only if that fails.
    fn encode_deferred(&mut self) -> Vec<Finished> {
        let mut pass = self.unfinished.take().unwrap_or_else(|| {
            let frames = |attempt: &Attempt| self.model.cost(attempt.window.samples.len(), None);
            let count = split_by_size(&self.deferred, MAX_FRAMES, frames).next().map_or(0, <[_]>::len);
            let attempts: Vec<Attempt> = self.deferred.drain(..count).collect();
            let spectrograms = self.spectrograms(&attempts);
            Unfinished { windows: attempts.into_iter().map(Some).collect(), spectrograms, next_part: 0 }
        });
        match self.backend.encode_part(&self.with_slots(pass.spectrograms.clone()), pass.next_part) {
            Ok(None) => {
                pass.next_part += 1;
                self.unfinished = Some(pass);
            }
            Ok(Some(encoded)) => {
                let windows = pass.windows.into_iter().zip(encoded);
                self.encoded.extend(windows.filter_map(|(attempt, frames)| Some((attempt?, frames))));
            }
            Err(fault) => {
                let attempts = pass.windows.into_iter().flatten();
                return attempts.map(|attempt| (attempt.id, Err(fault.clone()))).collect();
            }
        }
        Vec::new()
    }

    /// Decodes windows, and then encodes and decodes again those for which the model failed.
    fn finish(&mut self, windows: Vec<(Attempt, Encoded)>) -> Vec<Finished> {
        let (attempts, encoded): (Vec<Attempt>, Vec<Encoded>) = windows.into_iter().unzip();
        let mut results = self.decode(&attempts, &encoded);
        let failed = attempts.iter().zip(&mut results).filter_map(|(attempt, result)| {
            let first = result.as_mut().ok().filter(|first| attempt.has_failed(first))?;
            Some((attempt.second()?, first))
        });
        let (again, firsts): (Vec<Attempt>, Vec<&mut Hypothesis>) = failed.unzip();
        // A failed retry keeps the first result.
        let seconds =
            self.encode(&again).map_or_else(|_| Vec::new(), |encoded| self.decode(&again, &encoded));
        for ((attempt, first), second) in again.iter().zip(firsts).zip(seconds) {
            if let Some(second) =
                second.ok().filter(|it| first.segments.is_empty() || !attempt.has_failed(it))
            {
                *first = second;
            }
            first.decode.iter_mut().for_each(|decode| decode.fallbacks = 1);
        }
        attempts.iter().map(|attempt| attempt.id).zip(results).collect()
    }

    fn decode(&mut self, attempts: &[Attempt], encoded: &[Encoded]) -> Vec<Result<Hypothesis, Fault>> {
        let model = &*self.model;
        let inputs: Vec<_> =
            encoded.iter().zip(attempts).map(|(encoded, attempt)| (*encoded, attempt.bias(model))).collect();
        let emissions = match transducer::decode(model, &mut *self.backend, &inputs) {
            Ok(emissions) => emissions,
            Err(fault) => return vec![Err(fault); attempts.len()],
        };
        let read = |((attempt, encoded), emissions): ((&Attempt, &Encoded), _)| {
            if !encoded.is_finite {
                return Err(Fault::not_a_number());
            }
            let excerpt = &attempt.excerpt;
            let mut emissions = excerpt.place(emissions);
            letters::restore(&mut emissions, model.vocab.unknown);
            let language = attempt.languages(model)[0];
            Ok(hypothesis::read(attempt.window.model, &emissions, excerpt.range.clone(), language))
        };
        attempts.iter().zip(encoded).zip(emissions).map(read).collect()
    }
}

impl Engine for Parakeet {
    fn info(&self) -> &EngineInfo {
        &self.info
    }

    fn start(&mut self, batch: &[(WindowId, Arc<Window>)]) -> Result<(), Fault> {
        let (later, now): (Vec<_>, Vec<_>) = batch
            .iter()
            .map(Attempt::first)
            .partition(|attempt| attempt.window.background && !self.has_gpu_shapes);
        let encoded = self.encode(&now)?;
        self.encoded.extend(now.into_iter().zip(encoded));
        self.deferred.extend(later);
        Ok(())
    }

    /// A window is decoded whole, which takes a small part of the time that encoding it does.
    fn step(&mut self, scope: StepScope) -> Vec<Finished> {
        let is_encoding = self.unfinished.is_some() || !self.deferred.is_empty();
        let can_wait = self.encoded.len() < DECODED_TOGETHER
            && self.encoded.iter().all(|(attempt, _)| attempt.window.background);
        if scope == StepScope::All && is_encoding && can_wait {
            return self.encode_deferred();
        }
        let due = self.encoded.extract_if(.., |(attempt, _)| scope.includes(&attempt.window)).collect();
        self.finish(due)
    }

    fn cancel(&mut self, id: WindowId) {
        self.deferred.retain(|attempt| attempt.id != id);
        self.encoded.retain(|(attempt, _)| attempt.id != id);
        for attempt in self.unfinished.iter_mut().flat_map(|pass| &mut pass.windows) {
            attempt.take_if(|attempt| attempt.id == id);
        }
        self.unfinished.take_if(|pass| pass.windows.iter().all(Option::is_none));
    }
}

impl BatchedEngine for Parakeet {
    fn mel(&self) -> &dyn FeatureExtractor {
        &*self.mel
    }

    fn warm_up(&mut self) -> Result<(), Fault> {
        let full = Arc::new(self.mel.spectrogram(&vec![0.0; self.model.capabilities().max_window_samples]));
        let count =
            (self.backend.pass_frames() / MAX_FRAMES).clamp(1, self.info.batch_size.min(self.info.rows));
        match self.backend.encode(&self.with_slots(vec![full; count])) {
            // A batch that lacks memory will be halved.
            Err(Fault::OutOfMemory) if count > 1 => Ok(()),
            result => result.map(drop),
        }
    }

    fn step_operations(&self) -> usize {
        self.backend.step_operations()
    }

    fn decodes_in_one_step(&self) -> bool {
        true
    }
}
