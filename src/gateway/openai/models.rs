//! The pool's models, and OpenAI's names that stand for the pool's choice.

use std::sync::Arc;

use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::response::Response;
use whisperq_protocol::names::ANY_MODEL;
use whisperq_protocol::quoted;

use super::bodies::{Model, ModelList};
use crate::gateway::common::{Failure, Gateway, json};

/// How one of OpenAI's models behaves.
#[derive(Clone, Copy, PartialEq)]
pub enum Alias {
    Plain,
    /// It finds speakers.
    Diarizing,
    /// It answers with `languages`.
    Current,
    /// The same, and a session has no voice detection.
    Live,
}

const ALIASES: [(&str, Alias); 8] = [
    (ANY_MODEL, Alias::Plain),
    ("gpt-4o-transcribe", Alias::Plain),
    ("gpt-4o-mini-transcribe", Alias::Plain),
    ("gpt-4o-mini-transcribe-2025-12-15", Alias::Plain),
    ("gpt-4o-transcribe-diarize", Alias::Diarizing),
    ("gpt-transcribe", Alias::Current),
    ("gpt-live-transcribe", Alias::Live),
    ("gpt-realtime-whisper", Alias::Live),
];

impl Alias {
    pub fn of(model: &str) -> Option<Self> {
        ALIASES.into_iter().find(|(name, _)| name.eq_ignore_ascii_case(model.trim())).map(|(_, alias)| alias)
    }

    pub fn lists_languages(self) -> bool {
        matches!(self, Self::Current | Self::Live)
    }
}

pub async fn list(State(gateway): State<Arc<Gateway>>) -> Result<Response, Failure> {
    Ok(json(&ModelList { object: "list", data: all(&gateway).await? }))
}

pub async fn find(
    State(gateway): State<Arc<Gateway>>,
    Path(name): Path<String>,
) -> Result<Response, Failure> {
    let is_named = |model: &Model| model.id == name || model.id.ends_with(&format!("/{name}"));
    let found =
        all(&gateway).await?.into_iter().chain(ALIASES.map(|(name, _)| Model::new(name))).find(is_named);
    found.map(|model| json(&model)).ok_or_else(|| {
        Failure::new(StatusCode::NOT_FOUND, "model_not_found", format!("no worker has {}", quoted(&name)))
    })
}

async fn all(gateway: &Gateway) -> Result<Vec<Model>, Failure> {
    let mut names = gateway.backend.list_models().await?;
    let mut seen = std::collections::HashSet::new();
    names.retain(|name| seen.insert(name.clone()));
    Ok(names.iter().map(String::as_str).chain([ANY_MODEL]).map(Model::new).collect())
}
