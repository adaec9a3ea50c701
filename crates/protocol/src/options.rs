//! A request's fields. Callers write them, and workers read requests and their `[defaults]` into them.

use std::collections::BTreeSet;
use std::time::Duration;

use crate::Error;
use crate::field::Field;
use crate::language::{Language, Script};
use crate::value::Value;

pub const MIXED: &str = "mixed";
pub const MAX_KEYWORDS: usize = 200;
/// The most characters in a keyword.
pub const MAX_KEYWORD_CHARS: usize = 100;

/// Defines `Options`, its schema and its reader from one list. Each entry is a field's name, its type,
/// and the method of `Field` that checks what a caller gave for it.
macro_rules! options {
    ($($(#[$attribute:meta])* $name:ident: $type:ty = $read:ident($($argument:expr),*),)*) => {
        /// A request's fields. What is left out takes the pool's default.
        #[derive(Clone, Debug, Default, serde::Serialize)]
        #[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
        #[non_exhaustive]
        pub struct Options {
            $($(#[$attribute])* pub $name: Option<$type>,)*
            /// More headers, such as `traceparent`.
            #[serde(skip)]
            pub headers: Vec<(String, String)>,
            /// Fields as a gateway's caller gave them, for the worker to judge.
            #[doc(hidden)]
            #[cfg_attr(feature = "schema", schemars(skip))]
            pub parameters: Option<serde_json::Value>,
        }

        impl Options {
            fn read(&mut self, field: &Field) -> Result<bool, Error> {
                match field.name {
                    $(stringify!($name) => self.$name = field.$read($($argument),*)?.into(),)*
                    _ => return Ok(false),
                }
                Ok(true)
            }
        }
    };
}

// A job is recognised by the bytes of its body, so a new field is left out of it unless it is set.
options! {
    /// A reply too large for one message may come as an object.
    #[doc(hidden)]
    #[serde(skip_serializing_if = "Option::is_none")]
    accept_object: bool = boolean(),
    /// Echoed in the reply, the log and the trace. A job's must be unique in the pool.
    id: String = id(),
    /// A code or an English name. `auto` detects one for the recording, and `mixed` one for each stretch of
    /// speech. `zh-CN` and `zh-TW` choose the script.
    language: String = language(),
    /// Detect only among these.
    languages: Vec<String> = languages(),
    /// Transcribe, or translate into English.
    task: Task = choice(&[("transcribe", Task::Transcribe), ("translate", Task::Translate)]),
    /// Text with names to expect. It also sets Whisper's style, for every window.
    prompt: String = text_up_to(8192),
    /// Where the fallback ladder starts.
    #[cfg_attr(feature = "schema", schemars(range(min = 0, max = 1)))]
    temperature: f64 = number(0.0..=1.0),
    /// False gives no chunks and is faster.
    return_timestamps: bool = boolean(),
    /// Adds words with their times.
    word_timestamps: bool = boolean(),
    /// The longest window that long audio is cut into.
    #[cfg_attr(feature = "schema", schemars(range(min = 1)))]
    chunk_length_s: f64 = number(1.0..=f64::MAX),
    /// Mix the channels, or transcribe each apart.
    channels: Channels = choice(&[("mix", Channels::Mix), ("split", Channels::Split)]),
    /// Adds subtitles.
    subtitles: Subtitles = optional_choice(&[("srt", Subtitles::Srt), ("vtt", Subtitles::Vtt)]),
    /// The deadline, from arrival.
    timeout_ms: u64 = milliseconds(),
    /// Which of a file's audio tracks, from 0.
    #[serde(skip_serializing_if = "Option::is_none")]
    track: usize = whole(0..=1000),
    /// False transcribes everything, singing too, and drops nothing as doubtful.
    #[serde(skip_serializing_if = "Option::is_none")]
    detect_voice: bool = boolean(),
    /// The size of a cue.
    #[serde(skip_serializing_if = "Option::is_none")]
    subtitle_options: SubtitleOptions = subtitle_options(),
    /// Adds the decoder's statistics to each chunk.
    #[serde(skip_serializing_if = "Option::is_none")]
    statistics: bool = boolean(),
    /// One of the pool's models, by its full name or the part after the `/`. Without it, the pool chooses.
    #[serde(skip_serializing_if = "Option::is_none")]
    model: String = text_up_to(1024),
    /// Names and terms to favour.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[cfg_attr(feature = "schema", schemars(length(max = 200)))]
    keywords: Vec<String> = keywords(MAX_KEYWORDS, MAX_KEYWORD_CHARS),
    /// Its place among the worker's other work.
    #[serde(skip_serializing_if = "Option::is_none")]
    priority: Priority = choice(&[("high", Priority::High), ("normal", Priority::Normal), ("low", Priority::Low)]),
    /// True gives the model's text as it is. False leaves out hesitation sounds and writes numbers as print does.
    #[serde(skip_serializing_if = "Option::is_none")]
    verbatim: bool = boolean(),
}

#[doc(hidden)]
impl Options {
    /// Sets one field. Returns false for a name that is no option.
    pub fn set(&mut self, name: &str, value: &Value) -> Result<bool, Error> {
        let field = Field { name, value };
        // Hugging Face's way to ask for words.
        if name == "return_timestamps" && field.choice(&[("word", ())]).is_ok() {
            (self.return_timestamps, self.word_timestamps) = (Some(true), Some(true));
            return Ok(true);
        }
        self.read(&field)
    }

    /// `None` detects.
    pub fn given_language(&self) -> Option<Language> {
        Language::parse(self.language.as_deref()?)
    }

    /// The languages that the audio may be in. Empty means all.
    pub fn possible_languages(&self) -> BTreeSet<Language> {
        let listed = || self.languages.iter().flatten().filter_map(|code| Language::parse(code)).collect();
        self.given_language().map_or_else(listed, |language| [language].into())
    }

    pub fn mixes_languages(&self) -> bool {
        self.language.as_deref() == Some(MIXED)
    }

    pub fn script(&self) -> Option<Script> {
        Script::of(self.language.as_deref()?)
    }

    pub fn splits(&self) -> bool {
        self.channels == Some(Channels::Split)
    }

    /// `None` leaves it to the pool's limit.
    pub fn timeout(&self) -> Option<Duration> {
        self.timeout_ms.filter(|ms| *ms > 0).map(Duration::from_millis)
    }
}

/// What to do with the speech.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, serde::Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Task {
    /// Write it down in its own language.
    #[default]
    Transcribe,
    /// Write it down in English.
    Translate,
}

/// Which work goes first. The lesser does.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize,
)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Priority {
    /// Before all other work.
    High,
    /// After high and before low.
    #[default]
    Normal,
    /// In the background, and in at most three quarters of the queue.
    Low,
}

/// What to do with several channels.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Channels {
    /// Transcribe them as one.
    #[default]
    Mix,
    /// Transcribe each apart, and merge them by time.
    Split,
}

/// A format for subtitles.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Subtitles {
    /// SubRip.
    Srt,
    /// WebVTT.
    Vtt,
}

/// The most that one cue of subtitles may hold.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema), schemars(default))]
#[non_exhaustive]
pub struct SubtitleOptions {
    /// In a line. A Chinese, Japanese or Korean character takes two.
    pub max_columns: usize,
    /// In a cue.
    pub max_lines: usize,
    /// On the screen.
    pub max_seconds: f64,
}

impl Default for SubtitleOptions {
    fn default() -> Self {
        Self { max_columns: 42, max_lines: 2, max_seconds: 7.0 }
    }
}
