//! Every route, once. The router and `/openapi.json` are both made from this list.

use std::sync::{Arc, LazyLock};

use axum::extract::{Extension, State};
use axum::handler::Handler;
use axum::http::{Method, StatusCode};
use axum::response::Response;
use axum::routing::{MethodFilter, MethodRouter, on};
use schemars::{JsonSchema, SchemaGenerator};
use whisperq_api::WorkerStatus;
use whisperq_runtime::pipeline::temporary;

use super::common::{Call, Failure, Gateway, json};
use super::guard::Access;
use super::jobs::{Deleted, JobList};
use super::openai::bodies::{Model, ModelList, StreamEvent, Transcribed};
use super::openapi::{Content, Parameter, Route};
use super::store::{Job, Usage};
use super::{asr, hugging_face, jobs, openai, openapi, page, realtime};
use crate::http;

type Text = &'static str;

pub fn all() -> Vec<Route> {
    use Access::{Audio, Key, LargeAudio, Open, Probe, Request, Stream};
    const TEXT: Content = of::<String>("text/plain");
    const JSON: &str = "application/json";
    let form: [Content; 1] = [("multipart/form-data", openapi::form)];
    let transcripts =
        [of::<Transcribed>(JSON), TEXT, of::<String>("text/vtt"), of::<StreamEvent>("text/event-stream")];
    let audio: [Content; 2] =
        [("application/octet-stream", openapi::file), of::<hugging_face::Payload>(JSON)];
    let recognition = [of::<hugging_face::Recognition>(JSON)];
    let job = [of::<Job>(JSON)];
    let asr_form: [Content; 1] = [("multipart/form-data", openapi::asr_form)];
    const ENCODE: Parameter = ("encode", "`false` says that the file is bare 16 kHz mono s16le samples");
    vec![
        post("/v1/audio/transcriptions", "transcribe", Audio, openai::transcribe).described(
            "Transcribe a file, as OpenAI's API does",
            &form,
            &transcripts,
        ),
        post("/v1/audio/translations", "translate", Audio, openai::translate).described(
            "Translate a file into English, as OpenAI's API does",
            &form,
            &transcripts,
        ),
        get("/v1/realtime", "realtime", Stream, realtime::connect).described(
            "OpenAI's Realtime WebSocket, for transcription",
            &[],
            &[],
        ),
        get("/v1/models", "listModels", Request, openai::models::list).described(
            "List the pool's models",
            &[],
            &[of::<ModelList>(JSON)],
        ),
        get("/v1/models/{*name}", "getModel", Request, openai::models::find).described(
            "Find one of the pool's models",
            &[],
            &[of::<Model>(JSON)],
        ),
        post("/", "recognise", Audio, hugging_face::recognise).described(
            "Transcribe a file, as a Hugging Face endpoint does",
            &audio,
            &recognition,
        ),
        post("/models/{*name}", "recogniseWithModel", Audio, hugging_face::recognise).described(
            "Transcribe a file with this model, as Hugging Face's API does",
            &audio,
            &recognition,
        ),
        post("/v1/jobs", "createJob", Access::Job, jobs::submit).described(
            "Queue a file or a URL as a durable job. The same Idempotency-Key gives the same job",
            &[("multipart/form-data", openapi::job_form), (JSON, openapi::job_fields)],
            &job,
        ),
        get("/v1/jobs", "listJobs", Key, jobs::list)
            .described("List the caller's jobs", &[], &[of::<JobList>(JSON)])
            .with_query(&[
                ("state", "queued, running, done or failed"),
                ("limit", "From 1 to 1000, by default 20"),
                ("after", "The id of the last job of the page before"),
            ]),
        get("/v1/jobs/{id}", "getJob", Key, jobs::show)
            .described("Show a job", &[], &job)
            .with_query(&[("wait", "Wait for its end for so many seconds, 300 at most")]),
        Route::new(Method::DELETE, "/v1/jobs/{id}", "deleteJob", Key, on(MethodFilter::DELETE, jobs::delete))
            .described(
                "Cancel a job if need be, and delete its result and audio",
                &[],
                &[of::<Deleted>(JSON)],
            ),
        get("/v1/jobs/{id}/result", "getJobResult", Key, jobs::result)
            .described("A job's transcript; 409 until it has ended", &[], &transcripts[..3])
            .with_query(&[
                ("response_format", "As for a transcription, by default verbose_json"),
                ("subtitles[]", "srt or vtt adds that field to verbose_json"),
                ("include[]", "logprobs adds them to json and verbose_json"),
            ]),
        get("/v1/usage", "getUsage", Key, usage).described(
            "The caller's usage, by day",
            &[],
            &[of::<Usage>(JSON)],
        ),
        post(asr::ROUTE, "asr", LargeAudio, asr::transcribe)
            .described("Transcribe a file, as Bazarr asks for it", &asr_form, &transcripts[..3])
            .with_query(&[
                ("task", "transcribe or translate"),
                ("language", "That of the audio"),
                ("output", "txt, srt, vtt, tsv or json"),
                ("initial_prompt", "Text with names to expect"),
                ("word_timestamps", "`true` adds `words` to json"),
                ENCODE,
            ]),
        post("/detect-language", "detectLanguage", LargeAudio, asr::detect_language)
            .described(
                "Find a file's main language, as Bazarr asks for it",
                &asr_form,
                &[of::<asr::Detection>(JSON)],
            )
            .with_query(&[ENCODE]),
        get("/status", "status", Key, asr::status).described(
            "The version, as Bazarr asks for it",
            &[],
            &[of::<asr::Status>(JSON)],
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
        Self {
            method,
            path,
            name,
            summary: "",
            access,
            query: &[],
            takes: Vec::new(),
            gives: Vec::new(),
            handler,
        }
    }

    fn with_query(self, query: &'static [Parameter]) -> Self {
        Self { query, ..self }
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

async fn usage(Extension(call): Extension<Call>) -> Result<Response, Failure> {
    Ok(json(&call.gateway.meter.usage(&call.key.name).await?))
}

async fn ready(State(gateway): State<Arc<Gateway>>) -> (StatusCode, String) {
    http::verdict(match gateway.backend.check_ready() {
        Ok(()) => temporary::fault().await,
        Err(error) => Some(error.to_string()),
    })
}
