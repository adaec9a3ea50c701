//! whisper.cpp itself, one window to a state: the reference, and the safe path on any device.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use whisper_rs::{
    FullParams, SamplingStrategy, WhisperContext, WhisperContextParameters, WhisperError, WhisperState,
};

use super::batched::Batched;
use super::{About, Engine, Fault, Folding, Heard, Segment, Spoken, Turn, Window, WindowId, memory};
use crate::ggml::Device;
use crate::model::{Model, Special, Token, Vocab};
use crate::protocol::language::Language;
use crate::protocol::options::Task;
use crate::protocol::{SAMPLE_RATE, seconds};
use crate::settings::{Memory, Settings};

const MOST_STATES: usize = 4;

pub struct WhisperCpp {
    about: About,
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
            special == Special::of_whisper_cpp(&model.file),
            "whisper.cpp would misread the special tokens of {}; set engine.kind to \"batched\"",
            model.name
        );
        let dims = model.dims();
        let memory_budget = memory::budget(device, &model, settings.batch.memory)?;
        // An estimate of a state's caches and compute buffers.
        let bytes_per_window = (110 << 20) + dims.width * (dims.decoder_layers * 10_000 + 60_000);
        let threads = settings.engine.threads;
        let (batch_size, rows) = settings.batch.sizes(None);
        let rows = MOST_STATES.min(rows).min(threads).min(memory_budget / bytes_per_window).max(1);

        let mut options = WhisperContextParameters::default();
        // Its fused attention is the slower kind on a CPU.
        options.use_gpu(device.is_gpu()).flash_attn(device.is_gpu());
        let context = WhisperContext::new_with_params(&model.file.path, options);
        let context =
            context.with_context(|| format!("whisper.cpp cannot load {}", model.file.path.display()))?;
        let states = (0..rows).map(|_| context.create_state()).collect::<Result<_, _>>()?;
        model.file.release_pages();
        Ok(Self {
            about: About {
                name: "whispercpp",
                device: device.description(),
                batch_size,
                rows,
                folding: Folding::Never,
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

    fn align(&mut self, window: &Window, heard: Heard) -> Result<Heard, Fault> {
        let aligner = match &mut self.aligner {
            Some(aligner) => aligner,
            unloaded => {
                let mut settings = self.settings.clone();
                (settings.batch.max_size, settings.batch.memory) = (Some(1), Memory::Fraction(1.0));
                let device = Device::open(Some(false), settings.engine.threads);
                let loaded = device.and_then(|device| Batched::load(self.model.clone(), device, &settings));
                unloaded
                    .insert(loaded.map_err(|error| Fault::Failed(format!("cannot align words: {error}")))?)
            }
        };
        aligner.align_only(window, heard)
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
    fn about(&self) -> &About {
        &self.about
    }

    fn start(&mut self, batch: &[(WindowId, Arc<Window>)]) -> Result<(), Fault> {
        self.waiting.extend(batch.iter().cloned());
        Ok(())
    }

    fn step(&mut self, turn: Turn) -> Vec<(WindowId, Result<Heard, Fault>)> {
        let mut windows = Vec::new();
        self.waiting.retain(|(id, window)| {
            let runs = windows.len() < self.states.len() && turn.includes(window);
            windows.extend(runs.then(|| (*id, window.clone())));
            !runs
        });
        let threads = (self.settings.engine.threads / windows.len().max(1)).max(1);
        let (vocab, parameters) = (&self.model.vocab, &self.parameters);
        let outcomes: Vec<_> = std::thread::scope(|scope| {
            let runs = self.states.iter_mut().zip(&windows);
            let runs: Vec<_> = runs
                .map(|(state, (_, window))| {
                    scope.spawn(move || hear(state, window, threads, vocab, parameters))
                })
                .collect();
            let fault = |cause: String| Fault::Failed(format!("whisper.cpp failed: {cause}"));
            let outcome = |run: std::thread::ScopedJoinHandle<Result<Heard, WhisperError>>| {
                run.join().map_err(|_| fault("a panic".into()))?.map_err(|error| fault(error.to_string()))
            };
            runs.into_iter().map(outcome).collect()
        });
        let finish = |((id, window), outcome): ((WindowId, Arc<Window>), Result<Heard, Fault>)| match outcome
        {
            Ok(heard) if window.align => (id, self.align(&window, heard)),
            outcome => (id, outcome),
        };
        windows.into_iter().zip(outcomes).map(finish).collect()
    }

    fn cancel(&mut self, id: WindowId) {
        self.waiting.retain(|(waiting, _)| *waiting != id);
    }
}

fn hear(
    state: &mut WhisperState,
    window: &Window,
    threads: usize,
    vocab: &Vocab,
    by_language: &HashMap<Language, FullParams>,
) -> Result<Heard, WhisperError> {
    // whisper.cpp reads out of bounds with very few samples, and skips clips under 0.1 s.
    let mut samples = window.samples.to_vec();
    samples.resize(samples.len().max(SAMPLE_RATE / 4), 0.0);
    let special = &vocab.special;
    // The scores after the start token give the language and the chance of speech. whisper.cpp's
    // own figure for that is wrong.
    let open = |state: &mut WhisperState| {
        state.pcm_to_mel(&samples, threads)?;
        state.encode(0, threads)?;
        state.decode(&[special.start as i32], 0, threads)?;
        let logits = state.get_logits()?;
        let no_speech = logits[special.no_speech as usize];
        let likeliest = window.likeliest(|language| Some(logits[special.language(language)? as usize]));
        Ok::<_, WhisperError>((
            likeliest,
            Some(1.0 / logits.iter().map(|logit| (logit - no_speech).exp()).sum::<f32>()),
        ))
    };
    let ((language, certainty), no_speech) = match window.language() {
        Some(language) => ((language, 1.0), None),
        None => open(state)?,
    };
    let prompt: Vec<i32> = window.prompt.iter().map(|token| *token as i32).collect();
    let mut parameters = by_language[&language].clone();
    parameters.set_n_threads(threads as i32);
    parameters.set_translate(window.task == Task::Translate);
    parameters.set_no_timestamps(!window.timestamps);
    parameters.set_temperature(window.temperature);
    parameters.set_tokens(&prompt);
    state.full(parameters, &samples)?;

    let time = |centiseconds: i64| (centiseconds as f64 / 100.0).clamp(0.0, seconds(window.samples.len()));
    let segments = state.as_iter().map(|segment| {
        let tokens = (0..segment.n_tokens()).filter_map(|index| segment.get_token(index));
        let tokens =
            tokens.map(|token| Spoken::new(token.token_id() as Token, token.token_probability(), vocab));
        Segment {
            start: time(segment.start_timestamp()),
            end: time(segment.end_timestamp()),
            tokens: tokens.filter(|spoken| spoken.token < special.end).collect(),
        }
    });
    let mut heard = Heard { certainty, ..Heard::complete(language, segments.collect()) };
    // Asking costs a second encoding.
    let is_sparse = (heard.tokens().count() as f64) < seconds(window.samples.len());
    let matters = !heard.segments.is_empty() && (is_sparse || heard.is_suspect());
    let no_speech = if no_speech.is_none() && matters { open(state)?.1 } else { no_speech };
    heard.no_speech = no_speech.unwrap_or(0.0);
    Ok(heard)
}
