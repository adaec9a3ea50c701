//! The records that are stored about jobs. `docs/guarantees.md` gives their formats, which never change.

use async_nats::datetime::DateTime;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use whisperq_client::JobState;
use whisperq_client::nats::jetstream::microseconds;

use crate::nats::call::UsedObject;

pub const VERSION: u32 = 1;

/// Identifies one publication of a job's id. The time tells two apart if the stream is recreated.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Mark {
    pub seq: u64,
    #[serde(default)]
    pub queued_at_us: u64,
}

impl Mark {
    pub fn new(seq: u64, time: DateTime) -> Self {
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
    /// Present only if all of the request succeeded.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub request_sha256: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub audio_objects: Vec<UsedObject>,
    /// Untyped, so that fields of a later release survive being stored again.
    #[serde(flatten)]
    pub answer: Map<String, Value>,
}

impl StoredResult {
    pub fn new(mark: Mark, answer: &impl Serialize) -> Self {
        Self { v: VERSION, mark, request_sha256: None, audio_objects: Vec::new(), answer: fields(answer) }
    }

    /// Audio that was not transcribed stays in the store, and whoever deletes the result must be able to find it.
    pub fn note_kept_audio(&mut self, objects: impl IntoIterator<Item = UsedObject>) {
        for kept in objects {
            if self.audio_objects.iter().all(|object| object.name != kept.name) {
                self.audio_objects.push(UsedObject { delete_after: false, ..kept });
            }
        }
    }

    /// If this is only a pointer, the name of the object that holds the whole result.
    pub fn object(&self) -> Option<&str> {
        self.answer.get("object")?.as_str()
    }

    pub fn state(&self) -> JobState {
        if self.answer.contains_key("error") { JobState::Failed } else { JobState::Done }
    }
}

/// Counts the runs of a job that began and did not end in order.
#[derive(Serialize, Deserialize)]
pub struct Attempts {
    pub v: u32,
    #[serde(flatten)]
    pub mark: Mark,
    pub count: usize,
    /// The worker that began the latest run.
    pub worker: String,
}

pub fn fields(answer: &impl Serialize) -> Map<String, Value> {
    match serde_json::to_value(answer) {
        Ok(Value::Object(fields)) => fields,
        _ => unreachable!("answers are maps with string keys"),
    }
}
