//! The worker's side of NATS. It knows nothing of audio or models.

mod connection;
mod message;
mod requests;

use std::sync::Arc;

use anyhow::Result;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::pipeline::Pipeline;
use crate::settings::Settings;
pub use connection::{Connection, addresses};

/// What the worker's tasks share.
pub struct Worker {
    connection: Connection,
    pipeline: Arc<Pipeline>,
    settings: Settings,
    tasks: TaskTracker,
    /// Take no more work.
    stop: CancellationToken,
    /// Give up what is unfinished.
    abandon: CancellationToken,
}

impl Worker {
    pub fn new(
        connection: Connection,
        pipeline: Arc<Pipeline>,
        settings: &Settings,
        stop: CancellationToken,
        abandon: CancellationToken,
    ) -> Arc<Self> {
        Arc::new(Self {
            connection,
            pipeline,
            settings: settings.clone(),
            tasks: TaskTracker::new(),
            stop,
            abandon,
        })
    }

    /// Calls `ready` once the server routes requests here, and returns when all are answered.
    pub async fn serve(self: Arc<Self>, ready: impl FnOnce()) -> Result<()> {
        let requests = self.join_group().await?;
        self.tasks.spawn(self.clone().take_requests(requests));
        if self.stop.run_until_cancelled(self.connection.until_confirmed()).await.is_some() {
            ready();
        }
        self.stop.cancelled().await;

        tracing::info!(admitted = self.pipeline.runner.depth(), "stopping");
        self.tasks.close();
        if tokio::time::timeout(self.settings.shutdown_grace, self.tasks.wait()).await.is_err() {
            tracing::warn!("shutdown.grace_s has passed; giving up unfinished work");
            self.abandon.cancel();
            let _ = tokio::time::timeout(2 * connection::PATIENCE, self.tasks.wait()).await;
        }
        // Publishing only queues, so the last replies are known to be out when this returns.
        self.connection.confirm().await;
        Ok(())
    }
}
