//! The error that a worker answers with.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// Why a request got no transcript.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[error("{}: {message}", code.name())]
#[non_exhaustive]
pub struct Error {
    /// The kind of failure.
    pub code: ErrorCode,
    /// The cause and, where there is one, the remedy.
    pub message: String,
    /// Whether the same request may succeed later.
    pub retryable: bool,
    /// With [`ErrorCode::Busy`], when the worker expects to have room.
    pub retry_after_ms: Option<u64>,
}

/// The kinds of [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ErrorCode {
    /// An unreadable body, or a wrong field or value.
    BadRequest,
    /// Past a limit of size, length or count.
    TooLarge,
    /// Not audio, or nothing decodable in it.
    BadAudio,
    /// The queue is at its limit.
    Busy,
    /// The deadline passed.
    Timeout,
    /// Someone asked for the work to stop.
    Cancelled = 6,
    /// The worker's fault. Codes that this release does not know are read as this one.
    #[serde(other)]
    Internal = 5,
}

#[doc(hidden)]
impl ErrorCode {
    pub fn name(self) -> &'static str {
        match self {
            Self::BadRequest => "bad_request",
            Self::TooLarge => "too_large",
            Self::BadAudio => "bad_audio",
            Self::Busy => "busy",
            Self::Internal => "internal",
            Self::Timeout => "timeout",
            Self::Cancelled => "cancelled",
        }
    }

    /// The HTTP status, which `Nats-Service-Error-Code` carries too.
    pub fn status(self) -> u16 {
        match self {
            Self::BadRequest => 400,
            Self::TooLarge => 413,
            Self::BadAudio => 422,
            Self::Busy => 429,
            Self::Cancelled => 499,
            Self::Internal => 500,
            Self::Timeout => 504,
        }
    }
}

#[doc(hidden)]
impl Error {
    pub fn new(code: ErrorCode, message: impl Into<String>) -> Self {
        Self {
            code,
            message: message.into(),
            retryable: matches!(code, ErrorCode::Busy | ErrorCode::Internal | ErrorCode::Timeout),
            retry_after_ms: None,
        }
    }

    pub fn bad_request(message: impl Into<String>) -> Self {
        Self::new(ErrorCode::BadRequest, message)
    }

    pub fn too_large(message: impl Into<String>) -> Self {
        Self::new(ErrorCode::TooLarge, message)
    }

    pub fn internal(message: impl Into<String>) -> Self {
        Self::new(ErrorCode::Internal, message)
    }

    pub fn cancelled() -> Self {
        Self::new(ErrorCode::Cancelled, "the work was cancelled")
    }

    /// `busy`, because another worker may have room in its folder, and this one may have later.
    pub fn no_temporary_space(cause: impl std::fmt::Display) -> Self {
        Self::busy(
            format!("the worker cannot write to its temporary folder: {cause}"),
            Duration::from_secs(2),
        )
    }

    pub fn busy(message: impl Into<String>, retry_after: Duration) -> Self {
        Self {
            retry_after_ms: Some((retry_after.as_millis() as u64).max(1)),
            ..Self::new(ErrorCode::Busy, message)
        }
    }
}

/// Text as it can stand in a header.
pub fn header_line(text: &str) -> String {
    text.chars().map(|letter| if letter.is_ascii_graphic() { letter } else { ' ' }).take(300).collect()
}

/// A caller's text, shortened and escaped so that it can stand in a message, header or log.
pub fn quoted(text: &str) -> String {
    const SHOWN: usize = 48;
    match text.char_indices().nth(SHOWN) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}
