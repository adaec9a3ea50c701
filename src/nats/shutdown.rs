//! How a worker's parts stop together.

use std::time::Duration;

use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::connection::ROUND_TRIP_TIMEOUT;

#[derive(Clone)]
pub struct Shutdown {
    /// Take no more work.
    pub stop: CancellationToken,
    /// Give up what is unfinished.
    pub abandon: CancellationToken,
    /// The tasks that must end before the worker does.
    pub tasks: TaskTracker,
}

impl Shutdown {
    pub fn new(stop: CancellationToken, abandon: CancellationToken) -> Self {
        Self { stop, abandon, tasks: TaskTracker::new() }
    }

    /// Lets the tasks finish within `grace`, and then gives them a moment to hand their work back.
    pub async fn drain(&self, grace: Duration) {
        self.stop.cancel();
        self.tasks.close();
        if tokio::time::timeout(grace, self.abandon.run_until_cancelled(self.tasks.wait())).await.is_err() {
            tracing::warn!("shutdown.grace_s has passed; giving up unfinished work");
        }
        self.abandon.cancel();
        let _ = tokio::time::timeout(2 * ROUND_TRIP_TIMEOUT, self.tasks.wait()).await;
    }
}
