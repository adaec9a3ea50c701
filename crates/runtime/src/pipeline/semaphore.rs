//! Permits for work that shares the cores with inference, so that a burst cannot swamp it.

use std::sync::Arc;

use tokio::sync::Semaphore;
use whisperq_protocol::{Error, Priority};

/// Each priority has permits of its own, so that none waits behind a lower one.
pub struct PrioritySemaphore {
    high: Arc<Semaphore>,
    normal: Arc<Semaphore>,
    low: Arc<Semaphore>,
    half: usize,
}

/// One request's access to a `PrioritySemaphore`. A request holds half of the permits at most, however many items it has.
pub struct Permits {
    shared: Arc<Semaphore>,
    own: Semaphore,
}

impl PrioritySemaphore {
    pub fn new(count: usize) -> Self {
        let half = (count / 2).max(1);
        let [high, normal, low] = [count, count, half].map(|count| Arc::new(Semaphore::new(count)));
        Self { high, normal, low, half }
    }

    pub fn of(&self, priority: Priority) -> &Arc<Semaphore> {
        match priority {
            Priority::High => &self.high,
            Priority::Low => &self.low,
            _ => &self.normal,
        }
    }

    pub fn for_request(&self, priority: Priority) -> Permits {
        Permits { shared: self.of(priority).clone(), own: Semaphore::new(self.half) }
    }
}

impl Permits {
    /// Runs blocking work on another thread. The permit is held until the work ends, even if nobody waits for it any more.
    pub async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let _own = self.own.acquire().await;
        let permit = self.shared.clone().acquire_owned().await;
        let outcome = tokio::task::spawn_blocking(move || {
            let _permit = permit;
            work()
        });
        outcome.await.unwrap_or_else(|_| Err(Error::internal("the worker failed while reading the request")))
    }
}
