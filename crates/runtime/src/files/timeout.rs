//! How long a request may take.

use std::time::{Duration, Instant};

use whisperq_core::schedule::Class;
use whisperq_protocol::{Error, ErrorCode};

use super::call::Call;
use crate::pipeline::Settings;

#[derive(Clone, Copy)]
pub struct Timeout {
    arrived: Instant,
    /// The caller's `timeout_ms`.
    given: Option<Duration>,
    /// `limits.request_timeout_s`, which does not apply to jobs.
    usual: Option<Duration>,
    /// `usual` bounds only the wait before the request begins.
    keep_alive: bool,
}

impl Timeout {
    pub fn new(call: &Call, settings: &Settings) -> Self {
        Self {
            arrived: call.arrived,
            given: call.options.timeout(),
            usual: (call.class == Class::Request).then_some(settings.request_timeout),
            keep_alive: call.keep_alive,
        }
    }

    /// The usual time-out grows by the audio's length.
    fn for_audio(self, seconds: f64) -> Option<Duration> {
        self.given.or(self.usual.map(|usual| usual + Duration::from_secs_f64(seconds)))
    }

    /// How long after its arrival the request must begin. If the audio's length also bought a longer
    /// wait, an overloaded worker would take only the longest clips.
    pub fn max_wait(self) -> Option<Duration> {
        self.for_audio(0.0)
    }

    /// `None` is audio whose length is not known yet, to which only the caller's own time-out applies.
    pub fn deadline(self, audio_s: Option<f64>) -> Option<Instant> {
        let audio_s = audio_s.filter(|_| !self.keep_alive);
        Some(self.arrived + audio_s.map_or(self.given, |seconds| self.for_audio(seconds))?)
    }

    pub async fn limit<T>(self, audio_s: Option<f64>, work: impl Future<Output = T>) -> Result<T, Error> {
        let Some(deadline) = self.deadline(audio_s) else { return Ok(work.await) };
        tokio::time::timeout_at(deadline.into(), work).await.map_err(|_| {
            let allowed = (deadline - self.arrived).as_millis();
            Error::new(
                ErrorCode::Timeout,
                format!("the deadline of {allowed} ms passed; raise timeout_ms or add workers"),
            )
        })
    }
}
