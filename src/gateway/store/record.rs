//! A job's id, what the gateway stores about it, and what its caller sees of it.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use time::OffsetDateTime;
use time::format_description::well_known::Rfc3339;
use whisperq_client::JobState;
use whisperq_protocol::{Error, names};

use super::VERSION;
use crate::settings::keys::digest;

/// An id is this, the start of a hash of its key's name, and hex digits of its own.
const ID_START: &str = "job_";
const OWNER_DIGITS: usize = 8;
const OWN_DIGITS: usize = 32;

#[derive(Clone, Serialize, Deserialize)]
pub struct Record {
    v: u32,
    pub id: String,
    /// The name of its key.
    pub key: String,
    /// Tells apart jobs that had one id in turn.
    pub nonce: String,
    pub(super) created_at_ms: i64,
    /// With an `Idempotency-Key`: a hash of the request.
    pub request_sha256: Option<String>,
    /// If its key has a daily limit: the length of the audio, as far as the gateway could tell.
    #[serde(default)]
    pub expected_s: f64,
    pub callback_url: Option<String>,
    pub metadata: Option<Map<String, Value>>,
    /// It named a model whose answers have `languages`.
    #[serde(default)]
    pub lists_languages: bool,
    #[serde(skip)]
    pub revision: u64,
}

#[derive(Serialize, Deserialize)]
pub(super) struct End {
    v: u32,
    duration: Option<f64>,
    error: Option<Error>,
}

/// A job, as its caller sees it.
#[derive(Serialize, JsonSchema)]
pub struct Job {
    pub id: String,
    #[schemars(with = "String", extend("enum" = ["queued", "running", "done", "failed"]))]
    pub state: JobState,
    #[schemars(extend("format" = "date-time"))]
    created_at: String,
    /// The seconds of audio that are transcribed.
    pub done_s: f64,
    /// The length of the audio: unknown until the job runs, and an estimate until it is done.
    pub duration: Option<f64>,
    /// Why it failed.
    pub error: Option<Error>,
    /// As it was given.
    metadata: Option<Map<String, Value>>,
}

/// The same `seed` gives the same id, for the same key.
pub fn job_id(key: &str, seed: &str) -> String {
    format!("{ID_START}{}{}", owner(key), &digest(&format!("{key}\n{seed}"))[..OWN_DIGITS])
}

fn owner(key: &str) -> String {
    digest(key)[..OWNER_DIGITS].to_owned()
}

/// `None` for an id that no gateway gave.
pub(super) fn record_key(id: &str) -> Option<String> {
    let is_ours = |digits: &&str| digits.len() == OWNER_DIGITS + OWN_DIGITS && names::is_token(digits);
    let (owner, own) = id.strip_prefix(ID_START).filter(is_ours)?.split_at(OWNER_DIGITS);
    Some(format!("job.{owner}.{own}"))
}

pub(super) fn records_of(key: &str) -> String {
    format!("job.{}.*", owner(key))
}

pub(super) fn at_revision(record: Option<Record>, revision: u64) -> Option<Record> {
    record.map(|record| Record { revision, ..record })
}

impl Record {
    pub fn new(id: String, key: &str) -> Self {
        Self {
            v: VERSION,
            id,
            key: key.into(),
            nonce: names::new_id(),
            created_at_ms: 0,
            request_sha256: None,
            expected_s: 0.0,
            callback_url: None,
            metadata: None,
            lists_languages: false,
            revision: 0,
        }
    }

    pub(super) fn created_at(&self) -> OffsetDateTime {
        OffsetDateTime::UNIX_EPOCH.saturating_add(time::Duration::milliseconds(self.created_at_ms))
    }

    pub(super) fn end_key(&self) -> String {
        format!("end.{}", self.nonce)
    }

    pub fn job(&self, state: JobState) -> Job {
        Job {
            id: self.id.clone(),
            state,
            created_at: self.created_at().truncate_to_second().format(&Rfc3339).unwrap_or_default(),
            done_s: 0.0,
            duration: None,
            error: None,
            metadata: self.metadata.clone(),
        }
    }

    pub(super) fn unfinished(&self, state: JobState, done_s: Option<f64>, duration: Option<f64>) -> Job {
        Job { done_s: done_s.unwrap_or(0.0), duration, ..self.job(state) }
    }

    pub(super) fn ended(&self, End { duration, error, .. }: End) -> Job {
        let state = if error.is_some() { JobState::Failed } else { JobState::Done };
        Job { done_s: duration.unwrap_or(0.0), duration, error, ..self.job(state) }
    }
}

impl End {
    pub(super) fn new(duration: Option<f64>, error: Option<Error>) -> Self {
        Self { v: VERSION, duration, error }
    }
}

impl Job {
    pub fn has_ended(&self) -> bool {
        matches!(self.state, JobState::Done | JobState::Failed)
    }
}
