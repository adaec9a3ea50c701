//! What a worker sends to the caller of a live stream.

use serde::{Deserialize, Serialize};

use super::SpeakerState;
use crate::{Error, SkipReason, Word};

/// The reply to an opening.
#[derive(Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Opened {
    pub id: String,
    /// Where the caller sends the audio.
    pub subject: String,
    pub max_ahead_bytes: u64,
    pub worker: String,
}

/// News of a live stream. Times are seconds from its start.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct LiveEvent {
    /// The stream's id.
    pub id: String,
    /// From 1 at each opening, without gaps.
    pub seq: u64,
    /// All audio before this byte is settled.
    pub offset: u64,
    /// What has happened.
    #[serde(flatten)]
    pub kind: LiveEventKind,
}

impl LiveEvent {
    #[doc(hidden)]
    pub fn new(id: &str, seq: u64, offset: u64, kind: LiveEventKind) -> Self {
        Self { id: id.to_owned(), seq, offset, kind }
    }
}

/// The kinds of [`LiveEvent`]. Channels count from 0.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(tag = "type", rename_all = "snake_case")]
#[non_exhaustive]
pub enum LiveEventKind {
    /// The voice detector has heard speech begin.
    SpeechStarted { at: f64, channel: usize },
    /// It has heard a pause.
    SpeechStopped { at: f64, channel: usize },
    /// The utterance so far. It replaces the channel's last partial.
    Partial { text: String, start: f64, channel: usize },
    /// Text that never changes. It replaces the channel's last partial.
    Final(Utterance),
    /// An utterance or a commit whose sound got no words. It replaces the channel's last partial.
    Skipped { start: f64, end: f64, reason: SkipReason, channel: usize },
    /// All is final.
    Done { duration: f64, warnings: Vec<String> },
    /// The stream is over.
    Error { error: Error },
    /// Only `offset` is new, if anything is. Kinds that this release does not know are read as this one.
    #[serde(other)]
    Alive,
}

/// What one channel said between two pauses, or in a part of that.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct Utterance {
    /// What was said.
    pub text: String,
    /// When it starts.
    pub start: f64,
    /// When it ends.
    pub end: f64,
    /// As given or detected.
    pub language: String,
    /// The language holds for the rest of the stream, because the opening or the pool's defaults gave it.
    pub language_holds: bool,
    /// How sure the model was, from 0 to 1.
    pub confidence: f64,
    /// From 0.
    pub channel: usize,
    /// With `word_timestamps`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub words: Option<Vec<Word>>,
    /// With `speakers` or `speaker_names`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub speaker: Option<String>,
    /// With `speakers`: what an opening needs to go on with the same labels. It holds voice prints.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub speaker_state: Option<SpeakerState>,
}
