//! Hugging Face's speech endpoint: raw audio, or JSON with `inputs` and `parameters`.

mod inputs;

use std::io::{BufReader, Seek};

use axum::body::Body;
use axum::extract::{Extension, Path};
use axum::response::Response;
use futures_util::TryStreamExt;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use tokio::fs::File;
use tokio::io::{AsyncReadExt, AsyncSeekExt};
use tokio::sync::Semaphore;

use crate::gateway::common::{Call, Failure, annotated, json, json_limit};
use whisperq_protocol::Options;
use whisperq_protocol::field::Field;
use whisperq_protocol::{self as protocol, request, value};

/// Decoding base64 takes a thread, so few bodies are read at a time.
static PARSERS: Semaphore = Semaphore::const_new(2);

#[derive(Deserialize, JsonSchema)]
#[schemars(rename = "HuggingFaceRequest")]
pub struct Payload {
    /// A file in base64.
    inputs: String,
    /// A request's fields, such as `language`. `return_timestamps` is true or "word".
    parameters: Option<Map<String, Value>>,
}

#[derive(Serialize, JsonSchema)]
pub struct Recognition<'a> {
    text: &'a str,
    /// With `return_timestamps`.
    #[serde(skip_serializing_if = "Option::is_none")]
    chunks: Option<Vec<TimedText<'a>>>,
}

#[derive(Serialize, JsonSchema)]
struct TimedText<'a> {
    text: &'a str,
    /// Its start and end, in seconds.
    timestamp: [f64; 2],
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "HuggingFaceError")]
pub struct ErrorBody {
    error: String,
    error_type: &'static str,
}

pub async fn recognise(
    Extension(call): Extension<Call>,
    model: Option<Path<String>>,
    body: Body,
) -> Result<Response, Failure> {
    let content = body.into_data_stream().map_err(|_| Failure::bad_request(None, "the upload was cut off"));
    let mut file = call.upload.in_time(call.upload.spool(content)).await?;
    let mut parameters = Map::new();
    if is_json(&mut file).await? {
        let _permit = PARSERS.acquire().await;
        let body = file.into_std().await;
        let parsed = tokio::task::spawn_blocking(move || parse(body)).await;
        (file, parameters) = parsed.map_err(|_| protocol::Error::internal("the gateway failed"))??;
    }
    // The worker would read and delete any object that these name, and this answer has no place for speakers.
    if has_field(&parameters, "known_speakers") {
        return Err(Failure::bad_request(None, "`known_speakers` needs /v1/audio/transcriptions"));
    }
    if ["audio", "inputs", "items"].iter().any(|name| has_field(&parameters, name)) {
        return Err(Failure::bad_request(None, "the audio goes in `inputs`, and not in `parameters`"));
    }
    let timed = parameters.get("return_timestamps").and_then(|wanted| value::Value::deserialize(wanted).ok());
    let timed = timed.is_some_and(|wanted| wanted != value::Value::Nil && wanted.boolean() != Some(false));

    if let Some(id) = parameters.get("id").and_then(Value::as_str).filter(|_| !call.line.has_callers_id) {
        call.line.facts.lock().id = Field { name: "id", value: &value::Value::Text(id.into()) }.id()?;
    }
    let mut options = Options::default();
    options.model = model.map(|Path(name)| name);
    options.parameters = Some(parameters.into());
    let reply = call.transcribe(file, options, drop).await?;
    let chunks = timed.then(|| match &reply.words {
        Some(words) => words
            .iter()
            .map(|word| TimedText { text: &word.word, timestamp: [word.start, word.end] })
            .collect(),
        None => reply
            .chunks
            .iter()
            .map(|chunk| TimedText { text: &chunk.text, timestamp: chunk.timestamp })
            .collect(),
    });
    Ok(annotated(json(&Recognition { text: &reply.text, chunks }), &reply.warnings))
}

/// At any depth.
fn has_field(fields: &Map<String, Value>, name: &str) -> bool {
    fields.get(name).is_some_and(|value| !value.is_null())
        || fields.values().filter_map(Value::as_object).any(|inner| has_field(inner, name))
}

/// Judged by the bytes, since clients label audio as JSON and JSON as a form.
async fn is_json(file: &mut File) -> std::io::Result<bool> {
    let mut head = Vec::new();
    file.take(256).read_to_end(&mut head).await?;
    file.rewind().await?;
    Ok(request::without_mark(&head).starts_with(b"{"))
}

/// Returns the audio and the parameters.
fn parse(body: std::fs::File) -> Result<(File, Map<String, Value>), Failure> {
    let mut audio = tempfile::tempfile()?;
    let text = inputs::extract(BufReader::new(body), &mut audio)?;
    json_limit::check(&text)?;
    let payload: Payload = serde_json::from_slice(request::without_mark(&text)).map_err(|error| {
        let line = error.line();
        let column = error.column();
        protocol::Error::bad_request(format!(
            "the body must be JSON with base64 audio in `inputs` and an object in `parameters`; see line {line}, column {column}, not counting the audio"
        ))
    })?;
    if !payload.inputs.is_empty() {
        return Err(Failure::bad_request(None, "the body must have `inputs` once, as plain base64 text"));
    }
    audio.rewind()?;
    Ok((audio.into(), payload.parameters.unwrap_or_default()))
}

pub fn error(failure: &Failure) -> Value {
    json!(ErrorBody { error: failure.message.clone(), error_type: failure.code })
}

/// Whether a path is one of these routes, whose errors have a shape of their own.
pub fn has_route(path: &str) -> bool {
    path == "/" || path.starts_with("/models/")
}
