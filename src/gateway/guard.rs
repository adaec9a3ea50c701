//! What stands in front of the routes: the key, the limits, the span and the shape of errors.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Extension, Request, State};
use axum::http::{HeaderMap, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use base64::prelude::*;
use tokio::time::Instant;
use tracing::Instrument;
use whisperq_protocol as protocol;

use super::common::access_log::AccessLine;
use super::common::slots::{Claim, Full, Slot};
use super::common::{Call, Failure, Gateway, Upload, UploadLimits, json};
use super::observe::Observation;
use super::{asr, hugging_face, openai, realtime, sites};
use crate::settings::keys::Key;
use crate::telemetry::trace;

/// A key at its own limit waits only for what its caller has just closed.
const OWN_LIMIT_WAIT: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    /// For health checks and metrics, which may come under any name.
    Probe,
    /// Needs no key.
    Open,
    /// Needs a key.
    Key,
    /// Needs a key, and one of `gateway.max_requests`.
    Request,
    /// The same, and needs audio to be left for today.
    Audio,
    /// The same, for a file of up to `limits.max_object_bytes`.
    LargeAudio,
    /// As `LargeAudio`, except that the route checks the audio that is left, since a job that is sent again needs none.
    Job,
    /// Needs a key with audio left, and one of `gateway.max_streams`.
    Stream,
}

impl Access {
    pub fn is_large(self) -> bool {
        matches!(self, Self::LargeAudio | Self::Job)
    }
}

/// For routes that need no key. A refusal is plain text, since a person will most often see it in place of the page.
pub async fn guard_open(
    State((gateway, access)): State<(Arc<Gateway>, Access)>,
    Extension(line): Extension<Arc<AccessLine>>,
    request: Request,
    next: Next,
) -> Response {
    line.facts.lock().is_probe = access == Access::Probe;
    match sites::check(&gateway.settings, request.headers()) {
        Err(failure) if access != Access::Probe => (failure.status, failure.message + "\n").into_response(),
        _ => next.run(request).await,
    }
}

/// For all routes that need a key.
pub async fn guard(
    State((gateway, access, limits)): State<(Arc<Gateway>, Access, UploadLimits)>,
    Extension(line): Extension<Arc<AccessLine>>,
    request: Request,
    next: Next,
) -> Response {
    let route = &line.route;
    // Also where Bazarr has been given an endpoint with a path.
    let is_asr = request.uri().path().ends_with(asr::ROUTE) && (route.is_empty() || route == asr::ROUTE);
    let mut observation = Observation::begin(&request, route);
    let (upload, request) = Upload::begin(limits, request);
    let answer = async {
        let (mut head, body) = request.into_parts();
        let call = admit(gateway, access, upload, line.clone(), &head.headers).await?;
        head.extensions.insert(call);
        Ok::<_, Failure>(next.run(Request::from_parts(head, body)).await)
    };
    let mut response = answer.instrument(observation.span.clone()).await.into_response();
    observation.status = response.status().as_u16();
    let Some(failure) = response.extensions_mut().remove::<Failure>() else { return response };
    line.facts.lock().code = Some(failure.code);
    if response.status().is_server_error() {
        observation.error = Some(failure.code);
        tracing::warn!(
            id = line.facts.lock().id,
            route,
            code = failure.code,
            cause = failure.message,
            "failed"
        );
    }
    let body = match route {
        _ if is_asr => return asr::error(response, &failure),
        route if hugging_face::has_route(route) => hugging_face::error(&failure),
        _ => openai::error(&failure),
    };
    (response.into_parts().0, json(&body)).into_response()
}

async fn admit(
    gateway: Arc<Gateway>,
    access: Access,
    upload: Upload,
    line: Arc<AccessLine>,
    headers: &HeaderMap,
) -> Result<Call, Failure> {
    sites::check(&gateway.settings, headers)?;
    let secret = secret(headers).unwrap_or_default();
    let refusal = if secret.is_empty() { Failure::no_key } else { Failure::unknown_key };
    let key = gateway.keys.find(&secret).ok_or_else(refusal)?;
    line.facts.lock().key = Some(key.name.clone());
    let text = |name: &str| headers.get(name)?.to_str().ok();
    let length = text("content-length").and_then(|length| length.parse::<u64>().ok());
    if length > Some(upload.limits.max_body_bytes() as u64) {
        return Err(upload.limits.too_large(length));
    }
    let trace_headers = trace::HEADERS
        .into_iter()
        .filter_map(|name| Some((name.to_owned(), text(name)?.to_owned())))
        .collect();
    let call = Call { gateway, key, line, upload, trace_headers, _slot: None };
    if matches!(access, Access::Audio | Access::LargeAudio | Access::Stream) {
        call.check_allowance().await?;
    }
    let slot =
        if access == Access::Key { None } else { Some(slot(&call.gateway, &call.key, access).await?.into()) };
    Ok(Call { _slot: slot, ..call })
}

fn secret(headers: &HeaderMap) -> Option<String> {
    let given = headers.get(header::AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
    let password = |encoded: &str| {
        Some(String::from_utf8(BASE64_STANDARD.decode(encoded).ok()?).ok()?.split_once(':')?.1.to_owned())
    };
    // A browser behind a proxy with a password of its own sends that with a WebSocket too.
    let in_subprotocol = || realtime::key(headers).map(str::to_owned);
    match given {
        Some((scheme, key)) if scheme.eq_ignore_ascii_case("bearer") => Some(key.trim().to_owned()),
        Some((scheme, pair)) if scheme.eq_ignore_ascii_case("basic") => {
            in_subprotocol().or_else(|| password(pair.trim()))
        }
        _ => in_subprotocol(),
    }
}

/// Many front ends do not retry, so a request waits a moment for its slot.
async fn slot(gateway: &Gateway, key: &Key, access: Access) -> Result<Slot, Failure> {
    let settings = &gateway.settings;
    let (slots, total, limit, what, setting) = match access {
        Access::Stream => {
            (&gateway.streams, settings.max_streams, key.limits.max_streams, "WebSockets", "max_streams")
        }
        _ => (&gateway.requests, settings.max_requests, key.limits.max_requests, "requests", "max_requests"),
    };
    let began = Instant::now();
    let until = |full| began + if full == Full::OwnLimit { OWN_LIMIT_WAIT } else { settings.busy_wait };
    let taken = slots.take(&key.name, Claim { limit, shares: gateway.keys.has_several() }, until).await;
    taken.map_err(|full| {
        let message = match (full, limit) {
            (Full::OwnLimit, Some(limit)) => {
                format!("this key would have {} {what} and its {setting} is {limit}", limit + 1)
            }
            (Full::Share, _) => format!("this key has its share of gateway.{setting}, which is {total}"),
            _ => format!("there would be {} {what} and gateway.{setting} is {total}", total + 1),
        };
        protocol::Error::busy(message, Duration::from_secs(1)).into()
    })
}
