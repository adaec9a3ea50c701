//! The error that callers get, and when they try again.

use std::time::{Duration, Instant};

/// Why a call gave no transcript.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The pool or the transcriber answered with an error, such as `bad_request` for a wrong option.
    #[error(transparent)]
    Refused(#[from] whisperq_protocol::Error),
    /// The server cannot be reached or no worker answered. In this process, the models cannot be loaded or have failed.
    #[error("{0}")]
    Unavailable(String),
    /// The settings are wrong, or the call cannot be made as it is given.
    #[error("{0}")]
    Invalid(String),
    /// The audio could not be read.
    #[error(transparent)]
    Io(#[from] std::io::Error),
}

#[doc(hidden)]
impl Error {
    pub fn invalid(cause: impl std::fmt::Display) -> Self {
        Self::Invalid(format!("{cause:#}"))
    }

    pub fn unavailable(cause: impl std::fmt::Display) -> Self {
        Self::Unavailable(format!("{cause:#}"))
    }

    /// How long to wait before another try, if this is `busy` and the call, which `began` then, has time left.
    pub fn busy_pause(&self, began: Instant, retry_for: Duration) -> Option<Duration> {
        let left = retry_for.checked_sub(began.elapsed()).filter(|left| !left.is_zero())?;
        Some(jittered(self.retry_after()?).min(left))
    }

    pub(crate) fn retry_after(&self) -> Option<Duration> {
        let Self::Refused(error) = self else { return None };
        error.retry_after_ms.map(Duration::from_millis)
    }
}

/// Callers that were refused together must not come back together.
pub fn jittered(pause: Duration) -> Duration {
    pause.mul_f64(1.0 + fastrand::f64() / 2.0)
}
