//! Connects a `Session` to its audio, to the engine, and to whoever takes its events.

use std::time::{Duration, Instant};

use tokio::sync::{Semaphore, mpsc};
use tracing::{Instrument, info_span};
use whisperq_audio::Recording;
use whisperq_core::session::{self, Action, Event, Routes, Session};
use whisperq_protocol::language::Language;
use whisperq_protocol::{Error, Options};

use super::demand;
use crate::pipeline::{Permits, Pipeline};
use crate::runner::{Admission, Entered};

/// A slice of decoding ends after about this long, so that costly audio neither holds up others nor outlives its request.
const DECODING_SLICE: Duration = Duration::from_millis(25);

/// Serves all the recordings of one request.
pub struct Driver<'a> {
    pipeline: &'a Pipeline,
    options: &'a Options,
    settings: session::Settings,
    admission: &'a Admission,
    decode_permits: &'a Permits,
    /// The memory for the recordings that are being read, in KiB.
    memory: Semaphore,
    /// A permit for each span that is decoded and not yet transcribed, so that many recordings together take
    /// no more memory than one.
    spans: Semaphore,
}

/// What is known when a recording is done.
pub struct Summary {
    pub recording: Recording,
    pub routes: Routes,
    pub language: Option<Language>,
    pub language_probability: Option<f64>,
    /// When the recording's first window entered the engine.
    pub entered: Option<Entered>,
}

impl<'a> Driver<'a> {
    pub fn new(
        pipeline: &'a Pipeline,
        options: &'a Options,
        settings: session::Settings,
        admission: &'a Admission,
        decode_permits: &'a Permits,
    ) -> Self {
        let memory = Semaphore::new(kibibytes(demand::reading_budget(pipeline)) as usize);
        let spans = Semaphore::new(settings.ahead);
        Self { pipeline, options, settings, admission, decode_permits, memory, spans }
    }

    pub fn routes(&self) -> &Routes {
        &self.settings.routes
    }

    /// The routes once the deferred models have been loaded.
    async fn all_routes(&self) -> Result<Routes, Error> {
        let warning = self.pipeline.load_second_opinion().await;
        let mut routes = self.pipeline.session_settings(self.options, &mut Vec::new())?.routes;
        routes.all[0].warnings.extend(warning);
        Ok(routes)
    }

    /// `emit` also gets the recording's duration, as far as that is known.
    pub async fn run(
        &self,
        mut recording: Recording,
        mut emit: impl FnMut(Event, f64),
    ) -> Result<Summary, Error> {
        let needed =
            demand::reading_bytes(&recording, &self.settings).min(demand::reading_budget(self.pipeline));
        let _memory = self.memory.acquire_many(kibibytes(needed)).await;
        let mut session = Session::new(self.settings.clone());
        let estimate = recording.duration();
        let (sender, mut results) = mpsc::unbounded_channel();
        let mut permits = Vec::new();
        let mut entered = None;
        loop {
            match session.poll() {
                Some(Action::Submit(id, window)) => {
                    self.admission.submit(id, window, estimate, sender.clone())
                }
                Some(Action::Emit(event)) => emit(event, recording.duration()),
                Some(Action::NeedModels) => session.set_routes(self.all_routes().await?),
                Some(Action::Done) => {
                    return Ok(Summary {
                        recording,
                        routes: session.routes().clone(),
                        language: session.language(),
                        language_probability: session.language_probability(),
                        entered,
                    });
                }
                idle @ (Some(Action::NeedAudio) | None) => {
                    permits.truncate(session.unfinished());
                    tokio::select! {
                        biased;
                        Some(outcome) = results.recv() => {
                            entered = entered.or((outcome.id == 0).then_some(outcome.entered));
                            let hypothesis = outcome.result.map_err(|fault| Error::internal(fault.to_string()))?;
                            session.on_result(outcome.id, hypothesis);
                        }
                        Ok(permit) = self.spans.acquire(), if idle.is_some() => {
                            permits.push(permit);
                            let decoding = self.decode_permits.run(move || feed(session, recording));
                            (session, recording) = decoding.instrument(info_span!("decode")).await?;
                        }
                    }
                }
            }
        }
    }
}

fn kibibytes(bytes: usize) -> u32 {
    bytes.div_ceil(1024).min(1 << 28) as u32
}

/// Decodes up to the next span, or until the slice is over.
fn feed(mut session: Session, mut recording: Recording) -> Result<(Session, Recording), Error> {
    let began = Instant::now();
    while !session.cut() && began.elapsed() < DECODING_SLICE {
        let Some(channels) = recording.read()? else {
            session.end();
            session.cut();
            break;
        };
        session.push(&channels);
    }
    Ok((session, recording))
}
