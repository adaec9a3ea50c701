//! NVIDIA's Parakeet TDT: a FastConformer encoder and a token-and-duration transducer.
//!
//! `checkpoint`, `layout` and `file` convert it, `excerpt` and `features` make its input, and
//! `forward` is the encoder.
//! `transducer` steps the `search` of all encoded windows together, and `hypothesis` reads the result. The
//! arithmetic is done by a `Backend`: tuned kernels in `cpu`, or stock ggml operations in `graph`.

mod checkpoint;
#[cfg(target_arch = "x86_64")]
mod cpu;
mod excerpt;
mod features;
mod file;
mod forward;
mod generated;
mod graph;
mod hypothesis;
mod keywords;
mod layout;
mod model;
mod probe;
mod search;
#[cfg(test)]
mod tests;
mod transducer;
mod vocab;
mod weights;

use std::collections::VecDeque;
use std::sync::Arc;

use anyhow::{Result, bail};
use rayon::ThreadPool;
use rayon::prelude::*;

use crate::ggml::Device;
use crate::settings::{Kernels, Settings};
use crate::spectrogram::{FeatureExtractor, Spectrogram};
use crate::{Engine, EngineInfo, Fault, Hypothesis, SpeechModel, Turn, Window, WindowId, memory};
pub use checkpoint::Checkpoint;
use excerpt::Excerpt;
pub use features::Mel;
pub use keywords::Keywords;
pub use model::Model;
pub use probe::compare_with_cpu;
use search::Bias;
use weights::Product;

/// The encoder's frames in the longest window, rounded up as the kernels and graphs need it.
const MAX_FRAMES: usize = 384;
/// Background windows wait for so many, and then share the transducer's steps.
const DECODED_TOGETHER: usize = 6;

/// A window's frames, each as wide as the joint network.
type Encoded = Vec<f32>;

trait Backend {
    fn encode(&mut self, windows: &[Arc<Spectrogram>]) -> Result<Vec<Encoded>, Fault>;

    /// Does a part of `encode`, from 0 on. The last gives the result.
    fn encode_part(
        &mut self,
        windows: &[Arc<Spectrogram>],
        _part: usize,
    ) -> Result<Option<Vec<Encoded>>, Fault> {
        self.encode(windows).map(Some)
    }

    /// Takes `count` rows, and gives as many of `outputs` values.
    fn multiply(
        &mut self,
        product: Product,
        rows: &[f32],
        outputs: usize,
        count: usize,
    ) -> Result<Vec<f32>, Fault>;

    /// The most frames that `encode` needs memory for at once.
    fn pass_frames(&self) -> usize {
        MAX_FRAMES
    }
}

fn encoded_frames(spectrogram: &Spectrogram) -> usize {
    features::halved(spectrogram.frames(), 3)
}

type Running = (WindowId, Arc<Window>);
type Outcome = (WindowId, Result<Hypothesis, Fault>);

pub struct Parakeet {
    info: EngineInfo,
    model: Arc<Model>,
    mel: Arc<Mel>,
    pool: Arc<ThreadPool>,
    backend: Box<dyn Backend>,
    is_gpu: bool,
    /// A CPU takes several times as long over a full window as over a whole short request, so it encodes
    /// background windows a layer in each step.
    deferred: VecDeque<Running>,
    unfinished: Option<Unfinished>,
    encoded: Vec<(Running, Encoded)>,
}

/// Deferred windows that are being encoded.
struct Unfinished {
    /// `None` once it is cancelled.
    windows: Vec<Option<Running>>,
    spectrograms: Vec<Arc<Spectrogram>>,
    next_part: usize,
}

impl Parakeet {
    pub fn load(model: Arc<Model>, device: Device, settings: &Settings) -> Result<Self> {
        let (pool, is_gpu) = (settings.thread_pool()?, device.is_gpu());
        let mel = Arc::new(Mel::new(model.config.encoder.num_mel_bins));
        let memory_budget = memory::budget(&device, model.file.bytes(), settings.memory)?;
        let (batch_size, rows) = settings.batch_sizes(is_gpu.then_some(memory_budget));
        let mut info = EngineInfo {
            name: "batched",
            device: device.description(),
            // On a GPU a step ends all windows, so only one batch is ever running.
            batch_size: if is_gpu && settings.max_size.is_none() { rows } else { batch_size },
            rows,
            model: model.clone(),
            mel: is_gpu.then(|| mel.clone() as _),
            memory_budget,
            bytes_per_window: 2 * model.config.logits() * size_of::<f32>(),
            bytes_per_position: (model.config.decoder_hidden_size + 8 * mel.bins()) * size_of::<f32>(),
        };
        let kernels = if is_gpu { Kernels::Ggml } else { settings.kernels };
        #[cfg(target_arch = "x86_64")]
        let tuned = cpu::load(&model, kernels, &pool, &mut info);
        #[cfg(not(target_arch = "x86_64"))]
        let tuned = None;
        let backend: Box<dyn Backend> = match (tuned, kernels) {
            (Some(backend), _) => backend,
            (None, Kernels::Auto | Kernels::Ggml) => {
                Box::new(graph::Graphs::load(model.clone(), device, &pool, &mut info)?)
            }
            (None, _) => bail!(
                "engine.kernels asks for {kernels:?}, which this processor or this model's shape does not allow"
            ),
        };
        let (deferred, encoded) = Default::default();
        Ok(Self { info, model, mel, pool, backend, is_gpu, deferred, unfinished: None, encoded })
    }

    /// CUDA aborts when its own scratch memory runs out, and that is better found before any request depends
    /// on this worker.
    pub fn warm_up(&mut self) -> Result<(), Fault> {
        let full = Arc::new(self.mel.spectrogram(&vec![0.0; self.model.capabilities().max_window_samples]));
        let count = (self.backend.pass_frames() / MAX_FRAMES).clamp(1, self.info.batch_size);
        match self.backend.encode(&vec![full; count]) {
            // A batch that lacks memory will be halved.
            Err(Fault::OutOfMemory) if count > 1 => Ok(()),
            result => result.map(drop),
        }
    }

    /// Takes those that came with the windows, and computes the others.
    fn spectrograms(&self, windows: &[Running], excerpt: fn(&Window) -> Excerpt) -> Vec<Arc<Spectrogram>> {
        let mel = &self.mel;
        let of = |(_, window): &Running| match (excerpt(window).samples(window), &window.spectrogram) {
            (None, Some(whole)) => whole.clone(),
            (part, _) => mel.spectrogram(part.as_deref().unwrap_or(&window.samples)).into(),
        };
        self.pool.install(|| windows.par_iter().map(of).collect())
    }

    /// Gives the windows that failed, if they did.
    fn encode_deferred(&mut self) -> Vec<Outcome> {
        let mut pass = self.unfinished.take().unwrap_or_else(|| {
            let mut frames = 0;
            let fitting = self.deferred.iter().take_while(|(_, window)| {
                frames += self.model.cost(window.samples.len(), None);
                frames <= MAX_FRAMES
            });
            let windows: Vec<Running> = self.deferred.drain(..fitting.count().max(1)).collect();
            let spectrograms = self.spectrograms(&windows, Excerpt::first);
            Unfinished { windows: windows.into_iter().map(Some).collect(), spectrograms, next_part: 0 }
        });
        match self.backend.encode_part(&pass.spectrograms, pass.next_part) {
            Ok(None) => {
                pass.next_part += 1;
                self.unfinished = Some(pass);
            }
            Ok(Some(encoded)) => {
                let windows = pass.windows.into_iter().zip(encoded);
                self.encoded.extend(windows.filter_map(|(window, frames)| Some((window?, frames))));
            }
            Err(fault) => {
                return pass.windows.into_iter().flatten().map(|(id, _)| (id, Err(fault.clone()))).collect();
            }
        }
        Vec::new()
    }

    /// Decodes windows, and then encodes and decodes again those for which the model failed.
    fn finish(&mut self, windows: Vec<(Running, Encoded)>) -> Vec<Outcome> {
        let (windows, encoded): (Vec<Running>, Vec<Encoded>) = windows.into_iter().unzip();
        let mut results = self.decode(&windows, &encoded, Excerpt::first);
        let has_failed = |window: &Window, hypothesis: &Hypothesis| {
            window.fallback.is_some_and(|policy| policy.has_failed(window, hypothesis))
        };
        let failed = windows.iter().zip(&mut results).filter_map(|(running @ (_, window), result)| {
            let first = result.as_mut().ok().filter(|first| has_failed(window, first))?;
            Excerpt::has_second(window).then(|| (running.clone(), first))
        });
        let (again, firsts): (Vec<Running>, Vec<&mut Hypothesis>) = failed.unzip();
        // If a second attempt has a fault, the first stands.
        let encoded = self.backend.encode(&self.spectrograms(&again, Excerpt::second));
        let seconds =
            encoded.map_or_else(|_| Vec::new(), |encoded| self.decode(&again, &encoded, Excerpt::second));
        for (((_, window), first), second) in again.iter().zip(firsts).zip(seconds) {
            if let Some(second) =
                second.ok().filter(|it| first.segments.is_empty() || !has_failed(window, it))
            {
                *first = second;
            }
            first.decode.iter_mut().for_each(|decode| decode.fallbacks = 1);
        }
        windows.iter().map(|(id, _)| *id).zip(results).collect()
    }

    fn decode(
        &mut self,
        windows: &[Running],
        encoded: &[Encoded],
        excerpt: fn(&Window) -> Excerpt,
    ) -> Vec<Result<Hypothesis, Fault>> {
        let model = &*self.model;
        let prepare = |((_, window), frames): (&Running, &Encoded)| {
            let excerpt = excerpt(window);
            let languages =
                if window.languages.is_empty() { &model.capabilities().languages } else { &window.languages };
            // A word or two can sound like any language, and the caller may know better.
            let suppressed = if excerpt.is_brief() { model.vocab.foreign_to(languages) } else { Vec::new() };
            (excerpt, languages.clone(), suppressed, frames.iter().all(|value| value.is_finite()))
        };
        let prepared: Vec<_> = windows.iter().zip(encoded).map(prepare).collect();
        let inputs = windows.iter().zip(encoded).zip(&prepared).map(
            |(((_, window), frames), (_, _, suppressed, _))| {
                (&frames[..], Bias { keywords: window.keywords.as_deref(), suppressed })
            },
        );
        let emissions =
            match transducer::decode(model, &mut *self.backend, &self.pool, &inputs.collect::<Vec<_>>()) {
                Ok(emissions) => emissions,
                Err(fault) => return vec![Err(fault); windows.len()],
            };
        let read = |((excerpt, languages, _, is_finite), emissions): ((Excerpt, Vec<_>, _, bool), _)| {
            match is_finite {
                true => Ok(hypothesis::read(&excerpt.choose(emissions), excerpt.range, &languages)),
                false => Err(Fault::Failed("the model's output for this audio is not a number".into())),
            }
        };
        prepared.into_iter().zip(emissions).map(read).collect()
    }
}

impl Engine for Parakeet {
    fn info(&self) -> &EngineInfo {
        &self.info
    }

    fn start(&mut self, batch: &[Running]) -> Result<(), Fault> {
        let (later, now): (Vec<_>, Vec<_>) =
            batch.iter().cloned().partition(|(_, window)| window.background && !self.is_gpu);
        let encoded = self.backend.encode(&self.spectrograms(&now, Excerpt::first))?;
        self.encoded.extend(now.into_iter().zip(encoded));
        self.deferred.extend(later);
        Ok(())
    }

    /// A window is decoded whole, which takes a small part of the time that encoding it does.
    fn step(&mut self, turn: Turn) -> Vec<Outcome> {
        let is_encoding = self.unfinished.is_some() || !self.deferred.is_empty();
        let can_wait = self.encoded.len() < DECODED_TOGETHER
            && self.encoded.iter().all(|((_, window), _)| window.background);
        if turn == Turn::All && is_encoding && can_wait {
            return self.encode_deferred();
        }
        let due = self.encoded.extract_if(.., |((_, window), _)| turn.includes(window)).collect();
        self.finish(due)
    }

    fn cancel(&mut self, id: WindowId) {
        self.deferred.retain(|(running, _)| *running != id);
        self.encoded.retain(|((running, _), _)| *running != id);
        for window in self.unfinished.iter_mut().flat_map(|pass| &mut pass.windows) {
            window.take_if(|(running, _)| *running == id);
        }
        self.unfinished.take_if(|pass| pass.windows.iter().all(Option::is_none));
    }
}
