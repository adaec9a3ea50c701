//! From NATS messages to calls.

use std::time::Instant;

use bytes::Bytes;
use tracing::info_span;
use whisperq_core::schedule::Class;
use whisperq_protocol::peek::peek;
use whisperq_protocol::request::{Envelope, Object};
use whisperq_protocol::{Error, Options, names};

use super::Bus;
use super::headers::{header, is_set};
use crate::nats::call::Call;
use crate::telemetry::trace;

pub fn too_large(bytes: usize, room: usize) -> Error {
    Error::too_large(format!(
        "the reply has {bytes} bytes and a message holds {room}; set accept_object, or ask for less"
    ))
}

/// `job` is the id of a durable job.
pub fn call(bus: &Bus, message: &async_nats::Message, job: Option<&str>, arrived: Instant) -> Call {
    let headers = message.headers.as_ref();
    let class = if job.is_some() { Class::Job } else { Class::Request };
    let (destination, group) = destination(&bus.prefix, class);
    let server = bus.server.as_ref();
    let span = info_span!(
        parent: None,
        "process",
        otel.name = format!("process {destination}"),
        otel.kind = "consumer",
        messaging.system = "nats",
        messaging.operation.name = "process",
        messaging.operation.type = "process",
        // A request that was handed on came to a private subject, which has the caller's inbox in it.
        messaging.destination.name = if job.is_some() { message.subject.as_str() } else { &destination },
        messaging.destination.template = job.map(|_| destination.as_str()),
        messaging.consumer.group.name = group,
        messaging.client.id = bus.worker,
        server.address = server.map(|(host, _)| host.as_str()),
        server.port = server.map(|(_, port)| i64::from(*port)),
        messaging.message.body.size = message.payload.len() as i64,
    );
    let options_header = header(headers, names::OPTIONS);
    let found = peek(&message.payload, options_header);
    Call {
        body: message.payload.clone(),
        options_header: options_header.map(str::to_owned),
        arrived,
        id: job.map(str::to_owned).or(found.id),
        class,
        priority: found.priority,
        keep_alive: is_set(headers, names::KEEP_ALIVE),
        warnings: Vec::new(),
        fetched: Default::default(),
        advance: Default::default(),
        span: trace::resume_message(span, |name| header(headers, name)),
    }
}

/// The subject that callers send to, with `{id}` for a job's id, and the group that takes its messages.
pub fn destination(prefix: &str, class: Class) -> (String, &'static str) {
    match class {
        Class::Request => (names::transcribe(prefix), names::QUEUE_GROUP),
        Class::Stream | Class::Partial => (names::live(prefix), names::QUEUE_GROUP),
        Class::Job => (names::jobs(prefix) + "{id}", names::CONSUMER),
    }
}

/// The audio objects that a request names. This reads the whole body, so it blocks.
pub fn objects_named(body: Bytes, options_header: Option<&str>) -> Vec<Object> {
    let request = Envelope::open(body, options_header).read(&Options::default());
    request.iter().flat_map(|request| request.objects()).cloned().collect()
}
