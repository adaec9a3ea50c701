//! Lists, withdraws and deletes jobs for an operator or a gateway. It works on what is stored, so no worker need be running.

use std::collections::HashMap;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use async_nats::RequestErrorKind;
use async_nats::datetime::DateTime;
use futures_util::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::sync::{Mutex, OnceCell};
use whisperq_client::nats::jetstream::Size;
use whisperq_client::{Client, JobState, NO_JOBS};
use whisperq_protocol::{Error, names};

use super::ledger::{Ledger, Lookup};
use super::needed::NeededAudio;
use super::records::{Mark, StoredResult};
use crate::nats::call::Advance;
use crate::nats::headers::header;
use crate::nats::objects::Stores;
use crate::settings::Settings;

const READS_AT_ONCE: usize = 32;
/// A job stays in the stream for a moment after its result. `delete` looks this often, and this many times.
const ACK_POLL_INTERVAL: Duration = Duration::from_millis(100);
const ACK_POLLS: usize = 30;
const UNKNOWN: &str = "there is no such job, or its result has expired";
const JUST_FINISHED: &str = "no worker stopped it; it may just have finished";

#[doc(hidden)]
pub struct Admin {
    nats: async_nats::Client,
    ledger: Ledger,
    /// `None` if no job shares its audio with another.
    needed: Option<Mutex<NeededAudio>>,
    may_delete_results: OnceCell<()>,
}

#[derive(Serialize)]
pub struct Summary {
    pub id: String,
    pub state: JobState,
    pub seq: u64,
    pub queued_at: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub done_s: Option<f64>,
    pub duration: Option<f64>,
    pub error: Option<Error>,
}

/// A worker's reply to a status request or a cancellation.
#[derive(Deserialize)]
struct WorkerReply {
    state: Option<JobState>,
    #[serde(flatten)]
    advance: Advance,
    cancelled: Option<bool>,
    error: Option<Error>,
}

impl Summary {
    fn new(id: &str, state: JobState, mark: Mark) -> Self {
        let time = DateTime::from_unix_timestamp((mark.queued_at_us / 1_000_000) as i64).ok();
        let queued_at =
            time.and_then(|time| time.format(&time::format_description::well_known::Rfc3339).ok());
        Self { id: id.to_owned(), state, seq: mark.seq, queued_at, done_s: None, duration: None, error: None }
    }

    fn finished(key: &str, result: &StoredResult) -> Self {
        let field = |name| result.answer.get(name);
        Self {
            duration: field("duration").and_then(Value::as_f64),
            error: field("error").and_then(|error| Error::deserialize(error).ok()),
            ..Self::new(field("id").and_then(Value::as_str).unwrap_or(key), result.state(), result.mark)
        }
    }
}

#[doc(hidden)]
impl Admin {
    pub fn new(client: &Client, settings: &Settings) -> Self {
        let (nats, jetstream) = client.parts();
        let objects = Stores::new(jetstream, settings, usize::MAX);
        Self {
            nats: nats.clone(),
            ledger: Ledger::new(jetstream, &settings.pool.nats.prefix, objects.into()),
            needed: Some(Mutex::default()),
            may_delete_results: OnceCell::new(),
        }
    }

    /// For jobs whose audio is theirs alone, so that it can be deleted without reading the queued ones.
    pub fn for_private_audio(self) -> Self {
        Self { needed: None, ..self }
    }

    /// Finished jobs in the order in which they were queued, and then the running and the queued ones.
    pub async fn list(&self) -> Result<Vec<Summary>> {
        let Ledger { jetstream, prefix, .. } = &self.ledger;
        // A job leaves the stream only after its result is stored, so the stream is read first.
        let stream = names::jobs_stream(prefix);
        let state = jetstream.state(&stream).await.map_err(no_jobs)?;
        let queued = jetstream.walk(&stream, ">", state.first_sequence..=state.last_sequence, Size::Any);
        let queued = queued.map_ok(|job| {
            let id = job.subject.strip_prefix(&names::jobs(prefix)).unwrap_or("");
            (id.to_owned(), Mark::new(job.sequence, job.time))
        });
        let mut queued: Vec<(String, Mark)> = queued.try_collect().await?;

        let mut finished = self.finished().await?;
        queued.retain(|(id, job)| {
            let key = names::job_key(id);
            let is_finished = finished.get(&key).is_some_and(|(result, _)| result.settles(*job));
            if !is_finished {
                finished.remove(&key);
            }
            !is_finished
        });
        let unfinished = stream::iter(queued).map(|(id, job)| async move { self.unfinished(&id, job).await });
        let mut jobs: Vec<Summary> = unfinished.buffer_unordered(READS_AT_ONCE).try_collect().await?;
        jobs.extend(finished.into_values().map(|(_, summary)| summary));
        jobs.sort_by_key(|job| (job.state == JobState::Queued, job.state == JobState::Running, job.seq));
        Ok(jobs)
    }

    /// The stored results, by key. A bucket that an operator made may keep earlier revisions, which are passed over.
    async fn finished(&self) -> Result<HashMap<String, (Mark, Summary)>> {
        let mut revisions = HashMap::<String, u64>::new();
        let mut finished = HashMap::new();
        let visit = |key: &str, revision, result: Option<StoredResult>| {
            if revisions.get(key).is_none_or(|latest| *latest < revision) {
                revisions.insert(key.to_owned(), revision);
                finished.remove(key);
                finished.extend(
                    result.map(|result| (key.into(), (result.mark, Summary::finished(key, &result)))),
                );
            }
        };
        self.ledger.results.walk(">", self.ledger.results.revisions().await?, visit).await.map(|()| finished)
    }

    /// A job's summary, and its whole answer if it has finished.
    pub async fn show(&self, id: &str) -> Result<(Summary, Option<Value>)> {
        self.look_up(id).await?.context(UNKNOWN)
    }

    /// As `show`. `None` if there is no such job.
    pub async fn look_up(&self, id: &str) -> Result<Option<(Summary, Option<Value>)>> {
        Ok(match self.find(id).await? {
            Lookup::Finished { result, .. } => {
                let whole = self.ledger.whole(&result).await?;
                Some((Summary::finished(id, &whole), Some(whole.answer.into())))
            }
            Lookup::Unfinished { mark, .. } => Some((self.unfinished(id, mark).await?, None)),
            Lookup::Unknown => None,
        })
    }

    /// Asks a worker to begin a queued job ahead of its turn. It may decline.
    pub async fn expedite(&self, id: &str) {
        let mut headers = async_nats::HeaderMap::new();
        headers.insert(names::EXPEDITE, "true");
        let _ =
            self.nats.request_with_headers(names::status(&self.ledger.prefix) + id, headers, "".into()).await;
    }

    /// Reads far less than `look_up`.
    pub async fn has_result(&self, id: &str) -> Result<bool> {
        self.ledger.results.has(&names::job_key(id)).await
    }

    pub async fn cancel(&self, id: &str) -> Result<()> {
        let (mark, message, revision) = match self.find(id).await? {
            Lookup::Unfinished { mark, message, revision } => (mark, message, revision),
            Lookup::Finished { .. } => {
                bail!(refusal("the job has finished; `delete` removes its result"))
            }
            Lookup::Unknown => bail!(refusal(UNKNOWN)),
        };
        // Only a worker can stop a run. If none is there, the one that takes the job later will find its result.
        if let Some(reply) = self.ask(names::cancel(&self.ledger.prefix) + id).await? {
            ensure!(reply.cancelled == Some(true), refusal(JUST_FINISHED));
            return Ok(());
        }
        let options = header(Some(&message.headers), names::OPTIONS).map(str::to_owned);
        let (audio, lookup) =
            self.ledger.objects.named_in(message.payload, options, &[], mark.queued_at_us).await;
        lookup.map_err(Error::from)?;
        let stored = self.ledger.cancel(id, mark, &audio, revision, usize::MAX).await;
        stored.context("cannot store the cancellation")?.ok_or_else(|| refusal(JUST_FINISHED))?;
        self.ledger.remove(mark).await
    }

    /// May return a note for the user. The result goes last, so that a deletion that is cut short can be run again.
    pub async fn delete(&self, id: &str) -> Result<Option<String>> {
        let (result, still_queued, revision) = match self.find(id).await? {
            Lookup::Finished { result, still_queued, revision } => (result, still_queued, revision),
            Lookup::Unfinished { .. } => {
                bail!(refusal("the job has not finished; withdraw it first with `cancel`"))
            }
            Lookup::Unknown => bail!(refusal(UNKNOWN)),
        };
        // Purging a key that no job has probes the permission, before any audio is deleted.
        self.may_delete_results.get_or_try_init(|| self.ledger.results.purge("purge=check", 1)).await?;
        // Without its result, a job that is still in the stream would run again.
        if let Some(job) = still_queued {
            self.await_ack_or_remove(id, job).await?;
        }
        let stores = &self.ledger.objects.pool;
        let reply = match result.object() {
            Some(name) => stores.replies.info(name).await.map_err(Error::from)?,
            None => None,
        };
        let objects = if result.audio_objects.is_empty() && reply.is_some() {
            self.ledger.whole(&result).await.unwrap_or(result).audio_objects
        } else {
            result.audio_objects
        };
        let mut note = None;
        for object in objects {
            let info = stores.audio.info(&object.name).await.map_err(Error::from)?;
            let Some(info) = info.filter(|info| object.is(info)) else { continue };
            if self.is_needed(&object.name).await? {
                note = Some("its audio stays, because a queued job needs it".to_owned());
            } else {
                stores.audio.delete(info).await.map_err(Error::from)?;
            }
        }
        if let Some(info) = reply {
            stores.replies.delete(info).await.map_err(Error::from)?;
        }
        self.ledger.results.purge(&names::job_key(id), revision).await.map(|()| note)
    }

    async fn is_needed(&self, audio: &str) -> Result<bool> {
        let Some(needed) = &self.needed else { return Ok(false) };
        let mut needed = needed.lock().await;
        needed.refresh(&self.ledger.jetstream, &self.ledger.prefix).await?;
        Ok(needed.has(audio))
    }

    async fn find(&self, id: &str) -> Result<Lookup> {
        ensure!(
            names::is_literal(&(names::jobs(&self.ledger.prefix) + id)),
            refusal("that is not a job's id")
        );
        self.ledger.look_up(id, self.ledger.queued(id).await.map_err(no_jobs)?).await
    }

    async fn await_ack_or_remove(&self, id: &str, job: Mark) -> Result<()> {
        for _ in 0..ACK_POLLS {
            tokio::time::sleep(ACK_POLL_INTERVAL).await;
            if self.ledger.queued(id).await?.is_none_or(|(present, _)| present != job) {
                return Ok(());
            }
        }
        self.ledger.remove(job).await
    }

    /// Only a worker can tell that a job is running.
    async fn unfinished(&self, id: &str, job: Mark) -> Result<Summary> {
        let has_begun = self.ledger.attempts.has(&names::job_key(id)).await?;
        let reply = if has_begun {
            self.ask(names::status(&self.ledger.prefix) + id).await.ok().flatten()
        } else {
            None
        };
        Ok(match reply {
            // A job that has ended meanwhile must not seem to have gone back to the queue.
            Some(WorkerReply {
                state: Some(JobState::Running | JobState::Done | JobState::Failed),
                advance: Advance { done_s, duration },
                ..
            }) => Summary { done_s, duration, ..Summary::new(id, JobState::Running, job) },
            _ => Summary::new(id, JobState::Queued, job),
        })
    }

    /// `None` if no worker is there.
    async fn ask(&self, subject: String) -> Result<Option<WorkerReply>> {
        match self.nats.request(subject, "".into()).await {
            Err(error) if error.kind() == RequestErrorKind::NoResponders => Ok(None),
            answer => match rmp_serde::from_slice(&answer.context("the worker did not answer")?.payload)? {
                WorkerReply { error: Some(error), .. } => Err(error.into()),
                reply => Ok(Some(reply)),
            },
        }
    }
}

/// A caller's mistake, which its type tells from an outage.
fn refusal(cause: &str) -> whisperq_api::Error {
    whisperq_api::Error::invalid(cause)
}

fn no_jobs(cause: anyhow::Error) -> anyhow::Error {
    anyhow::anyhow!("cannot read the jobs ({cause}); {NO_JOBS}")
}
