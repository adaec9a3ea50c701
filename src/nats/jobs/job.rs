//! A job as a worker reads it.

use std::time::{Duration, Instant};

use async_nats::jetstream::message::StreamMessage;
use async_nats::{HeaderMap, Message, jetstream};
use sha2::{Digest, Sha256};

use super::ledger::Mark;
use crate::nats::{Bus, message};
use crate::pipeline::Call;
use crate::telemetry::{METRICS, trace};
use whisperq_client::nats::body_room;
use whisperq_protocol::names;

pub struct Job {
    pub mark: Mark,
    pub id: String,
    /// In the buckets.
    pub key: String,
    pub call: Call,
    pub headers: Option<HeaderMap>,
    pub reply_to: Option<String>,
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

    /// One that is only looked at, whose result will be small.
    pub fn queued(
        StreamMessage { subject, sequence, headers, payload, time }: StreamMessage,
        bus: &Bus,
    ) -> Self {
        let (headers, length) = (Some(headers), payload.len());
        let message =
            Message { subject, reply: None, payload, headers, status: None, description: None, length };
        Self::read(&message, sequence, time, bus, usize::MAX)
    }

    fn read(
        message: &Message,
        seq: u64,
        time: async_nats::datetime::DateTime,
        bus: &Bus,
        result_limit: usize,
    ) -> Self {
        let age = Duration::try_from(async_nats::datetime::now() - time).unwrap_or_default();
        let id =
            message.subject.strip_prefix(&names::jobs(&bus.prefix)).unwrap_or(&message.subject).to_owned();
        let arrived = Instant::now().checked_sub(age).unwrap_or_else(Instant::now);
        let (mut call, headers) = (message::call(bus, message, Some(&id), arrived), message.headers.clone());
        trace::note(&call.span, "whisperq.stream_wait_s", age.as_secs_f64());
        let reply_to = bus.subject_in(headers.as_ref(), names::REPLY_TO, &mut call.warnings);
        let result_room = body_room(result_limit).min(bus.body_room());
        Self {
            mark: Mark::new(seq, time),
            key: names::job_key(&id),
            id,
            call,
            headers,
            reply_to,
            result_room,
        }
    }

    pub fn fingerprint(&self) -> String {
        let options = self.call.options_header.as_deref().unwrap_or_default();
        format!(
            "{:x}",
            Sha256::new().chain_update(options).chain_update("\n").chain_update(&self.call.body).finalize()
        )
    }
}
