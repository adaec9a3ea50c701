//! A job as a worker reads it.

use std::time::{Duration, Instant};

use async_nats::datetime::{DateTime, now};
use async_nats::jetstream::message::StreamMessage;
use async_nats::{HeaderMap, Message, jetstream};
use sha2::{Digest, Sha256};

use super::records::{Mark, StoredResult};
use crate::nats::call::{Answered, Call};
use crate::nats::headers::header;
use crate::nats::{Bus, message};
use crate::telemetry::{METRICS, trace};
use whisperq_client::nats::body_room;
use whisperq_protocol::{Answer, Encoding, Error, names};

pub struct Job {
    pub mark: Mark,
    pub id: String,
    /// The job's key in the buckets.
    pub key: String,
    pub call: Call,
    pub headers: Option<HeaderMap>,
    pub reply_to: Option<String>,
    /// The most bytes that its entry in the results bucket may have.
    pub result_room: usize,
}

impl Job {
    pub fn delivered(message: &jetstream::Message, bus: &Bus, result_limit: usize) -> Option<Self> {
        let info = message.info().ok()?;
        let job = Self::read(message, info.stream_sequence, info.published, bus, result_limit);
        METRICS.redeliveries.add((info.delivered > 1).into(), &[]);
        trace::note(&job.call.span, "whisperq.delivery", info.delivered);
        Some(job)
    }

    /// A job that was read from the stream without being delivered.
    pub fn queued(stored: StreamMessage, bus: &Bus, result_limit: usize) -> Self {
        let message = Message {
            subject: stored.subject,
            reply: None,
            length: stored.payload.len(),
            payload: stored.payload,
            headers: Some(stored.headers),
            status: None,
            description: None,
        };
        Self::read(&message, stored.sequence, stored.time, bus, result_limit)
    }

    fn read(message: &Message, seq: u64, time: DateTime, bus: &Bus, result_limit: usize) -> Self {
        let age = Duration::try_from(now() - time).unwrap_or_default();
        let id = message.subject.strip_prefix(&names::jobs(&bus.prefix)).unwrap_or(&message.subject);
        let arrived = Instant::now().checked_sub(age).unwrap_or_else(Instant::now);
        let mut call = message::call(bus, message, Some(id), arrived);
        trace::note(&call.span, "whisperq.stream_wait_s", age.as_secs_f64());
        Self {
            mark: Mark::new(seq, time),
            id: id.to_owned(),
            key: names::job_key(id),
            reply_to: bus.subject_in(message.headers.as_ref(), names::REPLY_TO, &mut call.warnings),
            call,
            headers: message.headers.clone(),
            result_room: body_room(result_limit).min(bus.body_room()),
        }
    }

    pub fn version(&self) -> &str {
        header(self.headers.as_ref(), names::VERSION).unwrap_or("1")
    }

    pub fn fingerprint(&self) -> String {
        let options = self.call.options_header.as_deref().unwrap_or_default();
        let hash = Sha256::new().chain_update(options).chain_update("\n").chain_update(&self.call.body);
        format!("{:x}", hash.finalize())
    }

    /// The result to store, and the answer that is in it.
    pub fn result(&self, answered: Answered) -> (StoredResult, Answer) {
        let Answered { answer, accept_object, objects, .. } = answered;
        let request_sha256 = errors(&answer).is_empty().then(|| self.fingerprint());
        let result =
            StoredResult { request_sha256, audio_objects: objects, ..StoredResult::new(self.mark, &answer) };
        let size = Encoding::MessagePack.encode(&result).len();
        if size > self.result_room && !accept_object && answer.error().is_none() {
            return self.result(Answered::failure(&self.id, message::too_large(size, self.result_room)));
        }
        (result, answer)
    }
}

/// The error of an answer, or those of its items.
pub fn errors(answer: &Answer) -> Vec<&Error> {
    match answer {
        Answer::Results(list) => list.results.iter().flat_map(errors).collect(),
        answer => answer.error().into_iter().collect(),
    }
}
