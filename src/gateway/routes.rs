//! Every route, once. The router and `/openapi.json` are both made from this list.

use std::sync::{Arc, LazyLock};

use axum::extract::State;
use axum::handler::Handler;
use axum::http::{Method, StatusCode};
use axum::response::Response;
use axum::routing::{MethodFilter, MethodRouter, on};
use schemars::{JsonSchema, SchemaGenerator};
use whisperq_api::WorkerStatus;
use whisperq_runtime::pipeline::temporary;

use super::common::{Failure, Gateway, json};
use super::guard::Access;
use super::openai::bodies::{Model, ModelList, StreamEvent, Transcribed};
use super::openapi::{Content, Route};
use super::{hugging_face, openai, openapi, page, realtime};
use crate::http;

type Text = &'static str;

pub fn all() -> Vec<Route> {
    use Access::{Key, Open, Permit, Probe, Stream};
    const TEXT: Content = of::<String>("text/plain");
    const JSON: &str = "application/json";
    let form: [Content; 1] = [("multipart/form-data", openapi::form)];
    let transcripts =
        [of::<Transcribed>(JSON), TEXT, of::<String>("text/vtt"), of::<StreamEvent>("text/event-stream")];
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
        get("/openapi.json", "openapi", Open, describe).described(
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

async fn describe() -> Response {
    static DOCUMENT: LazyLock<serde_json::Value> = LazyLock::new(|| openapi::document(&all()));
    json(&*DOCUMENT)
}

async fn workers(State(gateway): State<Arc<Gateway>>) -> Result<Response, Failure> {
    Ok(json(&gateway.backend.list_workers().await?))
}

async fn ready(State(gateway): State<Arc<Gateway>>) -> (StatusCode, String) {
    http::verdict(match gateway.backend.check_ready() {
        Ok(()) => temporary::fault().await,
        Err(error) => Some(error.to_string()),
    })
}
