//! `/healthz`, `/readyz` and `/metrics`.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result};
use axum::Router;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use axum::routing::get;
use tokio_util::sync::CancellationToken;

use crate::nats::Connection;
use crate::telemetry::METRICS;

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

    fn why_not_ready(&self) -> Option<&'static str> {
        let causes = [
            (self.stop.is_cancelled(), "stopping"),
            (!self.connection.is_up(), "not connected to NATS"),
            (!self.ready.load(Ordering::Relaxed), "starting"),
        ];
        self.broken.get().copied().or(causes.into_iter().find_map(|(holds, cause)| holds.then_some(cause)))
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
            get(async |State(health): State<Arc<Health>>| verdict(health.broken.get().copied())),
        )
        .route("/readyz", get(async |State(health): State<Arc<Health>>| verdict(health.why_not_ready())))
        .route("/metrics", get(metrics));
    tokio::spawn(axum::serve(listener, routes.with_state(health)).into_future());
    Ok(())
}

fn verdict(fault: Option<&str>) -> (StatusCode, String) {
    (
        fault.map_or(StatusCode::OK, |_| StatusCode::SERVICE_UNAVAILABLE),
        format!("{}\n", fault.unwrap_or("ok")),
    )
}

async fn metrics() -> Result<impl IntoResponse, StatusCode> {
    let text = METRICS.render().map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)?;
    Ok(([(header::CONTENT_TYPE, "text/plain; version=0.0.4")], text))
}
