//! Errors, before they take the shape of one API or the other.

use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};

use whisperq_api as api;
use whisperq_protocol as protocol;

/// OpenAI's clients prefer this header to `Retry-After`.
pub const RETRY_AFTER_MS: header::HeaderName = header::HeaderName::from_static("retry-after-ms");

#[derive(Clone)]
pub struct Failure {
    pub status: StatusCode,
    pub code: &'static str,
    pub message: String,
    /// The form's field that is at fault.
    pub field: Option<&'static str>,
    retry_after_ms: Option<u64>,
}

impl Failure {
    pub fn new(status: StatusCode, code: &'static str, message: impl Into<String>) -> Self {
        Self { status, code, message: message.into(), field: None, retry_after_ms: None }
    }

    pub fn bad_request(field: Option<&'static str>, message: impl Into<String>) -> Self {
        Self { field, ..protocol::Error::bad_request(message).into() }
    }

    pub fn unavailable(cause: impl std::fmt::Display) -> Self {
        Self {
            retry_after_ms: Some(1000),
            ..Self::new(StatusCode::SERVICE_UNAVAILABLE, "unavailable", format!("{cause:#}"))
        }
    }

    pub fn with_code(self, code: &'static str) -> Self {
        Self { code, ..self }
    }

    pub fn no_key() -> Self {
        let message = "send the gateway's key as `Authorization: Bearer KEY`";
        Self::new(StatusCode::UNAUTHORIZED, "invalid_api_key", message)
    }

    pub fn unknown_key() -> Self {
        Self { message: "that key is wrong, or has been removed".into(), ..Self::no_key() }
    }
}

impl From<protocol::Error> for Failure {
    fn from(error: protocol::Error) -> Self {
        // Programs written for either API expect 400 for audio that cannot be read.
        let status = Some(error.code.status()).filter(|status| *status != 422).unwrap_or(400);
        let status = StatusCode::from_u16(status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        Self { retry_after_ms: error.retry_after_ms, ..Self::new(status, error.code.name(), error.message) }
    }
}

impl From<api::Error> for Failure {
    fn from(error: api::Error) -> Self {
        match error {
            api::Error::Refused(error) => error.into(),
            api::Error::Invalid(message) => Self::bad_request(None, message),
            api::Error::Io(error) => error.into(),
            other => Self::unavailable(other),
        }
    }
}

/// The store's errors are those of JetStream.
impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Self {
        Self::unavailable(error)
    }
}

impl From<std::io::Error> for Failure {
    fn from(error: std::io::Error) -> Self {
        protocol::Error::internal(format!("the gateway cannot use its temporary folder: {error}")).into()
    }
}

/// The guard around all routes finds the failure in the response, and writes the body.
impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let mut response = self.status.into_response();
        if let Some(ms) = self.retry_after_ms {
            response.headers_mut().insert(header::RETRY_AFTER, ms.div_ceil(1000).into());
            response.headers_mut().insert(RETRY_AFTER_MS, ms.into());
        }
        if self.status == StatusCode::UNAUTHORIZED {
            response
                .headers_mut()
                .insert(header::WWW_AUTHENTICATE, header::HeaderValue::from_static("Bearer"));
        }
        response.extensions_mut().insert(self);
        response
    }
}
