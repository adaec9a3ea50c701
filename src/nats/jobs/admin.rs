//! Lists, withdraws and deletes jobs for an operator. It works on what is stored, so no worker need be running.

use std::collections::HashMap;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use async_nats::RequestErrorKind;
use async_nats::datetime::DateTime;
use async_nats::jetstream::message::StreamMessage;
use futures_util::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::sync::{Mutex, OnceCell};
use whisperq_client::nats::jetstream::{JetStream, Size};
use whisperq_client::objects::ObjectStores;
use whisperq_client::{Client, NO_JOBS};
use whisperq_protocol::{Answer, Error, names};

use super::ledger::{Bucket, Mark, StoredResult, VERSION};
use super::needed::NeededAudio;
use super::results::fields;
use crate::nats::headers::header;
use crate::nats::message;
use crate::pipeline::UsedObject;

const READS_AT_ONCE: usize = 32;
/// A job stays in the stream for a moment after its result. It is looked for this often, and this many times.
const LEAVING: (Duration, usize) = (Duration::from_millis(100), 30);
const UNKNOWN: &str = "there is no such job, or its result has expired";

pub struct Admin<'a> {
    nats: &'a async_nats::Client,
    jetstream: &'a JetStream,
    objects: &'a ObjectStores,
    prefix: &'a str,
    results: Bucket,
    needed: Mutex<NeededAudio>,
    may_delete_results: OnceCell<()>,
}

#[derive(Serialize)]
pub struct Summary {
    pub id: String,
    pub state: &'static str,
    pub seq: u64,
    pub queued_at: Option<String>,
    pub duration: Option<f64>,
    pub error: Option<Error>,
}

/// What a worker says to a status request or a cancellation.
#[derive(Deserialize)]
struct Said {
    state: Option<String>,
    cancelled: Option<bool>,
    error: Option<Error>,
}

impl Summary {
    fn new(id: &str, state: &'static str, mark: Mark) -> Self {
        let time = DateTime::from_unix_timestamp((mark.queued_at_us / 1_000_000) as i64).ok();
        let queued_at =
            time.and_then(|time| time.format(&time::format_description::well_known::Rfc3339).ok());
        Self { id: id.to_owned(), state, seq: mark.seq, queued_at, duration: None, error: None }
    }

    fn finished(key: &str, StoredResult { mark, answer, .. }: &StoredResult) -> Self {
        let (id, error) = (answer.get("id").and_then(Value::as_str).unwrap_or(key), answer.get("error"));
        Self {
            duration: answer.get("duration").and_then(Value::as_f64),
            error: error.and_then(|error| Error::deserialize(error).ok()),
            ..Self::new(id, if error.is_some() { "failed" } else { "done" }, *mark)
        }
    }
}

impl<'a> Admin<'a> {
    pub fn new(client: &'a Client, prefix: &'a str) -> Self {
        let (nats, jetstream, objects) = client.parts();
        Self {
            nats,
            jetstream,
            objects,
            prefix,
            results: Bucket::results(jetstream, prefix),
            needed: Mutex::default(),
            may_delete_results: OnceCell::new(),
        }
    }

    /// Finished jobs in the order in which they were queued, and then the running and the queued ones.
    pub async fn list(&self) -> Result<Vec<Summary>> {
        // A job leaves the stream only after its result is stored, so the stream is read first.
        let (stream, start) = (names::jobs_stream(self.prefix), names::jobs(self.prefix));
        let state = self.jetstream.state(&stream).await.map_err(no_jobs)?;
        let queued = self.jetstream.walk(&stream, ">", state.first_sequence..=state.last_sequence, Size::Any);
        let queued =
            queued.map_ok(|job| (job.subject.strip_prefix(&start).unwrap_or("").to_owned(), mark(&job)));
        let mut queued: Vec<(String, Mark)> = queued.try_collect().await?;

        // By key. A bucket that an operator made may keep earlier revisions.
        let mut results = HashMap::<String, (u64, Option<(Mark, Summary)>)>::new();
        let note = |key: &str, revision, result: Option<StoredResult>| {
            if results.get(key).is_none_or(|(other, _)| *other < revision) {
                let result = result.map(|result| (result.mark, Summary::finished(key, &result)));
                results.insert(key.to_owned(), (revision, result));
            }
        };
        self.results.walk(note).await?;
        queued.retain(|(id, job)| {
            let key = names::job_key(id);
            let is_finished =
                matches!(results.get(&key), Some((_, Some((result, _)))) if result.settles(*job));
            if !is_finished {
                results.remove(&key);
            }
            !is_finished
        });

        let attempts = Bucket::attempts(self.jetstream, self.prefix);
        let unfinished = stream::iter(&queued).map(async |(id, job)| {
            let has_begun = attempts.has(&names::job_key(id)).await?;
            let runs =
                has_begun && self.state(id).await.is_ok_and(|state| state.as_deref() == Some("running"));
            anyhow::Ok(Summary::new(id, if runs { "running" } else { "queued" }, *job))
        });
        let mut jobs: Vec<Summary> = unfinished.buffer_unordered(READS_AT_ONCE).try_collect().await?;
        jobs.extend(results.into_values().filter_map(|(_, result)| Some(result?.1)));
        jobs.sort_by_key(|job| (job.state == "queued", job.state == "running", job.seq));
        Ok(jobs)
    }

    /// With the whole answer, if it has finished.
    pub async fn show(&self, id: &str) -> Result<(Summary, Option<Value>)> {
        match self.find(id).await? {
            (_, Some(result), _) => {
                let whole = self.whole(&result).await?;
                Ok((Summary::finished(id, &whole), Some(whole.answer.into())))
            }
            (Some(job), None, _) => {
                let state =
                    if self.state(id).await?.as_deref() == Some("running") { "running" } else { "queued" };
                Ok((Summary::new(id, state, mark(&job)), None))
            }
            (None, None, _) => bail!(UNKNOWN),
        }
    }

    pub async fn cancel(&self, id: &str) -> Result<Option<String>> {
        let (job, revision) = match self.find(id).await? {
            (_, Some(_), _) => bail!("the job has finished; `whisperq jobs delete` removes its result"),
            (Some(job), None, revision) => (job, revision),
            (None, None, _) => bail!(UNKNOWN),
        };
        // Only a worker can stop a run. If none is there, the one that takes the job later will find its result.
        match self.ask(names::cancel(self.prefix) + id).await? {
            Some(Said { cancelled: Some(true), .. }) => return Ok(None),
            Some(_) => bail!("no worker stopped it; it may just have finished"),
            None => {
                ensure!(self.state(id).await?.is_none(), "these workers are of a release that cannot cancel")
            }
        }
        let (mut kept, mut unwanted) = (Vec::new(), Vec::new());
        for object in message::objects_named(job.payload.clone(), header(Some(&job.headers), names::OPTIONS))
        {
            let info = self.objects.audio.info(&object.name).await.map_err(Error::from)?;
            match info.filter(|info| info.stored_at_us <= mark(&job).queued_at_us) {
                Some(info) if object.delete_after => unwanted.push(info),
                info => kept.extend(info),
            }
        }
        let answer = fields(&Answer::failure(id, Error::cancelled()));
        let mut result = StoredResult {
            v: VERSION,
            mark: mark(&job),
            request_sha256: None,
            audio_objects: Vec::new(),
            answer,
        };
        result.note_kept_audio(kept.iter().map(|object| UsedObject::new(object, false)));
        self.results
            .put(&names::job_key(id), &result, revision)
            .await
            .context("cannot store the cancellation")?;
        for info in unwanted {
            self.objects.audio.delete(info).await.map_err(Error::from)?;
        }
        self.remove(&job).await.map(|()| None)
    }

    /// The result goes last, so that a deletion that is cut short can be run again.
    pub async fn delete(&self, id: &str) -> Result<Option<String>> {
        let (job, result, revision) = match self.find(id).await? {
            (job, Some(result), revision) => (job, result, revision),
            (Some(_), None, _) => {
                bail!("the job has not finished; withdraw it first with `whisperq jobs cancel`")
            }
            (None, None, _) => bail!(UNKNOWN),
        };
        // A user who would be refused at the end must not have deleted the audio by then.
        self.may_delete_results.get_or_try_init(|| self.results.check_purge()).await?;
        // Without its result, a job that is still in the stream would run again.
        if let Some(job) = job {
            self.see_off(id, &job).await?;
        }
        let mut note = None;
        let reply = match result.object() {
            Some(name) => self.objects.replies.info(name).await.map_err(Error::from)?,
            None => None,
        };
        let objects = if result.audio_objects.is_empty() && reply.is_some() {
            self.whole(&result).await.unwrap_or(result).audio_objects
        } else {
            result.audio_objects
        };
        for object in objects {
            let info = self.objects.audio.info(&object.name).await.map_err(Error::from)?;
            let Some(info) = info.filter(|info| object.is(info)) else { continue };
            if self.is_needed(&object.name).await? {
                note = Some("its audio stays, because a queued job needs it".to_owned());
            } else {
                self.objects.audio.delete(info).await.map_err(Error::from)?;
            }
        }
        if let Some(info) = reply {
            self.objects.replies.delete(info).await.map_err(Error::from)?;
        }
        self.results.purge(&names::job_key(id), revision).await.map(|()| note)
    }

    async fn is_needed(&self, audio: &str) -> Result<bool> {
        let mut needed = self.needed.lock().await;
        needed.refresh(self.jetstream, self.prefix).await.map(|()| needed.has(audio))
    }

    /// The job if it is in the stream, its result if it has one, and its key's revision.
    async fn find(&self, id: &str) -> Result<(Option<StreamMessage>, Option<StoredResult>, u64)> {
        let subject = names::jobs(self.prefix) + id;
        ensure!(names::is_literal(&subject), "that is not a job's id");
        let job = self.jetstream.last(&names::jobs_stream(self.prefix), &subject).await.map_err(no_jobs)?;
        let (result, revision) = self.results.get::<StoredResult>(&names::job_key(id)).await?;
        let result = result.filter(|result| job.as_ref().is_none_or(|job| result.mark.settles(mark(job))));
        Ok((job, result, revision))
    }

    async fn whole(&self, result: &StoredResult) -> Result<StoredResult> {
        let Some(name) = result.object() else { return Ok(result.clone()) };
        Ok(rmp_serde::from_slice(&self.objects.replies.read(name).await.map_err(Error::from)?)?)
    }

    /// Gives the job's worker time to acknowledge it, and otherwise takes it out of the stream.
    async fn see_off(&self, id: &str, job: &StreamMessage) -> Result<()> {
        for _ in 0..LEAVING.1 {
            tokio::time::sleep(LEAVING.0).await;
            if self.find(id).await?.0.is_none_or(|present| mark(&present) != mark(job)) {
                return Ok(());
            }
        }
        self.remove(job).await
    }

    async fn remove(&self, job: &StreamMessage) -> Result<()> {
        self.jetstream.stream(&names::jobs_stream(self.prefix)).await?.delete_message(job.sequence).await?;
        Ok(())
    }

    async fn state(&self, id: &str) -> Result<Option<String>> {
        Ok(self.ask(names::status(self.prefix) + id).await?.and_then(|said| said.state))
    }

    /// `None` if no worker is there.
    async fn ask(&self, subject: String) -> Result<Option<Said>> {
        match self.nats.request(subject, "".into()).await {
            Err(error) if error.kind() == RequestErrorKind::NoResponders => Ok(None),
            answer => match rmp_serde::from_slice(&answer.context("the worker did not answer")?.payload)? {
                Said { error: Some(error), .. } => Err(error.into()),
                said => Ok(Some(said)),
            },
        }
    }
}

fn no_jobs(cause: anyhow::Error) -> anyhow::Error {
    anyhow::anyhow!("cannot read the jobs ({cause}); {NO_JOBS}")
}

fn mark(job: &StreamMessage) -> Mark {
    Mark::new(job.sequence, job.time)
}
