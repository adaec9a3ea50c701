//! A request as a worker holds it.

use std::time::Instant;

use async_nats::{HeaderMap, Message};
use whisperq_protocol::names;

use crate::nats::call::Call;
use crate::nats::cancellable::Entry;
use crate::nats::headers::header;
use crate::nats::{Executor, message};

/// A request, with what is needed to answer it or to hand it on.
pub struct Incoming {
    pub call: Call,
    pub headers: Option<HeaderMap>,
    pub reply: String,
    /// A request that came from a peer is handed no further.
    pub is_from_peer: bool,
    pub cancellable: Entry,
}

impl Incoming {
    pub fn new(executor: &Executor, message: &Message, reply: String, arrived: Instant) -> Self {
        let call = message::call(&executor.bus, message, None, arrived);
        let headers = message.headers.clone();
        let token = header(headers.as_ref(), names::CANCEL_TOKEN).map(str::trim);
        let cancellable = executor.cancellable.enter_request(call.id.as_deref(), token, arrived);
        Self { call, headers, reply, is_from_peer: false, cancellable }
    }

    pub fn id(&self) -> String {
        self.call.id.clone().unwrap_or_else(names::new_id)
    }
}
