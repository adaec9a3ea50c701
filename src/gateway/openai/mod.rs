//! OpenAI's audio routes.

pub mod bodies;
mod events;
pub mod form;
pub mod known;
pub mod models;

use axum::extract::{Extension, Request};
use axum::http::header;
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};
use whisperq_core::transcript::{convert_subtitles, paragraphs_text};
use whisperq_protocol::{Reply, Subtitles, Task};

use crate::gateway::common::{Call, Failure, annotated, json};
use bodies::{Diarized, ErrorBody, Transcribed, Transcription};
use form::{Form, Format, ResponseOptions};

pub async fn transcribe(Extension(call): Extension<Call>, request: Request) -> Result<Response, Failure> {
    answer(call, Task::Transcribe, request).await
}

pub async fn translate(Extension(call): Extension<Call>, request: Request) -> Result<Response, Failure> {
    answer(call, Task::Translate, request).await
}

async fn answer(call: Call, task: Task, request: Request) -> Result<Response, Failure> {
    let mut form = Form::default();
    call.upload.in_time(form.read(&call.upload, request)).await?;
    form.check_response()?;
    let file = form.file.take();
    let file = file
        .ok_or_else(|| Failure::bad_request(Some("file"), "the form has no `file`; audio goes in `file`"))?;
    if form.response.stream {
        return events::stream(call, file, form, task).await;
    }
    let mut reply = call.transcribe(file, form.options(task), drop).await?;
    reply.warnings.splice(..0, form.warnings);
    Ok(transcript(&reply, task, &form.response))
}

/// A reply in the format that was asked for.
pub fn transcript(reply: &Reply, task: Task, wanted: &ResponseOptions) -> Response {
    let subtitles = |format| convert_subtitles(reply.subtitles.as_deref().unwrap_or_default(), format);
    let response = match wanted.format() {
        Format::Json | Format::VerboseJson => {
            json(&Transcribed::Plain(Transcription::new(reply, task, wanted).into()))
        }
        Format::DiarizedJson => json(&Transcribed::Diarized(Diarized::new(reply, task))),
        Format::Text => {
            // Split channels alone leave this format as OpenAI's is.
            let text = paragraphs_text(reply).filter(|_| reply.paragraphs.is_some() || reply.turns.is_some());
            format!("{}\n", text.as_ref().unwrap_or(&reply.text)).into_response()
        }
        Format::Vtt => {
            ([(header::CONTENT_TYPE, "text/vtt; charset=utf-8")], subtitles(Subtitles::Vtt)).into_response()
        }
        Format::Srt => subtitles(Subtitles::Srt).into_response(),
    };
    annotated(response, &reply.warnings)
}

pub fn error(failure: &Failure) -> Value {
    json!(ErrorBody { error: failure.into() })
}
