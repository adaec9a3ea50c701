//! What is stored about jobs: results and attempts. `docs/guarantees.md` gives the formats.
//!
//! Every write names the revision that it replaces, so a worker that was paused cannot undo what others have
//! done since.

use anyhow::Result;
use async_nats::HeaderMap;
use async_nats::jetstream::ErrorCode;
use async_nats::jetstream::message::{PublishMessage, StreamMessage};
use bytes::Bytes;
use futures_util::TryStreamExt;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::nats::Connection;
use crate::pipeline::UsedObject;
use whisperq_client::nats::jetstream::{JetStream, Size, microseconds, refusal};
use whisperq_protocol::{Encoding, names};

pub const VERSION: u32 = 1;
/// In the attempts bucket, it holds the time of the last sweep. No job's key has this form.
pub const SWEEP_KEY: &str = "sweep=audio";

/// Which publication of an id is meant. The time tells them apart if the stream is made anew.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Mark {
    pub seq: u64,
    #[serde(default)]
    pub queued_at_us: u64,
}

impl Mark {
    pub fn new(seq: u64, time: async_nats::datetime::DateTime) -> Self {
        Self { seq, queued_at_us: microseconds(time) }
    }

    /// Whether a result with this mark makes running `job` pointless.
    pub fn settles(self, job: Self) -> bool {
        self.seq >= job.seq && self.queued_at_us >= job.queued_at_us
    }
}

/// An answer, or a pointer to one, with what is needed to recognise its job.
#[derive(Clone, Serialize, Deserialize)]
pub struct StoredResult {
    pub v: u32,
    #[serde(flatten)]
    pub mark: Mark,
    /// Only if all of the request succeeded.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub request_sha256: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub audio_objects: Vec<UsedObject>,
    /// Untyped, so that fields of a later release survive being stored again.
    #[serde(flatten)]
    pub answer: serde_json::Map<String, serde_json::Value>,
}

impl StoredResult {
    /// Audio that was not transcribed stays in the store, and whoever deletes the result must be able to find it.
    pub fn note_kept_audio(&mut self, objects: impl IntoIterator<Item = UsedObject>) {
        for kept in objects {
            if self.audio_objects.iter().all(|object| object.name != kept.name) {
                self.audio_objects.push(UsedObject { delete_after: false, ..kept });
            }
        }
    }

    /// The name of the object that holds it whole, if it is only a pointer.
    pub fn object(&self) -> Option<&str> {
        self.answer.get("object")?.as_str()
    }
}

/// Runs of a job that began and did not end in order.
#[derive(Serialize, Deserialize)]
pub struct Attempts {
    pub v: u32,
    #[serde(flatten)]
    pub mark: Mark,
    pub count: usize,
    /// The worker that began the latest.
    pub worker: String,
}

pub struct Ledger {
    jetstream: JetStream,
    connection: Connection,
    prefix: String,
    pub results: Bucket,
    pub attempts: Bucket,
}

pub struct Bucket {
    jetstream: JetStream,
    name: String,
    has_large_values: bool,
}

impl Ledger {
    pub fn new(jetstream: &JetStream, connection: &Connection, prefix: &str) -> Self {
        Self {
            jetstream: jetstream.clone(),
            connection: connection.clone(),
            prefix: prefix.to_owned(),
            results: Bucket::results(jetstream, prefix),
            attempts: Bucket::attempts(jetstream, prefix),
        }
    }

    /// The job of that id that is in the stream.
    pub async fn queued(&self, id: &str) -> Result<Option<(Mark, StreamMessage)>> {
        let subject = names::jobs(&self.prefix) + id;
        if !names::is_literal(&subject) {
            return Ok(None);
        }
        let job = self.jetstream.last(&names::jobs_stream(&self.prefix), &subject).await?;
        Ok(job.map(|job| (Mark::new(job.sequence, job.time), job)))
    }

    /// Whether the stream is still the one that the job was queued in. In one that was made anew, its sequence is
    /// another job's. The second test is for a restored stream, and for servers whose clocks differ.
    pub async fn is_current(&self, job: Mark) -> Result<bool> {
        let info = self.jetstream.stream(&names::jobs_stream(&self.prefix)).await?.get_info().await?;
        let is_before = |time| (1..=job.queued_at_us).contains(&Mark::new(0, time).queued_at_us);
        Ok(is_before(info.created) || (info.state.messages > 0 && is_before(info.state.first_timestamp)))
    }

    /// Takes a job that has its result out of the stream. Without permission, it leaves when it is delivered.
    pub async fn remove(&self, job: Mark) -> Result<()> {
        let stream = names::jobs_stream(&self.prefix);
        if !self.connection.is_refused(&format!(".MSG.DELETE.{stream}")) && self.is_current(job).await? {
            self.jetstream.stream(&stream).await?.delete_message(job.seq).await?;
        }
        Ok(())
    }

    /// Returns the new revision. A bucket that is full has mostly records of finished jobs, which nobody was
    /// permitted to remove. It is emptied, which only resets the counts of those that run.
    pub async fn record_attempts(&self, key: &str, attempts: &Attempts, revision: u64) -> Result<u64> {
        match self.attempts.put(key, attempts, revision).await {
            Err(error) if refusal(&*error) == Some(ErrorCode::STREAM_STORE_FAILED) => {
                tracing::warn!("the attempts bucket is full; emptying it");
                let mut headers = HeaderMap::new();
                headers.insert(async_nats::header::NATS_ROLLUP, "all");
                self.attempts.publish(SWEEP_KEY, PublishMessage::build().headers(headers)).await?;
                self.attempts.put(key, attempts, 0).await
            }
            outcome => outcome,
        }
    }

    /// For a job that has its result.
    pub async fn forget_attempts(&self, key: &str, job: Mark) -> Result<()> {
        let stream = self.attempts.stream();
        if !self.connection.is_refused(&format!(".PURGE.{stream}"))
            && let (Some(attempts), revision) = self.attempts.get::<Attempts>(key).await?
            && attempts.mark == job
        {
            self.attempts.purge(key, revision).await?;
        }
        Ok(())
    }
}

impl Bucket {
    pub fn results(jetstream: &JetStream, prefix: &str) -> Self {
        Self { jetstream: jetstream.clone(), name: names::results_bucket(prefix), has_large_values: true }
    }

    pub fn attempts(jetstream: &JetStream, prefix: &str) -> Self {
        Self { jetstream: jetstream.clone(), name: names::attempts_bucket(prefix), has_large_values: false }
    }

    fn stream(&self) -> String {
        format!("KV_{}", self.name)
    }

    fn subject(&self, key: &str) -> String {
        format!("$KV.{}.{key}", self.name)
    }

    /// The value, unless it is deleted or is not ours, and the revision to give `put`.
    pub async fn get<T: DeserializeOwned>(&self, key: &str) -> Result<(Option<T>, u64)> {
        let (stream, subject) = (self.stream(), self.subject(key));
        let last = if self.has_large_values {
            self.jetstream.last(&stream, &subject).await?
        } else {
            self.jetstream.last_small(&stream, &subject).await?
        };
        Ok(last.map_or((None, 0), |message| (rmp_serde::from_slice(&message.payload).ok(), message.sequence)))
    }

    /// Returns the new revision.
    pub async fn put(&self, key: &str, value: &impl Serialize, revision: u64) -> Result<u64> {
        let body = Bytes::from(Encoding::MessagePack.encode(value));
        self.publish(key, PublishMessage::build().payload(body).expected_last_subject_sequence(revision))
            .await
    }

    pub async fn has(&self, key: &str) -> Result<bool> {
        Ok(self.jetstream.count(&self.stream(), &self.subject(key)).await? > 0)
    }

    /// Gives `visit` each key with a revision and that revision's value, as `get` would, in no order.
    pub async fn walk<T: DeserializeOwned>(&self, mut visit: impl FnMut(&str, u64, Option<T>)) -> Result<()> {
        let (stream, start) = (self.stream(), self.subject(""));
        let state = self.jetstream.state(&stream).await?;
        let mut messages =
            self.jetstream.walk(&stream, ">", state.first_sequence..=state.last_sequence, Size::Any);
        while let Some(message) = messages.try_next().await? {
            if let Some(key) = message.subject.strip_prefix(&start) {
                visit(key, message.sequence, rmp_serde::from_slice(&message.payload).ok());
            }
        }
        Ok(())
    }

    /// Fails unless this user may purge. No key has the name that it purges.
    pub async fn check_purge(&self) -> Result<()> {
        self.purge("purge=check", 1).await
    }

    /// Leaves nothing of the key, unless it has been written again since that revision.
    pub async fn purge(&self, key: &str, revision: u64) -> Result<()> {
        let stream = self.jetstream.stream(&self.stream()).await?;
        stream.purge().filter(self.subject(key)).sequence(revision + 1).await?;
        Ok(())
    }

    async fn publish(&self, key: &str, message: PublishMessage) -> Result<u64> {
        let subject = self.jetstream.key_value_subject(&self.subject(key));
        Ok(self.jetstream.context.send_publish(subject, message).await?.await?.sequence)
    }
}
