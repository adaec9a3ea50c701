//! Live audio on the wire. `read` has what a worker takes in, and the rest is what it sends.

mod read;

use serde::{Deserialize, Serialize};

use crate::request::PcmEncoding;
use crate::{Error, SkipReason, Word};
pub use read::{Frame, Open};

/// The seconds of audio that a caller may send past the latest event's `offset`. That is more than can be
/// unsettled: a window, what is read beyond it, and its lead.
#[doc(hidden)]
pub const MAX_AHEAD_S: f64 = 60.0;

/// The pause that ends an utterance, unless the caller gives another.
pub const SILENCE_MS: u64 = 500;

/// How raw samples are written.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum SampleEncoding {
    /// 16-bit integers, little-endian.
    #[default]
    S16Le,
    /// 32-bit floats in -1..1, little-endian.
    F32Le,
    /// G.711 µ-law.
    MuLaw,
    /// G.711 A-law.
    ALaw,
}

impl SampleEncoding {
    #[doc(hidden)]
    pub const NAMES: [(&str, Self); 4] =
        [("s16le", Self::S16Le), ("f32le", Self::F32Le), ("mulaw", Self::MuLaw), ("alaw", Self::ALaw)];
}

impl From<SampleEncoding> for PcmEncoding {
    fn from(encoding: SampleEncoding) -> Self {
        match encoding {
            SampleEncoding::S16Le => Self::S16Le,
            SampleEncoding::F32Le => Self::F32Le,
            SampleEncoding::MuLaw => Self::MuLaw,
            SampleEncoding::ALaw => Self::ALaw,
        }
    }
}

/// The layout of a stream's bytes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Format {
    pub encoding: SampleEncoding,
    pub rate: usize,
    pub channels: usize,
}

impl Format {
    /// Of one sample in each channel.
    pub fn frame_bytes(self) -> u64 {
        (PcmEncoding::from(self.encoding).width() * self.channels) as u64
    }

    pub fn seconds(self, bytes: u64) -> f64 {
        (bytes / self.frame_bytes()) as f64 / self.rate as f64
    }

    /// Of whole frames, rounded down.
    pub fn bytes(self, seconds: f64) -> u64 {
        ((seconds * self.rate as f64 + 1e-4) as u64).saturating_mul(self.frame_bytes())
    }

    /// The byte that silence is made of.
    pub fn silence(self) -> u8 {
        match self.encoding {
            SampleEncoding::MuLaw => 0xff,
            SampleEncoding::ALaw => 0xd5,
            SampleEncoding::S16Le | SampleEncoding::F32Le => 0,
        }
    }
}

/// The reply to an opening.
#[derive(Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Opened {
    pub id: String,
    /// For the audio.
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
}
