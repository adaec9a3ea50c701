//! The routes that Bazarr's Whisper provider calls, which are those of whisper-asr-webservice.

use std::collections::BTreeMap;

use axum::extract::{Extension, Request};
use axum::http::{HeaderName, HeaderValue, Uri};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::{Value, json};
use tokio::fs::File;
use whisperq_protocol::field::Field;
use whisperq_protocol::language::{Language, MIXED};
use whisperq_protocol::request::PcmEncoding;
use whisperq_protocol::{Chunk, Options, Progress, Reply, SAMPLE_RATE, Task, header_line, rounded, value};

use super::common::multipart::Parts;
use super::common::{Call, Failure, annotated, json, parameter};
use super::openai::form::{Form, Format};
use super::openai::transcript;

pub const ROUTE: &str = "/asr";
pub const ERROR: HeaderName = HeaderName::from_static("whisperq-error");
pub const FILE: &str = "audio_file";
/// Detection ends once it has heard this much speech. A film may open with a song or a few foreign lines.
const ENOUGH_SPEECH_S: f64 = 120.0;

#[derive(Serialize, JsonSchema)]
pub struct Detection {
    /// Its English name, in lower case, or `unknown` if nobody speaks.
    detected_language: &'static str,
    /// Or `und`.
    language_code: &'static str,
    /// Its share of the speech that was heard.
    confidence: f64,
}

#[derive(Serialize, JsonSchema)]
pub struct Status {
    version: &'static str,
}

/// Seconds of speech, by language.
#[derive(Default)]
struct Heard(BTreeMap<Language, f64>);

pub async fn status() -> Response {
    json(&Status { version: concat!("whisperq ", env!("CARGO_PKG_VERSION")) })
}

pub async fn transcribe(
    Extension(call): Extension<Call>,
    uri: Uri,
    request: Request,
) -> Result<Response, Failure> {
    let task = read(&uri, "task", |field| {
        field.choice(&[("transcribe", Task::Transcribe), ("translate", Task::Translate)])
    })?
    .unwrap_or_default();
    let formats = [("txt", "text"), ("srt", "srt"), ("vtt", "vtt"), ("json", "verbose_json"), ("tsv", "tsv")];
    let format = read(&uri, "output", |field| field.choice(&formats))?.unwrap_or("text");
    let has_words = read(&uri, "word_timestamps", |field| field.boolean())? == Some(true);
    let fields = [
        ("response_format", json!(if format == "tsv" { "verbose_json" } else { format })),
        ("language", json!(parameter(&uri, "language"))),
        ("prompt", json!(parameter(&uri, "initial_prompt"))),
        ("timestamp_granularities", if has_words { json!("word") } else { Value::Null }),
    ];
    let mut form = Form::default();
    form.read_fields(fields.map(|(name, value)| (name.to_owned(), value)))?;
    let file = call.upload.in_time(audio(&call, &uri, request)).await?;
    let reply = call.transcribe(file, form.options(task), drop).await?;
    Ok(match form.response.format() {
        Format::VerboseJson if format == "tsv" => annotated(tsv(&reply).into_response(), &reply.warnings),
        _ => transcript(&reply, task, &form.response),
    })
}

/// The file may be a whole film, so its transcription is dropped once enough has been heard.
pub async fn detect_language(
    Extension(call): Extension<Call>,
    uri: Uri,
    request: Request,
) -> Result<Response, Failure> {
    let file = call.upload.in_time(audio(&call, &uri, request)).await?;
    let mut options = Options::default();
    options.language = Some(MIXED.into());
    options.task = Some(Task::Transcribe);
    options.return_timestamps = Some(true);
    let (sender, mut updates) = tokio::sync::mpsc::unbounded_channel::<Progress>();
    let enough = async {
        let mut heard = Heard::default();
        loop {
            let progress = updates.recv().await?;
            heard.add(&progress.chunks);
            // Near the end, the reply is about to come and be counted.
            if heard.total() >= ENOUGH_SPEECH_S && progress.duration > Some(progress.done_s + ENOUGH_SPEECH_S)
            {
                return Some((heard, progress.done_s));
            }
        }
    };
    let mut heard = Heard::default();
    tokio::select! {
        biased;
        reply = call.transcribe(file, options, |progress| drop(sender.send(progress))) => heard.add(&reply?.chunks),
        Some((so_far, done_s)) = enough => {
            heard = so_far;
            call.count(1, done_s);
            call.store_usage().await;
        }
    }
    let most = heard.0.iter().max_by(|a, b| a.1.total_cmp(b.1));
    Ok(json(&Detection {
        detected_language: most.map_or("unknown", |(language, _)| language.name()),
        language_code: most.map_or("und", |(language, _)| language.code()),
        confidence: most.map_or(0.0, |(_, seconds)| rounded(seconds / heard.total().max(f64::MIN_POSITIVE))),
    }))
}

/// Bazarr saves any body as the subtitle, so the message goes in a header.
pub fn error(mut response: Response, failure: &Failure) -> Response {
    response
        .headers_mut()
        .extend(HeaderValue::from_str(&header_line(&failure.message)).map(|message| (ERROR, message)));
    response
}

fn read<T>(
    uri: &Uri,
    name: &str,
    parse: impl FnOnce(Field) -> Result<T, whisperq_protocol::Error>,
) -> Result<Option<T>, Failure> {
    Ok(parameter(uri, name)
        .map(|text| parse(Field { name, value: &value::Value::Text(text) }))
        .transpose()?)
}

/// With `encode=false`, the file is bare samples.
async fn audio(call: &Call, uri: &Uri, request: Request) -> Result<File, Failure> {
    let is_raw = read(uri, "encode", |field| field.boolean())? == Some(false);
    let header = is_raw.then(|| Ok(PcmEncoding::S16Le.wav_header(SAMPLE_RATE, 1).into()));
    let mut parts = Parts::new(request, call.upload.limits, FILE).await?;
    while let Some(mut part) = parts.next().await? {
        if part.name() == FILE {
            return call.upload.spool(stream::iter(header).chain(part.content())).await;
        }
        part.skip().await?;
    }
    Err(Failure::bad_request(Some(FILE), format!("the form has no `{FILE}`")))
}

/// With times in milliseconds.
fn tsv(reply: &Reply) -> String {
    let row = |chunk: &Chunk| {
        format!(
            "{:.0}\t{:.0}\t{}\n",
            chunk.start * 1e3,
            chunk.end * 1e3,
            chunk.text.replace(char::is_control, " ")
        )
    };
    "start\tend\ttext\n".to_owned() + &String::from_iter(reply.chunks.iter().map(row))
}

impl Heard {
    fn add(&mut self, chunks: &[Chunk]) {
        for chunk in chunks {
            if let Some(language) = chunk.language.as_deref().and_then(Language::parse) {
                *self.0.entry(language).or_default() += chunk.end - chunk.start;
            }
        }
    }

    fn total(&self) -> f64 {
        self.0.values().sum()
    }
}
