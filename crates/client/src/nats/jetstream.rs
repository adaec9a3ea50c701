//! JetStream in the pool's domain, and reads that do not miss what has been acknowledged.
//!
//! Only a stream's leader is sure to have that, so reads go to it. But it answers in base64, and an answer of over
//! `max_payload` breaks a leaf node's link. So in a domain, a message that may be large comes by Direct Get from
//! any replica, and the leader says whether there is one. A list of a stream's subjects has no page size and would
//! break that link too, so streams are walked by sequence.

use std::ops::RangeInclusive;
use std::time::Duration;

use anyhow::{Result, bail};
use async_nats::jetstream::context::AccountErrorKind;
use async_nats::jetstream::message::StreamMessage;
use async_nats::jetstream::stream::{
    DirectGetError, DirectGetErrorKind, LastRawMessageErrorKind, RawMessageError, State, Stream,
};
use async_nats::jetstream::{self, Context, ErrorCode};
use async_nats::{Client, StatusCode};
use futures_util::TryStreamExt;
use futures_util::stream::{select_all, try_unfold};

use crate::settings::Nats;

/// The most that Direct Get adds to a message.
const DIRECT_HEADERS: usize = 640;
/// A replica that is behind is asked this often, and this many times.
pub const CATCH_UP_INTERVAL: Duration = Duration::from_millis(50);
pub const CATCH_UP_TRIES: usize = 100;
/// A walk reads this many parts of its range side by side.
const WALKERS: u64 = 16;

/// Whether a message's base64 form is sure to fit `max_payload`.
#[derive(Clone, Copy, PartialEq)]
pub enum Size {
    Small,
    Any,
}

#[derive(Clone)]
pub struct JetStream {
    client: Client,
    pub context: Context,
    domain: Option<String>,
}

impl JetStream {
    pub fn new(client: Client, settings: &Nats) -> Self {
        let context = match &settings.jetstream_domain {
            Some(domain) => jetstream::with_domain(client.clone(), domain),
            None => jetstream::new(client.clone()),
        };
        Self { client, context, domain: settings.jetstream_domain.clone() }
    }

    pub fn is_up(&self) -> bool {
        super::is_up(&self.client)
    }

    pub fn has_domain(&self) -> bool {
        self.domain.is_some()
    }

    /// The largest message that can be stored and read again.
    pub fn max_message(&self) -> usize {
        self.client.max_payload().saturating_sub(if self.has_domain() { DIRECT_HEADERS } else { 0 })
    }

    /// Where to publish what is stored under a bucket's `subject`. `$KV` does not cross a leaf link.
    pub fn key_value_subject(&self, subject: &str) -> String {
        self.domain
            .as_ref()
            .map_or_else(|| subject.to_owned(), |domain| format!("$JS.{domain}.API.{subject}"))
    }

    /// True only if JetStream is certainly not there; a cluster without a leader may yet have it.
    pub async fn is_absent(&self) -> bool {
        self.context.query_account().await.is_err_and(|error| match error.kind() {
            AccountErrorKind::JetStreamUnavailable => true,
            AccountErrorKind::JetStream(error) => {
                [ErrorCode::JETSTREAM_NOT_ENABLED, ErrorCode::JETSTREAM_NOT_ENABLED_FOR_ACCOUNT]
                    .contains(&error.error_code())
            }
            _ => false,
        })
    }

    /// Returns a handle without a round trip.
    pub async fn stream(&self, name: &str) -> Result<Stream<()>> {
        Ok(self.context.get_stream_no_info(name).await?)
    }

    pub async fn state(&self, stream: &str) -> Result<State> {
        Ok(self.stream(stream).await?.get_info().await?.state)
    }

    /// Counts the messages of a subject. With a wildcard, the answer lists each subject that matches.
    pub async fn count(&self, stream: &str, subject: &str) -> Result<usize> {
        let subjects = self.stream(stream).await?.info_with_subjects(subject).await?;
        Ok(subjects.try_fold(0, async |sum, (_, count)| Ok(sum + count)).await?)
    }

    /// The messages that match `filter` and have these sequences, in no order.
    pub fn walk<'a>(
        &'a self,
        stream: &'a str,
        filter: &'a str,
        sequences: RangeInclusive<u64>,
        size: Size,
    ) -> impl futures_util::Stream<Item = Result<StreamMessage>> + Unpin + 'a {
        let first = (*sequences.start()).max(1);
        let end = *sequences.end() + 1;
        let length = end.saturating_sub(first).div_ceil(WALKERS).max(WALKERS);
        let part = move |start: u64| {
            let end = end.min(start + length);
            Box::pin(try_unfold(start, move |from| async move {
                let next = if from < end { self.next(stream, filter, from, size).await? } else { None };
                let Some(message) = next.filter(|message| message.sequence < end) else { return Ok(None) };
                let after = message.sequence + 1;
                Ok(Some((message, after)))
            }))
        };
        select_all((first..end).step_by(length as usize).map(part))
    }

    /// The last message of a subject.
    pub async fn last(&self, stream: &str, subject: &str, size: Size) -> Result<Option<StreamMessage>> {
        let handle = self.stream(stream).await?;
        let ask_leader = || handle.get_last_raw_message_by_subject(subject);
        if !self.has_domain() || size == Size::Small {
            return from_leader(ask_leader().await);
        }
        for _ in 0..CATCH_UP_TRIES {
            if self.count(stream, subject).await? == 0 {
                return Ok(None);
            }
            match handle.direct_get_last_for_subject(subject).await {
                Err(error) if error.kind() == DirectGetErrorKind::NotFound => {
                    tokio::time::sleep(CATCH_UP_INTERVAL).await
                }
                Err(error) if lacks_direct_get(&error) => return from_leader(ask_leader().await),
                found => return Ok(Some(found?)),
            }
        }
        bail!("a replica of {stream} is far behind")
    }

    /// The first message of a subject from a sequence on. In a domain, a replica that is behind may find none.
    pub async fn next(
        &self,
        stream: &str,
        subject: &str,
        from: u64,
        size: Size,
    ) -> Result<Option<StreamMessage>> {
        let stream = self.stream(stream).await?;
        if self.has_domain() && size == Size::Any {
            match stream.direct_get_next_for_subject(subject, Some(from)).await {
                Err(error) if error.kind() == DirectGetErrorKind::NotFound => return Ok(None),
                Err(error) if lacks_direct_get(&error) => {}
                found => return Ok(Some(found?)),
            }
        }
        from_leader(stream.get_first_raw_message_by_subject(subject, from).await)
    }
}

fn from_leader(answer: Result<StreamMessage, RawMessageError>) -> Result<Option<StreamMessage>> {
    match answer {
        Err(error) if error.kind() == LastRawMessageErrorKind::NoMessageFound => Ok(None),
        answer => Ok(Some(answer?)),
    }
}

fn lacks_direct_get(error: &DirectGetError) -> bool {
    matches!(error.kind(), DirectGetErrorKind::ErrorResponse(StatusCode::NO_RESPONDERS, _))
}

/// The server's own reason, if it refused a message. After any other failure the message may have been stored.
pub fn refusal(error: &(dyn std::error::Error + 'static)) -> Option<ErrorCode> {
    Some(error.source()?.downcast_ref::<jetstream::Error>()?.error_code())
}

/// Microseconds since 1970.
pub fn microseconds(time: async_nats::datetime::DateTime) -> u64 {
    (time.unix_timestamp_nanos() / 1000) as u64
}
