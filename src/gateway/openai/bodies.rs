//! What OpenAI's routes answer with.

use schemars::JsonSchema;
use serde::Serialize;
use whisperq_core::transcript::convert_subtitles;
use whisperq_protocol::language::Language;
use whisperq_protocol::{Chunk, Paragraph, Reply, Skipped, Speaker, Subtitles, Task, Turn, Word};

use super::form::{Format, ResponseOptions};
use crate::gateway::common::Failure;

/// A word's probability is rounded to three places, and 0 has no logarithm.
const LEAST_PROBABILITY: f64 = 0.0005;

#[derive(Serialize, JsonSchema)]
#[serde(untagged)]
pub enum Transcribed {
    Plain(Box<Transcription>),
    Diarized(Diarized),
}

/// The `json` format, and with more fields `verbose_json`.
#[derive(Serialize, JsonSchema)]
pub struct Transcription {
    pub text: String,
    usage: Usage,
    /// With `gpt-transcribe` and the other current models.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub languages: Option<Vec<SpokenLanguage>>,
    /// In `verbose_json`, if there are any.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    warnings: Vec<String>,
    /// With `include[]=logprobs`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub logprobs: Option<Vec<Logprob>>,
    /// With `paragraphs`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub paragraphs: Option<Vec<Paragraph>>,
    #[serde(flatten)]
    pub verbose: Option<Verbose>,
}

#[derive(PartialEq, Serialize, JsonSchema)]
pub struct SpokenLanguage {
    code: String,
}

#[derive(Serialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Usage {
    Duration { seconds: u64 },
}

/// One word. Its `token` has the space before it, so that all together give the text.
#[derive(Serialize, JsonSchema)]
pub struct Logprob {
    token: String,
    logprob: f64,
    bytes: Vec<u8>,
}

#[derive(Serialize, JsonSchema)]
pub struct Verbose {
    task: Task,
    /// Its English name, in lower case.
    language: &'static str,
    duration: f64,
    segments: Vec<Segment>,
    /// Sound that has no words in the transcript.
    skipped: Vec<Skipped>,
    /// With `timestamp_granularities[]=word`.
    #[serde(skip_serializing_if = "Option::is_none")]
    words: Option<Vec<Word>>,
    /// With `speakers`.
    #[serde(skip_serializing_if = "Option::is_none")]
    turns: Option<Vec<Turn>>,
    /// With `speakers`.
    #[serde(skip_serializing_if = "Option::is_none")]
    speakers: Option<Vec<Speaker>>,
    /// With `subtitles[]=srt`.
    #[serde(skip_serializing_if = "Option::is_none")]
    srt: Option<String>,
    /// With `subtitles[]=vtt`.
    #[serde(skip_serializing_if = "Option::is_none")]
    vtt: Option<String>,
}

#[derive(Serialize, JsonSchema)]
struct Segment {
    id: usize,
    /// Always 0.
    seek: usize,
    start: f64,
    end: f64,
    text: String,
    tokens: Vec<u32>,
    avg_logprob: f32,
    temperature: f32,
    compression_ratio: f32,
    no_speech_prob: f32,
    /// With `language=mixed`.
    #[serde(skip_serializing_if = "Option::is_none")]
    language: Option<String>,
    /// With `channels=split`, from 0.
    #[serde(skip_serializing_if = "Option::is_none")]
    channel: Option<usize>,
    /// With `speakers` or `speaker_names`.
    #[serde(skip_serializing_if = "Option::is_none")]
    speaker: Option<String>,
}

/// The `diarized_json` format.
#[derive(Serialize, JsonSchema)]
pub struct Diarized {
    task: Task,
    duration: f64,
    text: String,
    pub segments: Vec<StreamEvent>,
    usage: Usage,
}

/// The data of a server-sent event.
#[derive(Serialize, JsonSchema)]
#[serde(tag = "type")]
pub enum StreamEvent {
    #[serde(rename = "transcript.text.delta")]
    Delta { delta: String },
    /// With `diarized_json`, whose `segments` are these too.
    #[serde(rename = "transcript.text.segment")]
    Segment { id: String, start: f64, end: f64, text: String, speaker: String },
    #[serde(rename = "transcript.text.done")]
    Done {
        text: String,
        warnings: Vec<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        languages: Option<Vec<SpokenLanguage>>,
        #[serde(skip_serializing_if = "Option::is_none")]
        logprobs: Option<Vec<Logprob>>,
        #[serde(skip_serializing_if = "Option::is_none")]
        paragraphs: Option<Vec<Paragraph>>,
        #[serde(flatten)]
        verbose: Option<Box<Verbose>>,
    },
    #[serde(rename = "error")]
    Error { error: ErrorDetails },
}

#[derive(Serialize, JsonSchema)]
pub struct Model {
    pub id: String,
    object: &'static str,
    created: u64,
    owned_by: &'static str,
}

#[derive(Serialize, JsonSchema)]
pub struct ModelList {
    pub object: &'static str,
    pub data: Vec<Model>,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "OpenAiError")]
pub struct ErrorBody {
    pub error: ErrorDetails,
}

#[derive(Serialize, JsonSchema)]
pub struct ErrorDetails {
    message: String,
    r#type: &'static str,
    /// The field that is at fault.
    param: Option<&'static str>,
    code: &'static str,
}

impl Transcription {
    pub fn new(reply: &Reply, task: Task, response_options: &ResponseOptions) -> Self {
        let is_verbose = response_options.format() == Format::VerboseJson;
        let spoken = reply.language.iter().chain(reply.chunks.iter().flat_map(|chunk| &chunk.language));
        Self {
            text: reply.text.clone(),
            languages: response_options
                .lists_languages
                .then(|| SpokenLanguage::list(spoken.filter(|_| !reply.text.is_empty()))),
            warnings: if is_verbose { reply.warnings.clone() } else { Vec::new() },
            usage: Usage::Duration { seconds: reply.duration.ceil() as u64 },
            logprobs: response_options.has_logprobs().then(|| logprobs(reply)),
            paragraphs: reply.paragraphs.clone(),
            verbose: is_verbose.then(|| Verbose::new(reply, task, response_options)),
        }
    }
}

impl SpokenLanguage {
    /// Each once.
    pub fn list<'a>(codes: impl IntoIterator<Item = &'a String>) -> Vec<Self> {
        let mut seen = std::collections::HashSet::new();
        codes.into_iter().filter(|code| seen.insert(*code)).map(|code| Self { code: code.clone() }).collect()
    }
}

impl Diarized {
    pub fn new(reply: &Reply, task: Task) -> Self {
        let segment = |(index, chunk): (usize, &Chunk)| StreamEvent::Segment {
            id: format!("seg_{index}"),
            start: chunk.start,
            end: chunk.end,
            text: chunk.text.clone(),
            speaker: chunk.speaker.clone().unwrap_or_default(),
        };
        Self {
            task,
            duration: reply.duration,
            text: reply.text.clone(),
            segments: reply.chunks.iter().enumerate().map(segment).collect(),
            usage: Usage::Duration { seconds: reply.duration.ceil() as u64 },
        }
    }
}

fn logprobs(reply: &Reply) -> Vec<Logprob> {
    let mut rest = reply.text.as_str();
    let entry = |word: &Word| {
        let token;
        (token, rest) = match rest.trim_start().strip_prefix(&word.word) {
            Some(after) => (rest[..rest.len() - after.len()].to_owned(), after),
            None => (format!(" {}", word.word), rest),
        };
        Logprob {
            bytes: token.clone().into_bytes(),
            token,
            logprob: word.probability.max(LEAST_PROBABILITY).ln(),
        }
    };
    reply.words.iter().flatten().map(entry).collect()
}

impl Verbose {
    fn new(reply: &Reply, task: Task, response_options: &ResponseOptions) -> Self {
        let spoken = reply.language.as_deref().and_then(Language::parse);
        let language = if task == Task::Translate { Some(Language::ENGLISH) } else { spoken };
        let subtitles = |format| {
            let text = reply.subtitles.as_ref().filter(|_| response_options.subtitles.contains(&format))?;
            Some(convert_subtitles(text, format))
        };
        Self {
            task,
            language: language.map_or("", Language::name),
            duration: reply.duration,
            segments: reply.chunks.iter().enumerate().map(Segment::new).collect(),
            skipped: reply.skipped.clone(),
            words: reply
                .words
                .clone()
                .filter(|_| response_options.has_words() || !response_options.has_logprobs()),
            turns: reply.turns.clone(),
            speakers: reply.speakers.clone(),
            srt: subtitles(Subtitles::Srt),
            vtt: subtitles(Subtitles::Vtt),
        }
    }
}

impl Segment {
    fn new((id, chunk): (usize, &Chunk)) -> Self {
        // Typed clients insist on numbers, so what the engine does not report passes every usual filter.
        let statistics = chunk.statistics.clone().unwrap_or_default();
        Self {
            id,
            seek: 0,
            start: chunk.start,
            end: chunk.end,
            text: format!(" {}", chunk.text),
            tokens: statistics.tokens,
            avg_logprob: statistics.avg_logprob,
            temperature: statistics.temperature.unwrap_or(0.0),
            compression_ratio: statistics.compression_ratio.unwrap_or(1.0),
            no_speech_prob: statistics.no_speech_prob.unwrap_or(0.0),
            language: chunk.language.clone(),
            channel: chunk.channel,
            speaker: chunk.speaker.clone(),
        }
    }
}

impl Model {
    pub fn new(id: &str) -> Self {
        Self { id: id.to_owned(), object: "model", created: 0, owned_by: "whisperq" }
    }
}

impl From<&Failure> for ErrorDetails {
    fn from(failure: &Failure) -> Self {
        let r#type = match failure.status.as_u16() {
            429 => "rate_limit_error",
            500.. => "server_error",
            _ => "invalid_request_error",
        };
        Self { message: failure.message.clone(), r#type, param: failure.field, code: failure.code }
    }
}
