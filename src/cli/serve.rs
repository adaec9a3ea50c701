//! `whisperq serve`: load, connect, answer, drain.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use tokio_util::sync::CancellationToken;

use super::health::{self, Health};
use super::models::{self, Loading};
use crate::nats::{self, Connection, Shutdown};
use crate::pipeline::Pipeline;
use crate::settings::Settings;
use crate::telemetry::{INSTANCE, METRICS};

/// Time for a probe to see why this worker is about to exit.
const LINGER: Duration = Duration::from_secs(5);

pub async fn serve(
    settings: Settings,
    stop: CancellationToken,
    abandon: CancellationToken,
    ready: impl FnOnce(),
) -> Result<()> {
    METRICS.start_at_zero();
    let connection = Connection::open(&settings.pool.nats, &INSTANCE).await?;
    let health = Arc::new(Health::new(connection.clone(), stop.clone()));
    if let Some(address) = settings.http_listen {
        health::listen(address, health.clone()).await?;
    }

    if let Some(fault) = crate::temporary::fault().await {
        tracing::warn!("{fault}; set TMPDIR, or large files and uncommon formats are left to other workers");
    }

    let Some(loaded) = stop.run_until_cancelled(models::load(&settings.runtime, Loading::AtStart)).await
    else {
        return Ok(());
    };
    let pipeline = Arc::new(loaded?);
    for info in pipeline.runner.engines() {
        tracing::info!(
            model = %info.model.name(),
            engine = info.name,
            device = info.device,
            threads = settings.runtime.engine.threads,
            batch_size = info.batch_size,
            rows = info.rows,
            fold_padding = info.model.capabilities().folds_padding,
            "loaded"
        );
    }

    let shutdown = Shutdown::new(stop.clone(), abandon.clone());
    let mut serving = std::pin::pin!(nats::serve(connection, pipeline.clone(), &settings, shutdown, || {
        health.set_ready();
        tracing::info!(worker = pipeline.worker, prefix = settings.pool.nats.prefix, "ready");
        ready();
    }));
    let fault = tokio::select! {
        result = &mut serving => return result,
        fault = engine_fault(&pipeline) => fault,
    };
    tracing::error!("{fault}");
    health.set_broken(fault);
    stop.cancel();
    abandon.cancel();
    serving.await?;
    if settings.http_listen.is_some() {
        tokio::time::sleep(LINGER).await;
    }
    bail!(fault)
}

pub async fn engine_fault(pipeline: &Pipeline) -> &'static str {
    loop {
        tokio::time::sleep(Duration::from_millis(500)).await;
        if let Some(fault) = pipeline.runner.fault() {
            return fault;
        }
    }
}

/// glibc learns to serve ever larger blocks from its heaps, where audio of all lengths leaves holes
/// that are never given back. Fixed thresholds stop that.
pub fn keep_audio_off_the_heap() {
    // SAFETY: calls to the C library that only set two of its parameters.
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 128 << 10);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 16 << 20);
    }
}
