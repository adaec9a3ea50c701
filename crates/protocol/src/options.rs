//! The one table of a request's options.
//!
//! To add an option, add a row at the end of the table. If the row lists `Defaults`, give the option a default in
//! `config/whisperq.toml`. Flags, form fields, OpenAPI and the JSON Schemas follow from the row;
//! `WHISPERQ_WRITE_SCHEMAS=1 scripts/test schema` rewrites the copies in `docs/schema`.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;
use std::time::Duration;

use crate::Error;
use crate::field::Field;
use crate::front_end::FlagForm::{Count, Entry, List, NamedFile, Optional, Switch, Text, Time};
use crate::front_end::{Flag, FrontEnd, OptionSpec, flag};
use crate::language::{Language, MIXED, Script};
use crate::option_types::{Channels, Priority, SubtitleOptions, Subtitles, Task};
use crate::speakers::{KnownSpeaker, MAX_SPEAKERS, Speakers};
use crate::value::Value;

/// The most keywords in a request.
pub const MAX_KEYWORDS: usize = 200;
/// The most characters in a keyword.
pub const MAX_KEYWORD_CHARS: usize = 100;

/// Defines `Options`, its schema, its reader and `SPECS` from one table. A row has the option's description for the
/// schemas, its name and type, the method of `Field` that checks a caller's value, its front ends and its flags.
macro_rules! options {
    ($(
        $(#[$attribute:meta])*
        $name:ident: $type:ty = $read:ident($($argument:expr),*)
        in [$($front_end:ident),*] $(, $flag:expr)*;
    )*) => {
        /// A request's fields. What is left out takes the pool's default.
        #[derive(Clone, Debug, Default, serde::Serialize)]
        #[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
        #[non_exhaustive]
        pub struct Options {
            $($(#[$attribute])* pub $name: Option<$type>,)*
            /// More headers, such as `traceparent`.
            #[serde(skip)]
            pub headers: Vec<(String, String)>,
            /// Fields as a gateway's caller gave them, for the worker to check.
            #[doc(hidden)]
            #[cfg_attr(feature = "schema", schemars(skip))]
            pub parameters: Option<serde_json::Value>,
        }

        const SPECS: &[OptionSpec] = &[$(OptionSpec {
            name: stringify!($name),
            type_name: stringify!($type),
            front_ends: &[$(FrontEnd::$front_end),*],
            flags: &[$($flag),*],
        }),*];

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

// A job is recognised by the bytes of its body. So rows keep their order, and a new one needs `skip_serializing_if`.
options! {
    /// A reply too large for one message may come as an object.
    #[doc(hidden)]
    #[serde(skip_serializing_if = "Option::is_none")]
    accept_object: bool = boolean()
        in [Defaults];
    /// Echoed in the reply, the log and the trace. A job's must be unique in the pool.
    id: String = id()
        in [Live, Transcribe],
        flag(46, "id", Text("ID"), "The request's id in the worker's log, or the job's id");
    /// A code or an English name. `auto` detects one for the recording, and `mixed` one for each stretch of
    /// speech. `zh-CN` and `zh-TW` choose the script.
    language: String = language()
        in [Live, Form, Realtime, Transcribe, Listen, Defaults],
        Flag {
            short: Some('l'),
            ..flag(2, "language", Text("LANGUAGE"),
                "A code or an English name, or auto to detect it. For files also mixed [default: the pool's, or auto]")
        };
    /// Detect only among these.
    languages: Vec<String> = languages()
        in [Live, Form, Realtime, Transcribe, Listen, Defaults],
        flag(4, "languages", List("LANGUAGES"), "Detect only among these, with commas between them");
    /// Transcribe, or translate into English.
    task: Task = choice(&[("transcribe", Task::Transcribe), ("translate", Task::Translate)])
        in [Live, Transcribe, Listen, Defaults],
        flag(6, "task", Text("TASK"), "transcribe, or translate into English"),
        flag(8, "translate", Switch { value: "translate" }, "The same as --task translate");
    /// Text with names to expect. It also sets Whisper's style, for every window.
    prompt: String = text_up_to(8192)
        in [Live, Form, Realtime, Transcribe, Listen, Defaults],
        flag(10, "prompt", Text("PROMPT"), "Text with names to expect. It also sets Whisper's style");
    /// Where the fallback ladder starts.
    #[cfg_attr(feature = "schema", schemars(range(min = 0, max = 1)))]
    temperature: f64 = number(0.0..=1.0)
        in [Live, Form, Transcribe, Defaults],
        flag(30, "temperature", Text("NUMBER"), "Where Whisper's fallback ladder starts, from 0 to 1");
    /// False gives no chunks and is faster.
    return_timestamps: bool = boolean()
        in [Transcribe, Defaults],
        flag(18, "return-timestamps", Text("BOOL"), "False gives no chunks, and is faster");
    /// Adds words with their times.
    word_timestamps: bool = boolean()
        in [Live, Transcribe, Defaults],
        Flag {
            alias: Some("words"),
            ..flag(16, "word-timestamps", Optional("BOOL"), "Time each word, for --format json")
        };
    /// The longest window that long audio is cut into.
    #[cfg_attr(feature = "schema", schemars(range(min = 1)))]
    chunk_length_s: f64 = number(1.0..=f64::MAX)
        in [Live, Form, Transcribe, Defaults],
        Flag {
            hidden_alias: Some("chunk-length"),
            ..flag(32, "chunk-length-s", Text("SECONDS"),
                "The longest window that audio is cut into, from 1 to 30")
        };
    /// Mix the channels, or transcribe each apart.
    channels: Channels = choice(&[("mix", Channels::Mix), ("split", Channels::Split)])
        in [Form, Transcribe, Defaults],
        flag(22, "channels", Text("HOW"),
            "mix, or split to transcribe each channel apart, as for the two sides of a call"),
        flag(24, "split-channels", Switch { value: "split" }, "The same as --channels split");
    /// Adds subtitles.
    subtitles: Subtitles = optional_choice(&[("srt", Subtitles::Srt), ("vtt", Subtitles::Vtt)])
        in [Transcribe, Defaults],
        flag(34, "subtitles", Text("FORMAT"), "srt or vtt: add subtitles to --format json, or to a job's result");
    /// The deadline, from arrival.
    timeout_ms: u64 = milliseconds()
        in [Transcribe, Defaults],
        flag(44, "timeout", Time("TIME"),
            "Fail a file that takes longer: seconds, or such as 10m or 2h [default: wait while a worker has it]");
    /// Which of a file's audio tracks, from 0.
    #[serde(skip_serializing_if = "Option::is_none")]
    track: usize = whole(0..=1000)
        in [Form, Transcribe],
        flag(26, "track", Text("NUMBER"), "Which of a file's audio tracks, from 0");
    /// False transcribes everything, singing too, and drops nothing as doubtful.
    #[serde(skip_serializing_if = "Option::is_none")]
    detect_voice: bool = boolean()
        in [Live, Form, Transcribe],
        flag(28, "detect-voice", Text("BOOL"),
            "False transcribes everything, singing too, and drops nothing as doubtful");
    /// The size of a cue.
    #[serde(skip_serializing_if = "Option::is_none")]
    subtitle_options: SubtitleOptions = subtitle_options()
        in [Form, Transcribe],
        flag(36, "max-columns", Entry { key: "max_columns", value_name: "COUNT" },
            "The most columns in a line of subtitles [default: 42]"),
        flag(38, "max-lines", Entry { key: "max_lines", value_name: "COUNT" },
            "The most lines in a cue [default: 2]"),
        flag(40, "max-seconds", Entry { key: "max_seconds", value_name: "SECONDS" },
            "The longest that a cue is shown [default: 7]");
    /// Adds the decoder's statistics to each chunk.
    #[serde(skip_serializing_if = "Option::is_none")]
    statistics: bool = boolean()
        in [Transcribe],
        flag(20, "statistics", Switch { value: "true" },
            "Add the decoder's statistics to each chunk, for --format json");
    /// One of the pool's models, by its full name or the part after the `/`. Without it, the pool chooses.
    #[serde(skip_serializing_if = "Option::is_none")]
    model: String = text_up_to(1024)
        // --model is a flag of every command.
        in [Live, Form, Realtime];
    /// Names and terms to favour.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[cfg_attr(feature = "schema", schemars(length(max = 200)))]
    keywords: Vec<String> = keywords(MAX_KEYWORDS, MAX_KEYWORD_CHARS)
        in [Live, Form, Realtime, Transcribe, Listen, Defaults],
        flag(12, "keywords", List("KEYWORDS"), "Names and jargon to expect, with commas between them");
    /// Its place among the worker's other work.
    #[serde(skip_serializing_if = "Option::is_none")]
    priority: Priority = choice(&[("high", Priority::High), ("normal", Priority::Normal), ("low", Priority::Low)])
        in [Form, Transcribe, Defaults],
        flag(42, "priority", Text("PRIORITY"), "high, normal or low: go before other callers' work, or after it");
    /// True gives the model's text as it is. False leaves out hesitation sounds and writes numbers as print does.
    #[serde(skip_serializing_if = "Option::is_none")]
    verbatim: bool = boolean()
        in [Live, Form, Transcribe, Listen, Defaults],
        flag(14, "verbatim", Optional("BOOL"), "Keep hesitation sounds, and numbers as the model writes them");
    /// Adds paragraphs.
    #[serde(skip_serializing_if = "Option::is_none")]
    paragraphs: bool = boolean()
        in [Form, Transcribe, Defaults],
        flag(15, "paragraphs", Optional("BOOL"), "Divide the text into paragraphs");
    /// True finds who spoke when. A number says how many speak, and `{min, max}` bounds it.
    #[serde(skip_serializing_if = "Option::is_none")]
    speakers: Speakers = speakers()
        in [Live, Form, Transcribe, Listen, Defaults],
        flag(13, "speakers", Count("COUNT"), "Find who speaks when. If you know how many do, say so, as in 3 or 2-4");
    /// Names in place of the labels, in order of first speech. With split channels and no `speakers`, by channel.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[cfg_attr(feature = "schema", schemars(length(max = 32)))]
    speaker_names: Vec<String> = speaker_names()
        in [Live, Form, Transcribe, Listen, Defaults],
        flag(13, "speaker-names", List("NAMES"), "In order of first speech, or of split channels, with commas between them");
    /// A speaker who has one of these voices gets its name. It implies `speakers`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[cfg_attr(feature = "schema", schemars(length(max = 16)))]
    known_speakers: Vec<KnownSpeaker> = known_speakers()
        in [Live, Form, Transcribe, Listen],
        flag(13, "known-speaker", NamedFile, "Name whoever has the voice in this file of 2 to 30 s. It may be repeated");
}

impl FrontEnd {
    pub fn options(self) -> impl Iterator<Item = &'static OptionSpec> {
        SPECS.iter().filter(move |spec| spec.front_ends.contains(&self))
    }

    /// The option of this name, if this front end takes it.
    pub fn option(self, name: &str) -> Option<&'static OptionSpec> {
        self.options().find(|spec| spec.name == name)
    }
}

#[doc(hidden)]
impl Options {
    /// Sets one field. Returns false for a name that is no option.
    pub fn set(&mut self, name: &str, value: &Value) -> Result<bool, Error> {
        let field = Field { name, value };
        // Hugging Face's way to ask for words.
        if name == "return_timestamps" && field.choice(&[("word", ())]).is_ok() {
            self.return_timestamps = Some(true);
            self.word_timestamps = Some(true);
            return Ok(true);
        }
        self.read(&field)
    }

    /// The options to which a message's `fields` are applied, with `self` as the pool's defaults.
    pub(crate) fn defaults_for(&self, fields: &[(String, Value)]) -> Self {
        let has = |wanted: &str| fields.iter().any(|(name, _)| name == wanted);
        let mut options = self.clone();
        // Asking to detect among some languages overrides a pool's fixed language.
        options.language.take_if(|_| has("languages") && !has("language"));
        // A caller's names imply speakers, also where the pool's default is to find none.
        options.speakers.take_if(|it| *it == Speakers::Off && has("speaker_names"));
        options
    }

    /// Applies a message's `fields`, with `self` as the pool's defaults. Also returns the fields that are no options.
    pub(crate) fn with_fields(
        &self,
        fields: Vec<(String, Value)>,
    ) -> Result<(Self, Vec<(String, Value)>), Error> {
        let mut options = self.defaults_for(&fields);
        let mut others = Vec::new();
        for (name, value) in fields {
            if !options.set(&name, &value)? {
                others.push((name, value));
            }
        }
        Ok((options, others))
    }

    /// `None` if the language is to be detected.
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

    /// How many speakers there may be, if they are to be found. Names imply that, unless they are those of `split` channels or
    /// speakers are turned off.
    pub fn speaker_count(&self, split: bool) -> Option<RangeInclusive<usize>> {
        let has_names = self.speaker_names.as_ref().is_some_and(|names| !names.is_empty());
        let is_implied = self.known_speakers.as_ref().is_some_and(|known| !known.is_empty())
            || (has_names && !split && self.speakers.is_none());
        match self.speakers {
            Some(Speakers::Between { min, max }) => Some(min..=max),
            given => (given == Some(Speakers::Any) || is_implied).then_some(1..=MAX_SPEAKERS),
        }
    }

    /// `None` leaves the deadline to the pool's limit.
    pub fn timeout(&self) -> Option<Duration> {
        self.timeout_ms.filter(|ms| *ms > 0).map(Duration::from_millis)
    }
}
