//! Reads the multipart form of OpenAI's audio routes.

use std::collections::BTreeMap;

use axum::extract::Request;
use bytes::Bytes;
use futures_util::TryStreamExt;
use schemars::JsonSchema;
use serde::Deserialize;
use serde::de::{DeserializeOwned, IntoDeserializer, value};
use serde_json::{Map, Value, json};
use tokio::fs::File;
use whisperq_protocol::Options;
use whisperq_protocol::front_end::{FrontEnd, OptionSpec};
use whisperq_protocol::language::Language;
use whisperq_protocol::{KnownSpeaker, MAX_KEYWORDS, Speakers, Subtitles, Task, quoted};

use super::known::KnownFields;
use super::models::Alias;
use crate::gateway::common::multipart::{Part, Parts};
use crate::gateway::common::{Failure, Upload};

const MAX_FIELD_BYTES: usize = 16 << 10;
/// The limit for all fields but the file, together.
const MAX_TEXT_BYTES: usize = 128 << 10;
const MAX_WARNINGS: usize = 16;

/// The fields that the gateway itself acts on. A list comes as one field for each entry, with or without `[]`.
#[derive(Default, JsonSchema)]
pub struct ResponseOptions {
    #[schemars(with = "Format", default = "Format::default")]
    pub response_format: Option<Format>,
    /// `word` adds `words` to `verbose_json`.
    #[schemars(default)]
    timestamp_granularities: Vec<Granularity>,
    /// `logprobs` adds them to `json` and `verbose_json`.
    #[schemars(default)]
    include: Vec<Include>,
    /// Adds these to `verbose_json`.
    #[schemars(default)]
    pub subtitles: Vec<Subtitles>,
    /// Answer with server-sent events, as the text is written. Not with `srt` or `vtt`.
    #[schemars(default)]
    pub stream: bool,
    #[schemars(skip)]
    pub lists_languages: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(rename = "ResponseFormat")]
pub enum Format {
    #[default]
    Json,
    Text,
    Srt,
    Vtt,
    VerboseJson,
    DiarizedJson,
}

#[derive(PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Granularity {
    Word,
    Segment,
}

#[derive(PartialEq, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Include {
    Logprobs,
}

#[derive(Default)]
pub struct Form {
    pub file: Option<File>,
    pub response: ResponseOptions,
    /// One for each field or value that is ignored.
    pub warnings: Vec<String>,
    /// The route's own fields, each with its text if it came.
    pub extra: BTreeMap<&'static str, Option<String>>,
    /// The options that are lists, and the others. The worker checks both.
    lists: BTreeMap<String, Vec<String>>,
    fields: Map<String, Value>,
    known_speakers: Vec<KnownSpeaker>,
    text_bytes: usize,
}

impl ResponseOptions {
    pub fn format(&self) -> Format {
        self.response_format.unwrap_or_default()
    }

    pub fn has_words(&self) -> bool {
        self.timestamp_granularities.contains(&Granularity::Word) && self.format() == Format::VerboseJson
    }

    pub fn has_logprobs(&self) -> bool {
        let can_carry_them = self.stream || matches!(self.format(), Format::Json | Format::VerboseJson);
        self.include.contains(&Include::Logprobs) && can_carry_them
    }

    /// The format to ask the worker for. WebVTT holds all that SRT does.
    fn subtitles(&self) -> Option<Subtitles> {
        match self.format() {
            Format::Srt => Some(Subtitles::Srt),
            Format::Vtt => Some(Subtitles::Vtt),
            Format::VerboseJson if !self.subtitles.is_empty() => Some(Subtitles::Vtt),
            _ => None,
        }
    }
}

impl Form {
    pub fn with_extra(names: &[&'static str]) -> Self {
        Self { extra: names.iter().map(|name| (*name, None)).collect(), ..Self::default() }
    }

    pub async fn read(&mut self, upload: &Upload, request: Request) -> Result<(), Failure> {
        let mut parts = Parts::new(request, upload.limits, "file").await?;
        let mut known = KnownFields::default();
        while let Some(mut part) = parts.next().await? {
            let name = without_index(part.name()).to_owned();
            if KnownFields::takes(&name) {
                known.add(&name, read_up_to(&mut part, known.room()).await?)?;
            } else if name != "file" {
                let text = read_text(&mut part, &name).await?;
                self.set(name, text)?;
                part.skip().await?;
            } else if self.file.is_some() {
                return Err(Failure::bad_request(Some("file"), "send one `file` in each request"));
            } else {
                self.file = Some(upload.spool(part.content()).await?);
            }
        }
        self.finish(known)
    }

    /// The same fields from JSON or a query. A value that is not text stands for its JSON.
    pub fn read_fields(&mut self, fields: impl IntoIterator<Item = (String, Value)>) -> Result<(), Failure> {
        let mut known = KnownFields::default();
        for (name, value) in fields {
            let name = without_index(&name);
            let entries = match value {
                Value::Null => Vec::new(),
                // As one field, a list of one entry is not divided at its commas.
                Value::Array(entries) if entries.is_empty() || FrontEnd::Form.option(name).is_none() => {
                    entries
                }
                value => vec![value],
            };
            for entry in entries {
                let text = if let Value::String(text) = entry { text } else { entry.to_string() };
                if KnownFields::takes(name) {
                    known.add(name, (text.len() <= known.room()).then(|| text.into()))?;
                } else {
                    self.set(name.to_owned(), Ok(text))?;
                }
            }
        }
        self.finish(known)
    }

    fn finish(&mut self, known: KnownFields) -> Result<(), Failure> {
        self.known_speakers = known.finish()?;
        self.response.lists_languages = self.alias().is_some_and(Alias::lists_languages);
        let language = self.fields.get("language").and_then(Value::as_str).and_then(Language::parse);
        if language.is_some() && self.lists.contains_key("languages") {
            self.warn("`languages` was ignored, because `language` was given".into());
        }
        Ok(())
    }

    fn alias(&self) -> Option<Alias> {
        Alias::of(self.fields.get("model")?.as_str()?)
    }

    /// An error in `text` counts only if the field is not ignored.
    fn set(&mut self, name: String, text: Result<String, Failure>) -> Result<(), Failure> {
        let own = ["response_format", "timestamp_granularities", "include", "subtitles", "stream"];
        // OpenAI asks for this with speakers. Long audio is always cut at its pauses.
        if name == "chunking_strategy"
            && text.as_deref().is_ok_and(|text| text.trim_matches(['"', ' ']) == "auto")
        {
            return Ok(());
        }
        let option = FrontEnd::Form.option(&name);
        if option.is_none() && !own.contains(&name.as_str()) && !self.extra.contains_key(name.as_str()) {
            self.warn(format!("the field {} was ignored", quoted(&name)));
            return Ok(());
        }
        let text = text?;
        let response = &mut self.response;
        self.text_bytes += text.len();
        if self.text_bytes > MAX_TEXT_BYTES {
            let message = format!(
                "the form's fields have {} bytes or more and the limit is {MAX_TEXT_BYTES}",
                self.text_bytes
            );
            return Err(whisperq_protocol::Error::too_large(message).into());
        }
        if let Some(extra) = self.extra.get_mut(name.as_str()) {
            let text = text.trim();
            if !text.is_empty() && extra.replace(text.to_owned()).is_some_and(|earlier| earlier != text) {
                return Err(Failure::bad_request(None, format!("send one `{name}` in each request")));
            }
            return Ok(());
        }
        let wrong = |field: &'static str, expected: &str| {
            Failure::bad_request(Some(field), format!("`{field}` must be {expected}, not {}", quoted(&text)))
        };
        match (name.as_str(), text.trim().to_ascii_lowercase().as_str()) {
            (_, "") => {}
            ("response_format", word) => {
                let formats = "json, text, srt, vtt, verbose_json or diarized_json";
                response.response_format =
                    Some(choice(word).ok_or_else(|| wrong("response_format", formats))?)
            }
            ("timestamp_granularities", word) => {
                let granularity =
                    choice(word).ok_or_else(|| wrong("timestamp_granularities", "word or segment"))?;
                add(&mut response.timestamp_granularities, granularity)
            }
            ("include", "logprobs") => add(&mut response.include, Include::Logprobs),
            ("subtitles", "srt") => add(&mut response.subtitles, Subtitles::Srt),
            ("subtitles", "vtt") => add(&mut response.subtitles, Subtitles::Vtt),
            ("stream", word @ ("true" | "1" | "false" | "0")) => {
                response.stream = matches!(word, "true" | "1")
            }
            ("include" | "subtitles" | "stream", _) => {
                self.warn(format!("`{name}` {} was ignored", quoted(&text)))
            }
            _ if option.is_some_and(OptionSpec::is_list) => self.add_entry(name, text)?,
            _ => {
                if self
                    .fields
                    .insert(name.clone(), text.as_str().into())
                    .is_some_and(|earlier| earlier != text)
                {
                    self.warn(format!("`{name}` came more than once, and all but the last were ignored"));
                }
            }
        }
        Ok(())
    }

    fn add_entry(&mut self, name: String, text: String) -> Result<(), Failure> {
        let entries = self.lists.entry(name.clone()).or_default();
        match name.as_str() {
            // With one entry too many, the worker names the limit.
            "keywords" if entries.len() > MAX_KEYWORDS => {}
            "languages" if entries.len() < MAX_KEYWORDS => add(entries, text),
            "languages" => {
                let message = format!("there are too many `languages`: the limit is {MAX_KEYWORDS}");
                return Err(Failure::bad_request(Some("languages"), message));
            }
            _ => entries.push(text),
        }
        Ok(())
    }

    /// Refuses or warns of what the format has no place for.
    pub fn check_response(&mut self) -> Result<(), Failure> {
        let response = &self.response;
        if response.stream && matches!(response.format(), Format::Srt | Format::Vtt) {
            let message = "`stream` needs the `response_format` json, text, verbose_json or diarized_json";
            return Err(Failure::bad_request(Some("stream"), message));
        }
        let is_verbose = response.format() == Format::VerboseJson;
        for (is_ignored, name, formats) in [
            (
                !response.timestamp_granularities.is_empty() && !is_verbose,
                "timestamp_granularities",
                "verbose_json",
            ),
            (!response.subtitles.is_empty() && !is_verbose, "subtitles", "verbose_json"),
            (!response.include.is_empty() && !response.has_logprobs(), "include", "json or verbose_json"),
            (
                self.fields.contains_key("subtitle_options") && response.subtitles().is_none(),
                "subtitle_options",
                "srt or vtt",
            ),
        ] {
            if is_ignored {
                self.warn(format!("`{name}` was ignored, because it needs the `response_format` {formats}"));
            }
        }
        Ok(())
    }

    pub fn warn(&mut self, warning: String) {
        if self.warnings.len() < MAX_WARNINGS {
            add(&mut self.warnings, warning);
        }
    }

    pub fn options(&self, task: Task) -> Options {
        let response = &self.response;
        let mut options = Options::default();
        let is_verbose = response.format() == Format::VerboseJson;
        options.task = Some(task);
        let is_diarized = response.format() == Format::DiarizedJson;
        options.return_timestamps = (is_verbose || is_diarized || response.stream).then_some(true);
        options.statistics = is_verbose.then_some(true);
        options.word_timestamps = Some(response.has_words() || response.has_logprobs());
        options.subtitles = response.subtitles();
        options.known_speakers = Some(self.known_speakers.clone()).filter(|known| !known.is_empty());
        let mut fields = self.fields.clone();
        if self.alias().is_some() {
            fields.remove("model");
        }
        // A count is left for the worker to read.
        let is_off = |given: &Value| {
            let text = given.as_str().unwrap_or_default().trim();
            text != "0" && whisperq_protocol::value::Value::Text(text.into()).boolean() == Some(false)
        };
        if (is_diarized || self.alias() == Some(Alias::Diarizing))
            && fields.get("speakers").is_none_or(is_off)
        {
            options.speakers = Some(Speakers::Any);
        }
        for (name, entries) in &self.lists {
            let value = match &entries[..] {
                // One field may hold the whole list, in JSON or with commas.
                [text] => serde_json::from_str::<Vec<String>>(text).map_or(json!(text), Value::from),
                list => json!(list),
            };
            fields.insert(name.into(), value);
        }
        options.parameters = Some(fields.into());
        options
    }
}

/// Lists come as `name`, `name[]` or `name[0]`.
pub fn without_index(name: &str) -> &str {
    let index = name.strip_suffix(']').and_then(|name| name.rsplit_once('['));
    index.filter(|(_, index)| index.bytes().all(|byte| byte.is_ascii_digit())).map_or(name, |(name, _)| name)
}

fn choice<T: DeserializeOwned>(word: &str) -> Option<T> {
    T::deserialize(IntoDeserializer::<value::Error>::into_deserializer(word)).ok()
}

fn add<T: PartialEq>(set: &mut Vec<T>, entry: T) {
    if !set.contains(&entry) {
        set.push(entry);
    }
}

/// The outer error is the form's, and the inner one this field's.
async fn read_text(part: &mut Part<'_>, name: &str) -> Result<Result<String, Failure>, Failure> {
    let wrong = |problem: &str| {
        Failure::bad_request(None, format!("the field {} {problem}; audio goes in `file`", quoted(name)))
    };
    let Some(bytes) = read_up_to(part, MAX_FIELD_BYTES).await? else {
        return Ok(Err(wrong(&format!("has over {MAX_FIELD_BYTES} bytes"))));
    };
    let text = str::from_utf8(&bytes).map_err(|_| wrong("is not UTF-8"));
    Ok(text.map(|text| text.trim_start_matches('\u{feff}').to_owned()))
}

/// `None` if the part has more.
async fn read_up_to(part: &mut Part<'_>, limit: usize) -> Result<Option<Bytes>, Failure> {
    let mut bytes = Vec::new();
    let mut content = part.content();
    while let Some(chunk) = content.try_next().await? {
        if bytes.len() + chunk.len() > limit {
            return Ok(None);
        }
        bytes.extend(chunk);
    }
    Ok(Some(bytes.into()))
}
