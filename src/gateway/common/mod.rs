//! What the routes of all APIs share: the way to the models, uploads and errors.

mod failure;
pub mod json_limit;
pub mod multipart;
mod upload;

use std::sync::Arc;

use axum::http::{HeaderMap, HeaderName, HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use tokio::fs::File;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tracing::info_span;
use whisperq_api::Transcribe;
use whisperq_protocol::{self as protocol, Encoding, Options, Progress, Reply};

use crate::settings;
use crate::telemetry::trace;
pub use failure::{Failure, RETRY_AFTER_MS};

pub const WARNING: HeaderName = HeaderName::from_static("whisperq-warning");
pub const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");

pub struct Gateway {
    /// Does not retry `busy`, since a WebSocket is told of that at once.
    pub backend: Box<dyn Transcribe>,
    /// The subject of requests to the pool, for traces.
    pub subject: String,
    pub settings: settings::Gateway,
    pub requests: Arc<Semaphore>,
    pub streams: Arc<Semaphore>,
    /// WebSockets outlive their requests, and close at `stop`.
    pub sockets: TaskTracker,
    pub stop: CancellationToken,
}

/// A request's place among `gateway.max_requests` or `max_streams`, which a response that streams must keep.
pub type Permit = Arc<OwnedSemaphorePermit>;

impl Gateway {
    pub async fn transcribe(
        &self,
        file: File,
        mut options: Options,
        headers: &HeaderMap,
        mut on_progress: impl FnMut(Progress) + Send,
    ) -> Result<Reply, Failure> {
        let name = format!("send {}", self.subject);
        let span = info_span!(
            "send",
            otel.name = name,
            otel.kind = "client",
            messaging.destination.name = self.subject
        );
        let span = trace::sending(span, "send");
        options.headers = trace::headers(&span).into_iter().collect();
        if options.headers.is_empty() {
            let given = |name: &str| Some((name.to_owned(), headers.get(name)?.to_str().ok()?.to_owned()));
            options.headers = trace::HEADERS.into_iter().filter_map(given).collect();
        }
        let backend = self.backend.retrying_busy_for(self.settings.busy_wait);
        let reply = backend.transcribe_file(file, &options, &mut on_progress);
        let reply = tokio::time::timeout(self.settings.timeout, reply).await;
        let late = || {
            let message = format!(
                "the pool has not answered and gateway.timeout_s is {}",
                self.settings.timeout.as_secs_f64()
            );
            Failure::new(StatusCode::GATEWAY_TIMEOUT, "timeout", message)
        };
        let reply = reply.map_or_else(|_| Err(late()), |reply| Ok(reply?));
        reply.inspect_err(|failure| trace::fail(&span, failure.code))
    }
}

pub fn json(body: &impl Serialize) -> Response {
    ([(header::CONTENT_TYPE, "application/json")], Encoding::Json.encode(body)).into_response()
}

/// Most formats have no place for the id or for warnings.
pub fn annotated(mut response: Response, id: Option<&str>, warnings: &[String]) -> Response {
    let notes = warnings.iter().map(|warning| (WARNING, warning.as_str()));
    for (name, text) in notes.chain(id.map(|id| (REQUEST_ID, id))) {
        if let Ok(value) = HeaderValue::from_str(&protocol::header_line(text)) {
            response.headers_mut().append(name, value);
        }
    }
    response
}
