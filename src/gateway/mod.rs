//! An HTTP front for anything that can `Transcribe`, with other services' routes, durable jobs and a page to try it.
//! It has no state of its own: what must last is in the `store`.

mod asr;
mod common;
mod guard;
mod hugging_face;
mod jobs;
mod observe;
mod openai;
mod openapi;
mod page;
mod realtime;
mod routes;
mod sites;
mod store;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use axum::Router;
use axum::extract::DefaultBodyLimit;
use axum::http::{StatusCode, header};
use axum::middleware;
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tower_http::cors::{AllowHeaders, AllowMethods, AllowOrigin, CorsLayer};
use tower_http::normalize_path::NormalizePath;
use whisperq_api::Transcribe;
use whisperq_client::Client;
use whisperq_protocol::names;

use crate::http;
use crate::settings::Settings;
use common::access_log::{self, REQUEST_ID};
use common::keyring::Keyring;
use common::meter::Meter;
use common::slots::Slots;
use common::urls::Urls;
use common::{Failure, Gateway, RETRY_AFTER_MS, UploadLimits, WARNING};
use guard::{Access, guard, guard_open};
use store::Store;
pub use store::UsageStore;

/// A server that is down delays the exit by no more than this.
const LAST_FLUSH: Duration = Duration::from_secs(2);

/// A gateway whose settings are checked, and that has its address.
pub struct Server<'a> {
    settings: &'a Settings,
    listener: TcpListener,
    keys: Arc<Keyring>,
    signing_key: Option<Vec<u8>>,
}

impl<'a> Server<'a> {
    pub async fn bind(settings: &'a Settings) -> Result<Self> {
        let keys = Keyring::start(&settings.gateway)?;
        let signing_key = settings.gateway.signing_key()?;
        raise_file_limit();
        let address = settings.gateway.listen.context("the setting `gateway.listen` must be an address")?;
        let listener = TcpListener::bind(address).await;
        let listener =
            listener.with_context(|| format!("cannot listen on {address}; choose another with --listen"))?;
        if !address.ip().is_loopback() && !settings.gateway.has_keys() {
            tracing::warn!("listening beyond loopback without gateway.key or gateway.keys_file");
        }
        Ok(Self { settings, listener, keys, signing_key })
    }

    /// Returns after `stop`, when the requests in progress are answered. Jobs and stored usage need a `pool`.
    pub async fn serve(
        self,
        backend: &dyn Transcribe,
        pool: Option<&Client>,
        stop: CancellationToken,
        abandon: CancellationToken,
    ) -> Result<()> {
        let Self { settings, listener, keys, signing_key } = self;
        let prefix = &settings.pool.nats.prefix;
        let store = pool.map(|client| Store::start(client, settings));
        let gateway = Arc::new(Gateway {
            backend: backend.retrying_busy_for(Duration::ZERO),
            subject: names::transcribe(prefix),
            job_subject: names::jobs(prefix) + "{id}",
            settings: settings.gateway.clone(),
            keys,
            meter: Meter::start(store.clone()),
            store,
            urls: Urls::new(&settings.gateway.allow_urls)?,
            signing_key,
            requests: Slots::new(settings.gateway.max_requests),
            streams: Slots::new(settings.gateway.max_streams),
            waiters: Slots::new(usize::MAX),
            tasks: TaskTracker::new(),
            stop: stop.clone(),
        });
        jobs::follow_results(&gateway, settings);
        tracing::info!(address = %listener.local_addr()?, "listening for HTTP");
        let grace = settings.shutdown_grace;
        let stopping = stop.clone();
        let late = abandon.clone();
        tokio::spawn(async move {
            stopping.cancelled().await;
            tokio::time::sleep(grace).await;
            late.cancel();
        });
        let routes = router(&gateway, settings).layer(middleware::from_fn(access_log::log));
        // Clients join a route to an address that may end in a slash.
        let routes = Router::new().fallback_service(NormalizePath::trim_trailing_slash(routes));
        http::serve(listener, routes, settings.gateway.header_timeout, stop, abandon.clone()).await;
        gateway.tasks.close();
        abandon.run_until_cancelled(gateway.tasks.wait()).await;
        let _ = tokio::time::timeout(LAST_FLUSH, gateway.meter.flush()).await;
        Ok(())
    }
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

fn router(gateway: &Arc<Gateway>, settings: &Settings) -> Router {
    let limits = |access: Access| UploadLimits::new(settings, access.is_large());
    let guarded = |access| middleware::from_fn_with_state((gateway.clone(), access, limits(access)), guard);
    let add = |router: Router<_>, openapi::Route { path, handler, access, .. }| {
        let handler = match access {
            Access::Probe | Access::Open => {
                handler.route_layer(middleware::from_fn_with_state((gateway.clone(), access), guard_open))
            }
            _ => handler
                .route_layer(DefaultBodyLimit::max(limits(access).max_body_bytes()))
                .route_layer(guarded(access)),
        };
        router.route(path, handler)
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
            "this route does not take that method; /openapi.json lists them",
        ))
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
            .expose_headers([
                WARNING,
                REQUEST_ID,
                asr::ERROR,
                header::LOCATION,
                header::RETRY_AFTER,
                RETRY_AFTER_MS,
            ])
            .max_age(Duration::from_secs(600)),
    )
}
