//! One request from admission to answer: read it, open its audio, and see its recordings through.
//!
//! `open` makes recordings of its audio and `demand` reckons their cost. `driver` runs each one's session against
//! the engine in `runner`, and `reply` writes the result. `live` does the same for a stream.

mod deferred;
mod demand;
mod driver;
mod live;
mod open;
mod reply;
mod runner;
mod timeout;
mod turns;
mod voice;

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::future::join_all;
use tokio::sync::mpsc;
use tracing::{Instrument, Span, info_span};
use whisperq_core::schedule::Class;
use whisperq_core::session::{self, Detection, Routes};
use whisperq_model::SpeechModel;
use whisperq_protocol::names::new_id;
use whisperq_protocol::request::{Envelope, Input, Request};
use whisperq_protocol::{Answer, Error, ErrorCode, Options, Priority, Progress, Results};

use crate::settings::runtime::Settings;
use crate::temporary;
pub use deferred::Deferred;
use driver::Driver;
pub use live::Live;
pub use open::{Objects, Reserve, UsedObject};
use open::{Opened, Opener};
use reply::Replier;
pub use runner::{Admission, Runner};
use timeout::Timeout;
pub use turns::Turns;
pub use voice::VoiceDetector;

/// A message as it arrived.
#[derive(Clone)]
pub struct Call {
    pub body: Bytes,
    pub options_header: Option<String>,
    pub arrived: Instant,
    /// A job's, or the one that a request gives.
    pub id: Option<String>,
    pub class: Class,
    /// If it gives one.
    pub priority: Option<Priority>,
    /// Its caller waits however slow the worker is, so `limits.request_timeout_s` bounds only the time until it begins.
    pub keep_alive: bool,
    /// What the transport has to tell the caller.
    pub warnings: Vec<String>,
    pub progress: Option<mpsc::UnboundedSender<Progress>>,
    /// The objects that have been fetched for it. Its clones share them.
    pub fetched: Arc<std::sync::Mutex<Vec<UsedObject>>>,
    pub span: Span,
}

pub struct Answered {
    pub answer: Answer,
    pub accept_object: bool,
    /// The objects that were transcribed.
    pub objects: Vec<UsedObject>,
    /// With an error: how long after its arrival the request had to begin, if that is known.
    pub patience: Option<Duration>,
}

impl Answered {
    pub fn failure(id: impl Into<String>, error: Error) -> Self {
        Self { answer: Answer::failure(id, error), accept_object: false, objects: Vec::new(), patience: None }
    }
}

pub struct Pipeline {
    pub runner: Runner,
    pub worker: String,
    pub voice: VoiceDetector,
    settings: Settings,
    deferred: Option<Deferred>,
    defaults: Arc<Options>,
    job_defaults: Arc<Options>,
    /// For parsing and decoding, which take moments.
    decoders: Turns,
    /// For measuring an object, which can take seconds.
    surveyors: Turns,
    /// For ffmpeg, which can take minutes.
    converters: Turns,
    temporary: temporary::Budget,
    streams: live::Streams,
}

impl Pipeline {
    pub fn new(
        runner: Runner,
        deferred: Option<Deferred>,
        voice: VoiceDetector,
        settings: &Settings,
        worker: String,
    ) -> anyhow::Result<Self> {
        let mut job_defaults = settings.defaults.clone();
        (job_defaults.timeout_ms, job_defaults.accept_object) = (None, Some(true));
        let pipeline = Self {
            decoders: Turns::new(settings.engine.threads.max(2)),
            surveyors: Turns::new(settings.engine.threads.clamp(2, 8)),
            converters: Turns::new(settings.engine.threads.clamp(2, 8)),
            temporary: temporary::Budget::new(settings.max_temp_bytes),
            streams: live::Streams::default(),
            settings: settings.clone(),
            defaults: settings.defaults.clone().into(),
            job_defaults: job_defaults.into(),
            runner,
            deferred,
            voice,
            worker,
        };
        match pipeline.session_settings(&settings.defaults, &mut Vec::new()) {
            Err(error) if pipeline.deferred.is_none() => {
                anyhow::bail!("the [defaults] settings: {}", error.message)
            }
            _ => Ok(pipeline),
        }
    }

    /// Takes no time worth mentioning, so that a full worker can refuse at once.
    pub fn admit(&self, call: &Call) -> Result<Admission, Error> {
        let _span = info_span!(parent: &call.span, "admit");
        self.runner.admit(self.priority(call), call.class, held(call.body.len()))
    }

    pub fn priority(&self, call: &Call) -> Priority {
        call.priority.or(self.defaults.priority).unwrap_or_default()
    }

    pub fn has_room(&self, priority: Priority, body_bytes: usize) -> bool {
        self.runner.has_room(priority, held(body_bytes))
    }

    /// Whether a request that came now could begin within this time.
    pub fn has_time(&self, priority: Priority, patience: Duration) -> bool {
        self.runner.check_wait(priority, Class::Request, patience).is_ok()
    }

    pub async fn answer(&self, admission: Admission, call: &Call, objects: &dyn Objects) -> Answered {
        let defaults = if call.class == Class::Job { &self.job_defaults } else { &self.defaults }.clone();
        let (body, header) = (call.body.clone(), call.options_header.clone());
        let decoders = self.decoders.share(self.priority(call));
        let read = decoders.run(move || {
            let envelope = Envelope::open(body, header.as_deref());
            Ok((envelope.id.clone(), envelope.read(&defaults)))
        });
        let (id, request) =
            read.instrument(info_span!("read")).await.unwrap_or_else(|error| (None, Err(error)));
        let id = call.id.clone().or(id).unwrap_or_else(new_id);
        let timeout = Timeout {
            arrived: call.arrived,
            given: request.as_ref().ok().and_then(|request| request.options.timeout()),
            usual: (call.class == Class::Request).then_some(self.settings.request_timeout),
            keep_alive: call.keep_alive,
        };
        let patience = timeout.patience().filter(|_| request.is_ok());
        let answered = async {
            let request = request?;
            // A job that is past its deadline must end in a time-out, and not be given back for ever.
            if let Some(left) = patience.and_then(|patience| patience.checked_sub(call.arrived.elapsed())) {
                self.runner.check_wait(self.priority(call), call.class, left)?;
            }
            self.transcribe(&id, request, timeout, &admission, call, objects).await
        };
        answered.await.unwrap_or_else(|error| Answered { patience, ..Answered::failure(&id, error) })
    }

    async fn transcribe(
        &self,
        id: &str,
        request: Request,
        timeout: Timeout,
        admission: &Admission,
        call: &Call,
        objects: &dyn Objects,
    ) -> Result<Answered, Error> {
        let Request { input, options, mut warnings } = request;
        warnings.extend(call.warnings.iter().cloned());
        let (is_list, audios) = match input {
            Input::One(audio) => (false, vec![Ok(audio)]),
            Input::Items(items) => (true, items),
        };
        let most = self.settings.max_items;
        if audios.len() > most {
            return Err(Error::too_large(format!(
                "`items` has {} entries and limits.max_items is {most}",
                audios.len()
            )));
        }
        if let Some(deferred) = self.deferred.as_ref().filter(|_| !Routes::suffice(&options, &self.models()))
        {
            deferred.load().await.map_err(Error::internal)?;
        }
        let session = self.session_settings(&options, &mut warnings)?;

        let decoders = &self.decoders.share(self.priority(call));
        let opener = Opener::new(self, objects, &options, self.priority(call), is_list, decoders);
        let opening = join_all(audios.into_iter().map(|audio| opener.open(audio)));
        let opened = timeout.limit(None, opening.instrument(info_span!("open"))).await?;
        // An item must not fail for good where another try would serve it.
        if let Some(busy) =
            opened.iter().filter_map(|opened| opened.as_ref().err()).find(|error| is_busy(error))
        {
            return Err(busy.clone());
        }
        let audio_s = {
            let recordings: Vec<_> = opened.iter().flatten().map(|(recording, _)| recording).collect();
            if !recordings.is_empty() {
                admission.size(self.demand(&recordings, &session, timeout))?;
            }
            demand::audio_seconds(&recordings)
        };

        let driver = &Driver::new(self, &options, session, admission, decoders);
        let replier = &Replier { pipeline: self, call, id, options: &options, reports: 0.into() };
        let transcribe = |(index, opened): (usize, Opened)| async move {
            let (recording, object) = opened?;
            let reply = replier.transcribe(driver, is_list.then_some(index), recording);
            Ok::<_, Error>((timeout.limit(Some(audio_s), reply).await??, object))
        };
        let mut replies = join_all(opened.into_iter().enumerate().map(transcribe)).await;
        let objects = replies.iter().flatten().filter_map(|(_, object)| object.clone()).collect();
        let answer = if is_list {
            let first_model = replies.iter().flatten().map(|(reply, _)| reply.model.clone()).next();
            let entries = replies.into_iter().map(|result| {
                result
                    .map_or_else(|error| Answer::failure(id, error), |(reply, _)| Answer::Reply(reply.into()))
            });
            Answer::Results(Results {
                id: id.to_owned(),
                results: entries.collect(),
                warnings,
                model: first_model.unwrap_or_else(|| driver.routes().route(None).name.clone()),
                worker: self.worker.clone(),
            })
        } else {
            let (mut reply, _) = replies.remove(0)?;
            reply.warnings.splice(..0, warnings);
            Answer::Reply(reply.into())
        };
        Ok(Answered { answer, accept_object: options.accept_object == Some(true), objects, patience: None })
    }

    fn session_settings(
        &self,
        options: &Options,
        warnings: &mut Vec<String>,
    ) -> Result<session::Settings, Error> {
        let detects = options.detect_voice.unwrap_or(self.settings.audio.detect_voice);
        let detection = if detects { self.voice.detection() } else { Detection::Off };
        // Asked first, since models that arrive in between do no harm then.
        let has_more = self.deferred.as_ref().is_some_and(Deferred::is_pending);
        let mut settings =
            session::Settings::new(options, &self.models(), detection, self.windows_ahead(), warnings)?;
        settings.routes.has_more = has_more;
        Ok(settings)
    }

    /// For a session that wants a second opinion of the deferred models. It can do without, so a failure is a warning.
    async fn more_routes(&self, options: &Options) -> Result<Routes, Error> {
        let failure = match &self.deferred {
            Some(deferred) => deferred.load().await.err(),
            None => None,
        };
        let mut routes = self.session_settings(options, &mut Vec::new())?.routes;
        routes.all[0]
            .warnings
            .extend(failure.map(|cause| format!("doubtful speech got no second opinion: {cause}")));
        Ok(routes)
    }

    fn models(&self) -> Vec<Arc<dyn SpeechModel>> {
        self.runner.engines().iter().map(|info| info.model.clone()).collect()
    }
}

fn is_busy(error: &Error) -> bool {
    error.code == ErrorCode::Busy
}

/// A body may be held twice: as it came, and as its fields.
fn held(body_bytes: usize) -> usize {
    body_bytes.saturating_mul(2)
}
