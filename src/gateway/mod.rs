//! A stateless HTTP front for anything that can `Transcribe`, with OpenAI's and Hugging Face's routes and a page to try it.

mod common;
mod guard;
mod hugging_face;
mod observe;
mod openai;
mod openapi;
mod page;
mod realtime;
mod routes;
mod sites;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use axum::Router;
use axum::extract::DefaultBodyLimit;
use axum::http::{StatusCode, header};
use axum::middleware;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tower_http::cors::{AllowHeaders, AllowMethods, AllowOrigin, CorsLayer};
use whisperq_api::Transcribe;
use whisperq_protocol::names;

use crate::http;
use crate::settings::Settings;
use common::{Failure, Gateway, REQUEST_ID, RETRY_AFTER_MS, WARNING};
use guard::{Access, guard, guard_open};

/// Returns after `stop`, when the requests in progress are answered.
pub async fn serve(
    backend: &dyn Transcribe,
    settings: &Settings,
    stop: CancellationToken,
    abandon: CancellationToken,
) -> Result<()> {
    settings.gateway.check_key()?;
    raise_file_limit();
    let address = settings.gateway.listen.context("the setting `gateway.listen` must be an address")?;
    let listener = tokio::net::TcpListener::bind(address).await;
    let listener =
        listener.with_context(|| format!("cannot listen on {address}; choose another with --listen"))?;
    let subject = names::transcribe(&settings.pool.nats.prefix);
    let sockets = TaskTracker::new();
    let gateway = Arc::new(Gateway {
        backend: backend.retrying_busy_for(Duration::ZERO),
        subject,
        settings: settings.gateway.clone(),
        requests: Semaphore::new(settings.gateway.max_requests).into(),
        streams: Semaphore::new(settings.gateway.max_streams).into(),
        sockets: sockets.clone(),
        stop: stop.clone(),
    });
    let routes = router(gateway);
    if !address.ip().is_loopback() && settings.gateway.key.is_none() {
        tracing::warn!("listening beyond loopback without gateway.key");
    }
    tracing::info!(address = %listener.local_addr()?, "listening for HTTP");
    let grace = settings.shutdown_grace;
    let stopping = stop.clone();
    let late = abandon.clone();
    tokio::spawn(async move {
        stopping.cancelled().await;
        tokio::time::sleep(grace).await;
        late.cancel();
    });
    http::serve(listener, routes, settings.gateway.header_timeout, stop, abandon.clone()).await;
    sockets.close();
    abandon.run_until_cancelled(sockets.wait()).await;
    Ok(())
}

/// Each caller takes a socket and each upload a file, and many systems begin with a limit of 1,024.
fn raise_file_limit() {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: two system calls, on a structure that is ours.
    unsafe {
        if libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit) == 0 {
            libc::setrlimit(libc::RLIMIT_NOFILE, &libc::rlimit { rlim_cur: limit.rlim_max, ..limit });
        }
    }
}

fn router(gateway: Arc<Gateway>) -> Router {
    let guarded = |access| middleware::from_fn_with_state((gateway.clone(), access), guard);
    let add = |router: Router<_>, route: openapi::Route| match route.access {
        Access::Probe => router.route(route.path, route.handler),
        Access::Open => router.route(
            route.path,
            route.handler.route_layer(middleware::from_fn_with_state(gateway.clone(), guard_open)),
        ),
        access => router.route(route.path, route.handler.route_layer(guarded(access))),
    };
    let refusal = |status, code, message| {
        axum::handler::Handler::layer(async move || Failure::new(status, code, message), guarded(Access::Key))
    };
    let router = (routes::all().into_iter().fold(Router::new(), add))
        .fallback(refusal(
            StatusCode::NOT_FOUND,
            "not_found",
            "there is no such route; /openapi.json lists them",
        ))
        .method_not_allowed_fallback(refusal(
            StatusCode::METHOD_NOT_ALLOWED,
            "wrong_method",
            "send audio with POST, and list models with GET",
        ))
        .layer(DefaultBodyLimit::max(gateway.settings.max_upload_bytes))
        .with_state(gateway.clone());
    let origins = match &gateway.settings.allow_origins[..] {
        [] => return router,
        [any] if any == "*" => AllowOrigin::any(),
        list => AllowOrigin::list(list.iter().filter_map(|origin| origin.parse().ok())),
    };
    // A wildcard among the headers would not cover Authorization.
    router.layer(
        CorsLayer::new()
            .allow_origin(origins)
            .allow_methods(AllowMethods::mirror_request())
            .allow_headers(AllowHeaders::mirror_request())
            .expose_headers([WARNING, REQUEST_ID, header::RETRY_AFTER, RETRY_AFTER_MS])
            .max_age(Duration::from_secs(600)),
    )
}
