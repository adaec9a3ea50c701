//! The temporary folder: whether it works, and who has how much of it.

use std::io::Write;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use whisperq_protocol::Error;

/// A folder that cannot take this much is as good as full.
const PROBE_BYTES: usize = 256 << 10;

/// Why the folder cannot be used, if it cannot.
pub async fn fault() -> Option<String> {
    let probe = || tempfile::tempfile()?.write_all(&vec![1; PROBE_BYTES]);
    let error = tokio::task::spawn_blocking(probe).await.ok()?.err()?;
    Some(format!("cannot write to the temporary folder {}: {}", std::env::temp_dir().display(), error.kind()))
}

/// `queue.max_temp_bytes`
pub struct Budget {
    used: AtomicU64,
    most: u64,
}

/// One request's part of it, until this is dropped.
pub struct Lease<'a> {
    budget: &'a Budget,
    bytes: AtomicU64,
}

impl Budget {
    pub fn new(most: usize) -> Self {
        Self { used: 0.into(), most: most as u64 }
    }

    pub fn lease(&self) -> Lease<'_> {
        Lease { budget: self, bytes: 0.into() }
    }
}

impl Lease<'_> {
    /// A lone request is never refused.
    pub fn add(&self, bytes: u64) -> Result<(), Error> {
        let own = self.bytes.fetch_add(bytes, Ordering::Relaxed) + bytes;
        let all = self.budget.used.fetch_add(bytes, Ordering::Relaxed) + bytes;
        if all > self.budget.most.max(own) {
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
