//! One request from admission to answer: read it, open its audio, and see its windows through.

mod clip;
mod hearing;
mod language;
mod runner;

use std::fs::File;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::future::{BoxFuture, join_all};
use serde::{Deserialize, Serialize};
use tokio::sync::{Semaphore, mpsc};
use tokio_util::sync::CancellationToken;
use tracing::{Instrument, Span, info_span};

use crate::audio::{Cutting, Ffmpeg, Recording, Sound, Source, Unopened};
use crate::engine::WINDOW_SAMPLES;
use crate::model::Model;
use crate::protocol::options::{Options, Task};
use crate::protocol::request::{Audio, Envelope, Input, Request};
use crate::protocol::{Answer, Error, ErrorCode, Progress, Results, SAMPLE_RATE};
use crate::schedule::{Class, Demand};
use crate::settings::Settings;
use clip::Clip;
pub use runner::{Admission, Runner};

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
    pub model: Arc<Model>,
    settings: Settings,
    defaults: Arc<Options>,
    job_defaults: Arc<Options>,
    /// Parsing and decoding share the cores with inference, and a burst must not swamp it.
    decoders: Arc<Semaphore>,
    /// ffmpeg can take minutes, and must not hold up the decoders.
    converters: Arc<Semaphore>,
}

impl Pipeline {
    pub fn start(model: Arc<Model>, settings: &Settings, worker: String) -> anyhow::Result<Self> {
        language::candidates(&model, &settings.defaults)
            .map_err(|error| anyhow::anyhow!("the [defaults] settings: {}", error.message))?;
        Ok(Self {
            runner: Runner::start(model.clone(), settings)?,
            decoders: Semaphore::new(settings.engine.threads.max(2)).into(),
            converters: Semaphore::new(settings.engine.threads.clamp(2, 8)).into(),
            settings: settings.clone(),
            defaults: settings.defaults.clone().into(),
            job_defaults: Options { timeout: None, accept_object: true, ..settings.defaults.clone() }.into(),
            worker,
            model,
        })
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
        let read = self.blocking(move || {
            let envelope = Envelope::open(body, header.as_deref());
            Ok((envelope.id.clone(), envelope.read(&defaults)))
        });
        let (id, request) =
            read.instrument(info_span!("read")).await.unwrap_or_else(|error| (None, Err(error)));
        let id = call.job.clone().or(id).unwrap_or_else(new_id);
        // The audio's length is added to the usual time-out for the sake of its own work. If it also
        // bought a longer wait, an overloaded worker would take only the longest clips.
        let usual = call.job.is_none().then_some(self.settings.limits.request_timeout);
        let patience = request.as_ref().ok().and_then(|request| request.options.timeout.or(usual));
        let answered = async {
            let request = request?;
            // A job that is past its deadline must end in a time-out, and not be given back for ever.
            if let Some(left) = patience.and_then(|patience| patience.checked_sub(call.arrived.elapsed())) {
                self.runner.check_wait(call.class(), left)?;
            }
            self.transcribe(&id, request, &admission, call, objects).await
        };
        answered.await.unwrap_or_else(|error| Answered { patience, ..Answered::failure(&id, error) })
    }

    async fn transcribe(
        &self,
        id: &str,
        request: Request,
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
        let most = self.settings.limits.max_items;
        if audios.len() > most {
            return Err(Error::too_large(format!(
                "`items` has {} entries and limits.max_items is {most}",
                audios.len()
            )));
        }
        let arrived = call.arrived;
        let clip = Clip::new(self, admission, call, id, &options, &mut warnings)?;

        let opening = join_all(audios.into_iter().map(|audio| self.open(audio, &options, objects)));
        let opening = opening.instrument(info_span!("open"));
        let opened =
            until(options.timeout.map(|timeout| arrived + timeout), arrived, async { Ok(opening.await) })
                .await?;
        let durations: Vec<f64> = opened
            .iter()
            .flatten()
            .map(|(recording, _)| recording)
            .flat_map(|recording| vec![recording.duration(); recording.streams()])
            .collect();
        let demand = self.demand(&durations, &options, call);
        if !durations.is_empty() {
            admission.size(demand)?;
        }

        let clip = &clip;
        let hear = |(index, opened): (usize, Opened)| async move {
            let (recording, object) = opened?;
            Ok::<_, Error>((
                until(demand.deadline, arrived, clip.transcribe(is_list.then_some(index), recording)).await?,
                object,
            ))
        };
        let hearing = join_all(opened.into_iter().enumerate().map(hear));
        let mut heard = hearing.await;
        let objects = heard.iter().flatten().filter_map(|(_, object)| object.clone()).collect();
        let answer = if is_list {
            let entries = heard.into_iter().map(|result| {
                result
                    .map_or_else(|error| Answer::failure(id, error), |(reply, _)| Answer::Reply(reply.into()))
            });
            Answer::Results(Results {
                id: id.to_owned(),
                results: entries.collect(),
                warnings,
                model: self.model.name.clone(),
                worker: self.worker.clone(),
            })
        } else {
            let (mut reply, _) = heard.remove(0)?;
            reply.warnings.splice(..0, warnings);
            Answer::Reply(reply.into())
        };
        Ok(Answered { answer, accept_object: options.accept_object, objects, patience: None })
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
        let audio = &self.settings.audio;
        let cutting = Cutting {
            window_s: options.chunk_length_s,
            split: options.splits(),
            detect_voice: audio.detect_voice,
            overlap: options.task == Task::Transcribe,
        };
        let open = |ffmpeg: Option<Ffmpeg>| {
            let (sound, limits) = (sound.clone(), self.settings.limits.clone());
            move || Ok(Recording::open(&sound, cutting, &limits, ffmpeg.as_ref()))
        };
        let opened = match (self.blocking(open(None)).await?, audio.ffmpeg.clone()) {
            (Err(Unopened::Foreign(_)), Some(program)) => {
                let abandoned = CancellationToken::new();
                let _guard = abandoned.clone().drop_guard();
                let ffmpeg = Ffmpeg { program, timeout: audio.ffmpeg_timeout, abandoned };
                in_turn(&self.converters, open(Some(ffmpeg))).instrument(info_span!("ffmpeg")).await?
            }
            (opened, _) => opened,
        };
        Ok((opened.map_err(Unopened::into_error)?, used))
    }

    fn demand(&self, durations: &[f64], options: &Options, call: &Call) -> Demand {
        let samples = |seconds: f64| (seconds * SAMPLE_RATE as f64) as usize;
        let cost = |duration: &f64| {
            let windows = (duration / options.chunk_length_s).ceil().max(1.0);
            windows as usize * self.runner.about().positions(samples(duration / windows), options.language)
        };
        let total: f64 = durations.iter().sum();
        // Each recording has one more window that is still being cut.
        let held = samples(total).min((self.windows_ahead() + durations.len()) * WINDOW_SAMPLES);
        let usual = self.settings.limits.request_timeout + Duration::from_secs_f64(total);
        Demand {
            cost: durations.iter().map(cost).sum(),
            bytes: held * size_of::<f32>()
                + self.runner.about().mel.as_ref().map_or(0, |mel| mel.bytes(held)),
            deadline: options
                .timeout
                .or(call.job.is_none().then_some(usual))
                .map(|timeout| call.arrived + timeout),
        }
    }

    /// How many of one request's windows may be decoded and unanswered: enough to fill a batch.
    fn windows_ahead(&self) -> usize {
        self.runner.about().batch_size.max(2)
    }

    async fn blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        in_turn(&self.decoders, work).await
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

pub fn new_id() -> String {
    uuid::Uuid::new_v4().to_string()
}

async fn until<T>(
    deadline: Option<Instant>,
    arrived: Instant,
    work: impl Future<Output = Result<T, Error>>,
) -> Result<T, Error> {
    let Some(deadline) = deadline else { return work.await };
    tokio::time::timeout_at(deadline.into(), work).await.unwrap_or_else(|_| {
        let allowed = (deadline - arrived).as_millis();
        Err(Error::new(
            ErrorCode::Timeout,
            format!("the deadline of {allowed} ms passed; raise timeout_ms or add workers"),
        ))
    })
}
