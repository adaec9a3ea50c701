//! Shares the live admission policy among the streams, gives it the time, and carries out its evictions.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};
use tokio_util::sync::CancellationToken;
use whisperq_core::streams::{PendingFinal, StreamId, Streams};
use whisperq_protocol::Error;

use crate::telemetry::METRICS;

#[derive(Clone, Default)]
pub struct StreamTable {
    policy: Arc<Mutex<Streams>>,
    evictions: Arc<Mutex<HashMap<StreamId, CancellationToken>>>,
}

/// One stream's place in the table, until it is dropped.
pub struct StreamSlot {
    table: StreamTable,
    pub id: StreamId,
    channels: usize,
    /// Cancelled when the stream must move to another worker.
    pub evicted: CancellationToken,
}

impl StreamTable {
    pub fn policy(&self) -> MutexGuard<'_, Streams> {
        self.policy.lock()
    }

    pub fn admit(&self, channels: usize, limit: usize) -> Result<StreamSlot, Error> {
        // Held until the stream has its token, so that no eviction can miss it.
        let mut policy = self.policy();
        let id = policy.admit(Instant::now(), channels, limit)?;
        let evicted = self.evictions.lock().entry(id).or_default().clone();
        METRICS.live_streams.add(channels as i64, &[]);
        Ok(StreamSlot { table: self.clone(), id, channels, evicted })
    }

    pub fn finish(&self, pending: PendingFinal, took: Duration) {
        let evicted = self.policy().finish(Instant::now(), pending, took);
        let tokens = self.evictions.lock();
        evicted.iter().filter_map(|id| tokens.get(id)).for_each(CancellationToken::cancel);
    }

    pub fn record_lag(&self, lag: Duration) {
        METRICS.live_lag.record(lag.as_secs_f64(), &[]);
        self.policy().record_lag(Instant::now(), lag);
    }
}

impl Drop for StreamSlot {
    fn drop(&mut self) {
        self.table.policy().close(self.id);
        self.table.evictions.lock().remove(&self.id);
        METRICS.live_streams.add(-(self.channels as i64), &[]);
    }
}
