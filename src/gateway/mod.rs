//! A stateless HTTP front for the pool, with OpenAI's and Hugging Face's routes and a page to try it.

mod failure;
mod hugging_face;
mod json_limit;
mod multipart;
mod observe;
mod openai;
mod openapi;
mod page;
mod realtime;
mod routes;
mod sites;
mod upload;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use axum::Router;
use axum::extract::{DefaultBodyLimit, MatchedPath, Request, State};
use axum::http::{HeaderMap, HeaderName, HeaderValue, StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use sha2::{Digest, Sha256};
use tokio::io::AsyncRead;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tower_http::cors::{AllowHeaders, AllowMethods, AllowOrigin, CorsLayer};
use tracing::{Instrument, info_span};

use crate::http;
use crate::settings::{self, Settings};
use crate::telemetry::trace;
use failure::Failure;
use observe::Observation;
use routes::Access;
use whisperq_client::{Client, Options};
use whisperq_protocol::{self as protocol, Encoding, Progress, Reply, names};

const WARNING: HeaderName = HeaderName::from_static("whisperq-warning");
const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");

pub struct Gateway {
    client: Client,
    /// That of requests to the pool.
    subject: String,
    settings: settings::Gateway,
    requests: Arc<Semaphore>,
    streams: Arc<Semaphore>,
    /// WebSockets outlive their requests, and close at `stop`.
    sockets: TaskTracker,
    stop: CancellationToken,
}

/// A request's place among `gateway.max_requests` or `max_streams`, which a response that streams must keep.
type Permit = Arc<OwnedSemaphorePermit>;

/// Returns after `stop`, when the requests in progress are answered.
pub async fn serve(settings: &Settings, stop: CancellationToken, abandon: CancellationToken) -> Result<()> {
    settings.gateway.check_key()?;
    raise_file_limit();
    let address = settings.gateway.listen.context("the setting `gateway.listen` must be an address")?;
    let listener = tokio::net::TcpListener::bind(address).await;
    let listener =
        listener.with_context(|| format!("cannot listen on {address}; choose another with --listen"))?;
    // A WebSocket is told of `busy` at once.
    let client = Client::with_settings(&settings.pool, true).await?.retry_busy_for(Duration::ZERO);
    let subject = names::transcribe(&settings.pool.nats.prefix);
    let sockets = TaskTracker::new();
    let gateway = Arc::new(Gateway {
        client: client.clone(),
        subject,
        settings: settings.gateway.clone(),
        requests: Semaphore::new(settings.gateway.max_requests).into(),
        streams: Semaphore::new(settings.gateway.max_streams).into(),
        sockets: sockets.clone(),
        stop: stop.clone(),
    });
    let routes = router(gateway);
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

/// Each caller takes a socket and each upload a file, and many systems begin with a limit of 1,024.
fn raise_file_limit() {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: two system calls, on a structure that is ours.
    unsafe {
        if libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit) == 0 {
            libc::setrlimit(libc::RLIMIT_NOFILE, &libc::rlimit { rlim_cur: limit.rlim_max, ..limit });
        }
    }
}

fn router(gateway: Arc<Gateway>) -> Router {
    let guarded = |access| middleware::from_fn_with_state((gateway.clone(), access), guard);
    let add = |router: Router<_>, route: routes::Route| match route.access {
        Access::Probe => router.route(route.path, route.handler),
        Access::Open => router.route(
            route.path,
            route.handler.route_layer(middleware::from_fn_with_state(gateway.clone(), guard_open)),
        ),
        access => router.route(route.path, route.handler.route_layer(guarded(access))),
    };
    let refusal = |status, code, message| {
        axum::handler::Handler::layer(async move || Failure::new(status, code, message), guarded(Access::Key))
    };
    let router = (routes::all().into_iter().fold(Router::new(), add))
        .fallback(refusal(
            StatusCode::NOT_FOUND,
            "not_found",
            "there is no such route; /openapi.json lists them",
        ))
        .method_not_allowed_fallback(refusal(
            StatusCode::METHOD_NOT_ALLOWED,
            "wrong_method",
            "send audio with POST, and list models with GET",
        ))
        .layer(DefaultBodyLimit::max(gateway.settings.max_upload_bytes))
        .with_state(gateway.clone());
    let origins = match &gateway.settings.allow_origins[..] {
        [] => return router,
        [any] if any == "*" => AllowOrigin::any(),
        list => AllowOrigin::list(list.iter().filter_map(|origin| origin.parse().ok())),
    };
    // A wildcard among the headers would not cover Authorization.
    router.layer(
        CorsLayer::new()
            .allow_origin(origins)
            .allow_methods(AllowMethods::mirror_request())
            .allow_headers(AllowHeaders::mirror_request())
            .expose_headers([WARNING, REQUEST_ID, header::RETRY_AFTER, failure::RETRY_AFTER_MS])
            .max_age(Duration::from_secs(600)),
    )
}

/// The answer is plain text, since a person will most often see it in place of the page.
async fn guard_open(State(gateway): State<Arc<Gateway>>, request: Request, next: Next) -> Response {
    match sites::check(&gateway.settings, request.headers()) {
        Ok(()) => next.run(request).await,
        Err(failure) => (failure.status, failure.message + "\n").into_response(),
    }
}

/// What all routes that need the key share: the key, the limits, the span and the shape of errors.
async fn guard(
    State((gateway, access)): State<(Arc<Gateway>, Access)>,
    request: Request,
    next: Next,
) -> Response {
    let route = request.extensions().get::<MatchedPath>().map_or("", MatchedPath::as_str).to_owned();
    let mut observation = Observation::begin(&request, &route);
    let mut request = gateway.lingering(request);
    let answer = async {
        gateway.check(request.headers())?;
        let permit = gateway.permit(access).await?;
        permit.iter().for_each(|permit| drop(request.extensions_mut().insert(permit.clone())));
        Ok::<_, Failure>(next.run(request).await)
    };
    let mut response = answer.instrument(observation.span.clone()).await.into_response();
    observation.status = response.status().as_u16();
    let Some(failure) = response.extensions_mut().remove::<Failure>() else { return response };
    if response.status().is_server_error() {
        observation.error = Some(failure.code);
        tracing::warn!(route, code = failure.code, cause = failure.message, "failed");
    }
    let body =
        if routes::is_hugging_face(&route) { hugging_face::error(&failure) } else { openai::error(&failure) };
    (response.into_parts().0, json(&body)).into_response()
}

impl Gateway {
    fn check(&self, headers: &HeaderMap) -> Result<(), Failure> {
        sites::check(&self.settings, headers)?;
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
            Some(length) if length > self.settings.max_upload_bytes => {
                Err(Failure::too_large(Some(length), self.settings.max_upload_bytes))
            }
            _ => Ok(()),
        }
    }

    /// Many front ends do not retry, so it waits a moment.
    async fn permit(&self, access: Access) -> Result<Option<Permit>, Failure> {
        let (permits, limit, what, setting) = match access {
            Access::Permit => {
                (&self.requests, self.settings.max_requests, "requests", "gateway.max_requests")
            }
            Access::Stream => (&self.streams, self.settings.max_streams, "WebSockets", "gateway.max_streams"),
            _ => return Ok(None),
        };
        match tokio::time::timeout(self.settings.busy_wait, permits.clone().acquire_owned()).await {
            Ok(Ok(permit)) => Ok(Some(permit.into())),
            _ => {
                let message = format!("there would be {} {what} and {setting} is {limit}", limit + 1);
                Err(protocol::Error::busy(message, Duration::from_secs(1)).into())
            }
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
        let client = self.client.clone().retry_busy_for(self.settings.busy_wait);
        let reply = client.transcribe_with_progress(file, &options, on_progress);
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

fn json(body: &impl Serialize) -> Response {
    ([(header::CONTENT_TYPE, "application/json")], Encoding::Json.encode(body)).into_response()
}

/// Most formats have no place for the id or for warnings.
fn annotated(mut response: Response, id: Option<&str>, warnings: &[String]) -> Response {
    let notes = warnings.iter().map(|warning| (WARNING, warning.as_str()));
    for (name, text) in notes.chain(id.map(|id| (REQUEST_ID, id))) {
        if let Ok(value) = HeaderValue::from_str(&protocol::header_line(text)) {
            response.headers_mut().append(name, value);
        }
    }
    response
}
