//! OpenAI's audio routes.

pub mod bodies;
mod events;
pub mod form;
pub mod known;

use std::sync::Arc;

use axum::extract::{Extension, Path, Request, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};
use whisperq_core::transcript::paragraphs_text;
use whisperq_protocol::names::ANY_MODEL;
use whisperq_protocol::{Task, quoted};

use crate::gateway::common::{Failure, Gateway, Permit, annotated, json};
use bodies::{Diarized, ErrorBody, Model, ModelList, Transcribed, Transcription};
use form::{DIARIZING_MODEL, Form, Format};

pub async fn transcribe(
    State(gateway): State<Arc<Gateway>>,
    Extension(permit): Extension<Permit>,
    headers: HeaderMap,
    upload: Request,
) -> Result<Response, Failure> {
    answer(gateway, permit, Task::Transcribe, headers, upload).await
}

pub async fn translate(
    State(gateway): State<Arc<Gateway>>,
    Extension(permit): Extension<Permit>,
    headers: HeaderMap,
    upload: Request,
) -> Result<Response, Failure> {
    answer(gateway, permit, Task::Translate, headers, upload).await
}

async fn answer(
    gateway: Arc<Gateway>,
    permit: Permit,
    task: Task,
    headers: HeaderMap,
    upload: Request,
) -> Result<Response, Failure> {
    let mut form = gateway.in_time(Form::read(&gateway, upload)).await?;
    let file = form.file.take();
    let file = file
        .ok_or_else(|| Failure::bad_request(Some("file"), "the form has no `file`; audio goes in `file`"))?;
    if form.response.stream {
        return events::stream(gateway, permit, file, form, task, headers).await;
    }
    let mut reply = gateway.transcribe(file, form.options(task), &headers, drop).await?;
    reply.warnings.splice(..0, form.warnings);
    let subtitles = || reply.subtitles.clone().unwrap_or_default();
    let response = match form.response.response_format {
        Format::Json | Format::VerboseJson => {
            json(&Transcribed::Plain(Transcription::new(&reply, task, &form.response).into()))
        }
        Format::DiarizedJson => json(&Transcribed::Diarized(Diarized::new(&reply, task))),
        Format::Text => {
            // Split channels alone leave this format as OpenAI's is.
            let text =
                paragraphs_text(&reply).filter(|_| reply.paragraphs.is_some() || reply.turns.is_some());
            format!("{}\n", text.as_ref().unwrap_or(&reply.text)).into_response()
        }
        Format::Vtt => ([(header::CONTENT_TYPE, "text/vtt; charset=utf-8")], subtitles()).into_response(),
        Format::Srt => subtitles().into_response(),
    };
    Ok(annotated(response, Some(&reply.id), &reply.warnings))
}

pub async fn models(State(gateway): State<Arc<Gateway>>) -> Result<Response, Failure> {
    Ok(json(&ModelList { object: "list", data: list(&gateway).await? }))
}

pub async fn model(
    State(gateway): State<Arc<Gateway>>,
    Path(name): Path<String>,
) -> Result<Response, Failure> {
    let is_named = |model: &&Model| model.id == name || model.id.ends_with(&format!("/{name}"));
    let found = list(&gateway).await?.iter().chain([&Model::new(DIARIZING_MODEL)]).find(is_named).map(json);
    found.ok_or_else(|| {
        Failure::new(StatusCode::NOT_FOUND, "model_not_found", format!("no worker has {}", quoted(&name)))
    })
}

async fn list(gateway: &Gateway) -> Result<Vec<Model>, Failure> {
    let mut names = gateway.backend.list_models().await?;
    let mut seen = std::collections::HashSet::new();
    names.retain(|name| seen.insert(name.clone()));
    Ok(names.iter().map(String::as_str).chain([ANY_MODEL]).map(Model::new).collect())
}

pub fn error(failure: &Failure) -> Value {
    json!(ErrorBody { error: failure.into() })
}
