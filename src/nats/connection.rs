//! A worker's connection to NATS.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::Result;
use async_nats::{Client, Event, Message, Subscriber};
use futures_util::{FutureExt, StreamExt};
use tokio::sync::Notify;

use crate::telemetry::METRICS;
use whisperq_client::nats::{self, addresses, connect_options, is_up};
use whisperq_client::settings::Nats;
use whisperq_protocol::names;

/// How long a round trip to the server may take.
pub const PATIENCE: Duration = Duration::from_secs(2);
/// A connection that is cut off is noticed after three of these.
const PING_INTERVAL: Duration = Duration::from_secs(3);

#[derive(Clone)]
pub struct Connection {
    pub client: Client,
    events: Arc<Events>,
}

#[derive(Default)]
struct Events {
    lame_duck: Notify,
    /// A server that is down gives the same error at every attempt.
    last_logged: Mutex<String>,
}

impl Connection {
    /// Does not wait for the server, and reconnects for ever.
    pub async fn open(settings: &Nats, worker: &str) -> Result<Self> {
        let events = Arc::new(Events::default());
        let (observer, servers) = (events.clone(), addresses(settings));
        let options = connect_options(settings)?
            .name(format!("whisperq {worker}"))
            // Callers choose where replies go, and must not be able to aim one at our own inboxes.
            .custom_inbox_prefix(names::internal(&settings.prefix, "inbox"))
            .retry_on_initial_connect()
            .max_reconnects(None)
            .reconnect_delay_callback(|attempt| {
                Duration::from_millis((attempt.saturating_sub(1) as u64 * 50).min(1000))
            })
            .ping_interval(PING_INTERVAL)
            .event_callback(move |event| {
                observer.observe(event, &servers);
                std::future::ready(())
            });
        Ok(Self { client: options.connect(nats::servers(settings)?).await?, events })
    }

    pub fn is_up(&self) -> bool {
        is_up(&self.client)
    }

    /// Whether the server has seen all that was sent before. The client's `flush` does not tell.
    pub async fn confirm(&self) -> bool {
        let round_trip = async {
            let inbox = self.client.new_inbox();
            let mut echo = self.client.subscribe(inbox.clone()).await.ok()?;
            self.client.publish(inbox, "".into()).await.ok()?;
            echo.next().await
        };
        self.is_up() && matches!(tokio::time::timeout(PATIENCE, round_trip).await, Ok(Some(_)))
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
        let _ = tokio::time::timeout(PATIENCE, subscription.unsubscribe_after(u64::MAX)).await;
        self.confirm().await;
        std::iter::from_fn(|| tokio::task::unconstrained(subscription.next()).now_or_never().flatten())
            .collect()
    }

    /// Returns when the server says that it will shut down, if there is another to go to.
    pub async fn asked_to_move(&self) {
        loop {
            self.events.lame_duck.notified().await;
            if self.client.server_pool().await.is_ok_and(|pool| pool.len() > 1) {
                return;
            }
        }
    }
}

impl Events {
    fn observe(&self, event: Event, servers: &str) {
        let text = event.to_string();
        let is_new = std::mem::replace(
            &mut *self.last_logged.lock().unwrap_or_else(PoisonError::into_inner),
            text.clone(),
        ) != text;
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
                tracing::warn!(event = ?text, servers, "trouble with NATS");
            }
            _ => {}
        }
    }
}
