//! `/healthz`, `/readyz` and `/metrics`.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context, Result};
use axum::Router;
use axum::extract::State;
use axum::routing::get;
use tokio_util::sync::CancellationToken;
use whisperq_runtime::pipeline::temporary;

use crate::http::{self, verdict};
use crate::nats::Connection;

const HEADER_TIMEOUT: Duration = Duration::from_secs(120);

pub struct Health {
    connection: Connection,
    stop: CancellationToken,
    ready: AtomicBool,
    broken: OnceLock<&'static str>,
}

impl Health {
    pub fn new(connection: Connection, stop: CancellationToken) -> Self {
        Self { connection, stop, ready: AtomicBool::new(false), broken: OnceLock::new() }
    }

    pub fn set_ready(&self) {
        self.ready.store(true, Ordering::Relaxed);
    }

    pub fn set_broken(&self, cause: &'static str) {
        self.broken.get_or_init(|| cause);
    }

    async fn why_not_ready(&self) -> Option<String> {
        let causes = [
            (self.stop.is_cancelled(), "stopping"),
            (!self.connection.is_up(), "not connected to NATS"),
            (!self.ready.load(Ordering::Relaxed), "starting"),
        ];
        match self
            .broken
            .get()
            .copied()
            .or(causes.into_iter().find_map(|(holds, cause)| holds.then_some(cause)))
        {
            Some(cause) => Some(cause.to_owned()),
            None => temporary::fault().await,
        }
    }
}

pub async fn listen(address: SocketAddr, health: Arc<Health>) -> Result<()> {
    let listener = tokio::net::TcpListener::bind(address)
        .await
        .with_context(|| format!("cannot listen on http.listen, {address}"))?;
    tracing::info!(address = %listener.local_addr()?, "listening for HTTP");
    let routes = Router::new()
        .route(
            "/healthz",
            get(async |State(health): State<Arc<Health>>| {
                verdict(health.broken.get().map(|cause| cause.to_string()))
            }),
        )
        .route(
            "/readyz",
            get(async |State(health): State<Arc<Health>>| verdict(health.why_not_ready().await)),
        )
        .route("/metrics", get(http::metrics));
    let never = CancellationToken::new();
    tokio::spawn(http::serve(listener, routes.with_state(health), HEADER_TIMEOUT, never.clone(), never));
    Ok(())
}
