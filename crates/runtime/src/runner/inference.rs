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

use super::shared::{Entered, LoadEngines, Models, Outcome, Shared, State, Submission, THROUGHPUT_PERIOD};
use crate::telemetry::{METRICS, label, trace};

pub(super) struct InferenceLoop {
    engines: Vec<Box<dyn Engine>>,
    /// Each engine's label for metrics.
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
        let capacities =
            tried.map(|(engine, trial)| models.push(engine.info(), trial.pace() / quickest.pace())).collect();
        let queue_bytes = queue_bytes(&models.engines[0]);
        let scheduler = Scheduler::new(settings, queue_bytes, capacities, quickest.took, quickest.cost);
        let labels = models.engines.iter().map(model_label).collect();
        let shared = Shared {
            first_models: models,
            all_models: OnceLock::new(),
            trial_pace: quickest.pace(),
            queue_bytes,
            state: Mutex::new(State {
                scheduler,
                busy_since: None,
                stopping: false,
                addition: None,
                finished: VecDeque::new(),
            }),
            changed: Condvar::new(),
            depth_changed: Notify::new(),
        };
        Ok(Self { engines, labels, shared: shared.into(), running: HashMap::new() })
    }

    fn add(&mut self, load: LoadEngines) -> anyhow::Result<()> {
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
            let began = Instant::now();
            let mut finished =
                batch.map_or_else(Vec::new, |batch| self.start(model, batch.windows, batch.reason));
            let encoded = Instant::now();
            finished.extend(self.engines[model].step(scope));
            METRICS.inference_time.add(began.elapsed().as_secs_f64(), &[]);
            METRICS.model_time.add(began.elapsed().as_secs_f64(), &self.labels[model]);

            let mut state = self.shared.state.lock();
            state.busy_since = None;
            state.scheduler.record(encoded - began, encoded.elapsed());
            for (id, result) in finished {
                let took = state.scheduler.finish(id);
                if let Some((submission, entered)) = self.running.remove(&id) {
                    let decode = result.as_ref().ok().and_then(|hypothesis| hypothesis.decode);
                    let fallbacks = decode.map_or(0, |decode| decode.fallbacks);
                    METRICS.fallbacks.add(fallbacks as u64, &[]);
                    trace::note(&submission.stage, "whisperq.fallbacks", fallbacks as i64);
                    if result.is_err() {
                        trace::fail(&submission.stage, "internal");
                    }
                    let stale = state.finished.partition_point(|(at, _)| at.elapsed() > THROUGHPUT_PERIOD);
                    state.finished.drain(..stale);
                    if !submission.window.detect_only {
                        state.finished.push_back((began, submission.window.seconds()));
                        METRICS.model_audio.add(submission.window.seconds(), &self.labels[model]);
                    }
                    let _ = submission.results.send(Outcome { id: submission.id, result, entered, took });
                }
            }
        }
    }

    /// Gives the model to run. There is no batch if there are only running windows to advance. `None` means stop.
    fn wait_for_work(&mut self) -> Option<(usize, Option<Batch<Submission>>, StepScope)> {
        let shared = self.shared.clone();
        let mut state = shared.state.lock();
        while !state.stopping {
            if let Some((load, loaded)) = state.addition.take() {
                let _ = loaded.send(MutexGuard::unlocked(&mut state, || self.add(load)));
                continue;
            }
            let now = Instant::now();
            for id in state.scheduler.expire(now) {
                if let Some((submission, _)) = self.running.remove(&id) {
                    self.engines[submission.window.model].cancel(id);
                }
            }
            let mut batch = state
                .scheduler
                .poll(now)
                .inspect(|batch| METRICS.batches.add(1, &label("reason", batch.reason.name())));
            for (id, submission) in batch.iter_mut().flat_map(|batch| &mut batch.windows) {
                Arc::make_mut(&mut submission.window).background = state.scheduler.is_background(*id);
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
        let windows: Vec<_> = batch.iter().map(|(id, submission)| (*id, submission.window.clone())).collect();
        let started = Instant::now();
        let size = batch.len();
        let fault = self.engines[model].start(&windows).err();
        if let Some(fault) = fault.as_ref().filter(|_| size > 1) {
            tracing::warn!(%fault, size, "halving a batch");
            METRICS.oom_retries.add((*fault == Fault::OutOfMemory).into(), &[]);
            let second = batch.split_off(size / 2);
            return [batch, second].into_iter().flat_map(|half| self.start(model, half, reason)).collect();
        }
        METRICS.batch_size.record(size as u64, &[]);
        for (id, submission) in batch {
            METRICS.queue_wait.record((started - submission.queued).as_secs_f64(), &[]);
            self.running.insert(id, (submission, Entered { at: started, batch_size: size }));
        }
        fault.map_or_else(Vec::new, |fault| vec![(windows[0].0, Err(fault))])
    }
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
    for (_, Submission { window, request, stage, .. }) in batch {
        let audio_s = window.seconds();
        *stage = info_span!(parent: &*request, "inference", whisperq.batch.size = size, whisperq.audio_s = audio_s);
        trace::link(stage, &span);
    }
    span
}
