//! What stands in front of the routes: the key, the limits, the span and the shape of errors.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{MatchedPath, Request, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use sha2::{Digest, Sha256};
use tracing::Instrument;
use whisperq_protocol as protocol;

use super::common::{Failure, Gateway, Permit, json};
use super::observe::Observation;
use super::{hugging_face, openai, realtime, sites};

#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    /// For health checks and metrics, which may come under any name.
    Probe,
    /// Needs no key.
    Open,
    /// Needs the key.
    Key,
    /// Needs the key, and one of `gateway.max_requests`.
    Permit,
    /// Needs the key, and one of `gateway.max_streams`.
    Stream,
}

/// For routes that need no key. A refusal is plain text, since a person will most often see it in place of the page.
pub async fn guard_open(State(gateway): State<Arc<Gateway>>, request: Request, next: Next) -> Response {
    match sites::check(&gateway.settings, request.headers()) {
        Ok(()) => next.run(request).await,
        Err(failure) => (failure.status, failure.message + "\n").into_response(),
    }
}

/// For all routes that need the key.
pub async fn guard(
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
        if hugging_face::has_route(&route) { hugging_face::error(&failure) } else { openai::error(&failure) };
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

    /// Many front ends do not retry, so a request waits a moment for its permit.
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
}
