//! Writes a job's result to the bucket, and announces it.

use anyhow::Result;
use serde::Serialize;

use super::job::Job;
use super::ledger::{StoredResult, VERSION};
use super::{Jobs, RETRY_DELAY};
use crate::nats::headers::encoding;
use crate::nats::message;
use crate::pipeline::Answered;
use whisperq_protocol::{Answer, Encoding, Error, Pointer};

impl Job {
    /// Also gives the answer that is in it.
    pub fn result(
        &self,
        Answered { answer, accept_object, objects, .. }: Answered,
    ) -> (StoredResult, Answer) {
        let request_sha256 = errors(&answer).is_empty().then(|| self.fingerprint());
        let result = StoredResult {
            v: VERSION,
            mark: self.mark,
            request_sha256,
            audio_objects: objects,
            answer: fields(&answer),
        };
        let size = Encoding::MessagePack.encode(&result).len();
        if size > self.result_room && !accept_object && answer.error().is_none() {
            return self.result(Answered::failure(&self.id, message::too_large(size, self.result_room)));
        }
        (result, answer)
    }
}

impl Jobs {
    /// Returns what is in the bucket afterwards: the first result stored for a job stands. The work is
    /// done, so it is worth holding on to while the server is away or full, until the worker stops.
    pub(super) async fn store(
        &self,
        job: &Job,
        result: &StoredResult,
        revision: u64,
    ) -> Option<StoredResult> {
        let _span = tracing::info_span!(parent: &job.call.span, "store");
        if let Ok(stored) = self.replace(job, result, revision).await {
            return Some(stored);
        }
        loop {
            let stored = match self.ledger.results.get::<StoredResult>(&job.key).await {
                Ok((present, revision)) => self.replace_unless_settled(job, result, present, revision).await,
                Err(error) => Err(error),
            };
            match stored {
                Ok(stored) => return Some(stored),
                Err(error) => {
                    tracing::warn!(
                        id = job.id,
                        cause = format!("{error:#}"),
                        "cannot store a result; trying again"
                    )
                }
            }
            self.shutdown.stop.run_until_cancelled(tokio::time::sleep(RETRY_DELAY)).await?;
        }
    }

    async fn replace_unless_settled(
        &self,
        job: &Job,
        result: &StoredResult,
        present: Option<StoredResult>,
        revision: u64,
    ) -> Result<StoredResult> {
        match present {
            Some(present) if self.is_settled_by(job, &present).await? => Ok(present),
            _ => self.replace(job, result, revision).await,
        }
    }

    /// A later job of the same id has a lower sequence if the stream has been made anew meanwhile.
    pub(super) async fn is_settled_by(&self, job: &Job, result: &StoredResult) -> Result<bool> {
        let is_later = result.mark.queued_at_us > job.mark.queued_at_us;
        Ok(result.mark.settles(job.mark) || (is_later && !self.ledger.is_current(job.mark).await?))
    }

    pub(super) async fn replace(
        &self,
        job: &Job,
        result: &StoredResult,
        revision: u64,
    ) -> Result<StoredResult> {
        let mut entry = result.clone();
        let body = Encoding::MessagePack.encode(result);
        if body.len() > job.result_room {
            entry.answer = fields(&Pointer {
                id: job.id.clone(),
                object: self.executor.objects.put_reply(&body).await?,
            });
            // The status of a job is read from the entry alone.
            entry.answer.extend(result.answer.get("error").map(|error| ("error".to_owned(), error.clone())));
            if Encoding::MessagePack.encode(&entry).len() > job.result_room {
                (entry.request_sha256, entry.audio_objects) = (None, Vec::new());
            }
        }
        self.ledger.results.put(&job.key, &entry, revision).await?;
        Ok(entry)
    }

    pub(super) async fn notify(&self, job: &Job, mut result: StoredResult) {
        let Some(subject) = &job.reply_to else { return };
        let encoding = encoding(job.headers.as_ref());
        let mut body = encoding.encode(&result);
        // As JSON, a result that fits the bucket may not fit a message.
        if body.len() > self.bus.body_room() {
            let Ok(object) = self.executor.objects.put_reply(&body).await else { return };
            result.answer = fields(&Pointer { id: job.id.clone(), object });
            body = encoding.encode(&result);
        }
        let error = result.answer.remove("error").and_then(|error| serde_json::from_value(error).ok());
        self.bus.publish(subject, body, error.as_ref(), encoding).await;
    }
}

/// Of the answer, or of its items.
pub fn errors(answer: &Answer) -> Vec<&Error> {
    match answer {
        Answer::Results(list) => list.results.iter().flat_map(errors).collect(),
        answer => answer.error().into_iter().collect(),
    }
}

pub fn fields(answer: &impl Serialize) -> serde_json::Map<String, serde_json::Value> {
    match serde_json::to_value(answer) {
        Ok(serde_json::Value::Object(fields)) => fields,
        _ => unreachable!("answers are maps with string keys"),
    }
}
