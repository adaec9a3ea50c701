//! A connection to NATS, for workers and for callers.

use std::time::Duration;

use anyhow::{Context, Result};
use async_nats::connection::State;
use async_nats::{Client, ConnectOptions, Event, ServerAddr};
use futures_util::StreamExt;

use crate::settings::Nats;
use crate::telemetry::METRICS;

/// How long a round trip to the server may take.
pub const PATIENCE: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct Connection {
    pub client: Client,
}

impl Connection {
    /// Does not wait for the server, and reconnects for ever.
    pub async fn for_worker(settings: &Nats, worker: &str) -> Result<Self> {
        let options = ConnectOptions::new()
            .name(format!("whisperq {worker}"))
            // Callers choose where replies go, and must not be able to aim one at our own inboxes.
            .custom_inbox_prefix(format!("{}.internal.v1.inbox", settings.prefix))
            .retry_on_initial_connect()
            .max_reconnects(None)
            .event_callback(|event| async move { log(event) });
        Ok(Self { client: options.connect(servers(settings)?).await? })
    }

    pub async fn for_caller(settings: &Nats) -> Result<Self> {
        let client = ConnectOptions::new().name("whisperq client").connect(servers(settings)?).await;
        let hint =
            || format!("no NATS server answers at {}; start one, or set --nats-url", addresses(settings));
        Ok(Self { client: client.with_context(hint)? })
    }

    pub fn is_up(&self) -> bool {
        self.client.connection_state() == State::Connected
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
}

fn servers(settings: &Nats) -> Result<Vec<ServerAddr>> {
    // The address is not quoted, because it may hold a password.
    let parse = |url: &String| {
        url.parse().ok().context("the setting `nats.url` must be an address such as nats://127.0.0.1:4222")
    };
    settings.urls.iter().map(parse).collect()
}

/// The servers' addresses without credentials, for messages.
pub fn addresses(settings: &Nats) -> String {
    let servers = servers(settings).unwrap_or_default();
    servers.iter().map(|server| format!("{}:{}", server.host(), server.port())).collect::<Vec<_>>().join(", ")
}

fn log(event: Event) {
    match event {
        Event::Connected => tracing::info!("connected to NATS"),
        Event::SlowConsumer(_) => {
            METRICS.dropped.add(1, &[]);
            tracing::error!("messages arrived faster than they could be refused, and some were dropped");
        }
        Event::Draining | Event::Closed => {}
        other => tracing::warn!(event = ?other.to_string(), "NATS"),
    }
}
