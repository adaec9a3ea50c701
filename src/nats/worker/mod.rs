//! Starts and stops a worker's services. Each service owns its subjects and its state.

mod cancel;
mod discovery;
mod handoff;
mod incoming;
mod live;
mod requests;
mod room;

use std::sync::Arc;
use std::time::Duration;
use whisperq_runtime::pipeline::{INSTANCE, Pipeline};

use anyhow::Result;

use crate::nats::{Bus, Connection, Executor, Shutdown, jobs};
use crate::settings::Settings;
use cancel::Canceller;
use discovery::Discovery;
use requests::Requests;

/// How long readiness waits for JetStream, unless `jobs.enabled` insists on it.
const JETSTREAM_MAX_WAIT: Duration = Duration::from_secs(5);

/// Calls `ready` once the server routes work here, and returns when all of it is answered.
pub async fn serve(
    connection: Connection,
    pipeline: Arc<Pipeline>,
    settings: &Settings,
    shutdown: Shutdown,
    ready: impl FnOnce(),
) -> Result<()> {
    let bus = Arc::new(Bus::new(connection.clone(), &settings.pool.nats, &INSTANCE));
    let executor = Arc::new(Executor::new(bus, pipeline.clone(), settings, shutdown.clone()));
    let started = shutdown.stop.run_until_cancelled(start(&executor, settings)).await.transpose();
    if let Ok(Some(())) = started {
        ready();
        shutdown.stop.cancelled().await;
    }
    tracing::info!(admitted = pipeline.runner.depth(), "stopping");
    shutdown.drain(settings.shutdown_grace).await;
    // Publishing only queues, so the last replies are known to be out when this returns.
    connection.confirm().await;
    started.map(drop)
}

async fn start(executor: &Arc<Executor>, settings: &Settings) -> Result<()> {
    let connection = &executor.bus.connection;
    let max_depth = settings.runtime.schedule.max_depth;
    connection.until_confirmed().await;
    Canceller::listen(executor.clone()).await?;
    let storage = jobs::supervise(executor.clone(), &settings.jobs, max_depth);
    if settings.jobs.enabled == Some(true) {
        storage.await.unwrap_or(Ok(()))?;
    } else {
        let _ = tokio::time::timeout(JETSTREAM_MAX_WAIT, storage).await;
    }
    Canceller::start(executor.clone()).await?;
    Requests::start(executor.clone()).await?;
    live::Streams::start(executor.clone()).await?;
    Discovery::start(executor.clone()).await?;
    connection.until_confirmed().await;
    Ok(())
}
