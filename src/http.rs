//! Serves HTTP for the gateway and the health routes. axum's own server sets no time limit for headers.

use std::pin::pin;
use std::time::Duration;

use axum::Router;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use axum::serve::Listener;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::telemetry::METRICS;

/// Returns after `stop`, when the requests in progress are answered. A request whose caller disconnects is dropped,
/// and so are all at `abandon`.
pub async fn serve(
    mut listener: TcpListener,
    routes: Router,
    header_timeout: Duration,
    stop: CancellationToken,
    abandon: CancellationToken,
) {
    let connections = TaskTracker::new();
    while let Some((socket, _)) = stop.run_until_cancelled(Listener::accept(&mut listener)).await {
        // Streamed events are small, and must not wait for one another.
        let _ = socket.set_nodelay(true);
        let service = TowerToHyperService::new(routes.clone());
        let stop = stop.clone();
        connections.spawn(abandon.clone().run_until_cancelled_owned(async move {
            let mut server = http1::Builder::new();
            server.timer(TokioTimer::new()).header_read_timeout(header_timeout);
            let mut connection = pin!(server.serve_connection(TokioIo::new(socket), service).with_upgrades());
            if stop.run_until_cancelled(connection.as_mut()).await.is_none() {
                connection.as_mut().graceful_shutdown();
                let _ = connection.await;
            }
        }));
    }
    drop(listener);
    connections.close();
    connections.wait().await;
}

/// For `/healthz` and `/readyz`.
pub fn verdict(fault: Option<String>) -> (StatusCode, String) {
    fault.map_or((StatusCode::OK, "ok\n".into()), |fault| (StatusCode::SERVICE_UNAVAILABLE, fault + "\n"))
}

pub async fn metrics() -> Result<impl IntoResponse, StatusCode> {
    let text = METRICS.render().map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)?;
    Ok(([(header::CONTENT_TYPE, "text/plain; version=0.0.4")], text))
}
