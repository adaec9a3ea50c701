//! Connects a `Session` to its audio, to the engine, and to whoever takes its events.

use futures_util::future::try_join;
use tokio::sync::{Notify, Semaphore, mpsc};
use whisperq_audio::Recording;
use whisperq_core::session::{self, Action, Event, Routes, Session};
use whisperq_protocol::language::Language;
use whisperq_protocol::{Error, Options, seconds};

use super::demand;
use super::reader::{self, READ_AHEAD, Samples};
use crate::pipeline::{Permits, Pipeline};
use crate::runner::{Admission, Entered};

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
    /// In seconds.
    pub duration: f64,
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

    /// `emit` also gets the recording's duration, as far as that is known. Also returns what was wrong with the audio.
    pub async fn run(
        &self,
        recording: Recording,
        emit: impl FnMut(Event, f64),
    ) -> Result<(Summary, Vec<String>), Error> {
        let needed =
            demand::reading_bytes(&recording, &self.settings).min(demand::reading_budget(self.pipeline));
        let _memory = self.memory.acquire_many(kibibytes(needed)).await;
        let (sender, samples) = mpsc::channel(READ_AHEAD);
        let may_read = Notify::new();
        let transcribing = self.transcribe(recording.duration(), samples, &may_read, emit);
        let reading = async {
            may_read.notified().await;
            reader::read(recording, self.decode_permits, sender).await
        };
        let (warnings, summary) = try_join(reading, transcribing).await?;
        Ok((summary, warnings))
    }

    /// The reader starts with the first permit for a span, and a permit is kept until its span is cut. So the first items of a
    /// list reach the engine before the last are decoded.
    async fn transcribe(
        &self,
        estimate: f64,
        mut samples: mpsc::Receiver<Samples>,
        may_read: &Notify,
        mut emit: impl FnMut(Event, f64),
    ) -> Result<Summary, Error> {
        let mut session = Session::new(self.settings.clone());
        let mut duration = estimate;
        let (sender, mut results) = mpsc::unbounded_channel();
        let (voices_sender, mut voices) = mpsc::unbounded_channel();
        let mut permits = Vec::new();
        let mut entered = None;
        let mut is_filling = false;
        loop {
            match session.poll() {
                Some(Action::Submit(id, window)) => {
                    self.admission.submit(id, window, estimate, sender.clone())
                }
                Some(Action::FindVoices(id, samples)) => {
                    self.admission.find_voices(id, samples, estimate, voices_sender.clone())
                }
                Some(Action::Emit(event)) => emit(event, duration),
                Some(Action::NeedModels) => session.set_routes(self.all_routes().await?),
                Some(Action::Done) => {
                    return Ok(Summary {
                        duration,
                        routes: session.routes().clone(),
                        language: session.language(),
                        language_probability: session.language_probability(),
                        entered,
                    });
                }
                idle @ (Some(Action::NeedAudio) | None) => {
                    permits.truncate(session.unfinished() + usize::from(is_filling));
                    let permit =
                        async move { if is_filling { None } else { self.spans.acquire().await.ok() } };
                    tokio::select! {
                        biased;
                        Some(outcome) = results.recv() => {
                            entered = entered.or((outcome.id == 0).then_some(outcome.entered));
                            session.on_result(outcome.id, outcome.into_result()?);
                        }
                        Some(outcome) = voices.recv() => session.on_pieces(outcome.id, outcome.into_result()?),
                        permit = permit, if idle.is_some() => {
                            permits.extend(permit);
                            may_read.notify_one();
                            (session, is_filling) = self.feed(session, &mut samples).await?;
                            let pushed = seconds(session.pushed());
                            duration = if session.has_ended() { pushed } else { duration.max(pushed) };
                        }
                    }
                }
            }
        }
    }

    /// Cuts a span if it can. A session that needs more samples for that gets the next stretch first. Also returns whether
    /// it still needs more.
    async fn feed(
        &self,
        mut session: Session,
        samples: &mut mpsc::Receiver<Samples>,
    ) -> Result<(Session, bool), Error> {
        let Samples { pieces, is_last } = match session.can_cut() {
            true => Samples::default(),
            false => match samples.recv().await {
                Some(samples) => samples,
                // The reader has failed, and its error ends the request.
                None => std::future::pending().await,
            },
        };
        let cutting = self.decode_permits.run(move || {
            pieces.iter().for_each(|channels| session.push(channels));
            if is_last {
                session.end();
            }
            let is_filling = !session.cut() && !session.has_ended();
            Ok((session, is_filling))
        });
        cutting.await
    }
}

fn kibibytes(bytes: usize) -> u32 {
    bytes.div_ceil(1024).min(1 << 28) as u32
}
