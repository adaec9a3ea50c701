//! `whisperq serve` and `whisperq gateway --local`: load, connect, answer, drain.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use tokio_util::sync::CancellationToken;
use whisperq_runtime::pipeline::{INSTANCE, Loading, temporary};
use whisperq_runtime::{Transcriber, telemetry};

use super::common::process::{check_program, keep_audio_off_the_heap};
use super::health::{self, Health};
use crate::gateway::Server;
use crate::nats::{self, Connection, Shutdown};
use crate::settings::Settings;
use crate::telemetry::{METRICS, observe_backlog};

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

    let Some(loaded) = stop.run_until_cancelled(load(&settings)).await else { return Ok(()) };
    let pipeline = loaded?.pipeline().clone();

    let shutdown = Shutdown::new(stop.clone(), abandon.clone());
    let mut serving = std::pin::pin!(nats::serve(connection, pipeline.clone(), &settings, shutdown, || {
        health.set_ready();
        tracing::info!(worker = *INSTANCE, prefix = settings.pool.nats.prefix, "ready");
        ready();
    }));
    let fault = tokio::select! {
        result = &mut serving => return result,
        fault = pipeline.runner.broken() => fault,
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

/// The address is taken first, so that a wrong setting is found before the models are downloaded.
pub async fn local_gateway(
    settings: &Settings,
    stop: CancellationToken,
    abandon: CancellationToken,
) -> Result<()> {
    let server = Server::bind(settings).await?;
    let Some(loaded) = stop.run_until_cancelled(load(settings)).await else { return Ok(()) };
    let transcriber = loaded?;
    tokio::select! {
        outcome = server.serve(&transcriber, None, stop, abandon) => outcome,
        fault = transcriber.pipeline().runner.broken() => bail!(fault),
    }
}

async fn load(settings: &Settings) -> Result<Transcriber> {
    if let Some(fault) = temporary::fault().await {
        tracing::warn!("{fault}; set TMPDIR, or large files and uncommon formats cannot be transcribed here");
    }
    keep_audio_off_the_heap();
    telemetry::METRICS.start_at_zero();
    let transcriber = Transcriber::start(settings.runtime.clone(), Loading::AtStart, check_program()).await?;
    let pipeline = transcriber.pipeline();
    for info in pipeline.runner.engines() {
        tracing::info!(
            model = %info.model.name(),
            engine = info.name,
            device = info.device,
            threads = settings.runtime.engine.threads,
            batch_size = info.batch_size,
            rows = info.rows,
            queue_bytes = pipeline.runner.queue_bytes(),
            fold_padding = info.model.capabilities().folds_padding,
            "loaded"
        );
    }
    let observed = Arc::downgrade(pipeline);
    observe_backlog(move || Some(observed.upgrade()?.runner.backlog()));
    Ok(transcriber)
}
