//! A key-value bucket of MessagePack values, in which every write names the revision that it replaces.

use std::ops::RangeInclusive;

use anyhow::Result;
use async_nats::HeaderMap;
use async_nats::jetstream::ErrorCode;
use async_nats::jetstream::message::PublishMessage;
use futures_util::TryStreamExt;
use serde::Serialize;
use serde::de::DeserializeOwned;
use whisperq_client::nats::jetstream::{JetStream, Size, refusal};
use whisperq_protocol::Encoding;

/// A cluster gives the second while another write to the key is on its way.
const CONFLICTS: [ErrorCode; 2] =
    [ErrorCode::STREAM_WRONG_LAST_SEQUENCE, ErrorCode::STREAM_WRONG_LAST_SEQUENCE_CONSTANT];

pub struct Bucket {
    jetstream: JetStream,
    name: String,
    value_size: Size,
}

impl Bucket {
    pub fn new(jetstream: &JetStream, name: String, value_size: Size) -> Self {
        Self { jetstream: jetstream.clone(), name, value_size }
    }

    fn stream(&self) -> String {
        format!("KV_{}", self.name)
    }

    fn subject(&self, key: &str) -> String {
        format!("$KV.{}.{key}", self.name)
    }

    /// The value, unless it is deleted or is not ours, and the revision to give `put`.
    pub async fn get<T: DeserializeOwned>(&self, key: &str) -> Result<(Option<T>, u64)> {
        let last = self.jetstream.last(&self.stream(), &self.subject(key), self.value_size).await?;
        Ok(last.map_or((None, 0), |message| (rmp_serde::from_slice(&message.payload).ok(), message.sequence)))
    }

    /// Returns the new revision.
    pub async fn put(&self, key: &str, value: &impl Serialize, revision: u64) -> Result<u64> {
        let message = PublishMessage::build().payload(Encoding::MessagePack.encode(value).into());
        self.publish(key, message.expected_last_subject_sequence(revision)).await
    }

    pub async fn has(&self, key: &str) -> Result<bool> {
        Ok(self.jetstream.count(&self.stream(), &self.subject(key)).await? > 0)
    }

    /// The revisions that the bucket's values lie between.
    pub async fn revisions(&self) -> Result<RangeInclusive<u64>> {
        let state = self.jetstream.state(&self.stream()).await?;
        Ok(state.first_sequence..=state.last_sequence)
    }

    /// Gives `visit` each key that matches `filter`, with one of these revisions and its value as `get` would, in no order.
    pub async fn walk<T: DeserializeOwned>(
        &self,
        filter: &str,
        revisions: RangeInclusive<u64>,
        mut visit: impl FnMut(&str, u64, Option<T>),
    ) -> Result<()> {
        let stream = self.stream();
        let filter = self.subject(filter);
        let mut messages = self.jetstream.walk(&stream, &filter, revisions, self.value_size);
        while let Some(message) = messages.try_next().await? {
            if let Some(key) = message.subject.strip_prefix(&self.subject("")) {
                visit(key, message.sequence, rmp_serde::from_slice(&message.payload).ok());
            }
        }
        Ok(())
    }

    /// The first key that matches `filter` from a revision on, with its revision and value.
    pub async fn next<T: DeserializeOwned>(
        &self,
        filter: &str,
        from: u64,
    ) -> Result<Option<(String, u64, Option<T>)>> {
        let message =
            self.jetstream.next(&self.stream(), &self.subject(filter), from, self.value_size).await?;
        Ok(message.map(|message| {
            let key = message.subject.strip_prefix(&self.subject("")).unwrap_or_default();
            (key.to_owned(), message.sequence, rmp_serde::from_slice(&message.payload).ok())
        }))
    }

    /// As `put`. `None` if the key has another revision by now.
    pub async fn try_put(&self, key: &str, value: &impl Serialize, revision: u64) -> Result<Option<u64>> {
        match self.put(key, value, revision).await {
            Err(error) if refusal(&*error).is_some_and(|code| CONFLICTS.contains(&code)) => Ok(None),
            outcome => outcome.map(Some),
        }
    }

    /// Leaves nothing of the key, unless it has been written again since that revision.
    pub async fn purge(&self, key: &str, revision: u64) -> Result<()> {
        let stream = self.jetstream.stream(&self.stream()).await?;
        stream.purge().filter(self.subject(key)).sequence(revision + 1).await?;
        Ok(())
    }

    /// Replaces all keys with an empty value under `key`.
    pub async fn clear(&self, key: &str) -> Result<()> {
        let mut headers = HeaderMap::new();
        headers.insert(async_nats::header::NATS_ROLLUP, "all");
        self.publish(key, PublishMessage::build().headers(headers)).await.map(drop)
    }

    async fn publish(&self, key: &str, message: PublishMessage) -> Result<u64> {
        let subject = self.jetstream.key_value_subject(&self.subject(key));
        Ok(self.jetstream.context.send_publish(subject, message).await?.await?.sequence)
    }
}
