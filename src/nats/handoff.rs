//! Handing a request to a peer that has room.
//!
//! `room` finds the peer. Only then does the request itself travel, to that peer's own subject: a
//! question may be lost as members come and go, and a request may not. The peer answers the caller
//! directly.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use async_nats::{HeaderMap, Message, Request, RequestErrorKind};
use futures_util::StreamExt;
use tokio::sync::OwnedSemaphorePermit;
use tracing::{Span, info_span};

use super::connection::PATIENCE;
use super::requests::Incoming;
use super::room::{Need, Offer};
use super::{Worker, message};
use crate::protocol::names;
use crate::telemetry::{METRICS, label, trace};

const PEERS_ASKED: usize = 3;
/// The bytes of requests that may be waiting for a peer.
pub const MOST_BYTES: usize = 64 << 20;
/// A request counts as at least this, which also bounds their number.
const LEAST_BYTES: usize = 16 << 10;

impl Worker {
    /// `None` if the request may not be handed on.
    pub(super) fn begin_handoff(&self, incoming: &Incoming) -> Option<OwnedSemaphorePermit> {
        let bytes = incoming.call.body.len().clamp(LEAST_BYTES, MOST_BYTES);
        self.leaving.clone().try_acquire_many_owned(bytes as u32).ok().filter(|_| !incoming.handed)
    }

    /// Whether a peer has taken the request, which must begin within `patience` of its arrival.
    pub(super) async fn hand_off(self: &Arc<Self>, incoming: &Incoming, patience: Option<Duration>) -> bool {
        let span = info_span!(parent: &incoming.call.span, "hand-off", otel.kind = "producer", messaging.system = "nats");
        let taken = self.find_taker(incoming, patience, &span).await;
        trace::note(&span, "whisperq.taken", taken);
        METRICS.handoffs.add(1, &label("outcome", if taken { "taken" } else { "no_room" }));
        taken
    }

    async fn find_taker(
        self: &Arc<Self>,
        incoming: &Incoming,
        patience: Option<Duration>,
        span: &Span,
    ) -> bool {
        let wait = patience.map(|patience| patience.saturating_sub(incoming.call.arrived.elapsed()));
        let need = Need {
            bytes: incoming.call.body.len() as u32,
            wait_ms: wait.map(|wait| wait.as_millis() as u64),
        };
        for _ in 0..PEERS_ASKED {
            let peer = match self.find_room(&need).await {
                Offer::From(peer) => peer,
                Offer::Declined => continue,
                Offer::Nobody => return false,
            };
            // What the peer needs to know goes in the subject, as the message may be full already.
            let age_ms = incoming.call.arrived.elapsed().as_millis();
            let subject = self.internal(&format!("take.{peer}.{age_ms}.{}", incoming.reply));
            let mut request = Request::new().payload(incoming.call.body.clone()).timeout(Some(PATIENCE));
            request.headers = self.onward_headers(incoming, span);
            match self.connection.client.send_request(subject, request).await {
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
        let fits = message::size(&headers) + incoming.call.body.len() <= self.connection.client.max_payload();
        if is_traced && fits { Some(headers) } else { incoming.headers.clone() }
    }

    pub(super) async fn start_handoffs(self: &Arc<Self>) -> Result<()> {
        let own = self.internal(&format!("take.{}.", self.pipeline.worker));
        let mut handed = self.connection.client.subscribe(format!("{own}>")).await?;
        let worker = self.clone();
        // It is not waited for: it must go on saying no while the worker drains.
        tokio::spawn(async move {
            while let Some(message) = handed.next().await {
                let taken = worker.take_from_peer(&message.subject[own.len()..], &message).is_some();
                worker.tell_peer(&message, if taken { "taken" } else { "" }).await;
            }
        });
        self.start_offers().await;
        Ok(())
    }

    fn take_from_peer(self: &Arc<Self>, details: &str, message: &Message) -> Option<()> {
        let (age_ms, reply) = details
            .split_once('.')
            .filter(|(_, reply)| !self.stop.is_cancelled() && self.may_publish_to(reply))?;
        let arrived = Instant::now().checked_sub(Duration::from_millis(age_ms.parse().ok()?))?;
        let incoming = Incoming {
            call: self.call(message, &names::transcribe(&self.settings.nats.prefix), arrived),
            headers: message.headers.clone(),
            reply: reply.to_owned(),
            handed: true,
        };
        self.spawn_request(self.pipeline.admit(&incoming.call).ok()?, incoming);
        Some(())
    }

    /// An empty answer means no.
    pub(super) async fn tell_peer(&self, message: &Message, answer: &str) {
        let inboxes = self.internal("inbox.");
        if let Some(reply) = message.reply.clone().filter(|reply| reply.starts_with(&inboxes)) {
            let _ = self.connection.client.publish(reply, answer.to_owned().into()).await;
        }
    }
}
