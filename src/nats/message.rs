//! From NATS messages to calls, and from answers to NATS messages.

use std::time::Instant;

use async_nats::HeaderMap;
use bytes::Bytes;
use opentelemetry::KeyValue;
use tracing::info_span;

use super::Worker;
use crate::pipeline::Call;
use crate::protocol::{Answer, Encoding, Error, header_line, names, quoted};
use crate::telemetry::{METRICS, label, trace};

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

/// The bytes that headers take in a message.
pub fn size(headers: &HeaderMap) -> usize {
    let line = |name: &str, value: &str| name.len() + value.len() + ": \r\n".len();
    let lines = headers
        .iter()
        .flat_map(|(name, values)| values.iter().map(move |value| line(name.as_ref(), value.as_str())));
    "NATS/1.0\r\n\r\n".len() + lines.sum::<usize>()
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
    pub(super) fn record(&self, answer: &Answer, Call { arrived, span, .. }: &Call) {
        let mut labels = vec![
            KeyValue::new("messaging.system", "nats"),
            KeyValue::new("messaging.operation.name", "process"),
        ];
        labels.extend(answer.error().map(|error| KeyValue::new("error.type", error.code.name())));
        METRICS.duration.record(arrived.elapsed().as_secs_f64(), &labels);
        trace::note(span, "messaging.message.id", answer.id().to_owned());
        trace::note(span, "whisperq.audio_s", answer.audio_seconds());
        answer.error().into_iter().for_each(|error| trace::fail(span, error.code.name()));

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

    /// `destination` is the subject that callers sent it to, with `{id}` for a job's id.
    pub(super) fn call(&self, message: &async_nats::Message, destination: &str, arrived: Instant) -> Call {
        let headers = message.headers.as_ref();
        let span = info_span!(
            parent: None,
            "process",
            otel.name = format!("process {destination}"),
            otel.kind = "consumer",
            messaging.system = "nats",
            messaging.operation.name = "process",
            messaging.operation.type = "process",
            messaging.destination.name = message.subject.as_str(),
            messaging.destination.template = destination,
            messaging.consumer.group.name = names::QUEUE_GROUP,
            messaging.client.id = self.pipeline.worker,
            messaging.message.body.size = message.payload.len() as i64,
        );
        Call {
            body: message.payload.clone(),
            options_header: header(headers, names::OPTIONS).map(str::to_owned),
            arrived,
            job: None,
            warnings: Vec::new(),
            progress: None,
            span: trace::resume(span, |name| header(headers, name)),
        }
    }

    /// The subject that a header names. One that is not allowed is named in `warnings`.
    pub(super) fn subject_in(
        &self,
        headers: Option<&HeaderMap>,
        name: &str,
        warnings: &mut Vec<String>,
    ) -> Option<String> {
        let subject = header(headers, name)?.trim();
        if !self.may_publish_to(subject) {
            warnings
                .push(format!("{name} was ignored: {} is not under nats.reply_prefixes", quoted(subject)));
            return None;
        }
        Some(subject.to_owned())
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
            headers.insert(names::ERROR, header_line(&error.message));
            headers.insert(names::ERROR_CODE, error.code.status().to_string());
        }
        if let Err(error) =
            self.connection.client.publish_with_headers(subject.to_owned(), headers, body.into()).await
        {
            tracing::warn!(%error, "cannot publish a reply");
        }
    }
}
