//! OpenAI's audio routes.

use std::sync::Arc;

use axum::extract::multipart::{Field, MultipartError, MultipartRejection};
use axum::extract::{Extension, Multipart, Path, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use futures_util::TryStreamExt;
use serde_json::{Map, Value, json};
use tokio::fs::File;

use super::{Failure, Gateway, Permit, annotated, events, json};
use whisperq_client::Options;
use whisperq_protocol::language::Language;
use whisperq_protocol::names::ANY_MODEL;
use whisperq_protocol::{MAX_KEYWORDS, Reply, Subtitles, Task, quoted};

const MAX_FIELD_BYTES: usize = 16 << 10;
/// The worker judges these. All but the first four are whisperq's own.
const PASSED_ON: [&str; 11] = [
    "model",
    "language",
    "prompt",
    "temperature",
    "languages",
    "channels",
    "chunk_length_s",
    "track",
    "detect_voice",
    "subtitle_options",
    "priority",
];

#[derive(Clone, Copy, Default, PartialEq)]
enum Format {
    #[default]
    Json,
    Text,
    Subtitles(Subtitles),
    Verbose,
}

#[derive(Default)]
struct Form {
    file: Option<File>,
    format: Format,
    words: bool,
    stream: bool,
    keywords: Vec<String>,
    fields: Map<String, Value>,
}

type Upload = Result<Multipart, MultipartRejection>;

pub async fn transcribe(
    State(gateway): State<Arc<Gateway>>,
    Extension(permit): Extension<Permit>,
    headers: HeaderMap,
    upload: Upload,
) -> Result<Response, Failure> {
    answer(gateway, permit, Task::Transcribe, headers, upload).await
}

pub async fn translate(
    State(gateway): State<Arc<Gateway>>,
    Extension(permit): Extension<Permit>,
    headers: HeaderMap,
    upload: Upload,
) -> Result<Response, Failure> {
    answer(gateway, permit, Task::Translate, headers, upload).await
}

async fn answer(
    gateway: Arc<Gateway>,
    permit: Permit,
    task: Task,
    headers: HeaderMap,
    upload: Upload,
) -> Result<Response, Failure> {
    let upload = upload
        .map_err(|_| Failure::bad_request(None, "send multipart/form-data with the audio as `file`"))?;
    let Form { file, format, words, stream, keywords, mut fields } =
        gateway.in_time(read_form(&gateway, upload)).await?;
    let file = file.ok_or_else(|| Failure::bad_request(Some("file"), "the form has no `file`"))?;
    let is_verbose = format == Format::Verbose;
    let mut options = Options::default();
    options.task = Some(task);
    options.return_timestamps = is_verbose.then_some(true);
    options.statistics = is_verbose.then_some(true);
    options.word_timestamps = Some(words && is_verbose);
    options.subtitles = if let Format::Subtitles(kind) = format { Some(kind) } else { None };
    match &keywords[..] {
        [] => None,
        [text] => fields.insert(
            "keywords".into(),
            serde_json::from_str::<Vec<String>>(text).map_or(json!(text), Value::from),
        ),
        list => fields.insert("keywords".into(), json!(list)),
    };
    // Workers of a release that has no `model` would warn of it.
    fields.retain(|name, value| name != "model" || value != ANY_MODEL);
    options.parameters = Some(fields.into());
    if stream {
        if !matches!(format, Format::Json | Format::Text) {
            return Err(Failure::bad_request(
                Some("stream"),
                "`stream` needs the `response_format` json or text",
            ));
        }
        return events::stream(gateway, permit, file, options, headers).await;
    }
    let reply = gateway.transcribe(file, options, &headers, drop).await?;
    let usage = json!({"type": "duration", "seconds": reply.duration.ceil() as u64});
    let subtitles = || reply.subtitles.clone().unwrap_or_default();
    let response = match format {
        Format::Json => json(&json!({"text": reply.text, "usage": usage})),
        Format::Text => format!("{}\n", reply.text).into_response(),
        Format::Subtitles(Subtitles::Vtt) => {
            ([(header::CONTENT_TYPE, "text/vtt; charset=utf-8")], subtitles()).into_response()
        }
        Format::Subtitles(_) => subtitles().into_response(),
        Format::Verbose => json(&verbose(&reply, task, usage)),
    };
    Ok(annotated(response, &reply))
}

async fn read_form(gateway: &Gateway, mut upload: Multipart) -> Result<Form, Failure> {
    let mut form = Form::default();
    while let Some(field) = upload.next_field().await.map_err(unreadable)? {
        let name = field.name().unwrap_or_default().trim_end_matches("[]").to_owned();
        if name == "file" {
            if form.file.replace(gateway.spool(field.map_err(unreadable)).await?).is_some() {
                return Err(Failure::bad_request(Some("file"), "send one `file` in each request"));
            }
            continue;
        }
        let text = read_text(field, &name).await?;
        let wrong = |field: &'static str, expected: &str| {
            Err(Failure::bad_request(
                Some(field),
                format!("`{field}` must be {expected}, not {}", quoted(&text)),
            ))
        };
        match (name.as_str(), text.trim().to_ascii_lowercase().as_str()) {
            (_, "") | ("timestamp_granularities", "segment") => {}
            ("response_format", "json") => form.format = Format::Json,
            ("response_format", "text") => form.format = Format::Text,
            ("response_format", "srt") => form.format = Format::Subtitles(Subtitles::Srt),
            ("response_format", "vtt") => form.format = Format::Subtitles(Subtitles::Vtt),
            ("response_format", "verbose_json") => form.format = Format::Verbose,
            ("response_format", _) => {
                return wrong("response_format", "json, text, srt, vtt or verbose_json");
            }
            ("timestamp_granularities", "word") => form.words = true,
            ("timestamp_granularities", _) => return wrong("timestamp_granularities", "word or segment"),
            ("stream", "true" | "1") => form.stream = true,
            // Clients send a list as one field for each entry.
            ("keywords", _) if form.keywords.len() <= MAX_KEYWORDS => form.keywords.push(text),
            _ if PASSED_ON.contains(&name.as_str()) => drop(form.fields.insert(name, text.into())),
            _ => {}
        }
    }
    Ok(form)
}

async fn read_text(mut field: Field<'_>, name: &str) -> Result<String, Failure> {
    let mut bytes = Vec::new();
    while let Some(chunk) = field.chunk().await.map_err(unreadable)? {
        bytes.extend(chunk);
        if bytes.len() > MAX_FIELD_BYTES {
            let message =
                format!("the field {} has over {MAX_FIELD_BYTES} bytes; audio goes in `file`", quoted(name));
            return Err(Failure::bad_request(None, message));
        }
    }
    let text = String::from_utf8(bytes);
    let text = text.map_err(|_| {
        Failure::bad_request(None, format!("the field {} is not UTF-8; audio goes in `file`", quoted(name)))
    })?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

fn unreadable(error: MultipartError) -> Failure {
    match error.status() {
        StatusCode::PAYLOAD_TOO_LARGE => Failure::too_large(),
        _ => Failure::bad_request(None, "the form is cut off or is not valid multipart/form-data"),
    }
}

fn verbose(reply: &Reply, task: Task, usage: Value) -> Value {
    let spoken = reply.language.as_deref().and_then(Language::parse);
    let language = if task == Task::Translate { Some(Language::ENGLISH) } else { spoken };
    let segments = reply.chunks.iter().enumerate().map(|(id, chunk)| {
        // Typed clients insist on numbers, so what the engine does not report passes every usual filter.
        let statistics = chunk.statistics.clone().unwrap_or_default();
        let mut segment = json!({
            "id": id, "seek": 0, "start": chunk.start, "end": chunk.end, "text": format!(" {}", chunk.text),
            "tokens": statistics.tokens, "avg_logprob": statistics.avg_logprob,
            "temperature": statistics.temperature.unwrap_or(0.0),
            "compression_ratio": statistics.compression_ratio.unwrap_or(1.0),
            "no_speech_prob": statistics.no_speech_prob.unwrap_or(0.0),
        });
        chunk.language.iter().for_each(|language| segment["language"] = json!(language));
        chunk.channel.into_iter().for_each(|channel| segment["channel"] = channel.into());
        segment
    });
    let mut body = json!({
        "task": task, "language": language.map_or("", Language::name), "duration": reply.duration,
        "text": reply.text, "segments": segments.collect::<Vec<_>>(), "skipped": reply.skipped, "usage": usage,
    });
    reply.words.iter().for_each(|words| body["words"] = json!(words));
    body
}

pub async fn models(State(gateway): State<Arc<Gateway>>) -> Result<Response, Failure> {
    Ok(json(&json!({"object": "list", "data": list(&gateway).await?})))
}

pub async fn model(
    State(gateway): State<Arc<Gateway>>,
    Path(name): Path<String>,
) -> Result<Response, Failure> {
    let is_named = |model: &&Value| {
        model["id"].as_str().is_some_and(|id| id == name || id.ends_with(&format!("/{name}")))
    };
    let found = list(&gateway).await?.iter().find(is_named).map(json);
    found.ok_or_else(|| {
        Failure::new(StatusCode::NOT_FOUND, "model_not_found", format!("no worker has {}", quoted(&name)))
    })
}

async fn list(gateway: &Gateway) -> Result<Vec<Value>, Failure> {
    let workers = gateway.client.some_workers().await?;
    let mut seen = std::collections::HashSet::new();
    let names = workers
        .iter()
        .flat_map(|worker| &worker.models)
        .map(String::as_str)
        .filter(|name| seen.insert(*name));
    let model = |id| json!({"id": id, "object": "model", "created": 0, "owned_by": "whisperq"});
    Ok(names.chain([ANY_MODEL]).map(model).collect())
}

pub fn error(failure: &Failure) -> Value {
    let kind = match failure.status.as_u16() {
        429 => "rate_limit_error",
        500.. => "server_error",
        _ => "invalid_request_error",
    };
    json!({"error": {"message": failure.message, "type": kind, "param": failure.field, "code": failure.code}})
}
