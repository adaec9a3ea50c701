//! Connects a `Session` to its audio, to the engine, and to whoever takes its events.

use std::sync::Arc;
use std::time::Instant;

use tokio::sync::{Semaphore, mpsc};
use tracing::{Instrument, info_span};
use whisperq_audio::Recording;
use whisperq_core::session::{self, Action, Event, Routes, Session};
use whisperq_protocol::Error;
use whisperq_protocol::language::Language;

use super::{Admission, in_turn};

/// It serves all the recordings of one request.
pub struct Driver<'a> {
    settings: session::Settings,
    admission: &'a Admission,
    decoders: &'a Arc<Semaphore>,
    /// One for each span that is decoded and not yet transcribed, so that many recordings together take
    /// no more memory than one.
    permits: Semaphore,
}

/// What is known when a recording is done.
pub struct Summary {
    pub recording: Recording,
    pub language: Option<Language>,
    pub language_probability: Option<f64>,
    /// When its first window entered the engine, and in a batch of how many.
    pub entered: Option<(Instant, usize)>,
}

impl<'a> Driver<'a> {
    pub fn new(settings: session::Settings, admission: &'a Admission, decoders: &'a Arc<Semaphore>) -> Self {
        Self { permits: Semaphore::new(settings.ahead), settings, admission, decoders }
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
        let (mut session, estimate) = (Session::new(self.settings.clone()), recording.duration());
        let (sender, mut results) = mpsc::unbounded_channel();
        let (mut permits, mut entered) = (Vec::new(), None);
        loop {
            match session.poll() {
                Some(Action::Submit(id, window)) => {
                    self.admission.submit(id, window, estimate, sender.clone())
                }
                Some(Action::Emit(event)) => emit(event, recording.duration()),
                Some(Action::Done) => {
                    return Ok(Summary {
                        recording,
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
                            let decoding = in_turn(self.decoders, move || feed(session, recording));
                            (session, recording) = decoding.instrument(info_span!("decode")).await?;
                        }
                    }
                }
            }
        }
    }
}

/// Decodes only up to the next span, so that hours of silence cannot hold a thread.
fn feed(mut session: Session, mut recording: Recording) -> Result<(Session, Recording), Error> {
    while !session.cut() {
        let Some(channels) = recording.read()? else {
            session.end();
            session.cut();
            break;
        };
        session.push(&channels);
    }
    Ok((session, recording))
}
