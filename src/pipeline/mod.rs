//! One request from admission to answer: read it, open its audio, and see its recordings through.
//!
//! `driver` runs each recording's session against the engine in `runner`, and `reply` writes the result.

mod driver;
mod reply;
mod runner;
mod timeout;

use std::fs::File;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::future::{BoxFuture, join_all};
use serde::{Deserialize, Serialize};
use tokio::sync::{Semaphore, mpsc};
use tracing::{Instrument, Span, info_span};
use whisperq_audio::{Ffmpeg, Recording, Sound, Source, Track, Unopened};
use whisperq_core::schedule::{Class, Demand, Priority};
use whisperq_core::session::{self, Detection};
use whisperq_protocol::names::new_id;
use whisperq_protocol::request::{Audio, Envelope, Input, Request};
use whisperq_protocol::{Answer, Error, Options, Progress, Results, samples, seconds};

use crate::settings::Settings;
use driver::Driver;
use reply::Replier;
pub use runner::{Admission, Runner};
use timeout::Timeout;

/// A message as it arrived.
#[derive(Clone)]
pub struct Call {
    pub body: Bytes,
    pub options_header: Option<String>,
    pub arrived: Instant,
    /// The id of a durable job.
    pub job: Option<String>,
    /// What the transport has to tell the caller.
    pub warnings: Vec<String>,
    pub progress: Option<mpsc::UnboundedSender<Progress>>,
    pub span: Span,
}

impl Call {
    fn class(&self) -> Class {
        if self.job.is_some() { Class::Job } else { Class::Request }
    }
}

/// Where audio that a request only names comes from.
pub trait Objects: Sync {
    /// A private copy of the object, and its digest.
    fn fetch<'a>(&'a self, name: &'a str) -> BoxFuture<'a, Result<(File, String), Error>>;
}

pub struct Answered {
    pub answer: Answer,
    pub accept_object: bool,
    /// The objects that were transcribed.
    pub objects: Vec<UsedObject>,
    /// With an error: how long after its arrival the request had to begin, if that is known.
    pub patience: Option<Duration>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct UsedObject {
    pub name: String,
    pub digest: String,
    pub delete_after: bool,
}

impl Answered {
    pub fn failure(id: impl Into<String>, error: Error) -> Self {
        Self { answer: Answer::failure(id, error), accept_object: false, objects: Vec::new(), patience: None }
    }
}

type Opened = Result<(Recording, Option<UsedObject>), Error>;

pub struct Pipeline {
    pub runner: Runner,
    pub worker: String,
    settings: Settings,
    detection: Detection,
    defaults: Arc<Options>,
    job_defaults: Arc<Options>,
    /// Parsing and decoding share the cores with inference, and a burst must not swamp it.
    decoders: Arc<Semaphore>,
    /// ffmpeg can take minutes, and must not hold up the decoders.
    converters: Arc<Semaphore>,
}

impl Pipeline {
    pub fn new(
        runner: Runner,
        detection: Detection,
        settings: &Settings,
        worker: String,
    ) -> anyhow::Result<Self> {
        let mut job_defaults = settings.defaults.clone();
        (job_defaults.timeout_ms, job_defaults.accept_object) = (None, Some(true));
        let pipeline = Self {
            decoders: Semaphore::new(settings.engine.threads.max(2)).into(),
            converters: Semaphore::new(settings.engine.threads.clamp(2, 8)).into(),
            settings: settings.clone(),
            defaults: settings.defaults.clone().into(),
            job_defaults: job_defaults.into(),
            runner,
            detection,
            worker,
        };
        match pipeline.session_settings(&settings.defaults, &mut Vec::new()) {
            Ok(_) => Ok(pipeline),
            Err(error) => anyhow::bail!("the [defaults] settings: {}", error.message),
        }
    }

    /// Takes no time worth mentioning, so that a full worker can refuse at once.
    pub fn admit(&self, call: &Call) -> Result<Admission, Error> {
        let _span = info_span!(parent: &call.span, "admit");
        self.runner.admit(call.class(), held(call.body.len()))
    }

    pub fn has_room(&self, body_bytes: usize) -> bool {
        self.runner.has_room(held(body_bytes))
    }

    /// Whether a request that came now could begin within this time.
    pub fn has_time(&self, patience: Duration) -> bool {
        self.runner.check_wait(Class::Request, patience).is_ok()
    }

    pub async fn answer(&self, admission: Admission, call: &Call, objects: &dyn Objects) -> Answered {
        let defaults = if call.job.is_some() { &self.job_defaults } else { &self.defaults }.clone();
        let (body, header) = (call.body.clone(), call.options_header.clone());
        let read = in_turn(&self.decoders, move || {
            let envelope = Envelope::open(body, header.as_deref());
            Ok((envelope.id.clone(), envelope.read(&defaults)))
        });
        let (id, request) =
            read.instrument(info_span!("read")).await.unwrap_or_else(|error| (None, Err(error)));
        let id = call.job.clone().or(id).unwrap_or_else(new_id);
        let timeout = Timeout {
            arrived: call.arrived,
            given: request.as_ref().ok().and_then(|request| request.options.timeout()),
            usual: call.job.is_none().then_some(self.settings.pool.request_timeout),
        };
        let patience = timeout.patience().filter(|_| request.is_ok());
        let answered = async {
            let request = request?;
            // A job that is past its deadline must end in a time-out, and not be given back for ever.
            if let Some(left) = patience.and_then(|patience| patience.checked_sub(call.arrived.elapsed())) {
                self.runner.check_wait(call.class(), left)?;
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
        let session = self.session_settings(&options, &mut warnings)?;

        let opening = join_all(audios.into_iter().map(|audio| self.open(audio, &options, objects)));
        let opened = timeout.limit(None, opening.instrument(info_span!("open"))).await?;
        let recordings = opened.iter().flatten().map(|(recording, _)| recording);
        let durations: Vec<f64> =
            recordings.flat_map(|recording| vec![recording.duration(); recording.channels()]).collect();
        if !durations.is_empty() {
            admission.size(self.demand(&durations, &session, timeout))?;
        }

        let (driver, audio_s) = (&Driver::new(session, admission, &self.decoders), durations.iter().sum());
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
                model: first_model.unwrap_or_else(|| driver.routes().writer(None).name.clone()),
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
        // One request alone can fill a batch.
        let engines = self.runner.engines();
        let ahead = engines.iter().map(|info| info.batch_size).fold(2, usize::max);
        let models: Vec<_> = engines.iter().map(|info| info.model.clone()).collect();
        let detects = options.detect_voice.unwrap_or(self.settings.audio.detect_voice);
        let detection = if detects { self.detection.clone() } else { Detection::Off };
        session::Settings::new(options, &models, detection, ahead, warnings)
    }

    async fn open(&self, audio: Result<Audio, Error>, options: &Options, objects: &dyn Objects) -> Opened {
        let (sound, used) = match audio? {
            Audio::File(bytes) => (Sound::File(Source::Bytes(bytes)), None),
            Audio::Pcm(pcm) => (Sound::Raw(pcm), None),
            Audio::Object(object) => {
                let (file, digest) = objects.fetch(&object.name).await?;
                (
                    Sound::File(file.into()),
                    Some(UsedObject { name: object.name, digest, delete_after: object.delete_after }),
                )
            }
        };
        let (track, split) =
            (Track { number: options.track, language: options.given_language() }, options.splits());
        let open = |ffmpeg: Option<Ffmpeg>| {
            let (sound, limits) = (sound.clone(), self.settings.audio.limits.clone());
            move || Ok(Recording::open(&sound, track, split, &limits, ffmpeg.as_ref()))
        };
        let opened = match (in_turn(&self.decoders, open(None)).await?, self.settings.audio.ffmpeg.clone()) {
            (Err(Unopened::Foreign(_)), Some(program)) => {
                let waiter = Arc::new(());
                let ffmpeg = Ffmpeg {
                    program,
                    timeout: self.settings.pool.ffmpeg_timeout,
                    waiter: Arc::downgrade(&waiter),
                };
                in_turn(&self.converters, open(Some(ffmpeg))).instrument(info_span!("ffmpeg")).await?
            }
            (opened, _) => opened,
        };
        Ok((opened.map_err(Unopened::into_error)?, used))
    }

    /// `durations` has one for each channel that is transcribed.
    fn demand(&self, durations: &[f64], session: &session::Settings, timeout: Timeout) -> Demand {
        // Where one model detects the language and another may write it, both count.
        let (first, engines) = (&session.routes.first.template, self.runner.engines());
        let templates =
            || [first].into_iter().chain(session.routes.others.first().map(|other| &other.template));
        let cost = |duration: &f64| {
            let windows = (duration / seconds(session.cutting.window)).ceil().max(1.0);
            let each = templates().map(|template| self.runner.cost(template, samples(duration / windows)));
            windows as usize * each.sum::<usize>()
        };
        let total: f64 = durations.iter().sum();
        // Each has one more window that is still being cut.
        let windows =
            (session.ahead + durations.len()) * engines[first.model].model.capabilities().max_window_samples;
        let voting = if first.language().is_none() { durations.len() * session::MAX_HELD_SAMPLES } else { 0 };
        let held = samples(total).min(windows + voting);
        Demand {
            cost: durations.iter().map(cost).sum(),
            bytes: held * size_of::<f32>()
                + engines[first.model].mel.as_ref().map_or(0, |mel| mel.bytes(held)),
            deadline: timeout.deadline(Some(total)),
            priority: Priority::Normal,
        }
    }
}

/// The turn lasts as long as the work, even if nobody waits for it any more.
async fn in_turn<T: Send + 'static>(
    turns: &Arc<Semaphore>,
    work: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    let turn = turns.clone().acquire_owned().await;
    let outcome = tokio::task::spawn_blocking(move || (work(), drop(turn)).0).await;
    outcome.unwrap_or_else(|_| Err(Error::internal("the worker failed while reading the request")))
}

/// A body may be held twice: as it came, and as its fields.
fn held(body_bytes: usize) -> usize {
    body_bytes.saturating_mul(2)
}
