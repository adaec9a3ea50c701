//! What is stored about jobs: results and attempts. `docs/guarantees.md` gives the formats.
//!
//! Reads go to the stream's leader, since a follower may lag. Every write names the revision that it
//! replaces, so a worker that was paused cannot undo what others have done since.

use anyhow::Result;
use async_nats::jetstream::Context;
use async_nats::jetstream::message::PublishMessage;
use async_nats::jetstream::stream::Stream;
use bytes::Bytes;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::pipeline::UsedObject;
use whisperq_client::nats::last_message;
use whisperq_protocol::{Encoding, names};

pub const VERSION: u32 = 1;

/// Which publication of an id is meant. The time tells them apart if the stream is made anew.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Mark {
    pub seq: u64,
    #[serde(default)]
    pub queued_at_us: u64,
}

impl Mark {
    pub fn new(seq: u64, time: async_nats::datetime::DateTime) -> Self {
        Self { seq, queued_at_us: (time.unix_timestamp_nanos() / 1000) as u64 }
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
    pub jobs: Stream<()>,
    pub results: Bucket,
    pub attempts: Bucket,
}

pub struct Bucket {
    jetstream: Context,
    stream: Stream<()>,
    subjects: String,
}

impl Ledger {
    pub async fn open(jetstream: &Context, prefix: &str) -> Result<Self> {
        Ok(Self {
            jobs: jetstream.get_stream_no_info(names::jobs_stream(prefix)).await?,
            results: Bucket::open(jetstream, names::results_bucket(prefix)).await?,
            attempts: Bucket::open(jetstream, names::attempts_bucket(prefix)).await?,
        })
    }
}

impl Bucket {
    async fn open(jetstream: &Context, name: String) -> Result<Self> {
        let stream = jetstream.get_stream_no_info(format!("KV_{name}")).await?;
        Ok(Self { jetstream: jetstream.clone(), stream, subjects: format!("$KV.{name}.") })
    }

    /// The value, unless it is deleted or is not ours, and the revision to give `put`.
    pub async fn get<T: DeserializeOwned>(&self, key: &str) -> Result<(Option<T>, u64)> {
        let last = last_message(&self.stream, &format!("{}{key}", self.subjects)).await?;
        Ok(last.map_or((None, 0), |message| (rmp_serde::from_slice(&message.payload).ok(), message.sequence)))
    }

    /// Returns the new revision.
    pub async fn put(&self, key: &str, value: &impl Serialize, revision: u64) -> Result<u64> {
        let body = Bytes::from(Encoding::MessagePack.encode(value));
        let message = PublishMessage::build().payload(body).expected_last_subject_sequence(revision);
        Ok(self.jetstream.send_publish(format!("{}{key}", self.subjects), message).await?.await?.sequence)
    }
}
