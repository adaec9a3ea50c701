//! Durable jobs: pulled while there is room, run, stored, and only then acknowledged.

mod ledger;
mod run;
mod status;
mod sweep;

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::Result;
use async_nats::jetstream::{AckKind, Message};
use futures_util::StreamExt;
use tokio::sync::{OwnedSemaphorePermit, RwLock, Semaphore};

use super::connection::PATIENCE;
use super::storage::Queue;
use super::{Bus, Executor, Shutdown};
use crate::settings;
use crate::telemetry::METRICS;
use ledger::Ledger;
use run::Job;

/// Stopping waits for the last pull, so that no job is sent to a worker that has gone.
const PULL_LIFE: Duration = Duration::from_secs(1);
const RETRY_DELAY: Duration = Duration::from_secs(1);

pub struct Jobs {
    bus: Arc<Bus>,
    shutdown: Shutdown,
    executor: Arc<Executor>,
    settings: settings::Jobs,
    max_depth: usize,
    ledger: Ledger,
    permits: Arc<Semaphore>,
    /// The jobs that this worker holds, by sequence, and whether each has begun to run.
    held: Mutex<HashMap<u64, bool>>,
    /// Shared by ordinary jobs, and taken whole by one that was in a crash.
    company: RwLock<()>,
}

impl Jobs {
    pub async fn start(
        executor: Arc<Executor>,
        settings: &settings::Jobs,
        max_depth: usize,
    ) -> Result<Arc<Self>> {
        // Enough to keep the engine full, while requests keep half of the queue.
        let permits = (executor.pipeline.runner.engines().iter().map(|info| info.rows).sum::<usize>() + 1)
            .min(max_depth.div_ceil(2));
        let ledger = Ledger::open(&executor.objects.pool.jetstream, &executor.bus.prefix).await?;
        let jobs = Arc::new(Self {
            bus: executor.bus.clone(),
            shutdown: executor.shutdown.clone(),
            executor,
            settings: settings.clone(),
            max_depth,
            ledger,
            permits: Semaphore::new(permits).into(),
            held: Mutex::default(),
            company: RwLock::new(()),
        });
        jobs.start_status().await?;
        tokio::spawn(jobs.clone().sweep_audio());
        Ok(jobs)
    }

    /// Returns when the worker stops or a pull goes wrong.
    pub async fn pull(self: &Arc<Self>, queue: &Queue) {
        let config = &queue.consumer.cached_info().config;
        let most = usize::try_from(config.max_batch).ok().filter(|most| *most > 0).unwrap_or(usize::MAX);
        let life = Some(config.max_expires)
            .filter(|life| !life.is_zero())
            .map_or(PULL_LIFE, |life| life.min(PULL_LIFE));
        while let Some(mut permits) = self.shutdown.stop.run_until_cancelled(self.free_permits(most)).await {
            // The client's continuous pull would fetch 200 ahead, while their ack timers run.
            let Ok(mut batch) =
                queue.consumer.batch().max_messages(permits.len()).expires(life).messages().await
            else {
                return;
            };
            while let Some(permit) = permits.pop() {
                match tokio::time::timeout(life + PATIENCE, batch.next()).await {
                    Ok(Some(Ok(message))) => self.accept(message, permit, queue).await,
                    Ok(None) => break,
                    Ok(Some(Err(_))) | Err(_) => return,
                }
            }
        }
    }

    async fn free_permits(&self, most: usize) -> Vec<OwnedSemaphorePermit> {
        let first = self.permits.clone().acquire_owned().await.ok();
        while !self.executor.pipeline.has_room(0) {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        let room = self.max_depth.saturating_sub(self.executor.pipeline.runner.depth());
        let more = std::iter::from_fn(|| self.permits.clone().try_acquire_owned().ok());
        first.into_iter().chain(more).take(most.min(room.max(1))).collect()
    }

    async fn accept(self: &Arc<Self>, message: Message, permit: OwnedSemaphorePermit, queue: &Queue) {
        if self.shutdown.stop.is_cancelled() {
            return nak(&message, PULL_LIFE).await;
        }
        let Some(job) = Job::read(message, &self.bus, queue.result_limit) else { return };
        METRICS.redeliveries.add(job.redelivered.into(), &[]);
        // After a lapse, a job can come again to the worker that is still running it.
        if self.held().contains_key(&job.mark.seq) {
            return;
        }
        self.held().insert(job.mark.seq, false);
        let config = &queue.consumer.cached_info().config;
        let (jobs, beat) = (self.clone(), config.backoff.iter().fold(config.ack_wait, |a, b| a.min(*b)) / 3);
        self.shutdown.tasks.spawn(async move {
            tokio::select! {
                outcome = jobs.see_through(&job) => {
                    jobs.held().remove(&job.mark.seq);
                    match outcome {
                        // If this ack is lost, the next delivery finds the result and acks again.
                        Ok(()) => drop(job.message.ack().await),
                        Err(delay) => nak(&job.message, delay).await,
                    }
                }
                () = jobs.keep_alive(&job.message, beat) => {}
            }
            drop(permit);
        });
    }

    /// Never returns.
    async fn keep_alive(&self, message: &Message, beat: Duration) {
        loop {
            tokio::time::sleep(beat).await;
            if self.bus.connection.is_up() {
                let _ = message.ack_with(AckKind::Progress).await;
            }
        }
    }

    fn held(&self) -> MutexGuard<'_, HashMap<u64, bool>> {
        self.held.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

async fn nak(message: &Message, delay: Duration) {
    METRICS.naks.add(1, &[]);
    let _ = message.ack_with(AckKind::Nak(Some(delay))).await;
}
