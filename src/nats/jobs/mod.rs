//! Durable jobs: pulled while there is room, run, stored, and only then acknowledged.
//!
//! `policy` decides what a delivery does next, and `run` carries that out. `ledger` reads and writes the `records`.

pub mod admin;
pub mod bucket;
mod expedite;
mod job;
mod ledger;
mod needed;
mod policy;
mod questions;
mod records;
mod run;
pub mod storage;
mod supervisor;
mod sweep;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use async_nats::jetstream::{AckKind, Message};
use futures_util::StreamExt;
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, RwLock, Semaphore};
use tokio::time::{Instant, timeout_at};

use super::Executor;
use super::connection::ROUND_TRIP_TIMEOUT;
use crate::nats::call::Advance;
use crate::nats::intake;
use crate::settings;
use crate::telemetry::METRICS;
use job::Job;
use ledger::Ledger;
use policy::Ending;
use records::Mark;
use storage::Queue;
pub use supervisor::supervise;
use whisperq_protocol::Priority;

/// Stopping waits for the last pull, so that no job is sent to a worker that has gone.
const PULL_EXPIRY: Duration = Duration::from_secs(1);
const MAX_LOOKUPS: usize = 16;

pub struct Jobs {
    executor: Arc<Executor>,
    settings: settings::Jobs,
    max_depth: usize,
    ledger: Ledger,
    /// One for each job that the worker may take from the stream at once.
    permits: Arc<Semaphore>,
    expedited: Arc<Semaphore>,
    /// That of the latest `Queue`.
    result_limit: Mutex<usize>,
    /// The jobs that this worker holds, and how far each is once it has begun to run.
    held: Mutex<HashMap<Mark, Option<Arc<Mutex<Advance>>>>>,
    /// The next job is assumed to have the latest one's priority, and so to find the room that is kept for `low`.
    latest_priority: Mutex<Priority>,
    /// Permits for reading a whole job from the stream, as a status or a cancellation does.
    lookups: Semaphore,
    /// Ordinary jobs share this lock, and a job that was in a crash takes it alone.
    exclusive_run: RwLock<()>,
}

impl Jobs {
    pub async fn start(
        executor: Arc<Executor>,
        settings: &settings::Jobs,
        max_depth: usize,
    ) -> Result<Arc<Self>> {
        // Enough permits to keep the engine full, while requests keep half of the queue.
        let rows: usize = executor.pipeline.runner.engines().iter().map(|info| info.rows).sum();
        let capacity = (rows + 1).min(max_depth.div_ceil(2));
        let jobs = Arc::new(Self {
            ledger: Ledger::new(&executor.jetstream, &executor.bus.prefix, executor.objects.clone()),
            executor,
            settings: settings.clone(),
            max_depth,
            permits: Semaphore::new(capacity).into(),
            expedited: Semaphore::new(expedite::MAX_EXPEDITED).into(),
            result_limit: usize::MAX.into(),
            held: Mutex::default(),
            latest_priority: Mutex::default(),
            lookups: Semaphore::new(MAX_LOOKUPS),
            exclusive_run: RwLock::new(()),
        });
        jobs.serve_questions().await?;
        tokio::spawn(jobs.clone().sweep_audio());
        Ok(jobs)
    }

    /// Pulls for about `period`, or until the worker stops. False if a pull went wrong before that.
    pub async fn pull(self: &Arc<Self>, queue: &Queue, period: Duration) -> bool {
        let end = Instant::now() + period;
        *self.result_limit.lock() = queue.result_limit;
        let config = &queue.consumer.cached_info().config;
        let max_batch = usize::try_from(config.max_batch).ok().filter(|size| *size > 0).unwrap_or(usize::MAX);
        let expiry =
            if config.max_expires.is_zero() { PULL_EXPIRY } else { config.max_expires.min(PULL_EXPIRY) };
        let stop = &self.executor.shutdown.stop;
        while Instant::now() < end
            && let Some(Ok(mut permits)) =
                stop.run_until_cancelled(timeout_at(end, self.free_permits(max_batch))).await
        {
            // The client's continuous pull would fetch 200 ahead, while their ack timers run.
            let Ok(mut batch) =
                queue.consumer.batch().max_messages(permits.len()).expires(expiry).messages().await
            else {
                return false;
            };
            while let Some(permit) = permits.pop() {
                match tokio::time::timeout(expiry + ROUND_TRIP_TIMEOUT, batch.next()).await {
                    Ok(Some(Ok(message))) => self.accept(message, permit, queue).await,
                    Ok(None) => break,
                    Ok(Some(Err(_))) | Err(_) => return false,
                }
            }
        }
        true
    }

    async fn free_permits(&self, max_batch: usize) -> Vec<OwnedSemaphorePermit> {
        let first = self.permits.clone().acquire_owned().await.ok();
        let has_room = |priority| intake::has_room(&self.executor.pipeline, priority, 0);
        while !has_room(Priority::Normal) && !has_room(*self.latest_priority.lock()) {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        let room = self.max_depth.saturating_sub(self.executor.pipeline.runner.depth());
        let more = std::iter::from_fn(|| self.permits.clone().try_acquire_owned().ok());
        first.into_iter().chain(more).take(max_batch.min(room.max(1))).collect()
    }

    /// False if the worker holds the job already.
    fn hold(&self, job: Mark) -> bool {
        let mut held = self.held.lock();
        !held.contains_key(&job) && held.insert(job, None).is_none()
    }

    async fn accept(self: &Arc<Self>, message: Message, permit: OwnedSemaphorePermit, queue: &Queue) {
        let Executor { bus, pipeline, shutdown, .. } = &*self.executor;
        if shutdown.stop.is_cancelled() {
            return nak(&message, PULL_EXPIRY).await;
        }
        let Some(job) = Job::delivered(&message, bus, queue.result_limit) else { return };
        *self.latest_priority.lock() = pipeline.priority(job.call.priority);
        // If its ack timer has run out, a job can come again to the worker that is still running it.
        if !self.hold(job.mark) {
            return;
        }
        let config = &queue.consumer.cached_info().config;
        let ack_wait = config.backoff.iter().fold(config.ack_wait, |a, b| a.min(*b));
        let jobs = self.clone();
        shutdown.tasks.spawn(async move {
            let ending = tokio::select! {
                ending = jobs.process(&job) => ending,
                () = jobs.keep_alive(&message, ack_wait / 3) => return,
            };
            jobs.held.lock().remove(&job.mark);
            match ending {
                Ending::Acknowledge => jobs.acknowledge(&message, &job, permit).await,
                Ending::GiveBack(delay) => nak(&message, delay).await,
            }
        });
    }

    async fn acknowledge(&self, message: &Message, job: &Job, permit: OwnedSemaphorePermit) {
        if self.ledger.may_leave_stream(job.mark).await.unwrap_or(false) {
            let _ = message.ack().await;
        }
        drop(permit);
        let abandon = &self.executor.shutdown.abandon;
        abandon.run_until_cancelled(self.ledger.forget_attempts(&job.key, job.mark)).await;
    }

    /// Restarts the job's ack timer at every `interval`, and never returns.
    async fn keep_alive(&self, message: &Message, interval: Duration) {
        loop {
            tokio::time::sleep(interval).await;
            if self.executor.bus.connection.is_up() {
                let _ = message.ack_with(AckKind::Progress).await;
            }
        }
    }
}

async fn nak(message: &Message, delay: Duration) {
    METRICS.naks.add(1, &[]);
    let _ = message.ack_with(AckKind::Nak(Some(delay))).await;
}
