//! Handing a request to a peer that has room.
//!
//! `room` finds the peer. Only then does the request itself travel, to that peer's own subject: a
//! question may be lost as members come and go, and a request may not. The peer answers the caller
//! directly.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use async_nats::{HeaderMap, Message, RequestErrorKind};
use futures_util::StreamExt;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tracing::{Span, info_span};

use super::incoming::Incoming;
use super::room::{Need, Offer, Room};
use crate::nats::connection::PATIENCE;
use crate::nats::{Bus, Executor};
use crate::telemetry::{METRICS, label, trace};
use whisperq_client::nats::headers_size;

const PEERS_ASKED: usize = 3;
/// The bytes of requests that may be waiting for a peer.
const MOST_BYTES: usize = 64 << 20;
/// A request counts as at least this, which also bounds their number.
const LEAST_BYTES: usize = 16 << 10;

pub struct Handoff {
    pub room: Arc<Room>,
    bus: Arc<Bus>,
    executor: Arc<Executor>,
    /// Bytes for requests on their way to peers.
    leaving: Arc<Semaphore>,
}

impl Handoff {
    pub fn new(executor: &Arc<Executor>) -> Self {
        Self {
            room: Room::new(executor).into(),
            bus: executor.bus.clone(),
            executor: executor.clone(),
            leaving: Semaphore::new(MOST_BYTES).into(),
        }
    }

    /// `None` if the request may not be handed on.
    pub fn reserve(&self, incoming: &Incoming) -> Option<OwnedSemaphorePermit> {
        let bytes = incoming.call.body.len().clamp(LEAST_BYTES, MOST_BYTES);
        self.leaving.clone().try_acquire_many_owned(bytes as u32).ok().filter(|_| !incoming.handed)
    }

    /// Whether a peer has taken the request, which must begin within `patience` of its arrival.
    pub async fn hand_off(&self, incoming: &Incoming, patience: Option<Duration>) -> bool {
        let span = trace::sending(
            info_span!(parent: &incoming.call.span, "hand-off", otel.kind = "producer"),
            "hand-off",
        );
        trace::note(&span, "messaging.destination.anonymous", true);
        let taken = self.find_taker(incoming, patience, &span).await;
        trace::note(&span, "whisperq.taken", taken);
        METRICS.handoffs.add(1, &label("outcome", if taken { "taken" } else { "no_room" }));
        taken
    }

    async fn find_taker(&self, incoming: &Incoming, patience: Option<Duration>, span: &Span) -> bool {
        let wait = patience.map(|patience| patience.saturating_sub(incoming.call.arrived.elapsed()));
        let need = Need {
            bytes: incoming.call.body.len() as u32,
            wait_ms: wait.map(|wait| wait.as_millis() as u64),
            priority: self.executor.pipeline.priority(&incoming.call),
        };
        for _ in 0..PEERS_ASKED {
            let peer = match self.room.find(&need).await {
                Offer::From(peer) => peer,
                Offer::Declined => continue,
                Offer::Nobody => return false,
            };
            // What the peer needs to know goes in the subject, as the message may be full already.
            let age_ms = incoming.call.arrived.elapsed().as_millis();
            let subject = self.bus.internal(&format!("take.{peer}.{age_ms}.{}", incoming.reply));
            let mut request = self.bus.connection.peer_request(incoming.call.body.clone(), PATIENCE);
            request.headers = self.onward_headers(incoming, span);
            match self.bus.connection.client.send_request(subject, request).await {
                Ok(verdict) if !verdict.payload.is_empty() => return true,
                // The peer may have it after all, and a second must not.
                Err(error) if error.kind() == RequestErrorKind::TimedOut => return false,
                _ => {}
            }
        }
        false
    }

    /// The caller's, with the trace going on from `span` if the message has room for that.
    fn onward_headers(&self, incoming: &Incoming, span: &Span) -> Option<HeaderMap> {
        let mut headers = HeaderMap::new();
        trace::headers(span).into_iter().for_each(|(name, value)| headers.insert(name, value));
        let is_traced = !headers.is_empty();
        for (name, values) in incoming.headers.iter().flat_map(HeaderMap::iter) {
            if !trace::HEADERS.iter().any(|own| own.eq_ignore_ascii_case(name.as_ref())) {
                values.iter().for_each(|value| headers.append(name.clone(), value.clone()));
            }
        }
        let fits =
            headers_size(&headers) + incoming.call.body.len() <= self.bus.connection.client.max_payload();
        if is_traced && fits { Some(headers) } else { incoming.headers.clone() }
    }

    /// Offers this worker's room, and gives what peers hand it to `take`, which says whether it was admitted.
    pub async fn start(&self, take: impl Fn(Incoming) -> bool + Send + 'static) -> Result<()> {
        let own = self.bus.internal(&format!("take.{}.", self.bus.worker));
        let (executor, mut handed) =
            (self.executor.clone(), self.bus.connection.client.subscribe(format!("{own}>")).await?);
        // It is not waited for: it must go on saying no while the worker drains.
        tokio::spawn(async move {
            while let Some(message) = handed.next().await {
                let taken = read(&executor, &message.subject[own.len()..], &message).is_some_and(&take);
                executor.bus.tell_peer(&message, if taken { "taken" } else { "" }).await;
            }
        });
        self.room.start_offers().await;
        Ok(())
    }
}

fn read(executor: &Executor, details: &str, message: &Message) -> Option<Incoming> {
    let (age_ms, reply) = details.split_once('.').filter(|(_, reply)| executor.bus.may_publish_to(reply))?;
    let arrived = Instant::now().checked_sub(Duration::from_millis(age_ms.parse().ok()?))?;
    Some(Incoming { handed: true, ..Incoming::new(executor, message, reply.to_owned(), arrived) })
}
