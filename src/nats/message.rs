//! From NATS messages to calls, and from answers to NATS messages.

use std::time::Instant;

use async_nats::HeaderMap;
use bytes::Bytes;

use super::Worker;
use crate::pipeline::Call;
use crate::protocol::{Answer, Encoding, Error, names, quoted};
use crate::telemetry::{METRICS, label};

/// Left free in a message for the headers of a reply or a stored result.
const HEADER_ROOM: usize = 128;

/// Header names are read in any letter case.
pub fn header<'a>(headers: Option<&'a HeaderMap>, wanted: &str) -> Option<&'a str> {
    let (_, values) =
        headers?.iter().find(|(name, _)| AsRef::<str>::as_ref(name).eq_ignore_ascii_case(wanted))?;
    Some(values.last()?.as_str())
}

pub fn encoding(headers: Option<&HeaderMap>) -> Encoding {
    Encoding::from_accept(header(headers, names::ACCEPT))
}

pub fn call(message: &async_nats::Message, arrived: Instant) -> Call {
    let options_header = header(message.headers.as_ref(), names::OPTIONS).map(str::to_owned);
    Call { body: message.payload.clone(), options_header, arrived, job: None, warnings: Vec::new() }
}

/// The most bytes that the body of a message of `limit` bytes may have.
pub fn body_room(limit: usize) -> usize {
    limit.saturating_sub(HEADER_ROOM)
}

pub fn too_large(bytes: usize, room: usize) -> Error {
    Error::too_large(format!(
        "the reply has {bytes} bytes and a message holds {room}; set accept_object, or ask for less"
    ))
}

impl Worker {
    /// Counts and logs an answer, without its content.
    pub(super) fn record(&self, answer: &Answer, arrived: Instant) {
        let (id, ms) = (answer.id(), arrived.elapsed().as_millis() as u64);
        METRICS.requests.add(1, &label("outcome", answer.error().map_or("ok", |error| error.code.name())));
        METRICS.audio.add(answer.audio_seconds(), &[]);
        self.stats.record(answer, arrived.elapsed());
        match answer.error() {
            None => tracing::info!(?id, ms, audio_s = answer.audio_seconds(), "transcribed"),
            // An overloaded worker should not spend its time logging that.
            Some(error) if error.retry_after_ms.is_some() => tracing::debug!(?id, "busy"),
            // Messages may quote a caller's values, so only our own faults' are logged.
            Some(error) if error.code.status() >= 500 => {
                tracing::warn!(?id, ms, code = error.code.name(), cause = ?error.message, "failed")
            }
            Some(error) => tracing::info!(?id, ms, code = error.code.name(), "refused"),
        }
    }

    /// A caller could otherwise aim a reply at `$JS.API`, a bucket or the workers' own subjects.
    pub(super) fn may_publish_to(&self, subject: &str) -> bool {
        let nats = &self.settings.nats;
        let allowed = names::is_literal(subject)
            && !subject.starts_with(&names::internal(&nats.prefix, ""))
            && nats.reply_prefixes.iter().any(|prefix| subject.starts_with(prefix));
        if !allowed {
            METRICS.refused_subjects.add(1, &[]);
            tracing::warn!(subject = %quoted(subject), "refused to publish outside nats.reply_prefixes");
        }
        allowed
    }

    /// Where a message's answer goes, if it may be answered.
    pub(super) fn reply_subject(&self, message: &async_nats::Message) -> Option<String> {
        if message.reply.is_none() {
            tracing::warn!("dropped a message without a reply subject; send it as a request");
        }
        message.reply.as_deref().filter(|subject| self.may_publish_to(subject)).map(str::to_owned)
    }

    pub(super) async fn publish(
        &self,
        subject: &str,
        body: impl Into<Bytes>,
        error: Option<&Error>,
        encoding: Encoding,
    ) {
        let mut headers = HeaderMap::new();
        headers.insert(names::CONTENT_TYPE, encoding.content_type());
        if let Some(error) = error {
            let line: String = error
                .message
                .chars()
                .map(|letter| if letter.is_ascii_graphic() { letter } else { ' ' })
                .take(300)
                .collect();
            headers.insert(names::ERROR, line);
            headers.insert(names::ERROR_CODE, error.code.status().to_string());
        }
        if let Err(error) =
            self.connection.client.publish_with_headers(subject.to_owned(), headers, body.into()).await
        {
            tracing::warn!(%error, "cannot publish a reply");
        }
    }
}
