//! The fields that steer a transcription. Requests and the `[defaults]` settings share this reader.

use std::ops::RangeInclusive;
use std::time::Duration;

use super::language::Language;
use super::value::Value;
use super::{Error, quoted};

const MAX_PROMPT_BYTES: usize = 8192;
const MAX_TIMEOUT_MS: f64 = 365.0 * 86_400_000.0;

/// What to do with the speech.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, serde::Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Task {
    /// Write it down in its own language.
    #[default]
    Transcribe,
    /// Write it down in English.
    Translate,
}

/// What to do with several channels.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Channels {
    /// Hear them as one.
    #[default]
    Mix,
    /// Hear each apart, and merge them by time.
    Split,
}

/// A format for subtitles.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Subtitles {
    /// SubRip.
    Srt,
    /// WebVTT.
    Vtt,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Options {
    /// `None` detects.
    pub language: Option<Language>,
    /// Empty means all.
    pub languages: Vec<Language>,
    pub task: Task,
    pub prompt: String,
    pub temperature: f32,
    pub return_timestamps: bool,
    pub word_timestamps: bool,
    pub subtitles: Option<Subtitles>,
    pub channels: Channels,
    pub chunk_length_s: f64,
    /// `None` leaves it to the pool's limit.
    pub timeout: Option<Duration>,
    pub accept_object: bool,
}

impl Options {
    pub fn splits(&self) -> bool {
        self.channels == Channels::Split
    }

    /// Sets one field. Returns false for a name that is no option.
    pub fn set(&mut self, name: &str, value: &Value) -> Result<bool, Error> {
        let field = Field { name, value };
        match name {
            "language" => {
                let text = field.text()?.trim();
                let detect = text.is_empty() || text.eq_ignore_ascii_case("auto");
                self.language = if detect { None } else { Some(field.language(text)?) };
            }
            "languages" => {
                let texts = value.texts().ok_or_else(|| field.wrong("a list of languages"))?;
                self.languages = texts.iter().map(|text| field.language(text)).collect::<Result<_, _>>()?;
                self.languages.sort();
                self.languages.dedup();
            }
            "task" => {
                self.task =
                    field.choice(&[("transcribe", Task::Transcribe), ("translate", Task::Translate)])?
            }
            "prompt" => {
                // The prompt itself stays out of messages, which reach logs.
                let text = field.text()?;
                if text.len() > MAX_PROMPT_BYTES {
                    return Err(Error::too_large(format!(
                        "`prompt` has {} bytes and the limit is {MAX_PROMPT_BYTES}",
                        text.len()
                    )));
                }
                self.prompt = text.to_owned();
            }
            "temperature" => self.temperature = field.number(0.0..=1.0)? as f32,
            // Hugging Face's way to ask for words.
            "return_timestamps" if field.choice(&[("word", ())]).is_ok() => {
                (self.return_timestamps, self.word_timestamps) = (true, true)
            }
            "return_timestamps" => self.return_timestamps = field.boolean()?,
            "word_timestamps" => self.word_timestamps = field.boolean()?,
            "subtitles" if value.boolean() == Some(false) || value.text() == Some("") => {
                self.subtitles = None
            }
            "subtitles" => {
                self.subtitles = Some(field.choice(&[("srt", Subtitles::Srt), ("vtt", Subtitles::Vtt)])?)
            }
            "channels" => {
                self.channels = field.choice(&[("mix", Channels::Mix), ("split", Channels::Split)])?
            }
            "chunk_length_s" => self.chunk_length_s = field.number(1.0..=f64::MAX)?.min(30.0),
            "timeout_ms" => {
                let ms = field.number(0.0..=f64::MAX)?.min(MAX_TIMEOUT_MS);
                self.timeout = (ms > 0.0).then(|| Duration::from_secs_f64(ms / 1000.0));
            }
            "accept_object" => self.accept_object = field.boolean()?,
            _ => return Ok(false),
        }
        Ok(true)
    }
}

/// A named value, read with errors that name it.
pub struct Field<'a> {
    pub name: &'a str,
    pub value: &'a Value,
}

impl<'a> Field<'a> {
    pub fn wrong(&self, expected: &str) -> Error {
        let found = match self.value {
            Value::Text(text) => quoted(text),
            Value::Integer(number) => number.to_string(),
            Value::Float(number) => format!("{number:?}"),
            other => other.kind().to_owned(),
        };
        Error::bad_request(format!("`{}` must be {expected}, not {found}", self.name))
    }

    pub fn text(&self) -> Result<&'a str, Error> {
        self.value.text().ok_or_else(|| self.wrong("a string"))
    }

    pub fn boolean(&self) -> Result<bool, Error> {
        self.value.boolean().ok_or_else(|| self.wrong("true or false"))
    }

    pub fn number(&self, range: RangeInclusive<f64>) -> Result<f64, Error> {
        self.value.number().filter(|number| range.contains(number)).ok_or_else(|| {
            self.wrong(&match range.into_inner() {
                (least, f64::MAX) => format!("a number of at least {least}"),
                (least, most) => format!("a number from {least} to {most}"),
            })
        })
    }

    pub fn count(&self) -> Result<usize, Error> {
        let whole = self.value.number().filter(|number| *number >= 1.0 && number.fract() == 0.0);
        whole.map(|number| number as usize).ok_or_else(|| self.wrong("a whole number above 0"))
    }

    pub fn choice<T: Copy>(&self, choices: &[(&str, T)]) -> Result<T, Error> {
        let text = self.value.text().map(str::trim);
        let chosen =
            choices.iter().find(|(name, _)| text.is_some_and(|text| text.eq_ignore_ascii_case(name)));
        chosen.map(|(_, choice)| *choice).ok_or_else(|| {
            let names: Vec<String> = choices.iter().map(|(name, _)| format!("{name:?}")).collect();
            self.wrong(&names.join(" or "))
        })
    }

    fn language(&self, text: &str) -> Result<Language, Error> {
        Language::parse(text).ok_or_else(|| {
            Error::bad_request(format!(
                "`{}` names an unknown language, {}; use a code such as \"en\" or a name such as \"English\"",
                self.name,
                quoted(text)
            ))
        })
    }
}
