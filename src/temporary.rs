//! The temporary folder: whether it works, and who has how much of it.

use std::io::Write;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use whisperq_protocol::{Error, Priority};

/// A folder that cannot take this much is as good as full.
const PROBE_BYTES: usize = 256 << 10;
/// So is one that has had no room for a request within this time. The request's files have gone since.
const FAILURE_KEPT: Duration = Duration::from_secs(5);

static LAST_FAILURE: Mutex<Option<Instant>> = Mutex::new(None);

/// Notes that a request could not write its files.
pub fn failed(error: Error) -> Error {
    tracing::warn!(folder = %std::env::temp_dir().display(), "{}", error.message);
    *LAST_FAILURE.lock().unwrap_or_else(PoisonError::into_inner) = Some(Instant::now());
    error
}

/// Why the folder cannot be used, if it cannot.
pub async fn fault() -> Option<String> {
    let probe = tokio::task::spawn_blocking(|| tempfile::tempfile()?.write_all(&vec![1; PROBE_BYTES]));
    let cause = probe.await.ok()?.err().map(|error| error.kind().to_string()).or_else(|| {
        let failed = (*LAST_FAILURE.lock().unwrap_or_else(PoisonError::into_inner))?;
        (failed.elapsed() < FAILURE_KEPT).then(|| "a request's files did not fit".into())
    })?;
    Some(format!("cannot write to the temporary folder {}: {cause}", std::env::temp_dir().display()))
}

/// `queue.max_temp_bytes`
pub struct Budget {
    used: AtomicU64,
    most: u64,
}

/// One request's part of it, until this is dropped.
pub struct Lease<'a> {
    budget: &'a Budget,
    /// What all requests together may have, for this one to add to it.
    most: u64,
    bytes: AtomicU64,
}

impl Budget {
    pub fn new(most: usize) -> Self {
        Self { used: 0.into(), most: most as u64 }
    }

    /// Low priority leaves the last quarter to others.
    pub fn lease(&self, priority: Priority) -> Lease<'_> {
        let most = if priority == Priority::Low { self.most / 4 * 3 } else { self.most };
        Lease { budget: self, most, bytes: 0.into() }
    }
}

impl Lease<'_> {
    /// A lone request is never refused.
    pub fn add(&self, bytes: u64) -> Result<(), Error> {
        let own = self.bytes.fetch_add(bytes, Ordering::Relaxed) + bytes;
        let all = self.budget.used.fetch_add(bytes, Ordering::Relaxed) + bytes;
        if all > self.most.max(own) {
            let message =
                "the temporary files are at queue.max_temp_bytes; retry after retry_after_ms, or add workers";
            return Err(Error::busy(message, Duration::from_secs(5)));
        }
        Ok(())
    }
}

impl Drop for Lease<'_> {
    fn drop(&mut self) {
        self.budget.used.fetch_sub(*self.bytes.get_mut(), Ordering::Relaxed);
    }
}
