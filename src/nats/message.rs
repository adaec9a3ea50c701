//! From NATS messages to calls.

use std::time::Instant;

use async_nats::HeaderMap;
use tracing::info_span;
use whisperq_protocol::{Encoding, Error, names};

use crate::pipeline::Call;
use crate::telemetry::trace;

/// Header names are read in any letter case.
pub fn header<'a>(headers: Option<&'a HeaderMap>, wanted: &str) -> Option<&'a str> {
    let (_, values) =
        headers?.iter().find(|(name, _)| AsRef::<str>::as_ref(name).eq_ignore_ascii_case(wanted))?;
    Some(values.last()?.as_str())
}

pub fn encoding(headers: Option<&HeaderMap>) -> Encoding {
    Encoding::from_accept(header(headers, names::ACCEPT))
}

pub fn too_large(bytes: usize, room: usize) -> Error {
    Error::too_large(format!(
        "the reply has {bytes} bytes and a message holds {room}; set accept_object, or ask for less"
    ))
}

/// `destination` is the subject that callers sent it to, with `{id}` for a job's id.
pub fn call(worker: &str, message: &async_nats::Message, destination: &str, arrived: Instant) -> Call {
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
        messaging.client.id = worker,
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
