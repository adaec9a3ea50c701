//! Runs a job ahead of its turn, so that one caller's backlog does not hold up another's job.
//!
//! The job stays in the stream until it has its result. If the worker stops or dies, it is delivered in its turn.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use whisperq_protocol::names;

use super::Jobs;
use super::job::Job;
use super::ledger::Lookup;
use super::policy::Ending;

/// The most jobs that a worker runs out of turn at once.
pub const MAX_EXPEDITED: usize = 16;
const LEAST_PAUSE: Duration = Duration::from_millis(200);

impl Jobs {
    pub(super) async fn expedite(self: &Arc<Self>, id: &str) -> Result<()> {
        let Ok(permit) = self.expedited.clone().try_acquire_owned() else { return Ok(()) };
        // A worker has been given the job already.
        if !self.ledger.has_undelivered().await? {
            return Ok(());
        }
        let Lookup::Unfinished { mark, message, .. } =
            self.ledger.look_up(id, self.ledger.queued(id).await?).await?
        else {
            return Ok(());
        };
        // A job that has begun elsewhere, or was in a crash, is left to the stream.
        if self.ledger.attempts_of(&names::job_key(id), mark).await?.0.is_some() || !self.hold(mark) {
            return Ok(());
        }
        let job = Job::queued(message, &self.executor.bus, *self.result_limit.lock());
        let jobs = self.clone();
        self.executor.shutdown.tasks.spawn(async move {
            let stop = &jobs.executor.shutdown.stop;
            let mut ending = jobs.process(&job).await;
            while let Ending::GiveBack(delay) = ending
                && stop.run_until_cancelled(tokio::time::sleep(delay.max(LEAST_PAUSE))).await.is_some()
            {
                ending = jobs.process(&job).await;
            }
            jobs.held.lock().remove(&mark);
            drop(permit);
            if matches!(ending, Ending::Acknowledge) {
                jobs.remove(&job).await;
            }
        });
        Ok(())
    }

    /// Takes a job that has its result and was not delivered out of the stream. If that fails, it leaves when it is delivered.
    pub(super) async fn remove(self: &Arc<Self>, Job { mark, key, .. }: &Job) {
        let _ = self.ledger.remove(*mark).await;
        let jobs = self.clone();
        let key = key.clone();
        let mark = *mark;
        self.executor.shutdown.tasks.spawn(async move { jobs.ledger.forget_attempts(&key, mark).await });
    }
}
