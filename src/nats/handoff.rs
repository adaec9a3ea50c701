//! Handing a request to a peer that has room.
//!
//! Workers with room are members of a queue group of their own. A full worker asks that group, so
//! the server picks one peer, or says at once that there is none, whatever the size of the pool.
//! Only then does the request itself travel, to that peer's own subject: a question may be lost as
//! members come and go, and a request may not. The peer answers the caller directly.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::Result;
use async_nats::{HeaderMap, Message, Request, RequestErrorKind, Subscriber};
use futures_util::StreamExt;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};
use tracing::{Span, info_span};

use super::connection::PATIENCE;
use super::requests::Incoming;
use super::{Worker, message};
use crate::protocol::names;
use crate::telemetry::{METRICS, label, trace};

const PEERS_ASKED: usize = 3;
const OFFER_PATIENCE: Duration = Duration::from_millis(30);
/// After a refusal a worker makes no offers for this long, since it may lack time and not places.
const REST: Duration = Duration::from_millis(20);
/// The bytes of requests that may be waiting for a peer.
const MOST_BYTES: usize = 64 << 20;
/// A request counts as at least this, which also bounds their number.
const LEAST_BYTES: usize = 16 << 10;

pub struct Room {
    changed: Notify,
    resting_until: Mutex<Instant>,
    leaving: Arc<Semaphore>,
}

impl Default for Room {
    fn default() -> Self {
        Self {
            changed: Notify::new(),
            resting_until: Mutex::new(Instant::now()),
            leaving: Semaphore::new(MOST_BYTES).into(),
        }
    }
}

impl Room {
    pub fn changed(&self) {
        self.changed.notify_one();
    }

    /// Notes a refusal. `None` if the request may not be handed on.
    pub fn begin_handoff(&self, incoming: &Incoming) -> Option<OwnedSemaphorePermit> {
        *self.resting_until.lock().unwrap_or_else(PoisonError::into_inner) = Instant::now() + REST;
        self.changed();
        let bytes = incoming.call.body.len().clamp(LEAST_BYTES, MOST_BYTES);
        self.leaving.clone().try_acquire_many_owned(bytes as u32).ok().filter(|_| !incoming.handed)
    }

    fn rest_left(&self) -> Duration {
        self.resting_until
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .saturating_duration_since(Instant::now())
    }
}

impl Worker {
    /// Whether a peer has taken the request.
    pub(super) async fn hand_off(&self, incoming: &Incoming) -> bool {
        let span = info_span!(parent: &incoming.call.span, "hand-off", otel.kind = "producer", messaging.system = "nats");
        let taken = self.find_taker(incoming, &span).await;
        trace::note(&span, "whisperq.taken", taken);
        METRICS.handoffs.add(1, &label("outcome", if taken { "taken" } else { "no_room" }));
        taken
    }

    async fn find_taker(&self, incoming: &Incoming, span: &Span) -> bool {
        let (client, prefix) = (&self.connection.client, &self.settings.nats.prefix);
        for _ in 0..PEERS_ASKED {
            let question = Request::new()
                .payload(incoming.call.body.len().to_string().into())
                .timeout(Some(OFFER_PATIENCE));
            let offer = match client.send_request(names::internal(prefix, "room"), question).await {
                Ok(offer) => offer.payload,
                Err(error) if error.kind() == RequestErrorKind::NoResponders => return false,
                Err(_) => continue,
            };
            let Some(peer) = str::from_utf8(&offer).ok().filter(|peer| names::is_token(peer)) else {
                continue;
            };
            // What the peer needs to know goes in the subject, as the message may be full already.
            let age_ms = incoming.call.arrived.elapsed().as_millis();
            let subject = names::internal(prefix, &format!("take.{peer}.{age_ms}.{}", incoming.reply));
            let mut request = Request::new().payload(incoming.call.body.clone()).timeout(Some(PATIENCE));
            request.headers = self.onward_headers(incoming, span);
            match client.send_request(subject, request).await {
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
        let own = names::internal(&self.settings.nats.prefix, &format!("take.{}.", self.pipeline.worker));
        let mut handed = self.connection.client.subscribe(format!("{own}>")).await?;
        let worker = self.clone();
        // It is not waited for: it must go on saying no while the worker drains.
        tokio::spawn(async move {
            while let Some(message) = handed.next().await {
                let taken = worker.take_from_peer(&message.subject[own.len()..], &message).is_some();
                worker.tell_peer(&message, if taken { "taken" } else { "" }).await;
            }
        });
        self.tasks.spawn(self.clone().offer_room(self.join_room().await));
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

    async fn join_room(&self) -> Option<Subscriber> {
        let subject = names::internal(&self.settings.nats.prefix, "room");
        self.connection.client.queue_subscribe(subject, names::QUEUE_GROUP.into()).await.ok()
    }

    /// Keeps this worker in the group for as long as it has room.
    async fn offer_room(self: Arc<Self>, mut questions: Option<Subscriber>) {
        while !self.stop.is_cancelled() {
            let rest = self.room.rest_left();
            match (rest.is_zero() && self.pipeline.has_room(0), questions.take()) {
                (true, None) => questions = self.join_room().await,
                (true, member) => questions = member,
                (false, None) => {}
                (false, Some(member)) => {
                    // Those who have asked already should not have to wait for their time-out.
                    for question in self.connection.leave(member).await {
                        self.offer(&question).await;
                    }
                }
            }
            let question = async { questions.as_mut()?.next().await };
            tokio::select! {
                Some(question) = question => self.offer(&question).await,
                () = self.room.changed.notified() => {}
                () = tokio::time::sleep(rest), if !rest.is_zero() => {}
                () = self.stop.cancelled() => {}
            }
        }
    }

    async fn offer(&self, question: &Message) {
        let bytes = str::from_utf8(&question.payload).ok().and_then(|bytes| bytes.parse::<u32>().ok());
        let has_room = self.room.rest_left().is_zero()
            && bytes.is_some_and(|bytes| self.pipeline.has_room(bytes as usize));
        self.tell_peer(question, if has_room { &self.pipeline.worker } else { "" }).await;
    }

    /// An empty answer means no.
    pub(super) async fn tell_peer(&self, message: &Message, answer: &str) {
        let inboxes = names::internal(&self.settings.nats.prefix, "inbox.");
        if let Some(reply) = message.reply.clone().filter(|reply| reply.starts_with(&inboxes)) {
            let _ = self.connection.client.publish(reply, answer.to_owned().into()).await;
        }
    }
}
