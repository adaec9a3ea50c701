//! Every route, once. The router and `/openapi.json` are both made from this list.

use std::sync::Arc;

use axum::extract::State;
use axum::handler::Handler;
use axum::http::{Method, StatusCode};
use axum::response::Response;
use axum::routing::{MethodFilter, MethodRouter, on};
use schemars::{JsonSchema, Schema, SchemaGenerator};
use whisperq_client::WorkerStatus;

use super::openai::bodies::{Model, ModelList, StreamEvent, Transcription};
use super::{Failure, Gateway, hugging_face, json, openai, openapi, page, realtime};
use crate::{http, temporary};

type Text = &'static str;

/// A media type, and its schema.
pub type Content = (&'static str, fn(&mut SchemaGenerator) -> Schema);

#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    /// It is for health checks and metrics, which may come under any name.
    Probe,
    /// It needs no key.
    Open,
    /// It needs the key.
    Key,
    /// It needs the key, and one of `gateway.max_requests`.
    Permit,
    /// It needs the key, and one of `gateway.max_streams`.
    Stream,
}

pub struct Route {
    pub method: Method,
    pub path: &'static str,
    /// OpenAPI's `operationId`.
    pub name: &'static str,
    pub summary: &'static str,
    pub access: Access,
    pub takes: Vec<Content>,
    /// With nothing, it is a WebSocket.
    pub gives: Vec<Content>,
    pub handler: MethodRouter<Arc<Gateway>>,
}

pub fn all() -> Vec<Route> {
    use Access::{Key, Open, Permit, Probe, Stream};
    const TEXT: Content = of::<String>("text/plain");
    const JSON: &str = "application/json";
    let form: [Content; 1] = [("multipart/form-data", openapi::form)];
    let transcripts =
        [of::<Transcription>(JSON), TEXT, of::<String>("text/vtt"), of::<StreamEvent>("text/event-stream")];
    let audio: [Content; 2] =
        [("application/octet-stream", openapi::file), of::<hugging_face::Payload>(JSON)];
    let recognition = [of::<hugging_face::Recognition>(JSON)];
    vec![
        post("/v1/audio/transcriptions", "transcribe", Permit, openai::transcribe).described(
            "Transcribe a file, as OpenAI's API does",
            &form,
            &transcripts,
        ),
        post("/v1/audio/translations", "translate", Permit, openai::translate).described(
            "Translate a file into English, as OpenAI's API does",
            &form,
            &transcripts,
        ),
        get("/v1/realtime", "realtime", Stream, realtime::connect).described(
            "OpenAI's Realtime WebSocket, for transcription",
            &[],
            &[],
        ),
        get("/v1/models", "listModels", Permit, openai::models).described(
            "List the pool's models",
            &[],
            &[of::<ModelList>(JSON)],
        ),
        get("/v1/models/{*name}", "getModel", Permit, openai::model).described(
            "Find one of the pool's models",
            &[],
            &[of::<Model>(JSON)],
        ),
        post("/", "recognise", Permit, hugging_face::recognise).described(
            "Transcribe a file, as a Hugging Face endpoint does",
            &audio,
            &recognition,
        ),
        post("/models/{*name}", "recogniseWithModel", Permit, hugging_face::recognise).described(
            "Transcribe a file with this model, as Hugging Face's API does",
            &audio,
            &recognition,
        ),
        get("/workers", "listWorkers", Key, workers).described(
            "List the pool's workers and their load",
            &[],
            &[of::<Vec<WorkerStatus>>(JSON)],
        ),
        get("/", "page", Open, page::index).described("A page to try it", &[], &[of::<String>("text/html")]),
        get("/page/{name}", "pageFile", Open, page::file).described(
            "The page's scripts, style and icon",
            &[],
            &[of::<String>("text/javascript"), of::<String>("text/css"), of::<String>("image/svg+xml")],
        ),
        get("/openapi.json", "openapi", Open, openapi::serve).described(
            "This description",
            &[],
            &[of::<serde_json::Value>(JSON)],
        ),
        get("/healthz", "health", Probe, async || "ok\n").described("Whether the gateway runs", &[], &[TEXT]),
        get("/readyz", "readiness", Probe, ready).described(
            "Whether it reaches NATS and can keep uploads; otherwise 503",
            &[],
            &[TEXT],
        ),
        get("/metrics", "metrics", Probe, http::metrics).described("Metrics, for Prometheus", &[], &[TEXT]),
    ]
}

/// Hugging Face's routes have errors of another shape.
pub fn is_hugging_face(path: &str) -> bool {
    path == "/" || path.starts_with("/models/")
}

const fn of<T: JsonSchema>(media_type: &'static str) -> Content {
    (media_type, SchemaGenerator::subschema_for::<T>)
}

fn get<T: 'static>(path: Text, name: Text, access: Access, handler: impl Handler<T, Arc<Gateway>>) -> Route {
    Route::new(Method::GET, path, name, access, on(MethodFilter::GET, handler))
}

fn post<T: 'static>(path: Text, name: Text, access: Access, handler: impl Handler<T, Arc<Gateway>>) -> Route {
    Route::new(Method::POST, path, name, access, on(MethodFilter::POST, handler))
}

impl Route {
    fn new(
        method: Method,
        path: Text,
        name: Text,
        access: Access,
        handler: MethodRouter<Arc<Gateway>>,
    ) -> Self {
        Self { method, path, name, summary: "", access, takes: Vec::new(), gives: Vec::new(), handler }
    }

    fn described(self, summary: &'static str, takes: &[Content], gives: &[Content]) -> Self {
        Self { summary, takes: takes.into(), gives: gives.into(), ..self }
    }
}

async fn workers(State(gateway): State<Arc<Gateway>>) -> Result<Response, Failure> {
    Ok(json(&gateway.client.workers().await?))
}

async fn ready(State(gateway): State<Arc<Gateway>>) -> (StatusCode, String) {
    http::verdict(match gateway.client.check_connection() {
        Ok(()) => temporary::fault().await,
        Err(error) => Some(error.to_string()),
    })
}
