//! Logs, metrics and traces. Audio, prompts and transcripts go into none of them.

mod metrics;
mod otlp;
pub mod trace;

use std::io::IsTerminal;
use std::time::Duration;

use anyhow::{Context, Result};
use opentelemetry::trace::TracerProvider;
use opentelemetry_sdk::trace::SdkTracerProvider;
use tracing_subscriber::filter::{FilterExt, filter_fn};
use tracing_subscriber::prelude::*;
use tracing_subscriber::{EnvFilter, fmt};

use crate::settings::Log;
pub use metrics::{METRICS, observe_backlog};
use whisperq_hub::variable;
pub use whisperq_runtime::telemetry::label;

/// A collector that is down delays the exit by no more than this.
const LAST_EXPORT: Duration = Duration::from_secs(1);

/// Dropping this exports what is left.
pub struct Telemetry(Option<SdkTracerProvider>);

/// Only a `service` exports over OTLP, and under that name unless the variables give another.
pub fn start(settings: &Log, service: Option<&'static str>) -> Result<Telemetry> {
    let wanted = variable("RUST_LOG").unwrap_or_else(|| settings.level.clone());
    // The NATS client's debug lines hold credentials, so no setting turns those on. Its errors come back to us.
    let filter = EnvFilter::try_new(format!(
        "{wanted},async_nats=off,reqwest=warn,hyper_util=warn,rustls=warn,symphonia=off,opentelemetry=off"
    ));
    let filter =
        filter.with_context(|| format!("the setting `log.level` is not a valid filter: {wanted:?}"))?;
    let logs = fmt::layer().with_writer(std::io::stderr).with_target(false);
    let logs = if settings.json {
        logs.json().flatten_event(true).boxed()
    } else {
        logs.with_ansi(std::io::stderr().is_terminal()).boxed()
    };

    let mut problems = Vec::new();
    let provider = service.and_then(|service| otlp::start(service, &mut problems));
    let spans = provider.as_ref().map(|provider| {
        let layer = tracing_opentelemetry::layer().with_tracer(provider.tracer("whisperq"));
        let layer =
            layer.with_location(false).with_threads(false).with_target(false).with_tracked_inactivity(false);
        layer.with_filter(filter_fn(|info| info.is_span() && info.target().starts_with("whisperq")))
    });
    tracing_subscriber::registry()
        .with(logs.with_filter(filter.and(filter_fn(|info| info.is_event()))))
        .with(spans)
        .init();
    problems.iter().for_each(|problem| tracing::warn!(problem, "not exporting over OTLP"));
    Ok(Telemetry(provider))
}

impl Drop for Telemetry {
    fn drop(&mut self) {
        let provider = self.0.take();
        let (done, finished) = std::sync::mpsc::channel();
        std::thread::spawn(move || {
            let _ = provider.map(|provider| provider.shutdown());
            metrics::finish();
            done.send(())
        });
        let _ = finished.recv_timeout(LAST_EXPORT);
    }
}
