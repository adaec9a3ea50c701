//! Durable jobs.

use std::time::{Duration, Instant};

use async_nats::jetstream::context::PublishErrorKind;
use async_nats::jetstream::message::StreamMessage;
use serde::{Deserialize, Serialize};
use tokio::io::AsyncRead;

use super::{Client, Error, Options};
use crate::nats::jetstream::{Size, microseconds, refusal};
use crate::objects::Upload;
use crate::request::Prepared;
use whisperq_protocol::{Reply, names, quoted};

/// How often `wait` makes sure that a job has not been deleted from the stream.
const RECHECK: Duration = Duration::from_secs(30);

#[doc(hidden)]
pub const NO_JOBS: &str =
    "jobs need a server with JetStream (`nats-server -js`) on which a worker has run (`whisperq serve`)";

/// A job that the server has acknowledged.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Job {
    /// The key of its stored result.
    pub id: String,
    /// Its place in the stream. A result with a lower one answers an earlier job with the same id.
    pub seq: u64,
}

impl Job {
    /// Whichever job had this id last.
    pub fn named(id: impl Into<String>) -> Self {
        Self { id: id.into(), seq: 0 }
    }
}

#[doc(hidden)]
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum JobState {
    Unknown,
    Queued,
    Running,
    Done,
    Failed,
}

impl JobState {
    pub fn name(self) -> &'static str {
        match self {
            Self::Unknown => "unknown",
            Self::Queued => "queued",
            Self::Running => "running",
            Self::Done => "done",
            Self::Failed => "failed",
        }
    }
}

/// A job whose audio is uploaded, and that is not queued yet.
#[doc(hidden)]
pub struct Staged {
    id: String,
    prepared: Prepared,
}

/// When `wait` last asked for a job's status, and the revision that the job's key had then.
struct Check {
    at: Instant,
    revision: Option<u64>,
}

/// What a status and a stored result say of their job.
#[derive(Default, Deserialize)]
struct Status {
    seq: Option<u64>,
    queued_at_us: Option<u64>,
    state: Option<JobState>,
}

impl Status {
    fn read(body: &[u8]) -> Self {
        rmp_serde::from_slice(body).unwrap_or_default()
    }
}

impl Client {
    /// Queues a file as a durable job. Once this returns, no crash of a worker loses it, and dropping
    /// [`wait`](Self::wait) does not cancel it.
    pub async fn submit(&self, file: impl AsyncRead + Unpin, options: &Options) -> Result<Job, Error> {
        self.publish(self.stage(file, options).await?).await
    }

    /// The slow half of `submit`. Dropping what it returns removes the uploads.
    #[doc(hidden)]
    pub async fn stage(&self, file: impl AsyncRead + Unpin, options: &Options) -> Result<Staged, Error> {
        let id = options.id.clone().unwrap_or_else(names::new_id);
        checked(&id)?;
        Ok(Staged { id, prepared: self.prepare(file, options, &[]).await? })
    }

    /// The other half.
    #[doc(hidden)]
    pub async fn publish(&self, Staged { id, prepared }: Staged) -> Result<Job, Error> {
        let subject = names::jobs(&self.settings.nats.prefix) + &id;
        let Prepared { headers, body, objects } = prepared;
        // Unless the server refuses the job it may be queued, and then it needs its audio.
        let objects: Vec<_> = objects.into_iter().map(Upload::detach).collect();
        let sent = async { self.jetstream.context.publish_with_headers(subject, headers, body).await?.await };
        let error = match sent.await {
            Ok(ack) => {
                for object in objects.into_iter().filter(|_| ack.duplicate) {
                    object().discard().await;
                }
                return Ok(Job { id, seq: ack.sequence });
            }
            Err(error) => error,
        };
        let has_no_stream = error.kind() == PublishErrorKind::StreamNotFound;
        if has_no_stream || refusal(&error).is_some() {
            for object in objects {
                object().discard().await;
            }
        }
        Err(if has_no_stream {
            Error::unavailable(NO_JOBS)
        } else {
            Error::unavailable(format!("the server did not acknowledge the job {id}: {error}"))
        })
    }

    /// The job's transcript, or `None` while it is queued or running.
    pub async fn result(&self, job: &Job) -> Result<Option<Reply>, Error> {
        self.result_after(job, None).await
    }

    /// `stored` is what the job's key was seen to hold. It is read again unless the status names that result.
    async fn result_after(&self, job: &Job, stored: Option<StreamMessage>) -> Result<Option<Reply>, Error> {
        let id = checked(&job.id)?;
        let status = self.status(id).await?;
        if matches!(status.state, Some(JobState::Queued | JobState::Running)) {
            return Ok(None);
        }
        if status.seq < Some(job.seq) {
            return Err(Error::invalid(format!("there is no job {id}, or its result has expired")));
        }
        let is_named = |stored: &StreamMessage| Status::read(&stored.payload).seq == status.seq;
        let stored = match stored.filter(is_named) {
            Some(stored) => Some(stored),
            None => self.stored(id).await?.filter(is_named),
        };
        match stored {
            Some(stored) => self.read_answer(&stored.payload).await.map(Some),
            None => Ok(None),
        }
    }

    async fn status(&self, id: &str) -> Result<Status, Error> {
        self.check_connection()?;
        let status = self.nats.request(names::status(&self.settings.nats.prefix) + id, "".into()).await;
        let status = status.map(|message| Status::read(&message.payload)).unwrap_or_default();
        if status.state.is_some() { Ok(status) } else { self.stored_status(id).await }
    }

    /// What a worker would say, for when none does. A job leaves the stream only after its result is stored, so the
    /// stream is read first.
    async fn stored_status(&self, id: &str) -> Result<Status, Error> {
        let prefix = &self.settings.nats.prefix;
        let queued =
            self.jetstream.last(&names::jobs_stream(prefix), &(names::jobs(prefix) + id), Size::Any).await;
        let queued = queued
            .map_err(|error| Error::unavailable(format!("cannot read the jobs ({error}); {NO_JOBS}")))?;
        let result = self.stored(id).await?.map(|stored| Status::read(&stored.payload)).unwrap_or_default();
        let is_unanswered = |job: &StreamMessage| {
            result.seq < Some(job.sequence) || result.queued_at_us < Some(microseconds(job.time))
        };
        Ok(match queued.filter(is_unanswered) {
            Some(job) => {
                Status { seq: Some(job.sequence), state: Some(JobState::Queued), ..Status::default() }
            }
            None => result,
        })
    }

    /// The `seq` of the latest job with this id, if that is queued or its result is stored.
    #[doc(hidden)]
    pub async fn latest_seq(&self, id: &str) -> Result<Option<u64>, Error> {
        Ok(self.status(checked(id)?).await?.seq)
    }

    /// Waits for the job's transcript, also through a minute without the server.
    pub async fn wait(&self, job: &Job) -> Result<Reply, Error> {
        let mut pause = Duration::from_millis(20);
        let mut last_seen = None;
        let mut last_check = None;
        loop {
            match self.result_if_changed(job, &mut last_check).await {
                Ok(Some(reply)) => return Ok(reply),
                Ok(None) => last_seen = Some(Instant::now()),
                Err(Error::Unavailable(_)) if last_seen.is_some_and(|at| at.elapsed().as_secs() < 60) => {}
                Err(error) => return Err(error),
            }
            tokio::time::sleep(pause).await;
            pause = pause.mul_f64(1.5).min(Duration::from_secs(2));
        }
    }

    /// A status fetches the whole job, so it is asked for only when the job's key has changed, or after `RECHECK`.
    async fn result_if_changed(
        &self,
        job: &Job,
        last_check: &mut Option<Check>,
    ) -> Result<Option<Reply>, Error> {
        let stored = self.stored(checked(&job.id)?).await?;
        let revision = stored.as_ref().map(|message| message.sequence);
        if last_check.as_ref().is_some_and(|last| last.revision == revision && last.at.elapsed() < RECHECK) {
            return Ok(None);
        }
        let reply = self.result_after(job, stored).await?;
        *last_check = Some(Check { at: Instant::now(), revision });
        Ok(reply)
    }

    async fn stored(&self, id: &str) -> Result<Option<StreamMessage>, Error> {
        self.check_connection()?;
        let bucket = names::results_bucket(&self.settings.nats.prefix);
        let stored =
            self.jetstream.last(&format!("KV_{bucket}"), &format!("$KV.{bucket}.{id}"), Size::Any).await;
        stored.map_err(|error| Error::unavailable(format!("cannot read {bucket} ({error}); {NO_JOBS}")))
    }
}

fn checked(id: &str) -> Result<&str, Error> {
    let wrong =
        || Error::invalid(format!("a job's id is 1 to 128 letters, digits, - or _, not {}", quoted(id)));
    names::is_token(id).then_some(id).ok_or_else(wrong)
}
