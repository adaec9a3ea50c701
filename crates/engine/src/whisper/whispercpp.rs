//! whisper.cpp itself, one window to a state: the reference, and the safe path on any device.
//!
//! whisper.cpp runs its own ladder of temperatures, and its API hides how a decode went.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use whisper_rs::{
    FullParams, SamplingStrategy, WhisperContext, WhisperContextParameters, WhisperError, WhisperState,
};
use whisperq_model::{
    Engine, EngineInfo, Fault, Finished, Hypothesis, Segment, StepScope, TokenId, Window, WindowId,
};
use whisperq_protocol::language::Language;
use whisperq_protocol::{SAMPLE_RATE, Task};

use super::capabilities::Whisper;
use super::engine::Batched;
use super::model::{Model, Special, Vocab};
use super::network::features::Folding;
use crate::common::{Settings, memory};
use crate::ggml::Device;

const MAX_STATES: usize = 4;

pub struct WhisperCpp {
    info: EngineInfo,
    model: Arc<Model>,
    settings: Settings,
    states: Vec<WhisperState>,
    /// Setting a language leaks its name, so it is done once for each.
    parameters: HashMap<Language, FullParams<'static, 'static>>,
    waiting: VecDeque<(WindowId, Arc<Window>)>,
    /// whisper.cpp's own alignment aborts the process on a very short segment, and rules out fused
    /// attention. So the batched engine does it, on the CPU, and is loaded when first needed.
    aligner: Option<Batched>,
}

impl WhisperCpp {
    pub fn load(model: Arc<Model>, device: &Device, settings: &Settings) -> Result<Self> {
        let special = Special { suppressed: None, ..model.vocab.special.clone() };
        ensure!(
            special == Special::of_whisper_cpp(model.dims()),
            "whisper.cpp would misread the special tokens of {}; set engine.kind to \"batched\"",
            model.name
        );
        let dims = model.dims();
        let memory_budget =
            memory::budget(&memory::FreeMemory::of(device), model.file.bytes(), settings.memory)?;
        // An estimate of a state's caches and compute buffers.
        let bytes_per_window = (110 << 20) + dims.width * (dims.decoder_layers * 10_000 + 60_000);
        let threads = settings.threads;
        let (batch_size, rows) = settings.batch_sizes(None);
        let rows = MAX_STATES.min(rows).min(threads).min(memory_budget / bytes_per_window).max(1);

        let mut options = WhisperContextParameters::default();
        // whisper.cpp's fused attention is slower than its plain attention on a CPU.
        options.use_gpu(device.is_gpu()).flash_attn(device.is_gpu());
        let context = WhisperContext::new_with_params(&model.file.path, options);
        let context =
            context.with_context(|| format!("whisper.cpp cannot load {}", model.file.path.display()))?;
        let states = (0..rows).map(|_| context.create_state()).collect::<Result<_, _>>()?;
        model.file.release_pages();
        Ok(Self {
            info: EngineInfo {
                name: "whispercpp",
                device: device.description(),
                batch_size,
                rows,
                model: Arc::new(Whisper::new(model.clone(), Folding::Never, false)),
                mel: None,
                memory_budget,
                bytes_per_window,
                bytes_per_position: 0,
            },
            parameters: Language::all().map(|language| (language, parameters(language))).collect(),
            waiting: VecDeque::new(),
            model,
            settings: settings.clone(),
            aligner: None,
            states,
        })
    }

    fn align(&mut self, window: &Window, hypothesis: Hypothesis) -> Result<Hypothesis, Fault> {
        if hypothesis.segments.is_empty() {
            return Ok(hypothesis);
        }
        let aligner = match &mut self.aligner {
            Some(aligner) => aligner,
            unloaded => {
                let mut settings = self.settings.cpu_reference();
                settings.kernels = self.settings.kernels;
                settings.max_size = Some(1);
                let loaded =
                    settings.open_device().and_then(|cpu| Batched::load(self.model.clone(), cpu, &settings));
                unloaded
                    .insert(loaded.map_err(|error| Fault::Failed(format!("cannot align words: {error}")))?)
            }
        };
        aligner.align_only(window, hypothesis)
    }
}

fn parameters(language: Language) -> FullParams<'static, 'static> {
    let mut parameters = FullParams::new(SamplingStrategy::Greedy { best_of: 1 });
    parameters.set_language(Some(language.code()));
    parameters.set_no_context(true);
    parameters.set_suppress_nst(true);
    parameters.set_print_progress(false);
    parameters
}

impl Engine for WhisperCpp {
    fn info(&self) -> &EngineInfo {
        &self.info
    }

    fn start(&mut self, batch: &[(WindowId, Arc<Window>)]) -> Result<(), Fault> {
        if batch.iter().any(|(_, window)| !window.prefix().is_empty()) {
            return Err(Fault::Failed("whisper.cpp cannot force a prefix".into()));
        }
        self.waiting.extend(batch.iter().cloned());
        Ok(())
    }

    fn step(&mut self, scope: StepScope) -> Vec<Finished> {
        let mut windows = Vec::new();
        self.waiting.retain(|(id, window)| {
            let runs = windows.len() < self.states.len() && scope.includes(window);
            windows.extend(runs.then(|| (*id, window.clone())));
            !runs
        });
        let threads = (self.settings.threads / windows.len().max(1)).max(1);
        let vocab = &self.model.vocab;
        let parameters = &self.parameters;
        let outcomes: Vec<_> = std::thread::scope(|scope| {
            let runs = self.states.iter_mut().zip(&windows);
            let runs: Vec<_> = runs
                .map(|(state, (_, window))| {
                    scope.spawn(move || transcribe(state, window, threads, vocab, parameters))
                })
                .collect();
            let fault = |cause: String| Fault::Failed(format!("whisper.cpp failed: {cause}"));
            let outcome = |run: std::thread::ScopedJoinHandle<Result<Hypothesis, WhisperError>>| {
                run.join().map_err(|_| fault("a panic".into()))?.map_err(|error| fault(error.to_string()))
            };
            runs.into_iter().map(outcome).collect()
        });
        let finish = |((id, window), outcome): ((_, Arc<Window>), Result<_, _>)| match outcome {
            Ok(hypothesis) if window.align => (id, self.align(&window, hypothesis)),
            outcome => (id, outcome),
        };
        windows.into_iter().zip(outcomes).map(finish).collect()
    }

    fn cancel(&mut self, id: WindowId) {
        self.waiting.retain(|(waiting, _)| *waiting != id);
    }
}

fn transcribe(
    state: &mut WhisperState,
    window: &Window,
    threads: usize,
    vocab: &Vocab,
    by_language: &HashMap<Language, FullParams>,
) -> Result<Hypothesis, WhisperError> {
    // whisper.cpp reads out of bounds with very few samples, and skips clips under 0.1 s.
    let mut samples = window.samples.to_vec();
    samples.resize(samples.len().max(SAMPLE_RATE / 4), 0.0);
    let special = &vocab.special;
    let empty = |language| Hypothesis::new(window.model, language, Vec::new());
    // The scores after the start token give the language and the chance of speech. whisper.cpp's
    // own figure for that is wrong.
    let detect = |state: &mut WhisperState| -> Result<Hypothesis, WhisperError> {
        state.pcm_to_mel(&samples, threads)?;
        state.encode(0, threads)?;
        state.decode(&[special.start as i32], 0, threads)?;
        let logits = state.get_logits()?;
        let no_speech = logits[special.no_speech as usize];
        let no_speech_prob = Some(1.0 / logits.iter().map(|logit| (logit - no_speech).exp()).sum::<f32>());
        let (language, language_probability) =
            window.likeliest(|language| Some(logits[special.language(language)? as usize]));
        Ok(Hypothesis { language_probability, no_speech_prob, ..empty(language) })
    };
    let mut hypothesis = window.language().map_or_else(|| detect(state), |language| Ok(empty(language)))?;
    if window.detect_only {
        return Ok(hypothesis);
    }
    let prompt: Vec<i32> = window.prompt().iter().map(|token| *token as i32).collect();
    let mut parameters = by_language[&hypothesis.language].clone();
    parameters.set_n_threads(threads as i32);
    parameters.set_translate(window.task == Task::Translate);
    parameters.set_no_timestamps(!window.decoder.timestamps);
    parameters.set_temperature(window.decoder.temperature);
    parameters.set_tokens(&prompt);
    state.full(parameters, &samples)?;

    let time = |centiseconds: i64| (centiseconds as f64 / 100.0).clamp(0.0, window.seconds());
    let segments = state.as_iter().map(|segment| {
        let tokens = (0..segment.n_tokens()).filter_map(|index| segment.get_token(index));
        let tokens = tokens.map(|token| vocab.token(token.token_id() as TokenId, token.token_probability()));
        Segment {
            start: time(segment.start_timestamp()),
            end: time(segment.end_timestamp()),
            tokens: tokens.filter(|token| token.id < special.end).collect(),
        }
    });
    hypothesis.segments = segments.collect();
    if hypothesis.no_speech_prob.is_none()
        && window.fallback.is_some_and(|policy| policy.needs_no_speech_prob(window, &hypothesis))
    {
        hypothesis.no_speech_prob = detect(state)?.no_speech_prob;
    }
    Ok(hypothesis)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn languages_are_in_the_order_of_whisper_cpp() {
        for language in Language::all() {
            assert_eq!(whisper_rs::get_lang_str(language.index() as i32), Some(language.code()));
        }
    }
}
