//! Answers questions about one job: its status, and its cancellation whether or not a worker has it.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use async_nats::Message;
use serde_json::json;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use whisperq_client::JobState;
use whisperq_protocol::{Answer, Error, names};

use super::Jobs;
use super::job::Job;
use super::ledger::Lookup;
use super::records::{Mark, fields};
use crate::nats::call::Advance;
use crate::nats::headers::is_set;

/// Status requests that may wait for a lookup.
const MAX_WAITING: usize = 4096;
/// How long a peer has to say whether it runs a job.
const PEER_TIMEOUT: Duration = Duration::from_millis(300);

impl Jobs {
    pub(super) async fn serve_questions(self: &Arc<Self>) -> Result<()> {
        let bus = &self.executor.bus;
        let jobs = self.clone();
        let is_running = move |question: &Message| {
            let seq = str::from_utf8(&question.payload).ok().and_then(|seq| seq.parse().ok());
            let advance = jobs
                .held
                .lock()
                .iter()
                .find_map(|(job, advance)| advance.clone().filter(|_| Some(job.seq) == seq));
            Some(advance.map(|advance| json!(*advance.lock()).to_string()).unwrap_or_default())
        };
        bus.serve_peers(&format!("running.{}", bus.worker), is_running).await?;

        let jobs = self.clone();
        let waiting = Arc::new(Semaphore::new(MAX_WAITING));
        let answer =
            move |question| jobs.clone().answer_status(question, waiting.clone().try_acquire_owned().ok());
        self.executor.serve_group(names::status(&bus.prefix) + ">", answer).await?;

        let jobs = self.clone();
        let answer = move |question| jobs.clone().answer_cancel(question);
        self.executor.serve_group(bus.internal("cancel-job"), answer).await
    }

    async fn answer_status(self: Arc<Self>, question: Message, permit: Option<OwnedSemaphorePermit>) {
        let bus = &self.executor.bus;
        if bus.reply_subject(&question).is_none() {
            return;
        }
        let id = &question.subject[names::status(&bus.prefix).len()..];
        if permit.is_some() && is_set(question.headers.as_ref(), names::EXPEDITE) {
            let _lookup = self.lookups.acquire().await;
            let _ = self.expedite(id).await;
        }
        let status = match permit {
            Some(_permit) => self
                .status(id)
                .await
                .map_err(|error| Error::internal(format!("JetStream did not answer: {error}"))),
            None => Err(Error::busy("too many status requests are waiting", Duration::from_secs(1))),
        };
        bus.answer(&question, id, status).await;
    }

    async fn status(&self, id: &str) -> Result<serde_json::Value> {
        let _permit = self.lookups.acquire().await;
        let mut advance = None;
        let (seq, state) = match self.ledger.look_up(id, self.ledger.queued(id).await?).await? {
            Lookup::Finished { result, .. } => (Some(result.mark.seq), result.state()),
            Lookup::Unfinished { mark, .. } => {
                advance = self.running(id, mark).await?;
                (Some(mark.seq), if advance.is_some() { JobState::Running } else { JobState::Queued })
            }
            Lookup::Unknown => (None, JobState::Unknown),
        };
        let mut status = fields(&json!({"id": id, "seq": seq, "state": state}));
        status.extend(fields(&advance.unwrap_or_default()));
        Ok(status.into())
    }

    /// How far the job is, if it is running. This asks the worker on record, since that may have died.
    async fn running(&self, id: &str, job: Mark) -> Result<Option<Advance>> {
        Ok(match self.ledger.attempts_of(&names::job_key(id), job).await?.0 {
            Some(attempts) => self.advance_at(&attempts.worker, job).await,
            None => None,
        })
    }

    /// `None` unless that worker says that it runs the job.
    pub(super) async fn advance_at(&self, worker: &str, job: Mark) -> Option<Advance> {
        let subject = names::is_token(worker).then(|| format!("running.{worker}"))?;
        let answer = self.executor.bus.ask_peer(&subject, job.seq.to_string(), PEER_TIMEOUT).await.ok()?;
        (!answer.is_empty()).then(|| serde_json::from_slice(&answer).unwrap_or_default())
    }

    /// The answer is `true`, `false`, or empty after a failure.
    async fn answer_cancel(self: Arc<Self>, question: Message) {
        let answer = match self.cancel(&String::from_utf8_lossy(&question.payload)).await {
            Ok(cancelled) => cancelled.to_string(),
            Err(error) => {
                tracing::warn!(cause = format!("{error:#}"), "cannot cancel a job");
                String::new()
            }
        };
        self.executor.bus.tell_peer(&question, &answer).await;
    }

    /// Whether such a job was unfinished, and has been given `cancelled` as its result.
    async fn cancel(self: &Arc<Self>, id: &str) -> Result<bool> {
        let _permit = self.lookups.acquire().await;
        // Most cancellations are of requests, and need not read the results bucket.
        let Some(queued) = self.ledger.queued(id).await? else { return Ok(false) };
        let Lookup::Unfinished { mark, message, revision } = self.ledger.look_up(id, Some(queued)).await?
        else {
            return Ok(false);
        };
        let job = Job::queued(message, &self.executor.bus, *self.result_limit.lock());
        let is_running = self.running(id, mark).await?.is_some();
        let audio = self.executor.objects.named(&job.call, mark.queued_at_us).await;
        let Some(result) = self.ledger.cancel(id, mark, &audio, revision, job.result_room).await? else {
            return Ok(false);
        };
        // A worker that runs the job will find the result, announce it and acknowledge the job.
        if !is_running {
            self.executor.record(&Answer::failure(id, Error::cancelled()), &job.call);
            self.announce(&job, result).await;
            self.remove(&job).await;
        }
        Ok(true)
    }
}
