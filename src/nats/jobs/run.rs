//! One job, from delivery to stored result.

use std::time::{Duration, Instant};

use anyhow::Result;
use async_nats::jetstream::Message;
use serde::Serialize;
use sha2::{Digest, Sha256};

use super::ledger::{Attempts, Mark, StoredResult, VERSION};
use super::{Jobs, RETRY_DELAY};
use crate::nats::{Bus, Interrupted, message};
use crate::pipeline::{Answered, Call};
use crate::telemetry::trace;
use whisperq_client::nats::body_room;
use whisperq_protocol::{Answer, Encoding, Error, ErrorCode, Pointer, names, quoted};

/// When the worker stops, jobs have this long. Unlike requests, they lose nothing by moving.
const LAST_CALL: Duration = Duration::from_secs(3);

pub struct Job {
    pub message: Message,
    pub mark: Mark,
    pub redelivered: bool,
    id: String,
    key: String,
    call: Call,
    reply_to: Option<String>,
    result_room: usize,
}

/// How a turn at a job ends.
enum Turn {
    Result(Box<StoredResult>),
    /// Give the job back, to be delivered after this long.
    Later(Duration),
}

impl Job {
    pub fn read(message: Message, bus: &Bus, result_limit: usize) -> Option<Self> {
        let info = message.info().ok()?;
        let (mark, redelivered) = (Mark::new(info.stream_sequence, info.published), info.delivered > 1);
        let age = Duration::try_from(async_nats::datetime::now() - info.published).unwrap_or_default();
        let (subject, subjects) = (message.subject.as_str(), names::jobs(&bus.prefix));
        let id = subject.strip_prefix(&subjects).unwrap_or(subject).to_owned();
        let arrived = Instant::now().checked_sub(age).unwrap_or_else(Instant::now);
        let mut call = message::call(&bus.worker, &message, &(subjects + "{id}"), arrived);
        trace::note(&call.span, "whisperq.delivery", info.delivered);
        trace::note(&call.span, "whisperq.stream_wait_s", age.as_secs_f64());
        call.job = Some(id.clone());
        let reply_to = bus.subject_in(message.headers.as_ref(), names::REPLY_TO, &mut call.warnings);
        let result_room = body_room(result_limit).min(bus.body_room());
        Some(Self { key: names::job_key(&id), message, mark, redelivered, id, call, reply_to, result_room })
    }

    fn fingerprint(&self) -> String {
        let options = self.call.options_header.as_deref().unwrap_or_default();
        format!(
            "{:x}",
            Sha256::new().chain_update(options).chain_update("\n").chain_update(&self.call.body).finalize()
        )
    }
}

impl Jobs {
    /// `Ok` once a result is stored; otherwise the delay with which to give the job back.
    pub(super) async fn see_through(&self, job: &Job) -> Result<(), Duration> {
        let give_back = |error: anyhow::Error| {
            tracing::warn!(id = ?job.id, cause = format!("{error:#}"), "cannot begin a job");
            RETRY_DELAY
        };
        let stored = match self.ledger.results.get::<StoredResult>(&job.key).await.map_err(give_back)? {
            (Some(earlier), _) if earlier.mark.settles(job.mark) => earlier,
            (earlier, revision) => match self.take_turn(job, earlier).await.map_err(give_back)? {
                Turn::Result(result) => self.store(job, &result, revision).await.ok_or(RETRY_DELAY)?,
                Turn::Later(delay) => return Err(delay),
            },
        };
        if stored.mark == job.mark {
            self.executor.objects.delete_used(&stored.audio_objects).await;
            self.notify(job, stored).await;
        }
        Ok(())
    }

    async fn take_turn(&self, job: &Job, earlier: Option<StoredResult>) -> Result<Turn> {
        if let Some(earlier) = earlier
            && let Some(result) = self.reuse(job, earlier).await?
        {
            return Ok(Turn::Result(result.into()));
        }
        if let Some(version) = message::header(job.message.headers.as_ref(), names::VERSION)
            .filter(|version| version.trim() != "1")
        {
            let message =
                format!("{} is {}, and this worker reads version 1", names::VERSION, quoted(version));
            return Ok(self.conclude(job, Answered::failure(&job.id, Error::bad_request(message))));
        }
        let (attempts, revision) = self.ledger.attempts.get::<Attempts>(&job.key).await?;
        let failed =
            attempts.filter(|attempts| attempts.mark == job.mark).map_or(0, |attempts| attempts.count);
        if failed >= self.settings.max_attempts {
            let mut error = Error::internal(format!(
                "the job was given up after {failed} runs in which its worker crashed or went silent"
            ));
            error.retryable = false;
            return Ok(self.conclude(job, Answered::failure(&job.id, error)));
        }
        self.attempt(job, failed, revision).await
    }

    /// The earlier result, if it was a success for the same request and the same audio.
    async fn reuse(&self, job: &Job, mut earlier: StoredResult) -> Result<Option<StoredResult>> {
        if earlier.request_sha256 != Some(job.fingerprint()) {
            return Ok(None);
        }
        for object in &earlier.audio_objects {
            if self
                .executor
                .objects
                .pool
                .audio_digest(&object.name)
                .await?
                .is_some_and(|digest| digest != object.digest)
            {
                return Ok(None);
            }
        }
        if let Some(object) = earlier.answer.get("object").and_then(|name| name.as_str()) {
            // It is stored anew, to last as long as the pointer to it.
            let whole = self
                .executor
                .objects
                .pool
                .get_reply(object)
                .await
                .ok()
                .and_then(|body| rmp_serde::from_slice(&body).ok());
            let Some(whole) = whole else { return Ok(None) };
            earlier = whole;
        }
        Ok(Some(StoredResult { mark: job.mark, ..earlier }))
    }

    /// The attempt is on record before it begins, because a crash leaves no time to write it.
    async fn attempt(&self, job: &Job, failed: usize, revision: u64) -> Result<Turn> {
        // Alone, a job that crashes its worker again takes no other with it.
        let company = async {
            if failed == 0 {
                (Some(self.company.read().await), None)
            } else {
                (None, Some(self.company.write().await))
            }
        };
        let Some(_company) = self.shutdown.stop.run_until_cancelled(company).await else {
            return Ok(Turn::Later(RETRY_DELAY));
        };
        let admission = match self.executor.pipeline.admit(&job.call) {
            Ok(admission) => admission,
            Err(busy) => return Ok(later(&busy)),
        };
        let record =
            |count: usize| Attempts { v: VERSION, mark: job.mark, count, worker: self.bus.worker.clone() };
        let revision = self.ledger.attempts.put(&job.key, &record(failed + 1), revision).await?;
        self.held().insert(job.mark.seq, true);
        let last_call = async {
            self.shutdown.stop.cancelled().await;
            tokio::time::sleep(LAST_CALL).await;
        };
        let outcome = tokio::select! {
            outcome = self.executor.answer(admission, &job.call, job.message.headers.as_ref()) => outcome,
            () = last_call => Err(self.executor.interruption()),
        };
        let blameless = match outcome {
            Err(Interrupted::Crashed) => return Ok(Turn::Later(RETRY_DELAY)),
            Err(Interrupted::Stopping) => Turn::Later(RETRY_DELAY),
            Ok(answered) => match answered.answer.error().filter(|error| error.code == ErrorCode::Busy) {
                Some(busy) => later(busy),
                None if has_error(&answered.answer, |error| error.code == ErrorCode::Internal)
                    && failed + 1 < self.settings.max_attempts =>
                {
                    return Ok(Turn::Later(RETRY_DELAY * (failed as u32 + 1)));
                }
                None => return Ok(self.conclude(job, answered)),
            },
        };
        self.ledger.attempts.put(&job.key, &record(failed), revision).await?;
        Ok(blameless)
    }

    fn conclude(&self, job: &Job, Answered { answer, accept_object, objects, .. }: Answered) -> Turn {
        let request_sha256 = (!has_error(&answer, |_| true)).then(|| job.fingerprint());
        let result = StoredResult {
            v: VERSION,
            mark: job.mark,
            request_sha256,
            audio_objects: objects,
            answer: fields(&answer),
        };
        let size = Encoding::MessagePack.encode(&result).len();
        if size > job.result_room && !accept_object && answer.error().is_none() {
            return self.conclude(job, Answered::failure(&job.id, message::too_large(size, job.result_room)));
        }
        self.executor.record(&answer, &job.call);
        Turn::Result(result.into())
    }

    /// Returns what is in the bucket afterwards: the first result stored for a job stands. The work is
    /// done, so it is worth holding on to while the server is away or full, until the worker stops.
    async fn store(&self, job: &Job, result: &StoredResult, revision: u64) -> Option<StoredResult> {
        let _span = tracing::info_span!(parent: &job.call.span, "store");
        if let Ok(stored) = self.replace(job, result, revision).await {
            return Some(stored);
        }
        loop {
            let stored = match self.ledger.results.get::<StoredResult>(&job.key).await {
                Ok((Some(present), _)) if present.mark.settles(job.mark) => Ok(present),
                Ok((_, revision)) => self.replace(job, result, revision).await,
                Err(error) => Err(error),
            };
            match stored {
                Ok(stored) => return Some(stored),
                Err(error) => {
                    tracing::warn!(id = ?job.id, cause = format!("{error:#}"), "cannot store a result; trying again")
                }
            }
            self.shutdown.stop.run_until_cancelled(tokio::time::sleep(RETRY_DELAY)).await?;
        }
    }

    async fn replace(&self, job: &Job, result: &StoredResult, revision: u64) -> Result<StoredResult> {
        let mut entry = result.clone();
        let body = Encoding::MessagePack.encode(result);
        if body.len() > job.result_room {
            entry.answer = fields(&Pointer {
                id: job.id.clone(),
                object: self.executor.objects.pool.put_reply(&body).await?,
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

    async fn notify(&self, job: &Job, mut result: StoredResult) {
        let Some(subject) = &job.reply_to else { return };
        let encoding = message::encoding(job.message.headers.as_ref());
        let mut body = encoding.encode(&result);
        // As JSON, a result that fits the bucket may not fit a message.
        if body.len() > self.bus.body_room() {
            let Ok(object) = self.executor.objects.pool.put_reply(&body).await else { return };
            result.answer = fields(&Pointer { id: job.id.clone(), object });
            body = encoding.encode(&result);
        }
        let error = result.answer.remove("error").and_then(|error| serde_json::from_value(error).ok());
        self.bus.publish(subject, body, error.as_ref(), encoding).await;
    }
}

fn later(busy: &Error) -> Turn {
    Turn::Later(
        Duration::from_millis(busy.retry_after_ms.unwrap_or(0)).clamp(RETRY_DELAY / 10, 5 * RETRY_DELAY),
    )
}

/// In the answer or in one of its items.
fn has_error(answer: &Answer, matches: fn(&Error) -> bool) -> bool {
    match answer {
        Answer::Results(list) => list.results.iter().any(|item| has_error(item, matches)),
        answer => answer.error().is_some_and(matches),
    }
}

fn fields(answer: &impl Serialize) -> serde_json::Map<String, serde_json::Value> {
    match serde_json::to_value(answer) {
        Ok(serde_json::Value::Object(fields)) => fields,
        _ => unreachable!("answers are maps with string keys"),
    }
}
