//! A stateless HTTP front for the pool, with OpenAI's and Hugging Face's routes.

mod events;
mod failure;
mod hugging_face;
mod observe;
mod openai;
mod realtime;
mod upload;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use axum::Router;
use axum::extract::{DefaultBodyLimit, MatchedPath, Request, State};
use axum::http::{HeaderMap, HeaderValue, StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use serde_json::Value;
use sha2::{Digest, Sha256};
use tokio::io::AsyncRead;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tracing::{Instrument, info_span};

use crate::settings::{self, Settings};
use crate::telemetry::trace;
use crate::{http, temporary};
use failure::Failure;
use observe::Observation;
use whisperq_client::{Client, Options};
use whisperq_protocol::{self as protocol, Progress, Reply, names};

struct Gateway {
    client: Client,
    /// That of requests to the pool.
    subject: String,
    settings: settings::Gateway,
    permits: Arc<Semaphore>,
    /// WebSockets outlive their requests, and close at `stop`.
    sockets: TaskTracker,
    stop: CancellationToken,
}

/// A request's place among `gateway.max_requests`, which a response that streams must keep.
type Permit = Arc<OwnedSemaphorePermit>;

/// Returns after `stop`, when the requests in progress are answered.
pub async fn serve(settings: &Settings, stop: CancellationToken, abandon: CancellationToken) -> Result<()> {
    let address = settings.gateway.listen.context("the setting `gateway.listen` must be an address")?;
    let listener = tokio::net::TcpListener::bind(address).await;
    let listener =
        listener.with_context(|| format!("cannot listen on {address}; choose another with --listen"))?;
    // HTTP callers are told of `busy`, and retry by themselves.
    let client = Client::with_settings(&settings.pool, true).await?.retry_busy_for(Duration::ZERO);
    let subject = names::transcribe(&settings.pool.nats.prefix);
    let (permits, sockets) = (Semaphore::new(settings.gateway.max_requests).into(), TaskTracker::new());
    let gateway = Arc::new(Gateway {
        client: client.clone(),
        subject,
        settings: settings.gateway.clone(),
        permits,
        sockets: sockets.clone(),
        stop: stop.clone(),
    });
    let routes = Router::new()
        .route("/v1/audio/transcriptions", post(openai::transcribe))
        .route("/v1/audio/translations", post(openai::translate))
        .route("/v1/realtime", get(realtime::connect))
        .route("/v1/models", get(openai::models))
        .route("/v1/models/{*name}", get(openai::model))
        .route("/", post(hugging_face::recognise))
        .route("/models/{*name}", post(hugging_face::recognise))
        .fallback(async || {
            Failure::new(
                StatusCode::NOT_FOUND,
                "not_found",
                "there is no such route; try /v1/audio/transcriptions",
            )
        })
        .method_not_allowed_fallback(async || {
            Failure::new(
                StatusCode::METHOD_NOT_ALLOWED,
                "wrong_method",
                "send audio with POST, and list models with GET",
            )
        })
        .layer(DefaultBodyLimit::max(settings.gateway.max_upload_bytes))
        .layer(middleware::from_fn_with_state(gateway.clone(), guard))
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(ready))
        .route("/metrics", get(http::metrics))
        .with_state(gateway);
    if !address.ip().is_loopback() && settings.gateway.key.is_none() {
        tracing::warn!("listening beyond loopback without gateway.key");
    }
    tracing::info!(address = %listener.local_addr()?, "listening for HTTP");
    let (grace, stopping, late) = (settings.shutdown_grace, stop.clone(), abandon.clone());
    tokio::spawn(async move {
        stopping.cancelled().await;
        tokio::time::sleep(grace).await;
        late.cancel();
    });
    http::serve(listener, routes, settings.gateway.header_timeout, stop, abandon.clone()).await;
    sockets.close();
    abandon.run_until_cancelled(sockets.wait()).await;
    client.finish().await;
    Ok(())
}

async fn ready(State(gateway): State<Arc<Gateway>>) -> (StatusCode, String) {
    http::verdict(match gateway.client.check_connection() {
        Ok(()) => temporary::fault().await,
        Err(error) => Some(error.to_string()),
    })
}

/// What all routes share: the key, the limits, the span and the shape of errors.
async fn guard(State(gateway): State<Arc<Gateway>>, mut request: Request, next: Next) -> Response {
    let route = request.extensions().get::<MatchedPath>().map_or("", MatchedPath::as_str).to_owned();
    let is_hugging_face = route == "/" || route.starts_with("/models/");
    let mut observation = Observation::begin(&request, &route);
    let span = observation.span.clone();
    let mut response = match (gateway.check(request.headers()), gateway.permits.clone().try_acquire_owned()) {
        (Ok(()), Ok(permit)) => {
            let permit = Permit::new(permit);
            request.extensions_mut().insert(permit.clone());
            next.run(request).instrument(span.clone()).await
        }
        (Err(failure), _) => upload::refuse(request, failure),
        (_, Err(_)) => {
            let busy =
                protocol::Error::busy("the gateway is at gateway.max_requests", Duration::from_secs(1));
            upload::refuse(request, busy.into())
        }
    };
    observation.status = response.status().as_u16();
    let Some(failure) = response.extensions_mut().remove::<Failure>() else { return response };
    if response.status().is_server_error() {
        observation.error = Some(failure.code);
        tracing::warn!(route, code = failure.code, cause = ?failure.message, "failed");
    }
    let body = if is_hugging_face { hugging_face::error(&failure) } else { openai::error(&failure) };
    (response.into_parts().0, json(&body)).into_response()
}

impl Gateway {
    fn check(&self, headers: &HeaderMap) -> Result<(), Failure> {
        let text = |name| headers.get(name).and_then(|value| value.to_str().ok());
        let bearer = text(header::AUTHORIZATION).and_then(|value| value.split_once(' '));
        let given = bearer
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))
            .map(|(_, key)| key.trim())
            .or_else(|| realtime::key(headers))
            .unwrap_or_default();
        // Digests are compared, so that the time taken tells nothing of the key.
        if self.settings.key.as_ref().is_some_and(|key| Sha256::digest(key) != Sha256::digest(given)) {
            let message = "send the gateway's key as `Authorization: Bearer KEY`";
            return Err(Failure::new(StatusCode::UNAUTHORIZED, "invalid_api_key", message));
        }
        match text(header::CONTENT_LENGTH).and_then(|length| length.parse::<usize>().ok()) {
            Some(length) if length > self.settings.max_upload_bytes => Err(Failure::too_large()),
            _ => Ok(()),
        }
    }

    async fn transcribe(
        &self,
        file: impl AsyncRead + Unpin,
        mut options: Options,
        headers: &HeaderMap,
        on_progress: impl FnMut(Progress),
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
        let reply = self.client.transcribe_with_progress(file, &options, on_progress);
        let reply = tokio::time::timeout(self.settings.timeout, reply).await;
        let late = || Failure::new(StatusCode::GATEWAY_TIMEOUT, "timeout", "gateway.timeout_s has passed");
        let reply = reply.map_or_else(|_| Err(late()), |reply| Ok(reply?));
        reply.inspect_err(|failure| trace::fail(&span, failure.code))
    }
}

fn json(body: &Value) -> Response {
    ([(header::CONTENT_TYPE, "application/json")], body.to_string()).into_response()
}

/// Most formats have no place for the id or for warnings.
fn annotated(mut response: Response, reply: &Reply) -> Response {
    let notes = reply.warnings.iter().map(|warning| ("whisperq-warning", warning));
    for (name, text) in notes.chain([("x-request-id", &reply.id)]) {
        if let Ok(value) = HeaderValue::from_str(&protocol::header_line(text)) {
            response.headers_mut().append(name, value);
        }
    }
    response
}
