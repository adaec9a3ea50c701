//! Models that are fetched and loaded only when a request first needs them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::{BoxFuture, FutureExt, Shared};
use parking_lot::Mutex;

/// Decides how long a failed load stands before it is retried, so that not every request on a machine without a network
/// waits for a download to fail.
#[derive(Clone, Copy)]
pub enum Need {
    Required,
    Optional,
}

impl Need {
    fn retry_after(self) -> Duration {
        Duration::from_secs(match self {
            Self::Required => 30,
            Self::Optional => 3600,
        })
    }
}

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

    pub fn is_loaded(&self) -> bool {
        matches!(self.attempt.lock().peek(), Some(Ok(())))
    }

    pub async fn load(&self, need: Need) -> Result<(), String> {
        self.attempt_at(Instant::now(), need).await.map_err(|(cause, _)| cause)
    }

    fn attempt_at(&self, now: Instant, need: Need) -> Attempt {
        let mut latest = self.attempt.lock();
        if matches!(latest.peek(), Some(Err((_, failed))) if now > *failed + need.retry_after()) {
            *latest = attempt(self.load.clone());
        }
        latest.clone()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};

    use super::*;

    #[tokio::test]
    async fn a_failure_is_retried_soon_where_the_models_are_required_and_late_where_they_are_not() {
        static TRIES: AtomicUsize = AtomicUsize::new(0);
        let deferred = Deferred::new(|| {
            anyhow::ensure!(TRIES.fetch_add(1, Ordering::Relaxed) >= 2, "offline");
            Ok(())
        });
        for (later_s, need, tries, is_loaded) in [
            (0, Need::Optional, 1, false),
            (0, Need::Required, 1, false),
            (60, Need::Optional, 1, false),
            (60, Need::Required, 2, false),
            (7200, Need::Optional, 3, true),
            (7200, Need::Required, 3, true),
        ] {
            let outcome = deferred.attempt_at(Instant::now() + Duration::from_secs(later_s), need).await;
            assert_eq!(TRIES.load(Ordering::Relaxed), tries);
            assert!(outcome.is_ok() == is_loaded && deferred.is_loaded() == is_loaded);
        }
    }
}
