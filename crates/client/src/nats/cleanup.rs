//! Work that a dropped future leaves to be done.

use std::time::Duration;

use tokio::runtime::Handle;
use tokio_util::task::TaskTracker;

/// How long cleanup is waited for. A server that is up needs far less.
const MAX_WAIT: Duration = Duration::from_millis(1500);

#[derive(Clone, Default)]
pub struct Cleanup(TaskTracker);

impl Cleanup {
    /// Outside a runtime nothing is done.
    pub fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) {
        if let Ok(runtime) = Handle::try_current() {
            self.0.spawn_on(work, &runtime);
        }
    }

    /// Waits a moment for the work, which goes on even if this is dropped.
    pub async fn run(&self, work: impl Future<Output = ()> + Send + 'static) {
        let _ = tokio::time::timeout(MAX_WAIT, self.0.spawn(work)).await;
    }

    /// Waits a moment for all the work.
    pub async fn finish(&self) {
        self.0.close();
        let _ = tokio::time::timeout(MAX_WAIT, self.0.wait()).await;
    }
}
