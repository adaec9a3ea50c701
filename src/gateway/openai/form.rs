//! Reads the multipart form of OpenAI's audio routes.

use axum::extract::Request;
use futures_util::TryStreamExt;
use schemars::JsonSchema;
use serde::Deserialize;
use serde::de::{DeserializeOwned, IntoDeserializer, value};
use serde_json::{Map, Value, json};
use tokio::fs::File;
use whisperq_client::Options;
use whisperq_protocol::language::Language;
use whisperq_protocol::names::ANY_MODEL;
use whisperq_protocol::{MAX_KEYWORDS, Subtitles, Task, quoted};

use crate::gateway::multipart::{Part, Parts};
use crate::gateway::{Failure, Gateway};

const MAX_FIELD_BYTES: usize = 16 << 10;
/// Of all fields but the file.
const MAX_TEXT_BYTES: usize = 128 << 10;
const MAX_WARNINGS: usize = 16;
/// The worker judges these. All but the first six are whisperq's own.
pub const PASSED_ON: [&str; 13] = [
    "model",
    "language",
    "languages",
    "prompt",
    "keywords",
    "temperature",
    "channels",
    "chunk_length_s",
    "track",
    "detect_voice",
    "subtitle_options",
    "priority",
    "verbatim",
];

/// The fields that the gateway itself acts on. A list comes as one field for each entry, with or without `[]`.
#[derive(Default, JsonSchema)]
pub struct Wishes {
    #[schemars(default)]
    pub response_format: Format,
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
    pub wishes: Wishes,
    /// Of what is ignored.
    pub warnings: Vec<String>,
    keywords: Vec<String>,
    languages: Vec<String>,
    fields: Map<String, Value>,
    text_bytes: usize,
}

impl Wishes {
    pub fn has_words(&self) -> bool {
        self.timestamp_granularities.contains(&Granularity::Word)
            && self.response_format == Format::VerboseJson
    }

    pub fn has_logprobs(&self) -> bool {
        let has_a_place = self.stream || matches!(self.response_format, Format::Json | Format::VerboseJson);
        self.include.contains(&Include::Logprobs) && has_a_place
    }

    /// The format to ask for. WebVTT holds all that SRT does.
    fn subtitles(&self) -> Option<Subtitles> {
        match self.response_format {
            Format::Srt => Some(Subtitles::Srt),
            Format::Vtt => Some(Subtitles::Vtt),
            Format::VerboseJson if !self.subtitles.is_empty() => Some(Subtitles::Vtt),
            _ => None,
        }
    }
}

impl Form {
    pub async fn read(gateway: &Gateway, request: Request) -> Result<Self, Failure> {
        let mut parts = Parts::new(request, gateway.settings.max_upload_bytes).await?;
        let mut form = Self::default();
        while let Some(mut part) = parts.next().await? {
            // Lists come as `name`, `name[]` or `name[0]`.
            let name = part.name();
            let index = name.strip_suffix(']').and_then(|name| name.rsplit_once('['));
            let list = index.filter(|(_, index)| index.bytes().all(|byte| byte.is_ascii_digit()));
            let name = list.map_or(name, |(name, _)| name).to_owned();
            if name != "file" {
                let text = read_text(&mut part, &name).await?;
                form.set(name, text)?;
                part.skip().await?;
            } else if form.file.is_some() {
                return Err(Failure::bad_request(Some("file"), "send one `file` in each request"));
            } else {
                form.file = Some(gateway.spool(part.content()).await?);
            }
        }
        form.check()?;
        Ok(form)
    }

    /// `text` is judged only for a field that counts.
    fn set(&mut self, name: String, text: Result<String, Failure>) -> Result<(), Failure> {
        let own = ["response_format", "timestamp_granularities", "include", "subtitles", "stream"];
        if !own.contains(&name.as_str()) && !PASSED_ON.contains(&name.as_str()) {
            self.warn(format!("the field {} was ignored", quoted(&name)));
            return Ok(());
        }
        let (text, wishes) = (text?, &mut self.wishes);
        self.text_bytes += text.len();
        if self.text_bytes > MAX_TEXT_BYTES {
            let message = format!(
                "the form's fields have {} bytes or more and the limit is {MAX_TEXT_BYTES}",
                self.text_bytes
            );
            return Err(whisperq_protocol::Error::too_large(message).into());
        }
        let wrong = |field: &'static str, expected: &str| {
            Failure::bad_request(Some(field), format!("`{field}` must be {expected}, not {}", quoted(&text)))
        };
        match (name.as_str(), text.trim().to_ascii_lowercase().as_str()) {
            (_, "") => {}
            ("response_format", word) => {
                wishes.response_format = choice(word)
                    .ok_or_else(|| wrong("response_format", "json, text, srt, vtt or verbose_json"))?
            }
            ("timestamp_granularities", word) => {
                let granularity =
                    choice(word).ok_or_else(|| wrong("timestamp_granularities", "word or segment"))?;
                add(&mut wishes.timestamp_granularities, granularity)
            }
            ("include", "logprobs") => add(&mut wishes.include, Include::Logprobs),
            ("subtitles", "srt") => add(&mut wishes.subtitles, Subtitles::Srt),
            ("subtitles", "vtt") => add(&mut wishes.subtitles, Subtitles::Vtt),
            ("stream", word @ ("true" | "1" | "false" | "0")) => wishes.stream = matches!(word, "true" | "1"),
            ("include" | "subtitles" | "stream", _) => {
                self.warn(format!("`{name}` {} was ignored", quoted(&text)))
            }
            // With one entry too many, the worker names the limit.
            ("keywords", _) => self.keywords.extend((self.keywords.len() <= MAX_KEYWORDS).then_some(text)),
            ("languages", _) if self.languages.len() < MAX_KEYWORDS => add(&mut self.languages, text),
            ("languages", _) => {
                let message = format!("there are too many `languages`: the limit is {MAX_KEYWORDS}");
                return Err(Failure::bad_request(Some("languages"), message));
            }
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

    fn check(&mut self) -> Result<(), Failure> {
        let wishes = &self.wishes;
        if wishes.stream && matches!(wishes.response_format, Format::Srt | Format::Vtt) {
            let message = "`stream` needs the `response_format` json, text or verbose_json";
            return Err(Failure::bad_request(Some("stream"), message));
        }
        let is_verbose = wishes.response_format == Format::VerboseJson;
        for (is_ignored, name, formats) in [
            (
                !wishes.timestamp_granularities.is_empty() && !is_verbose,
                "timestamp_granularities",
                "verbose_json",
            ),
            (!wishes.subtitles.is_empty() && !is_verbose, "subtitles", "verbose_json"),
            (!wishes.include.is_empty() && !wishes.has_logprobs(), "include", "json or verbose_json"),
            (
                self.fields.contains_key("subtitle_options") && wishes.subtitles().is_none(),
                "subtitle_options",
                "srt or vtt",
            ),
        ] {
            if is_ignored {
                self.warn(format!("`{name}` was ignored, because it needs the `response_format` {formats}"));
            }
        }
        let language = self.fields.get("language").and_then(Value::as_str).and_then(Language::parse);
        if language.is_some() && !self.languages.is_empty() {
            self.warn("`languages` was ignored, because `language` was given".into());
        }
        Ok(())
    }

    fn warn(&mut self, warning: String) {
        if self.warnings.len() < MAX_WARNINGS {
            add(&mut self.warnings, warning);
        }
    }

    pub fn options(&self, task: Task) -> Options {
        let (wishes, mut fields, mut options) = (&self.wishes, self.fields.clone(), Options::default());
        let is_verbose = wishes.response_format == Format::VerboseJson;
        options.task = Some(task);
        options.return_timestamps = (is_verbose || wishes.stream).then_some(true);
        options.statistics = is_verbose.then_some(true);
        options.word_timestamps = Some(wishes.has_words() || wishes.has_logprobs());
        options.subtitles = wishes.subtitles();
        for (name, entries) in [("keywords", &self.keywords), ("languages", &self.languages)] {
            let value = match &entries[..] {
                [] => continue,
                // One field may hold the whole list, in JSON or with commas.
                [text] => serde_json::from_str::<Vec<String>>(text).map_or(json!(text), Value::from),
                list => json!(list),
            };
            fields.insert(name.into(), value);
        }
        // Workers of a release that has no `model` would warn of it.
        fields.retain(|name, value| name != "model" || value != ANY_MODEL);
        options.parameters = Some(fields.into());
        options
    }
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
    let (mut bytes, mut content) = (Vec::new(), part.content());
    while let Some(chunk) = content.try_next().await? {
        if bytes.len() + chunk.len() > MAX_FIELD_BYTES {
            return Ok(Err(wrong(&format!("has over {MAX_FIELD_BYTES} bytes"))));
        }
        bytes.extend(chunk);
    }
    let text = str::from_utf8(&bytes).map_err(|_| wrong("is not UTF-8"));
    Ok(text.map(|text| text.trim_start_matches('\u{feff}').to_owned()))
}
