//! Cancels a job in the stream, whether or not a worker has it.

use std::sync::Arc;

use anyhow::Result;
use async_nats::Message;

use super::Jobs;
use super::job::Job;
use super::ledger::StoredResult;
use crate::pipeline::Answered;
use whisperq_protocol::Error;

impl Jobs {
    pub(super) async fn start_cancelling(self: &Arc<Self>) -> Result<()> {
        let jobs = self.clone();
        let answer = move |question| jobs.clone().answer_cancel(question);
        self.executor.serve_group(self.bus.internal("cancel-job"), answer).await
    }

    /// The answer is `true`, `false`, or empty after a failure.
    async fn answer_cancel(self: Arc<Self>, question: Message) {
        let cancelled = self.cancel(&String::from_utf8_lossy(&question.payload)).await;
        let warn =
            |error: &anyhow::Error| tracing::warn!(cause = format!("{error:#}"), "cannot cancel a job");
        let answer = cancelled.inspect_err(warn).map_or(String::new(), |cancelled| cancelled.to_string());
        self.bus.tell_peer(&question, &answer).await;
    }

    /// Whether such a job was unfinished, and now has `cancelled` as its result.
    async fn cancel(self: &Arc<Self>, id: &str) -> Result<bool> {
        let _turn = self.lookups.acquire().await;
        let Some((_, queued)) = self.ledger.queued(id).await? else { return Ok(false) };
        let job = Job::queued(queued, &self.bus);
        let (present, revision) = self.ledger.results.get::<StoredResult>(&job.key).await?;
        if present.is_some_and(|present| present.mark.settles(job.mark)) {
            return Ok(false);
        }
        let is_running = self.is_running(&job.key, job.mark).await?;
        let objects = self.executor.objects.named(&job.call, job.mark.queued_at_us).await;
        let (mut result, answer) = job.result(Answered::failure(id, Error::cancelled()));
        result.note_kept_audio(objects.iter().filter(|object| !object.delete_after).cloned());
        if let Err(error) = self.replace(&job, &result, revision).await {
            let (present, _) = self.ledger.results.get::<StoredResult>(&job.key).await?;
            return if present.is_some_and(|present| present.mark.settles(job.mark)) {
                Ok(false)
            } else {
                Err(error)
            };
        }
        self.executor.objects.delete_used(&objects).await;
        // A worker that runs it will find the result, announce it and acknowledge the job.
        if !is_running {
            self.executor.record(&answer, &job.call);
            self.notify(&job, result).await;
            let _ = self.ledger.remove(job.mark).await;
            let jobs = self.clone();
            self.shutdown.tasks.spawn(async move { jobs.ledger.forget_attempts(&job.key, job.mark).await });
        }
        Ok(true)
    }
}
