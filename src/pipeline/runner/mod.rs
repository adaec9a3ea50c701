//! The handles to the inference thread, and the state that they share with it.

mod inference;

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::Context;
use tokio::sync::Notify;
use tokio::sync::mpsc::UnboundedSender;
use tracing::{Span, info_span};
use whisperq_core::schedule::{Busy, Class, Demand, Lane, Limit, Scheduler, Settings, Ticket, Work};
use whisperq_model::{Engine, EngineInfo, Fault, Hypothesis, Window, WindowId};
use whisperq_protocol::{Error, Priority};

use crate::telemetry::METRICS;
use inference::InferenceLoop;

/// The throughput is that of this much time.
const RECENT: Duration = Duration::from_secs(60);

pub struct Outcome {
    /// As it was submitted.
    pub id: WindowId,
    pub result: Result<Hypothesis, Fault>,
    /// When the window entered the engine, and in a batch of how many.
    pub entered: (Instant, usize),
    /// Its part of the engine's time.
    pub took: Duration,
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

/// It runs on the inference thread.
type Load = Box<dyn FnOnce() -> anyhow::Result<Vec<Box<dyn Engine>>> + Send>;

#[derive(Clone, Default)]
struct Models {
    /// Both by model.
    engines: Vec<EngineInfo>,
    /// What a unit of its cost is to the scheduler.
    cost_scales: Vec<f64>,
}

struct Shared {
    first_models: Models,
    /// Those and the ones that `Runner::adder` brought.
    all_models: OnceLock<Models>,
    /// The seconds for one of the scheduler's units in the trial at start-up.
    trial_pace: f64,
    state: Mutex<State>,
    changed: Condvar,
    depth_changed: Notify,
}

struct State {
    scheduler: Scheduler<Submission>,
    /// When the engine began the call that it is in.
    busy_since: Option<Instant>,
    stopping: bool,
    /// Models to load before the next step, and who waits for them.
    addition: Option<(Load, mpsc::Sender<anyhow::Result<()>>)>,
    /// When recent windows finished, and their seconds of audio.
    finished: VecDeque<(Instant, f64)>,
}

/// A request's place in the queue. Dropping it drops the request's remaining work.
pub struct Admission {
    shared: Arc<Shared>,
    ticket: Ticket,
    /// It counts in the queue's depth, as live work does not.
    is_queued: bool,
}

impl Runner {
    /// `load` runs on the inference thread. Returns once each engine has run a trial window.
    pub fn start(
        load: impl FnOnce() -> anyhow::Result<Vec<Box<dyn Engine>>> + Send + 'static,
        settings: Settings,
        hang: Duration,
    ) -> anyhow::Result<Self> {
        let (loaded, ready) = mpsc::channel();
        let thread = std::thread::Builder::new().name("inference".into()).spawn(move || {
            match load().and_then(|engines| InferenceLoop::new(engines, settings)) {
                Err(error) => drop(loaded.send(Err(error))),
                Ok(mut inference) => {
                    let _ = loaded.send(Ok(inference.shared.clone()));
                    inference.run();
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

    /// Gives a function that loads more models, and blocks until they have run their trials. It works once.
    pub fn adder(&self) -> impl FnOnce(Load) -> anyhow::Result<()> + use<> {
        let shared = self.shared.clone();
        move |load| {
            let (loaded, ready) = mpsc::channel();
            shared.update(|state| state.addition = Some((load, loaded)));
            ready.recv().context("the engine died while loading")?
        }
    }

    /// One for each model that is loaded, in the order of the settings.
    pub fn engines(&self) -> &[EngineInfo] {
        &self.shared.models().engines
    }

    /// Of a window like `template` with so many samples.
    pub fn cost(&self, template: &Window, samples: usize) -> usize {
        self.shared.cost(template, samples)
    }

    pub fn admit(&self, priority: Priority, class: Class, bytes: usize) -> Result<Admission, Error> {
        let ticket =
            self.shared.lock().scheduler.admit(Instant::now(), priority, class, bytes).map_err(refusal)?;
        self.shared.count(1);
        Ok(Admission { shared: self.shared.clone(), ticket, is_queued: true })
    }

    pub fn admit_stream(&self, bytes: usize) -> Result<Admission, Error> {
        let ticket = self.shared.lock().scheduler.admit_stream(bytes).map_err(refusal)?;
        Ok(Admission { shared: self.shared.clone(), ticket, is_queued: false })
    }

    pub fn admit_partial(&self, deadline: Instant) -> Admission {
        let ticket = self.shared.lock().scheduler.admit_partial(deadline);
        Admission { shared: self.shared.clone(), ticket, is_queued: false }
    }

    /// The seconds that a unit of cost took in the trial at start-up, which ran alone.
    pub fn trial_pace(&self) -> f64 {
        self.shared.trial_pace
    }

    pub fn has_room(&self, priority: Priority, bytes: usize) -> bool {
        self.shared.lock().scheduler.check_room(Instant::now(), priority, bytes).is_ok()
    }

    pub fn check_wait(&self, priority: Priority, class: Class, patience: Duration) -> Result<(), Error> {
        self.shared.lock().scheduler.check_wait(priority, class, patience).map_err(refusal)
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
        let needs_spectrogram = shared.models().engines[window.model].mel.is_some();
        let push = move || {
            let (info, stage) =
                (&shared.models().engines[window.model], info_span!(parent: &request, "queue"));
            window.spectrogram = info.mel.as_ref().map(|mel| mel.spectrogram(&window.samples).into());
            let lane = Lane { model: window.model, language: window.language(), task: window.task };
            let bytes = info.bytes(info.model.cost(window.samples.len(), lane.language));
            let (cost, now) = (shared.cost(&window, window.samples.len()), Instant::now());
            let payload = Submission { id, window: window.into(), queued: now, request, stage, results };
            let work = Work { lane, cost, bytes, recording_s, payload };
            shared.update(|state| state.scheduler.push(now, ticket, work));
        };
        if needs_spectrogram { rayon::spawn(push) } else { push() }
    }
}

impl Drop for Admission {
    fn drop(&mut self) {
        self.shared.update(|state| state.scheduler.release(self.ticket));
        if self.is_queued {
            self.shared.count(-1);
        }
    }
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn cost(&self, template: &Window, samples: usize) -> usize {
        let Models { engines, cost_scales } = self.models();
        let own = engines[template.model].model.cost(samples, template.language());
        (own as f64 * cost_scales[template.model]) as usize
    }

    fn models(&self) -> &Models {
        self.all_models.get().unwrap_or(&self.first_models)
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
        Limit::Depth(excess) => {
            format!("the queue is full: {}", excess.describe("queue.max_depth", "requests"))
        }
        Limit::Bytes(excess) => format!("the queue is full: {}", excess.describe("queue.max_bytes", "bytes")),
        Limit::Deadline { needed, left } => format!(
            "it could take {} ms in this queue, and the request's deadline, from timeout_ms or limits.request_timeout_s, is in {} ms",
            needed.as_millis(),
            left.as_millis()
        ),
    };
    Error::busy(format!("{cause}; retry after retry_after_ms, or add workers"), busy.retry_after)
}
