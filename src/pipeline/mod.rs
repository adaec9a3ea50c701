//! One request from admission to answer: read it, open its audio, and see its windows through.

mod clip;
mod runner;

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::future::join_all;
use tokio::sync::Semaphore;

use crate::audio::Recording;
use crate::engine::WINDOW_SAMPLES;
use crate::model::Model;
use crate::protocol::options::Options;
use crate::protocol::request::{Audio, Envelope, Input, Request};
use crate::protocol::{Answer, Error, ErrorCode, Results, SAMPLE_RATE};
use crate::schedule::{Class, Demand};
use crate::settings::Settings;
use clip::Clip;
pub use runner::{Admission, Runner};

/// A message as it arrived.
pub struct Call {
    pub body: Bytes,
    pub options_header: Option<String>,
    pub arrived: Instant,
}

pub struct Pipeline {
    pub runner: Runner,
    pub worker: String,
    pub model: Arc<Model>,
    settings: Settings,
    /// Parsing and decoding share the cores with inference, and a burst must not swamp it.
    decoders: Semaphore,
}

impl Pipeline {
    pub fn start(model: Arc<Model>, settings: &Settings, worker: String) -> anyhow::Result<Self> {
        clip::languages(&model, &settings.defaults)
            .map_err(|error| anyhow::anyhow!("the [defaults] settings: {}", error.message))?;
        Ok(Self {
            runner: Runner::start(model.clone(), settings)?,
            decoders: Semaphore::new(settings.engine.threads.max(2)),
            settings: settings.clone(),
            worker,
            model,
        })
    }

    /// Takes no time worth mentioning, so that a full worker can refuse at once.
    pub fn admit(&self, class: Class, call: &Call) -> Result<Admission, Error> {
        // The body is held twice: as it came, and as its fields.
        self.runner.admit(class, 2 * call.body.len())
    }

    pub async fn answer(&self, admission: Admission, call: Call) -> Answer {
        let (arrived, defaults) = (call.arrived, self.settings.defaults.clone());
        let read = self.blocking(move || {
            let envelope = Envelope::open(call.body, call.options_header.as_deref());
            Ok((envelope.id.clone(), envelope.read(&defaults)))
        });
        let (id, request) = read.await.unwrap_or_else(|error| (None, Err(error)));
        let id = id.unwrap_or_else(new_id);
        let answer = async { self.transcribe(&id, request?, &admission, arrived).await };
        answer.await.unwrap_or_else(|error| Answer::failure(&id, error))
    }

    async fn transcribe(
        &self,
        id: &str,
        request: Request,
        admission: &Admission,
        arrived: Instant,
    ) -> Result<Answer, Error> {
        let Request { input, options, mut warnings } = request;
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
        let clip = Clip::new(self, admission, &options, arrived, &mut warnings)?;

        let opening = join_all(audios.into_iter().map(|audio| self.open(audio, &options)));
        let mut recordings =
            until(options.timeout.map(|timeout| arrived + timeout), arrived, async { Ok(opening.await) })
                .await?;
        let durations: Vec<f64> = recordings.iter().flatten().map(Recording::duration).collect();
        let demand = self.demand(&durations, &options, arrived);
        if !durations.is_empty() {
            admission.size(demand)?;
        }

        let hear = |recording: Result<Recording, Error>| async {
            until(demand.deadline, arrived, clip.transcribe(id, recording?)).await
        };
        if !is_list {
            let mut reply = hear(recordings.remove(0)).await?;
            reply.warnings.splice(..0, warnings);
            return Ok(Answer::Reply(reply.into()));
        }
        let hearing = join_all(recordings.into_iter().map(hear));
        let results = hearing.await.into_iter();
        Ok(Answer::Results(Results {
            id: id.to_owned(),
            results: results
                .map(|result| {
                    result
                        .map_or_else(|error| Answer::failure(id, error), |reply| Answer::Reply(reply.into()))
                })
                .collect(),
            warnings,
            model: self.model.name.clone(),
            worker: self.worker.clone(),
        }))
    }

    async fn open(&self, audio: Result<Audio, Error>, options: &Options) -> Result<Recording, Error> {
        let (audio, window_s, limits) = (audio?, options.chunk_length_s, self.settings.limits.clone());
        self.blocking(move || Recording::open(audio, window_s, &limits)).await
    }

    fn demand(&self, durations: &[f64], options: &Options, arrived: Instant) -> Demand {
        let samples = |seconds: f64| (seconds * SAMPLE_RATE as f64) as usize;
        let cost = |duration: &f64| {
            let windows = (duration / options.chunk_length_s).ceil().max(1.0);
            windows as usize * self.runner.about().positions(samples(duration / windows))
        };
        let total: f64 = durations.iter().sum();
        let timeout =
            options.timeout.unwrap_or(self.settings.limits.request_timeout + Duration::from_secs_f64(total));
        Demand {
            cost: durations.iter().map(cost).sum(),
            bytes: samples(total).min((self.windows_ahead() + durations.len()) * WINDOW_SAMPLES)
                * size_of::<f32>(),
            deadline: Some(arrived + timeout),
        }
    }

    /// How many of one request's windows may be decoded and unanswered: enough to fill a batch.
    fn windows_ahead(&self) -> usize {
        self.settings.batch.max_size.max(2)
    }

    async fn blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let _turn = self.decoders.acquire().await;
        tokio::task::spawn_blocking(work)
            .await
            .unwrap_or_else(|_| Err(Error::internal("the worker failed while reading the request")))
    }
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
