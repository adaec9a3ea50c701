//! The inference thread, which drives the scheduler and the engine, and the handles to it.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::Context;
use tokio::sync::Notify;
use tokio::sync::mpsc::UnboundedSender;
use tracing::{Span, info_span};
use whisperq_core::schedule::{
    Batch, Busy, Capacity, Class, Demand, Lane, Limit, Reason, Scheduler, Settings, Ticket, Work,
};
use whisperq_engine::{Engine, EngineInfo, Fault, Hypothesis, Turn, Window, WindowId};
use whisperq_protocol::{Error, SAMPLE_RATE};

use crate::telemetry::{METRICS, label, trace};

/// The throughput is that of this much time.
const RECENT: Duration = Duration::from_secs(60);

pub struct Outcome {
    /// As it was submitted.
    pub id: WindowId,
    pub result: Result<Hypothesis, Fault>,
    /// When the window entered the engine, and in a batch of how many.
    pub entered: (Instant, usize),
}

struct Submission {
    id: WindowId,
    window: Arc<Window>,
    queued: Instant,
    request: Span,
    /// The stage that the window is in.
    stage: Span,
    results: UnboundedSender<Outcome>,
}

pub struct Runner {
    shared: Arc<Shared>,
    thread: JoinHandle<()>,
    hang: Duration,
    started: Instant,
}

struct Shared {
    info: EngineInfo,
    state: Mutex<State>,
    changed: Condvar,
    depth_changed: Notify,
}

struct State {
    scheduler: Scheduler<Submission>,
    /// When the engine began the call that it is in.
    busy_since: Option<Instant>,
    stopping: bool,
    /// When recent windows finished, and their seconds of audio.
    finished: VecDeque<(Instant, f64)>,
}

/// A request's place in the queue. Dropping it drops the request's remaining work.
pub struct Admission {
    shared: Arc<Shared>,
    ticket: Ticket,
}

impl Runner {
    /// `load` runs on the inference thread. Returns once the engine has run a trial window.
    pub fn start(
        load: impl FnOnce() -> anyhow::Result<Box<dyn Engine>> + Send + 'static,
        settings: Settings,
        hang: Duration,
    ) -> anyhow::Result<Self> {
        let (loaded, ready) = std::sync::mpsc::channel();
        let thread = std::thread::Builder::new().name("inference".into()).spawn(move || {
            match load().and_then(|engine| prepare(engine, settings)) {
                Err(error) => drop(loaded.send(Err(error))),
                Ok((engine, shared)) => {
                    let _ = loaded.send(Ok(shared.clone()));
                    InferenceLoop { engine, shared, running: HashMap::new() }.run();
                }
            }
        })?;
        Ok(Self {
            shared: ready.recv().context("the engine died while loading")??,
            thread,
            hang,
            started: Instant::now(),
        })
    }

    pub fn info(&self) -> &EngineInfo {
        &self.shared.info
    }

    pub fn admit(&self, class: Class, bytes: usize) -> Result<Admission, Error> {
        let ticket = self.shared.lock().scheduler.admit(class, bytes).map_err(refusal)?;
        self.shared.count(1);
        Ok(Admission { shared: self.shared.clone(), ticket })
    }

    pub fn has_room(&self, bytes: usize) -> bool {
        self.shared.lock().scheduler.check_room(bytes).is_ok()
    }

    pub fn check_wait(&self, class: Class, patience: Duration) -> Result<(), Error> {
        self.shared.lock().scheduler.check_wait(class, patience).map_err(refusal)
    }

    pub fn depth(&self) -> usize {
        self.shared.lock().scheduler.depth()
    }

    /// Returns when a request is admitted or released. Only one task may wait here.
    pub async fn depth_changed(&self) {
        self.shared.depth_changed.notified().await
    }

    /// Seconds of audio that the engine has lately transcribed in a second.
    pub fn throughput(&self) -> f64 {
        let state = self.shared.lock();
        let recent = state.finished.iter().filter(|(at, _)| at.elapsed() < RECENT);
        recent.fold(0.0, |total, (_, seconds)| total + seconds)
            / self.started.elapsed().min(RECENT).as_secs_f64()
    }

    /// Why the engine can no longer be used, if it cannot.
    pub fn fault(&self) -> Option<&'static str> {
        if self.thread.is_finished() {
            return Some("the engine has died");
        }
        let hangs = self.shared.lock().busy_since.is_some_and(|since| since.elapsed() > self.hang);
        hangs.then_some("the engine has been in one step for longer than engine.hang_s")
    }
}

impl Drop for Runner {
    fn drop(&mut self) {
        self.shared.update(|state| state.stopping = true);
        // A GPU's driver wants its memory back before the process ends, but the engine may be stuck.
        let patience = Instant::now() + Duration::from_secs(2);
        while self.fault().is_none() && Instant::now() < patience {
            std::thread::sleep(Duration::from_millis(2));
        }
    }
}

impl Admission {
    pub fn size(&self, demand: Demand) -> Result<(), Error> {
        self.shared.lock().scheduler.size(Instant::now(), self.ticket, demand).map_err(refusal)
    }

    /// No outcome comes if the request's deadline passes or the engine dies; the caller watches for both.
    pub fn submit(
        &self,
        id: WindowId,
        mut window: Window,
        recording_s: f64,
        results: UnboundedSender<Outcome>,
    ) {
        let (shared, ticket, request) = (self.shared.clone(), self.ticket, Span::current());
        let push = move || {
            let (info, stage) = (&shared.info, info_span!(parent: &request, "queue"));
            window.spectrogram = info.mel.as_ref().map(|mel| mel.spectrogram(&window.samples).into());
            let lane = Lane { language: window.language(), task: window.task };
            let (cost, now) = (info.model.cost(window.samples.len(), lane.language), Instant::now());
            let payload = Submission { id, window: window.into(), queued: now, request, stage, results };
            let work = Work { lane, cost, bytes: info.bytes(cost), recording_s, payload };
            shared.update(|state| state.scheduler.push(now, ticket, work));
        };
        if self.shared.info.mel.is_some() { rayon::spawn(push) } else { push() }
    }
}

impl Drop for Admission {
    fn drop(&mut self) {
        self.shared.update(|state| state.scheduler.release(self.ticket));
        self.shared.count(-1);
    }
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn count(&self, admitted: i64) {
        METRICS.queue_depth.add(admitted, &[]);
        self.depth_changed.notify_one();
    }

    fn update(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.lock());
        self.changed.notify_one();
    }
}

fn refusal(busy: Busy) -> Error {
    let cause = match busy.limit {
        Limit::Depth => "the queue is at queue.max_depth",
        Limit::Bytes => "the queue is at queue.max_bytes",
        Limit::Deadline => "the wait in the queue would come too near the request's deadline",
    };
    Error::busy(format!("{cause}; retry after retry_after_ms, or add workers"), busy.retry_after)
}

fn prepare(
    mut engine: Box<dyn Engine>,
    settings: Settings,
) -> anyhow::Result<(Box<dyn Engine>, Arc<Shared>)> {
    let info = engine.info().clone();
    // whisper.cpp has no fallback from the highest temperature, so a model that makes no sense of silence is quick too.
    let trial = Window { temperature: 1.0, ..Window::plain(vec![0.0; 5 * SAMPLE_RATE]) };
    let (cost, began) = (info.model.cost(trial.samples.len(), trial.language()), Instant::now());
    engine.start(&[(0, trial.into())]).context("the engine failed its trial")?;
    if let Some((_, outcome)) = (0..8).find_map(|_| engine.step(Turn::All).pop()) {
        outcome.context("the engine failed its trial")?;
    }
    engine.cancel(0);
    let window_cost = info.model.cost(info.model.capabilities().max_window_samples, None);
    let capacity =
        Capacity { batch_size: info.batch_size, rows: info.rows, memory: info.memory_budget, window_cost };
    let state = State {
        scheduler: Scheduler::new(settings, capacity, began.elapsed(), cost),
        busy_since: None,
        stopping: false,
        finished: VecDeque::new(),
    };
    Ok((
        engine,
        Arc::new(Shared {
            info,
            state: Mutex::new(state),
            changed: Condvar::new(),
            depth_changed: Notify::new(),
        }),
    ))
}

struct InferenceLoop {
    engine: Box<dyn Engine>,
    shared: Arc<Shared>,
    /// With when each started, and in a batch of how many.
    running: HashMap<WindowId, (Submission, (Instant, usize))>,
}

impl InferenceLoop {
    /// Takes in at most one batch between steps, so that the running decode keeps moving.
    fn run(&mut self) {
        while let Some((batch, turn)) = self.wait_for_work() {
            let began = Instant::now();
            let mut finished = batch.map_or_else(Vec::new, |batch| self.start(batch.windows, batch.reason));
            let encoded = Instant::now();
            finished.extend(self.engine.step(turn));
            METRICS.inference_time.add(began.elapsed().as_secs_f64(), &[]);

            let mut state = self.shared.lock();
            state.busy_since = None;
            state.scheduler.record(encoded - began, encoded.elapsed());
            for (id, result) in finished {
                state.scheduler.finish(id);
                if let Some((submission, entered)) = self.running.remove(&id) {
                    let decode = result.as_ref().ok().and_then(|hypothesis| hypothesis.decode);
                    let fallbacks = decode.map_or(0, |decode| decode.fallbacks);
                    METRICS.fallbacks.add(fallbacks as u64, &[]);
                    trace::note(&submission.stage, "whisperq.fallbacks", fallbacks as i64);
                    if result.is_err() {
                        trace::fail(&submission.stage, "internal");
                    }
                    let stale = state.finished.partition_point(|(at, _)| at.elapsed() > RECENT);
                    state.finished.drain(..stale);
                    state.finished.push_back((began, submission.window.seconds()));
                    let _ = submission.results.send(Outcome { id: submission.id, result, entered });
                }
            }
        }
    }

    /// There is no batch if there are only running windows to advance. `None` means stop.
    fn wait_for_work(&mut self) -> Option<(Option<Batch<Submission>>, Turn)> {
        let mut state = self.shared.lock();
        while !state.stopping {
            let now = Instant::now();
            for id in state.scheduler.expire(now) {
                self.engine.cancel(id);
                self.running.remove(&id);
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
                return Some((batch, state.scheduler.turn()));
            }
            state = match state.scheduler.next_wake() {
                Some(wake) => {
                    self.shared
                        .changed
                        .wait_timeout(state, wake - now)
                        .unwrap_or_else(PoisonError::into_inner)
                        .0
                }
                None => self.shared.changed.wait(state).unwrap_or_else(PoisonError::into_inner),
            };
        }
        None
    }

    /// A batch that fails is halved, until a fault is down to the window that causes it.
    fn start(
        &mut self,
        mut batch: Vec<(WindowId, Submission)>,
        reason: Reason,
    ) -> Vec<(WindowId, Result<Hypothesis, Fault>)> {
        let _span = trace_batch(&mut batch, reason);
        let windows: Vec<_> = batch.iter().map(|(id, submission)| (*id, submission.window.clone())).collect();
        let (started, size) = (Instant::now(), batch.len());
        let fault = self.engine.start(&windows).err();
        if let Some(fault) = fault.as_ref().filter(|_| size > 1) {
            tracing::warn!(%fault, size, "halving a batch");
            METRICS.oom_retries.add((*fault == Fault::OutOfMemory).into(), &[]);
            let second = batch.split_off(size / 2);
            return [batch, second].into_iter().flat_map(|half| self.start(half, reason)).collect();
        }
        METRICS.batch_size.record(size as u64, &[]);
        for (id, submission) in batch {
            METRICS.queue_wait.record((started - submission.queued).as_secs_f64(), &[]);
            self.running.insert(id, (submission, (started, size)));
        }
        fault.map_or_else(Vec::new, |fault| vec![(windows[0].0, Err(fault))])
    }
}

/// A batch belongs to several traces, so its span has a trace of its own and links.
fn trace_batch(batch: &mut [(WindowId, Submission)], reason: Reason) -> Span {
    let size = batch.len() as i64;
    let span = if batch.iter().any(|(_, submission)| trace::is_sampled(&submission.request)) {
        info_span!(parent: None, "batch", messaging.batch.message_count = size, whisperq.batch.reason = reason.name())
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
