//! Tells a caller that its job has ended, in a POST that is signed as Standard Webhooks are.

use std::sync::Arc;
use std::time::Duration;

use axum::http::{Method, header};
use base64::prelude::*;
use reqwest::Url;
use ring::hmac;
use serde_json::json;
use time::OffsetDateTime;
use whisperq_client::JobState;

use crate::gateway::common::Gateway;
use crate::gateway::common::slots::{Claim, Slot, Slots};
use crate::gateway::store::{Job, Record};

const TIMEOUT: Duration = Duration::from_secs(15);
const FIRST_PAUSE: Duration = Duration::from_secs(5);
const LONGEST_PAUSE: Duration = Duration::from_secs(3600);
const GIVE_UP_AFTER: Duration = Duration::from_secs(86_400);
/// Callbacks on their way from one gateway: in all, and to one path of one server.
const MAX_SENDING: usize = 1024;
const MAX_FOR_PATH: usize = 32;

/// Keeps receivers that do not answer from taking the others' room.
pub struct Receivers {
    origins: Arc<Slots>,
    paths: Arc<Slots>,
}

impl Receivers {
    pub fn new() -> Self {
        Self { origins: Slots::new(MAX_SENDING), paths: Slots::new(MAX_SENDING) }
    }

    pub fn try_take(&self, url: &Url) -> Option<[Slot; 2]> {
        let origin = url.origin().ascii_serialization();
        let path = self
            .paths
            .try_take(&format!("{origin}{}", url.path()), Claim { limit: Some(MAX_FOR_PATH), shares: false });
        Some([path.ok()?, self.origins.try_take(&origin, Claim { limit: None, shares: true }).ok()?])
    }
}

/// The pause after a failure, this long after the job's end. It grows by half each time.
pub fn pause(age: Duration) -> Duration {
    (FIRST_PAUSE + age / 2).min(LONGEST_PAUSE)
}

/// `None` gives up. A result that is kept for only `max_age` cannot be delivered after that.
pub fn retry_after(age: Duration, max_age: Option<Duration>) -> Option<Duration> {
    Some(pause(age))
        .filter(|pause| age < GIVE_UP_AFTER && max_age.is_none_or(|max_age| age + *pause < max_age))
}

/// The error is for the log.
pub async fn send(gateway: &Gateway, url: Url, record: &Record, job: &Job) -> Result<(), String> {
    let key = gateway.signing_key.as_ref().ok_or("this gateway has no gateway.callback_secret")?;
    let kind = if job.state == JobState::Done { "job.done" } else { "job.failed" };
    let body = json!({"type": kind, "data": job}).to_string();
    let id = format!("msg_{}", record.nonce);
    let timestamp = OffsetDateTime::now_utc().unix_timestamp();
    let signature =
        hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), format!("{id}.{timestamp}.{body}").as_bytes());
    let sending = gateway.urls.send(Method::POST, url, |request| {
        request
            .header(header::CONTENT_TYPE, "application/json")
            .header("webhook-id", &id)
            .header("webhook-timestamp", timestamp)
            .header("webhook-signature", format!("v1,{}", BASE64_STANDARD.encode(signature)))
            .body(body.clone())
    });
    let outcome = tokio::time::timeout(TIMEOUT, sending).await.map_err(|_| "there was no answer in time")?;
    outcome.map(drop).map_err(|fault| fault.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_grow_from_five_seconds_for_a_day_or_while_the_result_is_kept() {
        for (kept_s, last_try_s) in [(None, 86_400..90_000), (Some(3600), 2400..3600)] {
            let mut age = Duration::ZERO;
            let next = || retry_after(age, kept_s.map(Duration::from_secs)).inspect(|pause| age += *pause);
            let pauses = Vec::from_iter(std::iter::from_fn(next));
            assert!(pauses[0].as_secs() == 5 && pauses.is_sorted() && pauses.len() < 50);
            assert!(last_try_s.contains(&age.as_secs()));
        }
    }
}
