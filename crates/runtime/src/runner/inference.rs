//! The inference thread, which drives the scheduler and the engines.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use anyhow::Context;
use opentelemetry::KeyValue;
use parking_lot::{Condvar, Mutex, MutexGuard};
use tokio::sync::Notify;
use tracing::{Span, info_span};
use whisperq_core::schedule::{Batch, Capacity, Reason, Scheduler, Settings};
use whisperq_model::{DecoderOptions, Engine, EngineInfo, Fault, Finished, StepScope, Window, WindowId};
use whisperq_protocol::SAMPLE_RATE;

use super::shared::{
    Addition, Entered, FIRST_SPEECH_MODEL, Job, LoadEngines, LoadVoices, Models, Outcome, Shared, State,
    Submission, THROUGHPUT_PERIOD, VOICES,
};
use super::voices::{self, VoiceQueue};
use crate::telemetry::{METRICS, label, trace};

pub(super) struct InferenceLoop {
    engines: Vec<Box<dyn Engine>>,
    voices: VoiceQueue,
    /// The labels for metrics, by the scheduler's index.
    labels: Vec<[KeyValue; 1]>,
    pub shared: Arc<Shared>,
    running: HashMap<WindowId, (Submission, Entered)>,
}

/// How long an engine took over one window at start-up.
#[derive(Clone, Copy)]
struct Trial {
    took: Duration,
    cost: usize,
}

impl Trial {
    fn run(engine: &mut dyn Engine) -> Result<Self, Fault> {
        // whisper.cpp has no fallback from the highest temperature, so a model that makes no sense of silence is
        // quick too.
        let decoder = DecoderOptions { temperature: 1.0, ..DecoderOptions::default() };
        let window = Window { decoder, ..Window::plain(vec![0.0; 5 * SAMPLE_RATE]) };
        let cost = engine.info().model.cost(window.samples.len(), window.language());
        let began = Instant::now();
        engine.start(&[(0, window.into())])?;
        if let Some((_, outcome)) = (0..8).find_map(|_| engine.step(StepScope::All).pop()) {
            outcome?;
        }
        engine.cancel(0);
        Ok(Self { took: began.elapsed(), cost })
    }

    /// The seconds for a unit of the model's own cost.
    fn pace(self) -> f64 {
        self.took.as_secs_f64().max(1e-6) / self.cost as f64
    }
}

fn trials(engines: &mut [Box<dyn Engine>]) -> anyhow::Result<Vec<Trial>> {
    let trials: Result<Vec<_>, _> = engines.iter_mut().map(|engine| Trial::run(&mut **engine)).collect();
    trials.context("the engine failed its trial")
}

fn model_label(info: &EngineInfo) -> [KeyValue; 1] {
    [KeyValue::new("model", info.model.name().to_owned())]
}

impl Models {
    /// Adds a model, a unit of whose cost is `scale` to the scheduler. Returns what its engine can hold.
    fn push(&mut self, info: &EngineInfo, scale: f64) -> Capacity {
        self.engines.push(info.clone());
        self.cost_scales.push(scale);
        METRICS.model_audio.add(0.0, &model_label(info));
        METRICS.model_time.add(0.0, &model_label(info));
        let longest = info.model.cost(info.model.capabilities().max_window_samples, None);
        Capacity {
            batch_size: info.batch_size,
            rows: info.rows,
            memory: info.memory_budget,
            window_cost: (longest as f64 * scale) as usize,
        }
    }
}

impl InferenceLoop {
    pub fn new(
        mut engines: Vec<Box<dyn Engine>>,
        settings: Settings,
        queue_bytes: impl FnOnce(&EngineInfo) -> usize,
    ) -> anyhow::Result<Self> {
        let trials = trials(&mut engines)?;
        // The scheduler's unit is the quickest among the models' own.
        let quickest =
            *trials.iter().min_by(|a, b| a.pace().total_cmp(&b.pace())).context("there is no model")?;
        let mut models = Models::default();
        let tried = engines.iter().zip(&trials);
        let mut capacities = vec![voices::CAPACITY];
        capacities
            .extend(tried.map(|(engine, trial)| models.push(engine.info(), trial.pace() / quickest.pace())));
        let queue_bytes = queue_bytes(&models.engines[0]);
        let scheduler = Scheduler::new(settings, queue_bytes, capacities, quickest.took, quickest.cost);
        let mut labels = vec![[KeyValue::new("model", "speakers")]];
        labels.extend(models.engines.iter().map(model_label));
        let shared = Shared {
            first_models: models,
            all_models: OnceLock::new(),
            trial_pace: quickest.pace(),
            queue_bytes,
            voices_scale: OnceLock::new(),
            state: Mutex::new(State {
                scheduler,
                busy_since: None,
                stopping: false,
                additions: Vec::new(),
                finished: VecDeque::new(),
            }),
            changed: Condvar::new(),
            depth_changed: Notify::new(),
        };
        Ok(Self {
            engines,
            voices: VoiceQueue::default(),
            labels,
            shared: shared.into(),
            running: HashMap::new(),
        })
    }

    fn add_voices(&mut self, load: LoadVoices) -> anyhow::Result<()> {
        let pace = self.voices.load(load()?).context("the speaker models failed their trial")?;
        self.shared.voices_scale.get_or_init(|| pace / self.shared.trial_pace);
        Ok(())
    }

    fn add_engines(&mut self, load: LoadEngines) -> anyhow::Result<()> {
        let mut engines = load()?;
        let trials = trials(&mut engines)?;
        let mut models = self.shared.first_models.clone();
        for (engine, trial) in engines.into_iter().zip(&trials) {
            let capacity = models.push(engine.info(), trial.pace() / self.shared.trial_pace);
            self.shared.state.lock().scheduler.add_model(capacity);
            self.labels.push(model_label(engine.info()));
            self.engines.push(engine);
        }
        self.shared.all_models.set(models).ok().context("models were added before")
    }

    /// Takes in at most one batch between steps, so that the running decode keeps moving.
    pub fn run(&mut self) {
        while let Some((model, batch, scope)) = self.wait_for_work() {
            if model == VOICES {
                self.run_voices(batch, scope);
            } else {
                self.run_engine(model, batch, scope);
            }
        }
    }

    fn run_engine(&mut self, model: usize, batch: Option<Batch<Submission>>, scope: StepScope) {
        let began = Instant::now();
        let mut finished =
            batch.map_or_else(Vec::new, |batch| self.start(model, batch.windows, batch.reason));
        let encoded = Instant::now();
        finished.extend(self.engines[model - FIRST_SPEECH_MODEL].step(scope));
        let mut state = end_step(&self.shared, &self.labels[model], began, encoded);
        for (id, result) in finished {
            let took = state.scheduler.finish(id);
            if let Some((Submission { id, job: Job::Transcribe { window, results }, stage, .. }, entered)) =
                self.running.remove(&id)
            {
                let decode = result.as_ref().ok().and_then(|hypothesis| hypothesis.decode);
                let fallbacks = decode.map_or(0, |decode| decode.fallbacks);
                METRICS.fallbacks.add(fallbacks as u64, &[]);
                trace::note(&stage, "whisperq.fallbacks", fallbacks as i64);
                if result.is_err() {
                    trace::fail(&stage, "internal");
                }
                let stale = state.finished.partition_point(|(at, _)| at.elapsed() > THROUGHPUT_PERIOD);
                state.finished.drain(..stale);
                if !window.detect_only {
                    state.finished.push_back((began, window.seconds()));
                    METRICS.model_audio.add(window.seconds(), &self.labels[model]);
                }
                let _ = results.send(Outcome { id, result, entered, took });
            }
        }
    }

    fn run_voices(&mut self, batch: Option<Batch<Submission>>, scope: StepScope) {
        let began = Instant::now();
        if let Some(Batch { mut windows, reason }) = batch {
            let _span = trace_batch(&mut windows, reason);
            self.enter(windows, began);
        }
        let finished = self.voices.step(scope);
        let mut state = end_step(&self.shared, &self.labels[VOICES], began, began);
        for (id, result) in finished {
            let took = state.scheduler.finish(id);
            if let Some((Submission { id, job: Job::FindVoices { samples, results }, stage, .. }, entered)) =
                self.running.remove(&id)
            {
                METRICS.model_audio.add(whisperq_protocol::seconds(samples.len()), &self.labels[VOICES]);
                if result.is_err() {
                    trace::fail(&stage, "internal");
                }
                let _ = results.send(Outcome { id, result, entered, took });
            }
        }
    }

    /// Gives the model to run. There is no batch if there are only running windows to advance. `None` means stop.
    fn wait_for_work(&mut self) -> Option<(usize, Option<Batch<Submission>>, StepScope)> {
        let shared = self.shared.clone();
        let mut state = shared.state.lock();
        while !state.stopping {
            if let Some((addition, loaded)) = state.additions.pop() {
                let _ = loaded.send(MutexGuard::unlocked(&mut state, || match addition {
                    Addition::Engines(load) => self.add_engines(load),
                    Addition::Voices(load) => self.add_voices(load),
                }));
                continue;
            }
            let now = Instant::now();
            for id in state.scheduler.expire(now) {
                match self.running.remove(&id).map(|(submission, _)| submission.job) {
                    Some(Job::Transcribe { window, .. }) => self.engines[window.model].cancel(id),
                    _ => self.voices.cancel(id),
                }
            }
            let mut batch = state
                .scheduler
                .poll(now)
                .inspect(|batch| METRICS.batches.add(1, &label("reason", batch.reason.name())));
            for (id, submission) in batch.iter_mut().flat_map(|batch| &mut batch.windows) {
                let is_background = state.scheduler.is_background(*id);
                match &mut submission.job {
                    Job::Transcribe { window, .. } => Arc::make_mut(window).background = is_background,
                    Job::FindVoices { samples, .. } => self.voices.push(*id, samples.clone(), is_background),
                }
            }
            if batch.is_some() || !self.running.is_empty() {
                state.busy_since = Some(now);
                return Some((state.scheduler.model(), batch, state.scheduler.scope()));
            }
            match state.scheduler.next_wake() {
                Some(wake) => _ = shared.changed.wait_until(&mut state, wake),
                None => shared.changed.wait(&mut state),
            }
        }
        None
    }

    /// A batch that fails is halved, until a fault is down to the window that causes it.
    fn start(
        &mut self,
        model: usize,
        mut batch: Vec<(WindowId, Submission)>,
        reason: Reason,
    ) -> Vec<Finished> {
        let _span = trace_batch(&mut batch, reason);
        let window = |(id, submission): &(WindowId, Submission)| match &submission.job {
            Job::Transcribe { window, .. } => Some((*id, window.clone())),
            Job::FindVoices { .. } => None,
        };
        let windows: Vec<_> = batch.iter().filter_map(window).collect();
        let started = Instant::now();
        let size = batch.len();
        let fault = self.engines[model - FIRST_SPEECH_MODEL].start(&windows).err();
        if let Some(fault) = fault.as_ref().filter(|_| size > 1) {
            tracing::warn!(%fault, size, "halving a batch");
            METRICS.oom_retries.add((*fault == Fault::OutOfMemory).into(), &[]);
            let second = batch.split_off(size / 2);
            return [batch, second].into_iter().flat_map(|half| self.start(model, half, reason)).collect();
        }
        self.enter(batch, started);
        fault.map_or_else(Vec::new, |fault| vec![(windows[0].0, Err(fault))])
    }

    fn enter(&mut self, batch: Vec<(WindowId, Submission)>, at: Instant) {
        let batch_size = batch.len();
        METRICS.batch_size.record(batch_size as u64, &[]);
        for (id, submission) in batch {
            METRICS.queue_wait.record((at - submission.queued).as_secs_f64(), &[]);
            self.running.insert(id, (submission, Entered { at, batch_size }));
        }
    }
}

/// Accounts for a batch from `began` and a step from `encoded`, and gives the state for the jobs that have finished.
fn end_step<'a>(
    shared: &'a Shared,
    label: &[KeyValue],
    began: Instant,
    encoded: Instant,
) -> MutexGuard<'a, State> {
    METRICS.inference_time.add(began.elapsed().as_secs_f64(), &[]);
    METRICS.model_time.add(began.elapsed().as_secs_f64(), label);
    let mut state = shared.state.lock();
    state.busy_since = None;
    state.scheduler.record(encoded - began, encoded.elapsed());
    state
}

/// A batch belongs to several traces, so its span has a trace of its own and links.
fn trace_batch(batch: &mut [(WindowId, Submission)], reason: Reason) -> Span {
    let size = batch.len() as i64;
    let span = if batch.iter().any(|(_, submission)| trace::is_sampled(&submission.request)) {
        info_span!(parent: None, "batch", whisperq.batch.size = size, whisperq.batch.reason = reason.name())
    } else {
        Span::none()
    };
    batch.iter().for_each(|(_, submission)| trace::link(&span, &submission.request));
    for (_, Submission { job, request, stage, .. }) in batch {
        let audio_s = job.seconds();
        *stage = info_span!(parent: &*request, "inference", whisperq.batch.size = size, whisperq.audio_s = audio_s);
        trace::link(stage, &span);
    }
    span
}
