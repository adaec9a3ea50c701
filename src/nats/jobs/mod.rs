//! Durable jobs: pulled while there is room, run, stored, and only then acknowledged.

pub mod admin;
mod cancel;
mod job;
mod ledger;
mod needed;
mod results;
mod run;
mod status;
mod storage;
mod supervisor;
mod sweep;

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Result;
use async_nats::jetstream::{AckKind, Message};
use futures_util::StreamExt;
use tokio::sync::{OwnedSemaphorePermit, RwLock, Semaphore};
use tokio::time::{Instant, timeout_at};

use super::connection::PATIENCE;
use super::{Bus, Executor, Shutdown, lock};
use crate::settings;
use crate::telemetry::METRICS;
use job::Job;
use ledger::{Ledger, Mark};
use storage::Queue;
pub use supervisor::supervise;
use whisperq_protocol::Priority;

/// Stopping waits for the last pull, so that no job is sent to a worker that has gone.
const PULL_LIFE: Duration = Duration::from_secs(1);
const LOOKUPS: usize = 16;
const RETRY_DELAY: Duration = Duration::from_secs(1);

pub struct Jobs {
    bus: Arc<Bus>,
    shutdown: Shutdown,
    executor: Arc<Executor>,
    settings: settings::Jobs,
    max_depth: usize,
    ledger: Ledger,
    permits: Arc<Semaphore>,
    /// The jobs that this worker holds, and whether each has begun to run.
    held: Mutex<HashMap<Mark, bool>>,
    /// That of the latest job. The next is taken to have the same, and so to find the room that is kept for low priority.
    latest_priority: Mutex<Priority>,
    /// For reading a whole job from the stream, as a status or a cancellation does.
    lookups: Semaphore,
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
        let ledger = Ledger::new(&executor.jetstream, &executor.bus.connection, &executor.bus.prefix);
        let jobs = Arc::new(Self {
            bus: executor.bus.clone(),
            shutdown: executor.shutdown.clone(),
            executor,
            settings: settings.clone(),
            max_depth,
            ledger,
            permits: Semaphore::new(permits).into(),
            held: Mutex::default(),
            latest_priority: Mutex::default(),
            lookups: Semaphore::new(LOOKUPS),
            company: RwLock::new(()),
        });
        jobs.start_status().await?;
        jobs.start_cancelling().await?;
        tokio::spawn(jobs.clone().sweep_audio());
        Ok(jobs)
    }

    /// Pulls for about `period`, or until the worker stops. False if a pull went wrong before that.
    pub async fn pull(self: &Arc<Self>, queue: &Queue, period: Duration) -> bool {
        let end = Instant::now() + period;
        let config = &queue.consumer.cached_info().config;
        let most = usize::try_from(config.max_batch).ok().filter(|most| *most > 0).unwrap_or(usize::MAX);
        let life = Some(config.max_expires)
            .filter(|life| !life.is_zero())
            .map_or(PULL_LIFE, |life| life.min(PULL_LIFE));
        while Instant::now() < end
            && let Some(Ok(mut permits)) =
                self.shutdown.stop.run_until_cancelled(timeout_at(end, self.free_permits(most))).await
        {
            // The client's continuous pull would fetch 200 ahead, while their ack timers run.
            let Ok(mut batch) =
                queue.consumer.batch().max_messages(permits.len()).expires(life).messages().await
            else {
                return false;
            };
            while let Some(permit) = permits.pop() {
                match tokio::time::timeout(life + PATIENCE, batch.next()).await {
                    Ok(Some(Ok(message))) => self.accept(message, permit, queue).await,
                    Ok(None) => break,
                    Ok(Some(Err(_))) | Err(_) => return false,
                }
            }
        }
        true
    }

    async fn free_permits(&self, most: usize) -> Vec<OwnedSemaphorePermit> {
        let first = self.permits.clone().acquire_owned().await.ok();
        let has_room = |priority| self.executor.pipeline.has_room(priority, 0);
        while !has_room(Priority::Normal) && !has_room(*lock(&self.latest_priority)) {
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
        let Some(job) = Job::delivered(&message, &self.bus, queue.result_limit) else { return };
        *lock(&self.latest_priority) = self.executor.pipeline.priority(&job.call);
        // After a lapse, a job can come again to the worker that is still running it.
        if lock(&self.held).contains_key(&job.mark) {
            return;
        }
        lock(&self.held).insert(job.mark, false);
        let config = &queue.consumer.cached_info().config;
        let (jobs, beat) = (self.clone(), config.backoff.iter().fold(config.ack_wait, |a, b| a.min(*b)) / 3);
        self.shutdown.tasks.spawn(async move {
            let outcome = tokio::select! {
                outcome = jobs.see_through(&job) => outcome,
                () = jobs.keep_alive(&message, beat) => return,
            };
            lock(&jobs.held).remove(&job.mark);
            match outcome {
                Ok(()) => jobs.acknowledge(&message, &job, permit).await,
                Err(delay) => nak(&message, delay).await,
            }
        });
    }

    /// An ack names only a sequence, so in a stream that was made anew it would remove another job. If none is
    /// sent or it is lost, the next delivery finds the result and acks again.
    async fn acknowledge(&self, message: &Message, job: &Job, permit: OwnedSemaphorePermit) {
        let asked = Instant::now();
        // An answer that a frozen worker reads late, or an ack that waits for a connection, may be out of date.
        if self.ledger.is_current(job.mark).await.unwrap_or(false)
            && asked.elapsed() < PATIENCE
            && self.bus.connection.is_up()
        {
            let _ = message.ack().await;
        }
        drop(permit);
        self.shutdown.abandon.run_until_cancelled(self.ledger.forget_attempts(&job.key, job.mark)).await;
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
}

async fn nak(message: &Message, delay: Duration) {
    METRICS.naks.add(1, &[]);
    let _ = message.ack_with(AckKind::Nak(Some(delay))).await;
}
