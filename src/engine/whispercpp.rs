//! whisper.cpp itself, one window to a state: the reference, and the safe path on any device.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use whisper_rs::{
    FullParams, SamplingStrategy, WhisperContext, WhisperContextParameters, WhisperError, WhisperState,
};

use super::{About, Engine, Fault, Heard, Segment, Window, WindowId, memory};
use crate::ggml::Device;
use crate::model::{Model, Special};
use crate::protocol::language::Language;
use crate::protocol::options::Task;
use crate::protocol::{SAMPLE_RATE, seconds};
use crate::settings::Settings;

const MOST_STATES: usize = 4;

pub struct WhisperCpp {
    about: About,
    model: Arc<Model>,
    threads: usize,
    states: Vec<WhisperState>,
    /// Setting a language leaks its name, so it is done once for each.
    parameters: HashMap<Language, FullParams<'static, 'static>>,
    waiting: VecDeque<(WindowId, Arc<Window>)>,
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
        let rows =
            MOST_STATES.min(settings.batch.rows()).min(threads).min(memory_budget / bytes_per_window).max(1);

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
                rows,
                folds: false,
                memory_budget,
                bytes_per_window,
                bytes_per_position: 0,
            },
            parameters: Language::all().map(|language| (language, parameters(language))).collect(),
            waiting: VecDeque::new(),
            model,
            threads,
            states,
        })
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

    fn step(&mut self) -> Vec<(WindowId, Result<Heard, Fault>)> {
        let windows: Vec<_> = self.waiting.drain(..self.waiting.len().min(self.states.len())).collect();
        let threads = (self.threads / windows.len().max(1)).max(1);
        let (special, parameters) = (&self.model.vocab.special, &self.parameters);
        std::thread::scope(|scope| {
            let runs = self.states.iter_mut().zip(&windows);
            let runs: Vec<_> = runs
                .map(|(state, (id, window))| {
                    (*id, scope.spawn(move || hear(state, window, threads, special, parameters)))
                })
                .collect();
            let fault = |cause: String| Fault::Failed(format!("whisper.cpp failed: {cause}"));
            let outcome = |run: std::thread::ScopedJoinHandle<Result<Heard, WhisperError>>| {
                run.join().map_err(|_| fault("a panic".into()))?.map_err(|error| fault(error.to_string()))
            };
            runs.into_iter().map(|(id, run)| (id, outcome(run))).collect()
        })
    }

    fn cancel(&mut self, id: WindowId) {
        self.waiting.retain(|(waiting, _)| *waiting != id);
    }
}

fn hear(
    state: &mut WhisperState,
    window: &Window,
    threads: usize,
    special: &Special,
    by_language: &HashMap<Language, FullParams>,
) -> Result<Heard, WhisperError> {
    // whisper.cpp reads out of bounds with very few samples, and skips clips under 0.1 s.
    let mut samples = window.samples.clone();
    samples.resize(samples.len().max(SAMPLE_RATE / 4), 0.0);
    let language = match window.language() {
        Some(language) => language,
        None => {
            state.pcm_to_mel(&samples, threads)?;
            let (_, probabilities) = state.lang_detect(0, threads)?;
            window.likeliest(|language| {
                special.language(language).and(probabilities.get(language.index()).copied())
            })
        }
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
        Ok(Segment {
            start: time(segment.start_timestamp()),
            end: time(segment.end_timestamp()),
            text: segment.to_bytes()?.to_vec(),
        })
    });
    Ok(Heard::complete(language, segments.collect::<Result<_, WhisperError>>()?))
}
