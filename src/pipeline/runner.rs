//! The inference thread, which drives the scheduler and the engine, and the handles to it.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::Context;
use tokio::sync::oneshot;
use tracing::{Span, info_span};

use crate::engine::{self, About, Engine, Fault, Heard, Turn, Window, WindowId};
use crate::model::Model;
use crate::protocol::{Error, SAMPLE_RATE, seconds};
use crate::schedule::{Batch, Busy, Class, Demand, Lane, Limit, Limits, Reason, Scheduler, Ticket, Work};
use crate::settings::Settings;
use crate::telemetry::{METRICS, label, trace};

/// The throughput is that of this much time.
const RECENT: Duration = Duration::from_secs(60);

pub struct Outcome {
    pub heard: Heard,
    pub started: Instant,
    pub batch_size: usize,
}

struct Submission {
    window: Arc<Window>,
    queued: Instant,
    request: Span,
    /// The stage that the window is in.
    stage: Span,
    reply: oneshot::Sender<Result<Outcome, Fault>>,
}

pub struct Runner {
    shared: Arc<Shared>,
    thread: JoinHandle<()>,
    hang: Duration,
    started: Instant,
}

struct Shared {
    about: About,
    state: Mutex<State>,
    changed: Condvar,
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
    /// Returns once the engine has loaded and heard a trial window.
    pub fn start(model: Arc<Model>, settings: &Settings) -> anyhow::Result<Self> {
        let (loaded, ready) = mpsc::channel();
        let (hang, settings) = (settings.engine.hang, settings.clone());
        let thread = std::thread::Builder::new().name("inference".into()).spawn(move || {
            match prepare(model, &settings) {
                Err(error) => drop(loaded.send(Err(error))),
                Ok((engine, shared)) => {
                    let _ = loaded.send(Ok(shared.clone()));
                    Driver { engine, shared, running: HashMap::new() }.run();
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

    pub fn about(&self) -> &About {
        &self.shared.about
    }

    pub fn admit(&self, class: Class, bytes: usize) -> Result<Admission, Error> {
        let ticket = self.shared.lock().scheduler.admit(class, bytes).map_err(refusal)?;
        METRICS.queue_depth.add(1, &[]);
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

    /// Seconds of audio that the engine has lately heard in a second.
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

    /// Does not return if the request's deadline passes or the engine dies; the caller watches for both.
    pub async fn submit(&self, mut window: Window) -> Result<Outcome, Error> {
        if let Some(mel) = self.shared.about.mel.clone() {
            let (samples, (done, spectrogram)) = (window.samples.clone(), oneshot::channel());
            rayon::spawn(move || drop(done.send(mel.spectrogram(&samples).into())));
            window.spectrogram = spectrogram.await.ok();
        }
        let (reply, outcome) = oneshot::channel();
        let (about, now) = (&self.shared.about, Instant::now());
        let cost = about.positions(window.samples.len(), window.language());
        let lane = Lane { language: window.language(), task: window.task };
        let (bulk, request, stage) = (window.bulk, Span::current(), info_span!("queue"));
        let payload = Submission { window: window.into(), queued: now, request, stage, reply };
        let work = Work { lane, cost, bytes: about.bytes(cost), bulk, payload };
        self.shared.update(|state| state.scheduler.push(now, self.ticket, work));
        match outcome.await {
            Ok(outcome) => outcome.map_err(|fault| Error::internal(fault.to_string())),
            Err(_) => std::future::pending().await,
        }
    }
}

impl Drop for Admission {
    fn drop(&mut self) {
        METRICS.queue_depth.add(-1, &[]);
        self.shared.update(|state| state.scheduler.release(self.ticket));
    }
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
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

fn prepare(model: Arc<Model>, settings: &Settings) -> anyhow::Result<(Box<dyn Engine>, Arc<Shared>)> {
    let mut engine = engine::load(model, settings)?;
    let about = engine.about().clone();
    // The highest temperature has no fallback, so a model that makes no sense of silence is quick too.
    let trial = Window { temperature: 1.0, ..Window::plain(vec![0.0; 5 * SAMPLE_RATE]) };
    let (cost, began) = (about.positions(trial.samples.len(), trial.language()), Instant::now());
    engine.start(&[(0, trial.into())]).context("the engine failed its trial")?;
    if let Some((_, outcome)) = (0..8).find_map(|_| engine.step(Turn::All).pop()) {
        outcome.context("the engine failed its trial")?;
    }
    engine.cancel(0);
    let limits = Limits {
        max_size: about.batch_size,
        max_wait: settings.batch.max_wait,
        max_encode: settings.batch.max_encode,
        starvation: settings.batch.starvation,
        rows: about.rows,
        memory: about.memory_budget,
        max_depth: settings.queue.max_depth,
        max_bytes: settings.queue.max_bytes,
    };
    let state = State {
        scheduler: Scheduler::new(limits, began.elapsed(), cost),
        busy_since: None,
        stopping: false,
        finished: VecDeque::new(),
    };
    Ok((engine, Arc::new(Shared { about, state: Mutex::new(state), changed: Condvar::new() })))
}

struct Driver {
    engine: Box<dyn Engine>,
    shared: Arc<Shared>,
    /// With when each started, and in a batch of how many.
    running: HashMap<WindowId, (Submission, Instant, usize)>,
}

impl Driver {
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
            for (id, heard) in finished {
                state.scheduler.finish(id);
                if let Some((submission, started, batch_size)) = self.running.remove(&id) {
                    let fallbacks = heard.as_ref().map_or(0, |heard| heard.fallbacks);
                    METRICS.fallbacks.add(fallbacks.into(), &[]);
                    trace::note(&submission.stage, "whisperq.fallbacks", i64::from(fallbacks));
                    if heard.is_err() {
                        trace::fail(&submission.stage, "internal");
                    }
                    let stale = state.finished.partition_point(|(at, _)| at.elapsed() > RECENT);
                    state.finished.drain(..stale);
                    state.finished.push_back((began, seconds(submission.window.samples.len())));
                    let _ = submission.reply.send(heard.map(|heard| Outcome { heard, started, batch_size }));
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
            let batch = state
                .scheduler
                .poll(now)
                .inspect(|batch| METRICS.batches.add(1, &label("reason", batch.reason.name())));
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
    ) -> Vec<(WindowId, Result<Heard, Fault>)> {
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
            self.running.insert(id, (submission, started, size));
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
        let audio_s = seconds(window.samples.len());
        *stage = info_span!(parent: &*request, "inference", whisperq.batch.size = size, whisperq.audio_s = audio_s);
        trace::link(stage, &span);
    }
    span
}
