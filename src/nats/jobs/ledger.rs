//! Reads and writes what JetStream holds about jobs, for workers and for `whisperq jobs` alike.

use std::sync::Arc;

use anyhow::{Result, ensure};
use async_nats::jetstream::ErrorCode;
use async_nats::jetstream::message::StreamMessage;
use tokio::time::Instant;
use whisperq_client::nats::jetstream::{JetStream, Size, microseconds, refusal};
use whisperq_protocol::{Answer, Encoding, Error, Pointer, names};

use super::bucket::Bucket;
use super::policy;
use super::records::{Attempts, Mark, StoredResult, fields};
use crate::nats::call::UsedObject;
use crate::nats::objects::Stores;

/// The key in the attempts bucket that holds the time of the last sweep. No job's key has this form.
pub const SWEEP_KEY: &str = "sweep=audio";

pub struct Ledger {
    pub jetstream: JetStream,
    pub prefix: String,
    pub objects: Arc<Stores>,
    pub results: Bucket,
    pub attempts: Bucket,
}

/// The latest job of an id. `revision` is that of its key in the results bucket.
pub enum Lookup {
    Unknown,
    Unfinished { mark: Mark, message: StreamMessage, revision: u64 },
    Finished { result: StoredResult, still_queued: Option<Mark>, revision: u64 },
}

impl Ledger {
    pub fn new(jetstream: &JetStream, prefix: &str, objects: Arc<Stores>) -> Self {
        Self {
            jetstream: jetstream.clone(),
            prefix: prefix.to_owned(),
            objects,
            results: Bucket::new(jetstream, names::results_bucket(prefix), Size::Any),
            attempts: Bucket::new(jetstream, names::attempts_bucket(prefix), Size::Small),
        }
    }

    /// The job of that id that is in the stream.
    pub async fn queued(&self, id: &str) -> Result<Option<(Mark, StreamMessage)>> {
        let subject = names::jobs(&self.prefix) + id;
        if !names::is_literal(&subject) {
            return Ok(None);
        }
        let job = self.jetstream.last(&names::jobs_stream(&self.prefix), &subject, Size::Any).await?;
        Ok(job.map(|job| (Mark::new(job.sequence, job.time), job)))
    }

    /// `queued` must have been read first, because a job leaves the stream only after its result is stored.
    pub async fn look_up(&self, id: &str, queued: Option<(Mark, StreamMessage)>) -> Result<Lookup> {
        let (result, revision) = self.results.get::<StoredResult>(&names::job_key(id)).await?;
        let still_queued = queued.as_ref().map(|(mark, _)| *mark);
        let result = result.filter(|result| still_queued.is_none_or(|job| result.mark.settles(job)));
        Ok(match (result, queued) {
            (Some(result), _) => Lookup::Finished { result, still_queued, revision },
            (None, Some((mark, message))) => Lookup::Unfinished { mark, message, revision },
            (None, None) => Lookup::Unknown,
        })
    }

    /// Whether the stream is still the one that the job was queued in. In a recreated stream, its sequence is
    /// another job's. `first_timestamp` is for a restored stream, and for servers whose clocks differ.
    pub async fn is_current(&self, job: Mark) -> Result<bool> {
        let info = self.jetstream.stream(&names::jobs_stream(&self.prefix)).await?.get_info().await?;
        let is_before = |time| (1..=job.queued_at_us).contains(&microseconds(time));
        Ok(is_before(info.created) || (info.state.messages > 0 && is_before(info.state.first_timestamp)))
    }

    /// Whether any job has not been delivered yet.
    pub async fn has_undelivered(&self) -> Result<bool> {
        let stream = self.jetstream.stream(&names::jobs_stream(&self.prefix)).await?;
        Ok(stream.consumer_info(names::CONSUMER).await?.num_pending > 0)
    }

    /// Whether the job's sequence is still its own, for a message that is sent at once.
    pub async fn may_leave_stream(&self, job: Mark) -> Result<bool> {
        let asked = Instant::now();
        let is_current = self.is_current(job).await?;
        // A message that waits for a connection could outlive the check.
        Ok(policy::may_acknowledge(is_current, asked.elapsed()) && self.jetstream.is_up())
    }

    /// Takes a job that has its result out of the stream.
    pub async fn remove(&self, job: Mark) -> Result<()> {
        ensure!(
            self.may_leave_stream(job).await?,
            "the job stream was replaced or is slow to answer; try again"
        );
        self.jetstream.stream(&names::jobs_stream(&self.prefix)).await?.delete_message(job.seq).await?;
        Ok(())
    }

    /// Returns the entry that was written, which is a pointer if the result has more than `room` bytes.
    pub async fn store(
        &self,
        id: &str,
        result: &StoredResult,
        revision: u64,
        room: usize,
    ) -> Result<StoredResult> {
        let mut entry = result.clone();
        let body = Encoding::MessagePack.encode(result);
        if body.len() > room {
            entry.answer = fields(&Pointer { id: id.into(), object: self.objects.put_reply(&body).await? });
            // The status of a job is read from the entry alone.
            entry.answer.extend(result.answer.get("error").map(|error| ("error".to_owned(), error.clone())));
            if Encoding::MessagePack.encode(&entry).len() > room {
                entry.request_sha256 = None;
                entry.audio_objects.clear();
            }
        }
        self.results.put(&names::job_key(id), &entry, revision).await?;
        Ok(entry)
    }

    /// Follows the entry if it is a pointer.
    pub async fn whole(&self, entry: &StoredResult) -> Result<StoredResult> {
        let Some(name) = entry.object() else { return Ok(entry.clone()) };
        Ok(rmp_serde::from_slice(&self.objects.pool.replies.read(name).await.map_err(Error::from)?)?)
    }

    /// Stores `cancelled` as the result of an unfinished job, and deletes those of its `audio` objects that it asked to
    /// have deleted. `None` if the job got another result first.
    pub async fn cancel(
        &self,
        id: &str,
        job: Mark,
        audio: &[UsedObject],
        revision: u64,
        room: usize,
    ) -> Result<Option<StoredResult>> {
        let mut result = StoredResult::new(job, &Answer::failure(id, Error::cancelled()));
        result.note_kept_audio(audio.iter().filter(|object| !object.delete_after).cloned());
        if let Err(error) = self.store(id, &result, revision, room).await {
            let (present, _) = self.results.get::<StoredResult>(&names::job_key(id)).await?;
            return if present.is_some_and(|present| present.mark.settles(job)) {
                Ok(None)
            } else {
                Err(error)
            };
        }
        self.objects.delete_used(audio).await;
        Ok(Some(result))
    }

    /// The attempt record, unless it belongs to another job of the same id, and the key's revision.
    pub async fn attempts_of(&self, key: &str, job: Mark) -> Result<(Option<Attempts>, u64)> {
        let (attempts, revision) = self.attempts.get::<Attempts>(key).await?;
        Ok((attempts.filter(|attempts| attempts.mark == job), revision))
    }

    /// Returns the new revision. Records that crashed workers left behind can fill the bucket. It is then
    /// emptied, which only resets the counts of running jobs.
    pub async fn record_attempts(&self, key: &str, attempts: &Attempts, revision: u64) -> Result<u64> {
        match self.attempts.put(key, attempts, revision).await {
            Err(error) if refusal(&*error) == Some(ErrorCode::STREAM_STORE_FAILED) => {
                tracing::warn!("the attempts bucket is full; emptying it");
                self.attempts.clear(SWEEP_KEY).await?;
                self.attempts.put(key, attempts, 0).await
            }
            outcome => outcome,
        }
    }

    /// Removes the attempt record of a job that has its result.
    pub async fn forget_attempts(&self, key: &str, job: Mark) -> Result<()> {
        match self.attempts_of(key, job).await? {
            (Some(_), revision) => self.attempts.purge(key, revision).await,
            (None, _) => Ok(()),
        }
    }
}
