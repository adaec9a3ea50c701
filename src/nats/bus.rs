//! Where a worker may publish, and how.

use async_nats::{HeaderMap, Message};
use bytes::Bytes;
use whisperq_client::nats::{body_room, servers};
use whisperq_client::settings::Nats;
use whisperq_protocol::{Answer, Encoding, Error, header_line, names, quoted};

use super::Connection;
use super::headers::{encoding, header};
use crate::telemetry::METRICS;

pub struct Bus {
    pub connection: Connection,
    pub prefix: String,
    /// This worker's name.
    pub worker: String,
    /// The host and port in `nats.url`, if that names only one.
    pub server: Option<(String, u16)>,
    reply_prefixes: Vec<String>,
}

impl Bus {
    pub fn new(connection: Connection, settings: &Nats, worker: &str) -> Self {
        let (prefix, mut reply_prefixes) = (settings.prefix.clone(), settings.reply_prefixes.clone());
        reply_prefixes.extend(settings.inbox_prefix.iter().map(|inboxes| format!("{inboxes}.")));
        let server = match &servers(settings).unwrap_or_default()[..] {
            [server] => Some((server.host().to_owned(), server.port())),
            _ => None,
        };
        Self { connection, prefix, worker: worker.to_owned(), server, reply_prefixes }
    }

    /// A subject that only workers use.
    pub fn internal(&self, name: &str) -> String {
        names::internal(&self.prefix, name)
    }

    /// The most bytes that a reply may have.
    pub fn body_room(&self) -> usize {
        body_room(self.connection.client.max_payload())
    }

    /// The subject that a header names. One that is not allowed is named in `warnings`.
    pub fn subject_in(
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
    pub fn may_publish_to(&self, subject: &str) -> bool {
        let allowed = names::is_literal(subject)
            && !subject.starts_with(&self.internal(""))
            && !self.connection.is_own_inbox(subject)
            && self.reply_prefixes.iter().any(|prefix| subject.starts_with(prefix));
        if !allowed {
            METRICS.refused_subjects.add(1, &[]);
            let subject: String = subject.chars().take(200).collect();
            tracing::warn!(subject, "refused to publish outside nats.reply_prefixes");
        }
        allowed
    }

    /// Where a message's answer goes, if it may be answered.
    pub fn reply_subject(&self, message: &Message) -> Option<String> {
        if message.reply.is_none() {
            tracing::warn!("dropped a message without a reply subject; send it as a request");
        }
        message.reply.as_deref().filter(|subject| self.may_publish_to(subject)).map(str::to_owned)
    }

    pub async fn publish(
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

    /// Answers a question about an id, in the encoding that it asks for.
    pub async fn answer(&self, question: &Message, id: &str, answer: Result<serde_json::Value, Error>) {
        let Some(reply) = question.reply.as_deref().filter(|subject| self.may_publish_to(subject)) else {
            return;
        };
        let encoding = encoding(question.headers.as_ref());
        let body = match &answer {
            Ok(fields) => encoding.encode(fields),
            Err(error) => encoding.encode(&Answer::failure(id, error.clone())),
        };
        self.publish(reply, body, answer.err().as_ref(), encoding).await;
    }

    /// An empty answer means no.
    pub async fn tell_peer(&self, message: &Message, answer: &str) {
        let inboxes = self.internal("inbox.");
        if let Some(reply) = message.reply.clone().filter(|reply| reply.starts_with(&inboxes)) {
            let _ = self.connection.client.publish(reply, answer.to_owned().into()).await;
        }
    }
}
