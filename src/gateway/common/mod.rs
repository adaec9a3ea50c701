//! What the routes of all APIs share: the way to the models, keys, usage, uploads and errors.

pub mod access_log;
mod call;
mod failure;
pub mod json_limit;
pub mod keyring;
pub mod meter;
pub mod multipart;
pub mod slots;
mod upload;
pub mod urls;

use std::borrow::Cow;
use std::sync::Arc;

use axum::http::{HeaderName, HeaderValue, Uri, header};
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use whisperq_api::Transcribe;
use whisperq_protocol::{self as protocol, Encoding};

use super::store::Store;
use crate::settings;
pub use call::Call;
pub use failure::{Failure, RETRY_AFTER_MS};
pub use upload::{Upload, UploadLimits};

pub const WARNING: HeaderName = HeaderName::from_static("whisperq-warning");

pub struct Gateway {
    /// Does not retry `busy`, since a WebSocket is told of that at once.
    pub backend: Box<dyn Transcribe>,
    /// `None` with the models in this process.
    pub store: Option<Arc<Store>>,
    /// The subjects of requests and of jobs, for traces.
    pub subject: String,
    pub job_subject: String,
    pub settings: settings::Gateway,
    pub keys: Arc<keyring::Keyring>,
    pub meter: Arc<meter::Meter>,
    pub urls: urls::Urls,
    /// For callbacks.
    pub signing_key: Option<Vec<u8>>,
    pub requests: Arc<slots::Slots>,
    pub streams: Arc<slots::Slots>,
    /// Requests that wait for a job's end. They are counted, and not limited.
    pub waiters: Arc<slots::Slots>,
    /// WebSockets and callbacks, which outlive their requests and end soon after `stop`.
    pub tasks: TaskTracker,
    pub stop: CancellationToken,
}

pub fn json(body: &impl Serialize) -> Response {
    ([(header::CONTENT_TYPE, "application/json")], Encoding::Json.encode(body)).into_response()
}

/// Most formats have no place for warnings.
pub fn annotated(mut response: Response, warnings: &[String]) -> Response {
    for value in warnings.iter().flat_map(|warning| HeaderValue::from_str(&protocol::header_line(warning))) {
        response.headers_mut().append(WARNING, value);
    }
    response
}

/// The parameters that are not empty.
pub fn query(uri: &Uri) -> impl Iterator<Item = (Cow<'_, str>, Cow<'_, str>)> {
    form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes())
        .filter(|(_, value)| !value.trim().is_empty())
}

pub fn parameter(uri: &Uri, wanted: &str) -> Option<String> {
    query(uri).filter(|(name, _)| name == wanted).last().map(|(_, value)| value.trim().to_owned())
}
