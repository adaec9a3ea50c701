//! The temporary folder: whether it works, and who has how much of it.

use std::io::Write;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use whisperq_core::schedule::{Held, Quota};
use whisperq_protocol::{Error, Priority};

/// A folder that cannot take this much is as good as full.
const PROBE_BYTES: usize = 256 << 10;
/// A folder that had no room for a request counts as full for this long, though that request's files have gone.
const FAILURE_KEPT: Duration = Duration::from_secs(5);

static LAST_FAILURE: Mutex<Option<Instant>> = Mutex::new(None);

/// Notes that a request could not write its files.
pub fn failed(error: Error) -> Error {
    tracing::warn!(folder = %std::env::temp_dir().display(), "{}", error.message);
    *LAST_FAILURE.lock() = Some(Instant::now());
    error
}

/// Why the folder cannot be used, if it cannot.
pub async fn fault() -> Option<String> {
    let probe = tokio::task::spawn_blocking(|| tempfile::tempfile()?.write_all(&vec![1; PROBE_BYTES]));
    let cause = probe.await.ok()?.err().map(|error| error.kind().to_string()).or_else(|| {
        let failed = (*LAST_FAILURE.lock())?;
        (failed.elapsed() < FAILURE_KEPT).then(|| "a request's files did not fit".into())
    })?;
    Some(format!("cannot write to the temporary folder {}: {cause}", std::env::temp_dir().display()))
}

/// The bytes of `queue.max_temp_bytes`, and how many of them each priority holds.
pub struct Budget(Mutex<(Quota, Held)>);

/// One request's part of the budget, until this is dropped.
pub struct Lease<'a> {
    budget: &'a Budget,
    priority: Priority,
    bytes: AtomicUsize,
}

impl Budget {
    pub fn new(limit: usize) -> Self {
        Self((Quota::new(limit), Held::default()).into())
    }

    pub fn lease(&self, priority: Priority) -> Lease<'_> {
        Lease { budget: self, priority, bytes: 0.into() }
    }
}

impl Lease<'_> {
    /// A lone request is never refused.
    pub fn add(&self, bytes: u64) -> Result<(), Error> {
        let (quota, held) = &mut *self.budget.0.lock();
        let own = self.bytes.load(Ordering::Relaxed);
        let others = held.without(self.priority, own);
        let need = own + bytes as usize;
        quota.admit(Instant::now(), self.priority, others, need).map_err(|excess| {
            let cause = excess.describe("queue.max_temp_bytes", "bytes");
            let message =
                format!("the temporary folder is full: {cause}; retry after retry_after_ms, or add workers");
            Error::busy(message, Duration::from_secs(5))
        })?;
        *held = others.with(self.priority, need);
        self.bytes.store(need, Ordering::Relaxed);
        Ok(())
    }
}

impl Drop for Lease<'_> {
    fn drop(&mut self) {
        let (_, held) = &mut *self.budget.0.lock();
        *held = held.without(self.priority, *self.bytes.get_mut());
    }
}
