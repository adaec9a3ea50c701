//! Hands a request or a stream's opening to a peer that has room.
//!
//! The peer is found first. Only then does the message itself travel, to that peer's own subject: a question may be
//! lost as members come and go, and a request may not. The peer answers the caller directly.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use async_nats::{HeaderMap, Message, RequestErrorKind};
use bytes::Bytes;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tracing::{Span, info_span};

use super::incoming::Incoming;
use super::room::{Need, Offer, Room};
use crate::nats::connection::ROUND_TRIP_TIMEOUT;
use crate::nats::{Bus, Executor};
use crate::telemetry::{METRICS, label, trace};
use whisperq_client::nats::headers_size;

const PEERS_ASKED: usize = 3;
/// The bytes of requests that may be waiting for a peer.
const MAX_BYTES: usize = 64 << 20;
/// A request counts as at least this, which also bounds their number.
const MIN_BYTES: usize = 16 << 10;

/// Sends a message to a peer's own subject. `Break` says whether the peer took it, and `Continue` that another may be tried.
pub async fn transfer(bus: &Bus, name: &str, body: Bytes, headers: Option<HeaderMap>) -> ControlFlow<bool> {
    let mut request = bus.connection.peer_request(body, ROUND_TRIP_TIMEOUT);
    request.headers = headers;
    match bus.connection.client.send_request(bus.internal(name), request).await {
        Ok(verdict) if !verdict.payload.is_empty() => ControlFlow::Break(true),
        // The peer may have the message after all, and a second peer must not.
        Err(error) if error.kind() == RequestErrorKind::TimedOut => ControlFlow::Break(false),
        _ => ControlFlow::Continue(()),
    }
}

/// Gives `take` each message that is transferred to `<name>.<worker>.<details>`, and tells its sender the verdict.
pub async fn accept_transfers(
    bus: &Arc<Bus>,
    name: &str,
    take: impl Fn(&Message, &str) -> bool + Send + 'static,
) -> Result<()> {
    let own = format!("{name}.{}.", bus.worker);
    let details_at = bus.internal(&own).len();
    let verdict = move |message: &Message| {
        Some(if take(message, &message.subject[details_at..]) { "taken" } else { "" }.into())
    };
    bus.serve_peers(&(own + ">"), verdict).await
}

pub struct Handoff {
    pub room: Arc<Room>,
    executor: Arc<Executor>,
    byte_permits: Arc<Semaphore>,
}

impl Handoff {
    pub fn new(executor: &Arc<Executor>) -> Self {
        Self {
            room: Room::new(executor).into(),
            executor: executor.clone(),
            byte_permits: Semaphore::new(MAX_BYTES).into(),
        }
    }

    /// `None` if the request may not be handed on.
    pub fn reserve(&self, incoming: &Incoming) -> Option<OwnedSemaphorePermit> {
        let bytes = incoming.call.body.len().clamp(MIN_BYTES, MAX_BYTES);
        self.byte_permits.clone().try_acquire_many_owned(bytes as u32).ok().filter(|_| !incoming.is_from_peer)
    }

    /// Whether a peer has taken the request, which must begin within `max_wait` of its arrival.
    pub async fn hand_off(&self, incoming: &Incoming, max_wait: Option<Duration>) -> bool {
        let span = trace::sending(
            info_span!(parent: &incoming.call.span, "hand-off", otel.kind = "producer"),
            "hand-off",
        );
        trace::note(&span, "messaging.destination.anonymous", true);
        let taken = self.find_taker(incoming, max_wait, &span).await;
        trace::note(&span, "whisperq.taken", taken);
        METRICS.handoffs.add(1, &label("outcome", if taken { "taken" } else { "no_room" }));
        taken
    }

    async fn find_taker(&self, incoming: &Incoming, max_wait: Option<Duration>, span: &Span) -> bool {
        let wait = max_wait.map(|max_wait| max_wait.saturating_sub(incoming.call.arrived.elapsed()));
        let need = Need {
            bytes: incoming.call.body.len() as u32,
            wait_ms: wait.map(|wait| wait.as_millis() as u64),
            priority: self.executor.pipeline.priority(incoming.call.priority),
        };
        for _ in 0..PEERS_ASKED {
            let peer = match self.room.find(&need).await {
                Offer::From(peer) => peer,
                Offer::Declined => continue,
                Offer::Nobody => return false,
            };
            // What the peer needs to know goes in the subject, as the message may be full already.
            let age_ms = incoming.call.arrived.elapsed().as_millis();
            let name = format!("take.{peer}.{age_ms}.{}", incoming.reply);
            let headers = self.onward_headers(incoming, span);
            let verdict = transfer(&self.executor.bus, &name, incoming.call.body.clone(), headers).await;
            if let ControlFlow::Break(taken) = verdict {
                return taken;
            }
        }
        false
    }

    /// The caller's headers, with the trace going on from `span` if the message has room for that.
    fn onward_headers(&self, incoming: &Incoming, span: &Span) -> Option<HeaderMap> {
        let mut headers = HeaderMap::new();
        trace::headers(span).into_iter().for_each(|(name, value)| headers.insert(name, value));
        let is_traced = !headers.is_empty();
        for (name, values) in incoming.headers.iter().flat_map(HeaderMap::iter) {
            if !trace::HEADERS.iter().any(|own| own.eq_ignore_ascii_case(name.as_ref())) {
                values.iter().for_each(|value| headers.append(name.clone(), value.clone()));
            }
        }
        let fits = headers_size(&headers) + incoming.call.body.len()
            <= self.executor.bus.connection.client.max_payload();
        if is_traced && fits { Some(headers) } else { incoming.headers.clone() }
    }

    /// Offers this worker's room, and gives what peers hand it to `take`, which says whether it was admitted.
    pub async fn start(&self, take: impl Fn(Incoming) -> bool + Send + 'static) -> Result<()> {
        let executor = self.executor.clone();
        let take =
            move |message: &Message, details: &str| read(&executor, details, message).is_some_and(&take);
        accept_transfers(&self.executor.bus, "take", take).await?;
        self.room.start_offers().await;
        Ok(())
    }
}

fn read(executor: &Executor, details: &str, message: &Message) -> Option<Incoming> {
    let (age_ms, reply) = details.split_once('.').filter(|(_, reply)| executor.bus.may_publish_to(reply))?;
    let arrived = Instant::now().checked_sub(Duration::from_millis(age_ms.parse().ok()?))?;
    Some(Incoming { is_from_peer: true, ..Incoming::new(executor, message, reply.to_owned(), arrived) })
}
