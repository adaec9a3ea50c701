//! The handles to the inference thread.

mod inference;
mod shared;
mod voices;

use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::Context;
use tokio::sync::mpsc::UnboundedSender;
use tracing::{Span, info_span};
use whisperq_core::schedule::{Busy, Class, Demand, Lane, Limit, Settings, Ticket, Work};
use whisperq_model::{EngineInfo, Piece, Window, WindowId};
use whisperq_protocol::{Error, Priority, Task};

use inference::InferenceLoop;
pub use shared::{Addition, Entered, LoadEngines, Outcome};
use shared::{FIRST_SPEECH_MODEL, Job, Shared, Submission, THROUGHPUT_PERIOD, VOICES};

pub struct Runner {
    shared: Arc<Shared>,
    thread: JoinHandle<()>,
    hang: Duration,
    started: Instant,
}

/// A request's place in the queue. Dropping it drops the request's remaining work.
pub struct Admission {
    shared: Arc<Shared>,
    ticket: Ticket,
    /// Requests count in the queue's depth, and live work does not.
    is_queued: bool,
}

impl Runner {
    /// Returns once each engine has run a trial window. `queue_bytes` is given the first engine.
    pub fn start(
        load: LoadEngines,
        settings: Settings,
        queue_bytes: impl FnOnce(&EngineInfo) -> usize + Send + 'static,
        hang: Duration,
    ) -> anyhow::Result<Self> {
        let (loaded, ready) = mpsc::channel();
        let thread = std::thread::Builder::new().name("inference".into()).spawn(move || {
            match load().and_then(|engines| InferenceLoop::new(engines, settings, queue_bytes)) {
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

    /// Gives a function that loads more models, and blocks until they have run their trials. Engines can be added only once.
    pub fn adder(&self) -> impl Fn(Addition) -> anyhow::Result<()> + use<> {
        let shared = self.shared.clone();
        move |addition| {
            let (loaded, ready) = mpsc::channel();
            // Once the thread is stopping, the sender is dropped, which ends the wait.
            shared.update(|state| state.additions.extend((!state.stopping).then_some((addition, loaded))));
            ready.recv().context("the engine died while loading")?
        }
    }

    /// One for each model that is loaded, in the order of the settings.
    pub fn engines(&self) -> &[EngineInfo] {
        &self.shared.models().engines
    }

    /// The cost of a window like `template` with so many samples.
    pub fn cost(&self, template: &Window, samples: usize) -> usize {
        self.shared.cost(template, samples)
    }

    /// The cost of finding the voices in so many samples, once the speaker models are loaded.
    pub fn voices_cost(&self, samples: usize) -> usize {
        self.shared.voices_cost(samples)
    }

    pub fn admit(&self, priority: Priority, class: Class, bytes: usize) -> Result<Admission, Error> {
        let ticket = self
            .shared
            .state
            .lock()
            .scheduler
            .admit(Instant::now(), priority, class, bytes)
            .map_err(refusal)?;
        self.shared.add_to_depth(1);
        Ok(Admission { shared: self.shared.clone(), ticket, is_queued: true })
    }

    pub fn admit_stream(&self, bytes: usize) -> Result<Admission, Error> {
        let ticket = self.shared.state.lock().scheduler.admit_stream(bytes).map_err(refusal)?;
        Ok(Admission { shared: self.shared.clone(), ticket, is_queued: false })
    }

    pub fn admit_partial(&self, deadline: Instant) -> Admission {
        let ticket = self.shared.state.lock().scheduler.admit_partial(deadline);
        Admission { shared: self.shared.clone(), ticket, is_queued: false }
    }

    /// The seconds that a unit of cost took in the trial at start-up, which ran alone.
    pub fn trial_pace(&self) -> f64 {
        self.shared.trial_pace
    }

    /// `queue.max_bytes`, with "auto" resolved.
    pub fn queue_bytes(&self) -> usize {
        self.shared.queue_bytes
    }

    pub fn has_room(&self, priority: Priority, bytes: usize) -> bool {
        self.shared.state.lock().scheduler.check_room(Instant::now(), priority, bytes).is_ok()
    }

    pub fn check_wait(&self, priority: Priority, class: Class, max_wait: Duration) -> Result<(), Error> {
        self.shared.state.lock().scheduler.check_wait(priority, class, max_wait).map_err(refusal)
    }

    pub fn depth(&self) -> usize {
        self.shared.state.lock().scheduler.depth()
    }

    pub fn backlog(&self) -> Duration {
        self.shared.state.lock().scheduler.backlog()
    }

    pub fn time_for_jobs(&self, count: usize) -> Duration {
        self.shared.state.lock().scheduler.time_for_jobs(count)
    }

    /// Returns when a request is admitted or released. Only one task may wait here.
    pub async fn depth_changed(&self) {
        self.shared.depth_changed.notified().await
    }

    /// Seconds of audio that the engine has lately transcribed in a second.
    pub fn throughput(&self) -> f64 {
        let state = self.shared.state.lock();
        let recent = state.finished.iter().filter(|(at, _)| at.elapsed() < THROUGHPUT_PERIOD);
        recent.fold(0.0, |total, (_, seconds)| total + seconds)
            / self.started.elapsed().min(THROUGHPUT_PERIOD).as_secs_f64()
    }

    /// Why the engine can no longer be used, if it cannot.
    pub fn fault(&self) -> Option<&'static str> {
        if self.thread.is_finished() {
            return Some("the engine has died");
        }
        let hangs = self.shared.state.lock().busy_since.is_some_and(|since| since.elapsed() > self.hang);
        hangs.then_some("the engine has been in one step for longer than engine.hang_s")
    }

    /// Returns when the engine can no longer be used, and says why.
    pub async fn broken(&self) -> &'static str {
        loop {
            tokio::time::sleep(Duration::from_millis(500)).await;
            if let Some(fault) = self.fault() {
                return fault;
            }
        }
    }
}

impl Drop for Runner {
    fn drop(&mut self) {
        self.shared.update(|state| {
            state.stopping = true;
            state.additions.clear();
        });
        // A GPU's driver wants its memory back before the process ends, but the engine may be stuck.
        let deadline = Instant::now() + Duration::from_secs(2);
        while self.fault().is_none() && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(2));
        }
    }
}

impl Admission {
    pub fn size(&self, demand: Demand) -> Result<(), Error> {
        self.shared.state.lock().scheduler.size(Instant::now(), self.ticket, demand).map_err(refusal)
    }

    /// No outcome comes if the request's deadline passes or the engine dies; the caller watches for both.
    pub fn submit(
        &self,
        id: WindowId,
        mut window: Window,
        recording_s: f64,
        results: UnboundedSender<Outcome>,
    ) {
        let shared = self.shared.clone();
        let ticket = self.ticket;
        let request = Span::current();
        let needs_spectrogram = shared.models().engines[window.model].mel.is_some();
        let push = move || {
            let info = &shared.models().engines[window.model];
            let stage = info_span!(parent: &request, "queue");
            window.spectrogram = info.mel.as_ref().map(|mel| mel.of_window(&window).into());
            let lane = Lane {
                model: FIRST_SPEECH_MODEL + window.model,
                language: window.language(),
                task: window.task,
            };
            let bytes = info.bytes(info.model.cost(window.samples.len(), lane.language));
            let cost = shared.cost(&window, window.samples.len());
            let now = Instant::now();
            let payload = Submission {
                id,
                job: Job::Transcribe { window: window.into(), results },
                queued: now,
                request,
                stage,
            };
            let work = Work { lane, cost, bytes, recording_s, payload };
            shared.update(|state| state.scheduler.push(now, ticket, work));
        };
        if needs_spectrogram { rayon::spawn(push) } else { push() }
    }

    /// As `submit`, for the speaker models, which must have been loaded.
    pub fn find_voices(
        &self,
        id: WindowId,
        samples: Arc<[f32]>,
        recording_s: f64,
        results: UnboundedSender<Outcome<Vec<Piece>>>,
    ) {
        let request = Span::current();
        let stage = info_span!(parent: &request, "queue");
        let lane = Lane { model: VOICES, language: None, task: Task::Transcribe };
        let cost = self.shared.voices_cost(samples.len());
        let now = Instant::now();
        let payload =
            Submission { id, job: Job::FindVoices { samples, results }, queued: now, request, stage };
        let work = Work { lane, cost, bytes: 0, recording_s, payload };
        self.shared.update(|state| state.scheduler.push(now, self.ticket, work));
    }
}

impl Drop for Admission {
    fn drop(&mut self) {
        self.shared.update(|state| state.scheduler.release(self.ticket));
        if self.is_queued {
            self.shared.add_to_depth(-1);
        }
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
