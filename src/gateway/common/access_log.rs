//! One line in the log for each request, and its id.

use std::sync::Arc;
use std::time::Instant;

use axum::extract::{MatchedPath, Request};
use axum::http::{HeaderName, HeaderValue, Method};
use axum::middleware::Next;
use axum::response::Response;
use parking_lot::Mutex;
use whisperq_protocol::{Timings, names, rounded};

pub const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");
pub const CALLER_LEFT: u16 = 499;
/// As many as a worker takes.
const MAX_ID_BYTES: usize = 256;

/// The line is written when this is dropped: once the answer, its events or its WebSocket have ended.
pub struct AccessLine {
    /// Empty if none matched.
    pub route: String,
    pub has_callers_id: bool,
    pub facts: Mutex<Facts>,
    method: Method,
    began: Instant,
}

#[derive(Default)]
pub struct Facts {
    pub id: String,
    pub key: Option<String>,
    /// The code of the error that the request ended with.
    pub code: Option<&'static str>,
    pub job: Option<String>,
    pub audio_s: f64,
    pub timings: Option<Timings>,
    /// Probes come every few seconds, and are logged only for debugging.
    pub is_probe: bool,
    status: Option<u16>,
}

/// The outermost layer around all routes.
pub async fn log(mut request: Request, next: Next) -> Response {
    let given = request.headers().get(REQUEST_ID).and_then(|id| id.to_str().ok());
    let given = given.filter(|id| (1..=MAX_ID_BYTES).contains(&id.len()));
    let line = Arc::new(AccessLine {
        route: request.extensions().get::<MatchedPath>().map_or("", MatchedPath::as_str).to_owned(),
        has_callers_id: given.is_some(),
        facts: Facts { id: given.map_or_else(names::new_id, str::to_owned), ..Facts::default() }.into(),
        method: request.method().clone(),
        began: Instant::now(),
    });
    request.extensions_mut().insert(line.clone());
    let mut response = next.run(request).await;
    let mut facts = line.facts.lock();
    facts.status = Some(response.status().as_u16());
    if let Ok(id) = HeaderValue::from_str(&whisperq_protocol::header_line(&facts.id)) {
        response.headers_mut().insert(REQUEST_ID, id);
    }
    response
}

impl Drop for AccessLine {
    fn drop(&mut self) {
        let Facts { id, key, code, job, audio_s, timings, is_probe, status } = &*self.facts.lock();
        macro_rules! write_at {
            ($level:ident) => {
                tracing::$level!(
                    id,
                    key,
                    method = self.method.as_str().get(..16).unwrap_or(self.method.as_str()),
                    route = self.route,
                    status = status.unwrap_or(CALLER_LEFT),
                    code,
                    job,
                    audio_s = rounded(*audio_s),
                    ms = self.began.elapsed().as_millis() as u64,
                    queue_ms = timings.map(|timings| timings.queue_ms),
                    inference_ms = timings.map(|timings| timings.inference_ms),
                    "request"
                )
            };
        }
        if *is_probe { write_at!(debug) } else { write_at!(info) }
    }
}
