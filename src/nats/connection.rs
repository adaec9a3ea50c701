//! A worker's connection to NATS.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use async_nats::{Client, Event, Message, Request, Subscriber};
use futures_util::{FutureExt, StreamExt};
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::telemetry::METRICS;
use whisperq_client::nats::{self, addresses, connect_options, connections_made, is_up};
use whisperq_client::settings::Nats;
use whisperq_protocol::names;

/// How long a round trip to the server may take.
pub const ROUND_TRIP_TIMEOUT: Duration = Duration::from_secs(2);
/// A connection that is cut off is noticed after three of these.
const PING_INTERVAL: Duration = Duration::from_secs(3);
/// A subject that the server refuses is logged once in this time.
const REFUSAL_LOG_INTERVAL: Duration = Duration::from_secs(600);
const MAX_REFUSALS: usize = 64;

#[derive(Clone)]
pub struct Connection {
    pub client: Client,
    /// The pool's settings, with this worker's own inbox prefix.
    settings: Arc<Nats>,
    events: Arc<Events>,
}

#[derive(Default)]
struct Events {
    lame_duck: Notify,
    /// A server that is down gives the same error at every attempt.
    last_logged: Mutex<String>,
    /// The subjects for which the server has lately refused permission.
    refused: Mutex<HashMap<String, Instant>>,
}

impl Connection {
    /// Does not wait for the server, and reconnects for ever.
    pub async fn open(settings: &Nats, worker: &str) -> Result<Self> {
        // Callers choose where replies go, and must not be able to aim one at our own inboxes.
        let own = settings.inbox_prefix.as_ref().map(|prefix| format!("{prefix}.{worker}"));
        let settings =
            Nats { inbox_prefix: Some(own.unwrap_or_else(|| peer_inboxes(settings))), ..settings.clone() };
        let events = Arc::new(Events::default());
        let settings = Arc::new(settings);
        let observer = events.clone();
        let observed = settings.clone();
        let options = nats::persistent(connect_options(&settings)?, PING_INTERVAL)
            .name(format!("whisperq {worker}"))
            .event_callback(move |event| {
                observer.observe(event, &observed);
                std::future::ready(())
            });
        Ok(Self { client: options.connect(nats::servers(&settings)?).await?, settings, events })
    }

    pub fn is_own_inbox(&self, subject: &str) -> bool {
        self.settings.inbox_prefix.as_ref().is_some_and(|prefix| subject.starts_with(prefix))
    }

    /// A new inbox that workers may publish to, whatever `nats.inbox_prefix` is.
    pub fn peer_inbox(&self) -> String {
        format!("{}.{}", peer_inboxes(&self.settings), names::new_id())
    }

    /// A question to another worker.
    pub fn peer_request(&self, body: bytes::Bytes, timeout: Duration) -> Request {
        let request = Request::new().payload(body).timeout(Some(timeout));
        if self.is_own_inbox(&peer_inboxes(&self.settings)) {
            request
        } else {
            request.inbox(self.peer_inbox())
        }
    }

    pub fn is_up(&self) -> bool {
        is_up(&self.client)
    }

    /// Whether the server has seen all that was sent before. The client's `flush` does not tell.
    pub async fn confirm(&self) -> bool {
        let round_trip = async {
            let inbox = self.peer_inbox();
            let mut echo = self.client.subscribe(inbox.clone()).await.ok()?;
            self.client.publish(inbox, "".into()).await.ok()?;
            echo.next().await
        };
        self.is_up() && matches!(tokio::time::timeout(ROUND_TRIP_TIMEOUT, round_trip).await, Ok(Some(_)))
    }

    pub async fn until_confirmed(&self) {
        while !self.confirm().await {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    }

    /// Ends a subscription, and returns every message that the server had sent to it.
    pub async fn leave(&self, mut subscription: Subscriber) -> Vec<Message> {
        // `unsubscribe` and `drain` forget the subscription while messages are still on their way.
        // With a count too long for it to parse, the server unsubscribes at once, and the client
        // keeps listening until the round trip has shown that no more will come.
        let _ = tokio::time::timeout(ROUND_TRIP_TIMEOUT, subscription.unsubscribe_after(u64::MAX)).await;
        self.confirm().await;
        std::iter::from_fn(|| tokio::task::unconstrained(subscription.next()).now_or_never().flatten())
            .collect()
    }

    /// Returns when the server has said that it will shut down, and there is another to go to. Until there is,
    /// leaving would only lose the replies that this one can still deliver.
    pub async fn lame_duck(&self) {
        loop {
            self.events.lame_duck.notified().await;
            let connections = connections_made(&self.client);
            while self.client.server_info().lame_duck_mode && connections_made(&self.client) == connections {
                if self.reaches_another_server().await {
                    return;
                }
                tokio::time::sleep(Duration::from_millis(500)).await;
            }
        }
    }

    /// One address may stand for several servers, as that of a load balancer does.
    async fn reaches_another_server(&self) -> bool {
        let probe = async {
            let known: Vec<_> =
                self.client.server_pool().await.ok()?.into_iter().map(|server| server.addr).collect();
            let other =
                connect_options(&self.settings).ok()?.name("whisperq probe").connect(known).await.ok()?;
            Some(other.server_info())
        };
        let found = tokio::time::timeout(2 * ROUND_TRIP_TIMEOUT, probe).await.ok().flatten();
        found.is_some_and(|other| {
            !other.lame_duck_mode && other.server_id != self.client.server_info().server_id
        })
    }
}

impl Events {
    fn observe(&self, event: Event, settings: &Arc<Nats>) {
        let text = event.to_string();
        let is_new = std::mem::replace(&mut *self.last_logged.lock(), text.clone()) != text;
        if let Some(subject) = nats::refused_subject(&event) {
            return self.note_refusal(subject);
        }
        match event {
            Event::Connected => tracing::info!("connected to NATS"),
            Event::LameDuckMode => {
                tracing::warn!("the NATS server is in lame-duck mode");
                self.lame_duck.notify_one();
            }
            Event::SlowConsumer(_) => {
                METRICS.dropped.add(1, &[]);
                tracing::error!("messages arrived faster than they could be refused, and some were dropped");
            }
            Event::Disconnected | Event::ServerError(_) | Event::ClientError(_) if is_new => {
                tracing::warn!(event = text, servers = addresses(settings), "trouble with NATS");
                if matches!(event, Event::ClientError(_)) {
                    tokio::spawn(explain_failure(settings.clone()));
                }
            }
            _ => {}
        }
    }

    fn note_refusal(&self, subject: &str) {
        let mut refused = self.refused.lock();
        refused.retain(|_, at| at.elapsed() < REFUSAL_LOG_INTERVAL);
        if refused.len() < MAX_REFUSALS && !refused.contains_key(subject) {
            refused.insert(subject.to_owned(), Instant::now());
            tracing::warn!(
                subject,
                "the NATS user lacks a permission, and what needs it is off; see config/nats-server.conf"
            );
        }
    }
}

/// While it reconnects, the client calls a wrong certificate an "IO error". A single attempt gives the cause.
async fn explain_failure(settings: Arc<Nats>) -> Result<()> {
    if let Err(error) = connect_options(&settings)?.connect(nats::servers(&settings)?).await {
        tracing::warn!(cause = error.to_string(), "cannot connect to NATS");
    }
    Ok(())
}

fn peer_inboxes(settings: &Nats) -> String {
    names::internal(&settings.prefix, "inbox")
}
