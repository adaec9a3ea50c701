//! An unparsed request or job, and its answer.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tracing::Span;
use whisperq_core::schedule::Class;
use whisperq_protocol::{Answer, Error, Priority};

/// A message as it arrived, before its body is read.
#[derive(Clone)]
pub struct Call {
    pub body: Bytes,
    pub options_header: Option<String>,
    pub arrived: Instant,
    /// A job's id, or the one that a request gives.
    pub id: Option<String>,
    pub class: Class,
    /// The priority that the message gives.
    pub priority: Option<Priority>,
    pub keep_alive: bool,
    /// What was wrong with the message's headers.
    pub warnings: Vec<String>,
    /// The objects that have been fetched for the call. Its clones share them.
    pub fetched: Arc<Mutex<Vec<UsedObject>>>,
    /// Its clones share this too.
    pub advance: Arc<Mutex<Advance>>,
    pub span: Span,
}

/// How far a running job is, as of its latest progress.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Advance {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub done_s: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub duration: Option<f64>,
}

/// One upload of an audio object. Results store this.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct UsedObject {
    pub name: String,
    pub digest: String,
    /// Tells two uploads of the same bytes apart. Results of earlier releases lack it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub nuid: Option<String>,
    pub delete_after: bool,
}

pub struct Answered {
    pub answer: Answer,
    pub accept_object: bool,
    /// The objects that were transcribed.
    pub objects: Vec<UsedObject>,
    /// With an error: how long after its arrival the request had to begin, if that is known.
    pub max_wait: Option<Duration>,
}

impl Answered {
    pub fn failure(id: impl Into<String>, error: Error) -> Self {
        Self { answer: Answer::failure(id, error), accept_object: false, objects: Vec::new(), max_wait: None }
    }
}
