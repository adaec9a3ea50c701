//! Connects a `Session` to its audio, to the engine, and to whoever takes its events.

use std::time::{Duration, Instant};

use tokio::sync::{Semaphore, mpsc};
use tracing::{Instrument, info_span};
use whisperq_audio::Recording;
use whisperq_core::session::{self, Action, Event, Routes, Session};
use whisperq_protocol::language::Language;
use whisperq_protocol::{Error, Options};

use super::turns::Share;
use super::{Admission, Pipeline, demand};

/// A turn at decoding ends after about this long, so that costly audio neither holds up others nor outlives its request.
const DECODING_TURN: Duration = Duration::from_millis(25);

/// It serves all the recordings of one request.
pub struct Driver<'a> {
    pipeline: &'a Pipeline,
    options: &'a Options,
    settings: session::Settings,
    admission: &'a Admission,
    decoders: &'a Share,
    /// For the recordings that are being read, and how much there is in all. Both are in KiB.
    memory: (Semaphore, u32),
    /// One for each span that is decoded and not yet transcribed, so that many recordings together take
    /// no more memory than one.
    permits: Semaphore,
}

/// What is known when a recording is done.
pub struct Summary {
    pub recording: Recording,
    pub routes: Routes,
    pub language: Option<Language>,
    pub language_probability: Option<f64>,
    /// When its first window entered the engine, and in a batch of how many.
    pub entered: Option<(Instant, usize)>,
}

impl<'a> Driver<'a> {
    pub fn new(
        pipeline: &'a Pipeline,
        options: &'a Options,
        settings: session::Settings,
        admission: &'a Admission,
        decoders: &'a Share,
    ) -> Self {
        let reading = kibibytes(pipeline.reading_bytes());
        let (memory, permits) = ((Semaphore::new(reading as usize), reading), Semaphore::new(settings.ahead));
        Self { pipeline, options, settings, admission, decoders, memory, permits }
    }

    pub fn routes(&self) -> &Routes {
        &self.settings.routes
    }

    /// `emit` also gets the recording's duration, as far as that is known.
    pub async fn run(
        &self,
        mut recording: Recording,
        mut emit: impl FnMut(Event, f64),
    ) -> Result<Summary, Error> {
        let needed = kibibytes(demand::reading_bytes(&recording, &self.settings));
        let _memory = self.memory.0.acquire_many(needed.min(self.memory.1)).await;
        let (mut session, estimate) = (Session::new(self.settings.clone()), recording.duration());
        let (sender, mut results) = mpsc::unbounded_channel();
        let (mut permits, mut entered) = (Vec::new(), None);
        loop {
            match session.poll() {
                Some(Action::Submit(id, window)) => {
                    self.admission.submit(id, window, estimate, sender.clone())
                }
                Some(Action::Emit(event)) => emit(event, recording.duration()),
                Some(Action::NeedModels) => {
                    session.set_routes(self.pipeline.more_routes(self.options).await?)
                }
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
                        Ok(permit) = self.permits.acquire(), if idle.is_some() => {
                            permits.push(permit);
                            let decoding = self.decoders.run(move || feed(session, recording));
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

/// Decodes up to the next span, or until the turn is over.
fn feed(mut session: Session, mut recording: Recording) -> Result<(Session, Recording), Error> {
    let began = Instant::now();
    while !session.cut() && began.elapsed() < DECODING_TURN {
        let Some(channels) = recording.read()? else {
            session.end();
            session.cut();
            break;
        };
        session.push(&channels);
    }
    Ok((session, recording))
}
