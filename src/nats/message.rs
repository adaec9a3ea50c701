//! From NATS messages to calls, and from answers to NATS messages.

use std::time::Instant;

use async_nats::{HeaderMap, Message};
use bytes::Bytes;

use super::Worker;
use crate::pipeline::Call;
use crate::protocol::{Answer, Encoding, Error, names, quoted};
use crate::telemetry::{METRICS, label};

/// Left free in a message for the headers of a reply.
const HEADER_ROOM: usize = 128;

/// Header names are read in any letter case.
pub fn header<'a>(message: &'a Message, wanted: &str) -> Option<&'a str> {
    let mut headers = message.headers.as_ref()?.iter();
    let (_, values) = headers.find(|(name, _)| AsRef::<str>::as_ref(name).eq_ignore_ascii_case(wanted))?;
    Some(values.last()?.as_str())
}

pub fn encoding(message: &Message) -> Encoding {
    Encoding::from_accept(header(message, names::ACCEPT))
}

pub fn call(message: &Message, arrived: Instant) -> Call {
    Call {
        body: message.payload.clone(),
        options_header: header(message, names::OPTIONS).map(str::to_owned),
        arrived,
    }
}

/// Counts and logs an answer, without its content.
pub fn record(answer: &Answer, arrived: Instant) {
    let (id, ms) = (answer.id(), arrived.elapsed().as_millis() as u64);
    METRICS.requests.add(1, &label("outcome", answer.error().map_or("ok", |error| error.code.name())));
    METRICS.audio.add(answer.audio_seconds(), &[]);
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

impl Worker {
    /// A caller could otherwise aim a reply at `$JS.API`, a bucket or the workers' own subjects.
    pub(super) fn may_publish_to(&self, subject: &str) -> bool {
        let is_literal = |token: &str| {
            !matches!(token, "" | "*" | ">")
                && !token.contains(|letter: char| letter.is_whitespace() || letter.is_control())
        };
        let allowed = subject.len() <= 1024
            && subject.split('.').all(is_literal)
            && self.settings.nats.reply_prefixes.iter().any(|prefix| subject.starts_with(prefix));
        if !allowed {
            METRICS.refused_subjects.add(1, &[]);
            tracing::warn!(subject = %quoted(subject), "refused to publish outside nats.reply_prefixes");
        }
        allowed
    }

    /// An answer that does not fit a message becomes an error that does.
    pub(super) fn fit(&self, answer: Answer, encoding: Encoding) -> (Answer, Bytes) {
        let body = encoding.encode(&answer);
        let most = self.connection.client.max_payload().saturating_sub(HEADER_ROOM);
        if body.len() <= most || answer.error().is_some() {
            return (answer, body.into());
        }
        let message = format!(
            "the reply has {} bytes and a message holds {most}; ask for less, or raise the server's max_payload",
            body.len()
        );
        self.fit(Answer::failure(answer.id(), Error::too_large(message)), encoding)
    }

    pub(super) async fn publish(
        &self,
        subject: &str,
        body: Bytes,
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
            self.connection.client.publish_with_headers(subject.to_owned(), headers, body).await
        {
            tracing::warn!(%error, "cannot publish a reply");
        }
    }
}
