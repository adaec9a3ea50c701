//! Turns at work that shares the cores with inference, so that a burst must not swamp it.

use std::sync::Arc;

use tokio::sync::Semaphore;
use whisperq_protocol::{Error, Priority};

/// So many at a time for each priority, so that none waits behind a lower one.
pub struct Turns {
    high: Arc<Semaphore>,
    normal: Arc<Semaphore>,
    low: Arc<Semaphore>,
    half: usize,
}

/// One request's way to them. It takes half at most, however many items it has.
pub struct Share {
    all: Arc<Semaphore>,
    own: Semaphore,
}

impl Turns {
    pub fn new(count: usize) -> Self {
        let (half, turns) = ((count / 2).max(1), |count| Arc::new(Semaphore::new(count)));
        Self { high: turns(count), normal: turns(count), low: turns(half), half }
    }

    pub fn of(&self, priority: Priority) -> &Arc<Semaphore> {
        match priority {
            Priority::High => &self.high,
            Priority::Low => &self.low,
            _ => &self.normal,
        }
    }

    pub fn share(&self, priority: Priority) -> Share {
        Share { all: self.of(priority).clone(), own: Semaphore::new(self.half) }
    }
}

impl Share {
    /// The turn lasts as long as the work, even if nobody waits for it any more.
    pub async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let _own = self.own.acquire().await;
        let turn = self.all.clone().acquire_owned().await;
        let outcome = tokio::task::spawn_blocking(move || (work(), drop(turn)).0).await;
        outcome.unwrap_or_else(|_| Err(Error::internal("the worker failed while reading the request")))
    }
}
