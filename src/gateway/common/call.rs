//! A request that has been let in: whose it is, what it may ask for, and what it has used.

use std::sync::Arc;
use std::time::Duration;

use axum::http::StatusCode;
use time::OffsetDateTime;
use tokio::fs::File;
use tracing::{Span, info_span};
use whisperq_protocol::{self as protocol, Options, Priority, Progress, Reply};

use super::access_log::AccessLine;
use super::slots::Slot;
use super::{Failure, Gateway, Upload};
use crate::gateway::store::Count;
use crate::settings::keys::Key;
use crate::telemetry::trace;

/// Queued jobs that fail or are deleted give their seconds back, so a key that is held up by those need not wait for tomorrow.
const QUEUED_RETRY: Duration = Duration::from_secs(300);

/// A response that streams must keep this.
#[derive(Clone)]
pub struct Call {
    pub gateway: Arc<Gateway>,
    pub key: Arc<Key>,
    pub line: Arc<AccessLine>,
    pub upload: Upload,
    /// The caller's own `traceparent` and `tracestate`.
    pub trace_headers: Vec<(String, String)>,
    /// Its place among `gateway.max_requests` or `max_streams`.
    pub _slot: Option<Arc<Slot>>,
}

impl Call {
    pub async fn transcribe(
        &self,
        file: File,
        mut options: Options,
        mut on_progress: impl FnMut(Progress) + Send,
    ) -> Result<Reply, Failure> {
        let Gateway { subject, settings, backend, requests, .. } = &*self.gateway;
        let span = self.sending(subject, &mut options);
        let warning = self.set_priority(&mut options, requests.floods(&self.key.name))?;
        options.id = Some(self.line.facts.lock().id.clone());
        let backend = backend.retrying_busy_for(settings.busy_wait);
        let reply =
            tokio::time::timeout(settings.timeout, backend.transcribe_file(file, &options, &mut on_progress))
                .await;
        let late = || {
            let message = format!(
                "the pool has not answered and gateway.timeout_s is {}",
                settings.timeout.as_secs_f64()
            );
            Failure::new(StatusCode::GATEWAY_TIMEOUT, "timeout", message)
        };
        let reply = reply.map_or_else(|_| Err(late()), |reply| Ok(reply?));
        let mut reply = reply.inspect_err(|failure| {
            trace::fail(&span, failure.code);
            self.line.facts.lock().code = Some(failure.code);
        })?;
        drop(span);
        reply.warnings.extend(warning);
        self.line.facts.lock().timings = Some(reply.timings);
        self.count(1, reply.duration);
        self.store_usage().await;
        Ok(reply)
    }

    pub fn count(&self, requests: u64, audio_seconds: f64) {
        self.line.facts.lock().audio_s += audio_seconds;
        self.gateway.meter.add(&self.key.name, Count::new(requests, audio_seconds));
    }

    /// Goes between `count` and the answer.
    pub async fn store_usage(&self) {
        self.gateway.meter.store(&self.key.name).await;
    }

    /// Begins the span of a message to the pool, and gives the options its context.
    pub fn sending(&self, subject: &str, options: &mut Options) -> Span {
        let span = info_span!(
            "send",
            otel.name = format!("send {subject}"),
            otel.kind = "client",
            messaging.destination.name = subject
        );
        let span = trace::sending(span, "send");
        options.headers = trace::headers(&span).into_iter().collect();
        if options.headers.is_empty() {
            options.headers.clone_from(&self.trace_headers);
        }
        span
    }

    /// Holds the priority to the key's, and may return a warning. It also refuses fields that no worker would take.
    ///
    /// Where there are several keys, work that `may_wait` is `low`. The pool then keeps room for the others' and runs that first.
    pub fn set_priority(&self, options: &mut Options, may_wait: bool) -> Result<Option<String>, Failure> {
        let mut given = Options::default();
        given.parameters = options.parameters.clone();
        let asked = given.checked(&Options::default())?.0.priority;
        let highest = self.key.limits.priority;
        options.priority = granted_priority(asked, highest, may_wait && self.gateway.keys.has_several());
        Ok(asked
            .filter(|_| asked < highest)
            .map(|_| "`priority` was lowered to the highest that this key may ask for".into()))
    }

    /// Fails if the key has been removed since, or has used up its audio for today.
    pub async fn check_allowance(&self) -> Result<(), Failure> {
        let key = self.gateway.keys.by_hash(&self.key.sha256).ok_or_else(Failure::unknown_key)?;
        let Some(limit) = key.limits.audio_seconds_per_day else { return Ok(()) };
        let Count { audio_seconds, queued_seconds, .. } = self.gateway.meter.total_today(&key.name).await;
        let used = audio_seconds + queued_seconds.max(0.0);
        if used < limit as f64 {
            return Ok(());
        }
        let until_midnight = 86_400 - OffsetDateTime::now_utc().unix_timestamp().rem_euclid(86_400);
        let mut retry_after = Duration::from_secs(until_midnight as u64);
        if audio_seconds < limit as f64 {
            self.gateway.meter.doubt_queued(&key.name);
            retry_after = retry_after.min(QUEUED_RETRY);
        }
        let message = format!(
            "this key has used or queued {used:.0} s of audio today, by UTC, and its audio_seconds_per_day is {limit}"
        );
        let busy = protocol::Error::busy(message, retry_after);
        Err(Failure::from(busy).with_code("insufficient_quota"))
    }
}

/// `None` is the worker's default, and as `highest` no limit. A higher priority compares as less.
fn granted_priority(asked: Option<Priority>, highest: Option<Priority>, yields: bool) -> Option<Priority> {
    let is_urgent = asked == Some(Priority::High) && highest <= asked;
    if (yields && !is_urgent) || highest == Some(Priority::Low) {
        Some(Priority::Low)
    } else {
        asked.and(asked.max(highest))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_priority_is_held_to_the_keys_and_only_an_allowed_high_one_does_not_yield() {
        let [high, normal, low] = [Priority::High, Priority::Normal, Priority::Low].map(Some);
        let granted =
            |highest, yields| [None, high, normal, low].map(|asked| granted_priority(asked, highest, yields));
        for highest in [None, high] {
            assert_eq!(granted(highest, false), [None, high, normal, low]);
            assert_eq!(granted(highest, true), [low, high, low, low]);
        }
        assert_eq!(granted(normal, false), [None, normal, normal, low]);
        assert_eq!([granted(normal, true), granted(low, false), granted(low, true)], [[low; 4]; 3]);
    }
}
