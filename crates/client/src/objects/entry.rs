//! An object's entry in its store. Clients write it loosely, so only what is needed is read: nats-py, for one, leaves
//! an empty time and an empty digest when it deletes an object.

use async_nats::jetstream::message::StreamMessage;
use base64::prelude::{BASE64_URL_SAFE, Engine};
use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::nats::jetstream::microseconds;

/// An entry that cannot be parsed has only its name and its sequence.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Entry {
    pub name: String,
    /// The id of this upload, under which its chunks are stored.
    pub nuid: String,
    pub size: usize,
    pub chunks: usize,
    pub sha256: Option<String>,
    pub is_deleted: bool,
    pub is_link: bool,
    /// The sequence of the entry's message. A write that expects this cannot replace a later entry.
    pub sequence: u64,
    /// When the server stored the entry, in microseconds since 1970.
    pub stored_at_us: u64,
}

#[derive(Default, Deserialize)]
struct RawEntry {
    nuid: Option<String>,
    size: Option<usize>,
    chunks: Option<usize>,
    digest: Option<String>,
    deleted: Option<bool>,
    options: Option<Options>,
}

#[derive(Deserialize)]
struct Options {
    link: Option<IgnoredAny>,
}

impl Entry {
    pub fn read(message: &StreamMessage) -> Self {
        let raw: RawEntry = serde_json::from_slice(&message.payload).unwrap_or_default();
        let name = message.subject.rsplit('.').next().and_then(|name| BASE64_URL_SAFE.decode(name).ok());
        Self {
            name: String::from_utf8_lossy(&name.unwrap_or_default()).into(),
            nuid: raw.nuid.unwrap_or_default(),
            size: raw.size.unwrap_or(0),
            chunks: raw.chunks.unwrap_or(0),
            sha256: raw.digest.filter(|digest| !digest.is_empty()),
            is_deleted: raw.deleted == Some(true),
            is_link: raw.options.is_some_and(|options| options.link.is_some()),
            sequence: message.sequence,
            stored_at_us: microseconds(message.time),
        }
    }

    /// The digest is the same for two uploads of the same bytes, unless their client wrote no hash.
    pub fn digest(&self) -> &str {
        self.sha256.as_ref().unwrap_or(&self.nuid)
    }
}
