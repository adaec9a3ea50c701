//! Where a worker may publish, and how.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use async_nats::{HeaderMap, Message, RequestError, Subscriber};
use bytes::Bytes;
use futures_util::StreamExt;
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
        let mut reply_prefixes = settings.reply_prefixes.clone();
        reply_prefixes.extend(settings.inbox_prefix.iter().map(|inboxes| format!("{inboxes}.")));
        let server = match &servers(settings).unwrap_or_default()[..] {
            [server] => Some((server.host().to_owned(), server.port())),
            _ => None,
        };
        Self {
            connection,
            prefix: settings.prefix.clone(),
            worker: worker.to_owned(),
            server,
            reply_prefixes,
        }
    }

    /// A subject that only workers use.
    pub fn internal(&self, name: &str) -> String {
        names::internal(&self.prefix, name)
    }

    /// The most bytes that a reply may have.
    pub fn body_room(&self) -> usize {
        body_room(self.connection.client.max_payload())
    }

    /// The subject that a header names. A subject that is not allowed is reported in `warnings`.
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

    /// Asks one worker, on the internal subject `name`.
    pub async fn ask_peer(
        &self,
        name: &str,
        body: impl Into<Bytes>,
        timeout: Duration,
    ) -> Result<Bytes, RequestError> {
        let question = self.connection.peer_request(body.into(), timeout);
        Ok(self.connection.client.send_request(self.internal(name), question).await?.payload)
    }

    /// Asks every worker, this one included, and returns their answers.
    pub async fn ask_all_peers(&self, name: &str, body: &str) -> Result<Subscriber> {
        let inbox = self.connection.peer_inbox();
        let answers = self.connection.client.subscribe(inbox.clone()).await?;
        self.connection.client.publish_with_reply(self.internal(name), inbox, body.to_owned().into()).await?;
        Ok(answers)
    }

    /// Answers peers for as long as the worker lives, also while it drains. `None` sends no answer.
    pub async fn serve_peers(
        self: &Arc<Self>,
        name: &str,
        answer: impl Fn(&Message) -> Option<String> + Send + 'static,
    ) -> Result<()> {
        let mut questions = self.connection.client.subscribe(self.internal(name)).await?;
        let bus = self.clone();
        tokio::spawn(async move {
            while let Some(question) = questions.next().await {
                let Some(answer) = answer(&question) else { continue };
                bus.tell_peer(&question, &answer).await;
            }
        });
        Ok(())
    }

    /// An empty answer means no.
    pub async fn tell_peer(&self, message: &Message, answer: &str) {
        let inboxes = self.internal("inbox.");
        if let Some(reply) = message.reply.clone().filter(|reply| reply.starts_with(&inboxes)) {
            let _ = self.connection.client.publish(reply, answer.to_owned().into()).await;
        }
    }
}
