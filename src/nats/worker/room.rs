//! Who in the pool has room.
//!
//! Workers with room are members of a queue group of their own. A full worker asks that group, so
//! the server picks one peer, or says at once that there is none, whatever the size of the pool.
//! After that answer the worker listens for a vacancy instead of asking for every request.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use async_nats::{Message, RequestError, RequestErrorKind, Subscriber};
use bytes::Bytes;
use futures_util::StreamExt;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;
use whisperq_runtime::pipeline::Pipeline;

use crate::nats::intake;
use crate::nats::{Bus, Executor, Shutdown};
use whisperq_protocol::{Encoding, Priority, names};

const OFFER_TIMEOUT: Duration = Duration::from_millis(30);
/// After a refusal a worker makes no offers for this long, since its own callers will fill it again.
const COOLDOWN: Duration = Duration::from_millis(20);
/// A worker that refused for lack of time makes no offers for this long, unless it has that time again.
const LONG_COOLDOWN: Duration = Duration::from_millis(250);
/// The notice of a vacancy can be lost in a cluster or a reconnect, so it is waited for no longer than this.
const RECHECK: Duration = Duration::from_millis(500);

/// The question to the workers that have room.
#[derive(Default, Serialize, Deserialize)]
pub struct Need {
    pub bytes: u32,
    /// How long the request can wait to begin, if it has been read.
    pub wait_ms: Option<u64>,
    pub priority: Priority,
}

pub enum Offer {
    From(String),
    /// Another peer may have room.
    Declined,
    Nobody,
}

#[derive(Clone, Copy)]
struct Refusal {
    at: Instant,
    /// How long the request could wait to begin, if it had been read.
    max_wait: Option<Duration>,
}

pub struct Room {
    bus: Arc<Bus>,
    pipeline: Arc<Pipeline>,
    shutdown: Shutdown,
    refused: Notify,
    last_refusal: Mutex<Option<Refusal>>,
    listening: AtomicBool,
    pool_full_since: Mutex<Option<Instant>>,
}

impl Room {
    pub fn new(Executor { bus, pipeline, shutdown, .. }: &Executor) -> Self {
        Self {
            bus: bus.clone(),
            pipeline: pipeline.clone(),
            shutdown: shutdown.clone(),
            refused: Notify::new(),
            last_refusal: Mutex::default(),
            listening: AtomicBool::new(false),
            pool_full_since: Mutex::default(),
        }
    }

    pub fn refused(&self, max_wait: Option<Duration>) {
        *self.last_refusal.lock() = Some(Refusal { at: Instant::now(), max_wait });
        self.refused.notify_one();
    }

    /// When the server last said that nobody has room, unless that may have changed.
    pub fn pool_full_since(&self) -> Option<Instant> {
        *self.pool_full_since.lock()
    }

    pub async fn find(self: &Arc<Self>, need: &Need) -> Offer {
        if self.pool_full_since().is_some() {
            return Offer::Nobody;
        }
        match self.ask_for_room(need).await {
            Ok(offer) => match str::from_utf8(&offer) {
                Ok(peer) if names::is_token(peer) => Offer::From(peer.to_owned()),
                _ => Offer::Declined,
            },
            Err(error) if error.kind() == RequestErrorKind::NoResponders => {
                if !self.listening.swap(true, Ordering::Relaxed) {
                    tokio::spawn(self.clone().await_vacancy());
                }
                Offer::Nobody
            }
            Err(_) => Offer::Declined,
        }
    }

    async fn ask_for_room(&self, need: &Need) -> Result<Bytes, RequestError> {
        self.bus.ask_peer("room", Encoding::MessagePack.encode(need), OFFER_TIMEOUT).await
    }

    /// This worker subscribes before it asks, and a peer joins before it gives notice, so one of the two finds the peer.
    /// Each listener hears one notice at most, which keeps their number from growing with the pool.
    async fn await_vacancy(self: Arc<Self>) {
        if let Ok(mut notices) = self.bus.connection.client.subscribe(self.bus.internal("vacancy")).await
            && notices.unsubscribe_after(1).await.is_ok()
            && let Err(error) = self.ask_for_room(&Need::default()).await
            && error.kind() == RequestErrorKind::NoResponders
        {
            *self.pool_full_since.lock() = Some(Instant::now());
            let _ = tokio::time::timeout(RECHECK, notices.next()).await;
            *self.pool_full_since.lock() = None;
        }
        self.listening.store(false, Ordering::Relaxed);
    }

    pub async fn start_offers(self: &Arc<Self>) {
        self.shutdown.tasks.spawn(self.clone().offer_room(self.join_room().await));
    }

    async fn join_room(&self) -> Option<Subscriber> {
        let client = &self.bus.connection.client;
        let questions =
            client.queue_subscribe(self.bus.internal("room"), names::QUEUE_GROUP.into()).await.ok()?;
        let _ = client.publish(self.bus.internal("vacancy"), "".into()).await;
        Some(questions)
    }

    /// Keeps this worker in the group for as long as it has room.
    async fn offer_room(self: Arc<Self>, mut questions: Option<Subscriber>) {
        while !self.shutdown.stop.is_cancelled() {
            let cooldown = self.cooldown_left();
            match (cooldown == Some(Duration::ZERO), questions.take()) {
                (true, None) => questions = self.join_room().await,
                (true, member) => questions = member,
                (false, None) => {}
                (false, Some(member)) => {
                    // Peers that have asked already should not have to wait for their time-out.
                    for question in self.bus.connection.leave(member).await {
                        self.offer(&question).await;
                    }
                }
            }
            let question = async { questions.as_mut()?.next().await };
            let cooldown = cooldown.unwrap_or_default();
            tokio::select! {
                Some(question) = question => self.offer(&question).await,
                () = self.refused.notified() => {}
                () = self.pipeline.runner.depth_changed() => {}
                () = tokio::time::sleep(cooldown), if !cooldown.is_zero() => {}
                () = self.shutdown.stop.cancelled() => {}
            }
        }
    }

    /// How long until this worker makes offers. `None` while it is full.
    fn cooldown_left(&self) -> Option<Duration> {
        if !intake::has_room(&self.pipeline, Priority::Normal, 0) {
            return None;
        }
        let Some(Refusal { at, max_wait }) = *self.last_refusal.lock() else { return Some(Duration::ZERO) };
        let lacks_time = at.elapsed() < LONG_COOLDOWN
            && max_wait.is_some_and(|max_wait| !intake::has_time(&self.pipeline, Priority::Normal, max_wait));
        Some(if lacks_time { LONG_COOLDOWN } else { COOLDOWN }.saturating_sub(at.elapsed()))
    }

    async fn offer(&self, question: &Message) {
        let is_met = |need: Need| {
            intake::has_room(&self.pipeline, need.priority, need.bytes as usize)
                && need.wait_ms.is_none_or(|ms| {
                    intake::has_time(&self.pipeline, need.priority, Duration::from_millis(ms))
                })
        };
        let has_room = self.cooldown_left() == Some(Duration::ZERO)
            && rmp_serde::from_slice(&question.payload).is_ok_and(is_met);
        self.bus.tell_peer(question, if has_room { &self.bus.worker } else { "" }).await;
    }
}
