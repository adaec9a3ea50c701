//! What a worker answers a request or a job with.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::Error;

/// A transcript. Times are seconds from the start of the audio.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct Reply {
    /// The request's id, or the one that the worker gave it.
    pub id: String,
    /// All that was said.
    pub text: String,
    /// The language given or detected; `None` when there was no speech and none was given.
    pub language: Option<String>,
    /// From 0 to 1, if the language was detected.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub language_probability: Option<f64>,
    /// The length of the audio.
    pub duration: f64,
    /// The text in timed pieces; empty without `return_timestamps`.
    pub chunks: Vec<Chunk>,
    /// With `word_timestamps`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub words: Option<Vec<Word>>,
    /// With `subtitles`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub subtitles: Option<String>,
    /// With `speakers`: who spoke when, in the order of the starts.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub turns: Option<Vec<Turn>>,
    /// With `speakers`: everyone who spoke, in order of first speech.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub speakers: Option<Vec<Speaker>>,
    /// With `paragraphs`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub paragraphs: Option<Vec<Paragraph>>,
    /// Sound that has no words in the transcript, in the order of its starts.
    #[serde(default)]
    pub skipped: Vec<Skipped>,
    /// What the caller should know although the request succeeded.
    pub warnings: Vec<String>,
    /// The model's name.
    pub model: String,
    /// The worker that ran the request.
    pub worker: String,
    /// The number of windows in the micro-batch that this request's first window ran in.
    pub batch_size: usize,
    /// Where the time went.
    pub timings: Timings,
}

/// A phrase or sentence with its times.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct Chunk {
    /// What was said.
    pub text: String,
    /// When it starts.
    pub start: f64,
    /// When it ends.
    pub end: f64,
    /// `[start, end]` again, as Hugging Face endpoints give it.
    pub timestamp: [f64; 2],
    /// From 0, if channels were split.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub channel: Option<usize>,
    /// With `speakers` or `speaker_names`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub speaker: Option<String>,
    /// How sure the model was, from 0 to 1.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub confidence: Option<f64>,
    /// With `language: "mixed"`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub language: Option<String>,
    /// With `statistics`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub statistics: Option<Statistics>,
}

/// The decoder's figures for a chunk. Those that the engine does not report are `None`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct Statistics {
    /// The model's ids for the text.
    pub tokens: Vec<u32>,
    /// The mean log probability of those tokens.
    pub avg_logprob: f32,
    /// Of its window's text, with zlib. Above 2.4 suggests a loop.
    pub compression_ratio: Option<f32>,
    /// The model's probability that its window has no speech.
    pub no_speech_prob: Option<f32>,
    /// At which its window was decoded.
    pub temperature: Option<f32>,
}

/// A stretch of sound that has no words in the transcript.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct Skipped {
    /// When it starts.
    pub start: f64,
    /// When it ends.
    pub end: f64,
    /// Why it was left out.
    pub reason: SkipReason,
    /// What the model gave for it, if the model ran.
    pub text: Option<String>,
    /// From 0, if channels were split.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub channel: Option<usize>,
}

/// Why sound was [`Skipped`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum SkipReason {
    /// The voice detector passed over it.
    NoSpeech,
    /// The model repeated words more often than they can have been said.
    Repetition,
    /// It repeats another channel.
    Echo,
    /// It is nothing but hesitation sounds, which only `verbatim` keeps.
    Hesitation,
    /// The model gave no text, or text that it seems to have made up. Reasons that this release does not
    /// know are read as this one.
    #[serde(other)]
    Doubtful,
}

/// A word with its times.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct Word {
    /// With its punctuation and without spaces around it.
    pub word: String,
    /// When it starts.
    pub start: f64,
    /// When it ends.
    pub end: f64,
    /// How sure the model was, from 0 to 1.
    pub probability: f64,
    /// From 0, if channels were split.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub channel: Option<usize>,
    /// With `speakers` or `speaker_names`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub speaker: Option<String>,
}

/// A stretch in which one person speaks. Turns overlap where people do.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct Turn {
    /// A label or a name.
    pub speaker: String,
    /// When it starts.
    pub start: f64,
    /// When it ends.
    pub end: f64,
}

/// One of those who spoke.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct Speaker {
    /// A label or a name.
    pub speaker: String,
    /// The length of all their turns.
    pub seconds: f64,
}

/// Sentences of one speaker that belong together.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct Paragraph {
    /// What was said.
    pub text: String,
    /// When it starts.
    pub start: f64,
    /// When it ends.
    pub end: f64,
    /// With `speakers` or split channels.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub speaker: Option<String>,
}

/// News of a request that is still running.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct Progress {
    /// The request's id.
    pub id: String,
    /// Counts a request's messages from 1. It starts again if a job is run again.
    pub seq: u64,
    /// With `items`, which of them this is about, from 0.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub item: Option<usize>,
    /// How much of the audio has been transcribed.
    pub done_s: f64,
    /// The length of the audio: an estimate until the last message, and `None` while unknown.
    pub duration: Option<f64>,
    /// Those that are new.
    pub chunks: Vec<Chunk>,
}

/// Tells a caller that a worker still has its request.
#[derive(Serialize, Deserialize)]
pub struct Heartbeat {
    /// If nothing more comes for this long, the request is lost.
    pub timeout_ms: u64,
}

/// A request's time inside the worker, in milliseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct Timings {
    /// From arrival until the first window entered the engine.
    pub queue_ms: u64,
    /// From then until the last window left it.
    pub inference_ms: u64,
    /// From arrival until the reply was ready.
    pub total_ms: u64,
}

/// Rounds down to milliseconds, so that no time lies past the end of the audio.
pub fn rounded(time: f64) -> f64 {
    (time * 1000.0 + 1e-6).floor() / 1000.0
}

#[doc(hidden)]
impl Chunk {
    pub fn new(text: &str, time: Range<f64>, channel: Option<usize>) -> Self {
        let start = rounded(time.start);
        let end = rounded(time.end);
        Self {
            text: text.trim().to_owned(),
            start,
            end,
            timestamp: [start, end],
            channel,
            speaker: None,
            confidence: None,
            language: None,
            statistics: None,
        }
    }
}

#[doc(hidden)]
impl Skipped {
    pub fn new(time: Range<f64>, reason: SkipReason, text: Option<&str>, channel: usize) -> Self {
        let text = text.map(|text| text.trim().to_owned());
        Self { start: rounded(time.start), end: rounded(time.end), reason, text, channel: Some(channel) }
    }
}

#[doc(hidden)]
impl Word {
    pub fn new(text: &str, time: Range<f64>, probability: f64, channel: Option<usize>) -> Self {
        let [start, end, probability] = [time.start, time.end, probability].map(rounded);
        Self { word: text.trim().to_owned(), start, end, probability, channel, speaker: None }
    }
}

#[doc(hidden)]
impl Progress {
    pub fn new(
        id: &str,
        seq: u64,
        item: Option<usize>,
        done_s: f64,
        duration: f64,
        chunks: Vec<Chunk>,
    ) -> Self {
        Self {
            id: id.to_owned(),
            seq,
            item,
            done_s: rounded(done_s),
            duration: Some(rounded(duration)),
            chunks,
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Failure {
    pub id: String,
    pub error: Error,
}

/// The answer to a request with `items`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Results {
    pub id: String,
    pub results: Vec<Answer>,
    pub warnings: Vec<String>,
    pub model: String,
    pub worker: String,
}

/// Stands in for an answer that is too large for one message.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Pointer {
    pub id: String,
    /// Its name among the pool's replies.
    pub object: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(untagged)]
pub enum Answer {
    Failure(Failure),
    Results(Results),
    Reply(Box<Reply>),
}

impl Answer {
    pub fn failure(id: impl Into<String>, error: Error) -> Self {
        Self::Failure(Failure { id: id.into(), error })
    }

    pub fn id(&self) -> &str {
        match self {
            Self::Failure(failure) => &failure.id,
            Self::Results(results) => &results.id,
            Self::Reply(reply) => &reply.id,
        }
    }

    pub fn audio_seconds(&self) -> f64 {
        match self {
            Self::Failure(_) => 0.0,
            Self::Results(results) => results.results.iter().map(Self::audio_seconds).sum(),
            Self::Reply(reply) => reply.duration,
        }
    }

    pub fn error(&self) -> Option<&Error> {
        match self {
            Self::Failure(failure) => Some(&failure.error),
            _ => None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Encoding {
    MessagePack,
    Json,
}

impl Encoding {
    pub fn from_accept(accept: Option<&str>) -> Self {
        match accept {
            Some(types) if types.to_ascii_lowercase().contains("application/json") => Self::Json,
            _ => Self::MessagePack,
        }
    }

    pub fn content_type(self) -> &'static str {
        match self {
            Self::MessagePack => "application/msgpack",
            Self::Json => "application/json",
        }
    }

    pub fn encode(self, message: &impl Serialize) -> Vec<u8> {
        const PLAIN: &str = "messages are plain maps with string keys";
        match self {
            Self::MessagePack => rmp_serde::to_vec_named(message).expect(PLAIN),
            Self::Json => serde_json::to_vec(message).expect(PLAIN),
        }
    }
}
