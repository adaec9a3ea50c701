//! Models that are fetched and loaded only when a request first needs them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::{BoxFuture, FutureExt, Shared};
use parking_lot::Mutex;

/// A failure stands for this long, so that requests without a network do not each wait for it.
const RETRY_AFTER: Duration = Duration::from_secs(30);

type Load = Arc<dyn Fn() -> anyhow::Result<()> + Send + Sync>;
/// A failure comes with its time.
type Attempt = Shared<BoxFuture<'static, Result<(), (String, Instant)>>>;

/// All who need the models wait for one attempt.
pub struct Deferred {
    load: Load,
    attempt: Mutex<Attempt>,
}

fn attempt(load: Load) -> Attempt {
    let loading = async move {
        let loaded = tokio::task::spawn_blocking(move || load()).await.map_err(Into::into).flatten();
        loaded.map_err(|error| (format!("{error:#}"), Instant::now()))
    };
    loading.boxed().shared()
}

impl Deferred {
    /// `load` may block.
    pub fn new(load: impl Fn() -> anyhow::Result<()> + Send + Sync + 'static) -> Self {
        let load: Load = Arc::new(load);
        Self { attempt: attempt(load.clone()).into(), load }
    }

    /// Whether `load` would wait.
    pub fn is_pending(&self) -> bool {
        self.current().peek().is_none()
    }

    pub async fn load(&self) -> Result<(), String> {
        self.current().await.map_err(|(cause, _)| cause)
    }

    fn current(&self) -> Attempt {
        let mut latest = self.attempt.lock();
        if matches!(latest.peek(), Some(Err((_, at))) if at.elapsed() > RETRY_AFTER) {
            *latest = attempt(self.load.clone());
        }
        latest.clone()
    }
}
