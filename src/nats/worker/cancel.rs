//! `whisperq.cancel.<id>`
//!
//! One worker of the queue group takes the question, so that it gets one answer. That worker has a job of that
//! id cancelled in the stream, and then gives all workers notice. Any that holds such work drops it, and says so.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use async_nats::{Message, RequestErrorKind};
use futures_util::StreamExt;
use serde_json::json;
use tokio::sync::Semaphore;
use tokio::time::{Instant, timeout, timeout_at};
use whisperq_protocol::{Error, names, quoted};

use crate::nats::Executor;

/// How long workers have to claim the id.
const CLAIM_TIMEOUT: Duration = Duration::from_secs(1);
/// A request is not left running for longer than this because JetStream is slow.
const MAX_NOTICE_DELAY: Duration = Duration::from_millis(400);
const JOB_TIMEOUT: Duration = Duration::from_secs(8);
const MAX_WAITING: usize = 4096;

pub struct Canceller {
    executor: Arc<Executor>,
    waiting: Semaphore,
}

impl Canceller {
    /// Acts on notices for as long as the worker lives, also while it drains.
    pub async fn listen(executor: Arc<Executor>) -> Result<()> {
        let cancellable = executor.cancellable.clone();
        let claim = move |notice: &Message| {
            str::from_utf8(&notice.payload).is_ok_and(|id| cancellable.cancel(id)).then(|| "claimed".into())
        };
        executor.bus.serve_peers("cancel", claim).await
    }

    /// Takes questions until the worker stops.
    pub async fn start(executor: Arc<Executor>) -> Result<()> {
        let subject = names::cancel(&executor.bus.prefix) + ">";
        let canceller = Arc::new(Self { executor: executor.clone(), waiting: Semaphore::new(MAX_WAITING) });
        executor.serve_group(subject, move |question| canceller.clone().answer(question)).await
    }

    async fn answer(self: Arc<Self>, question: Message) {
        let bus = &self.executor.bus;
        let id = &question.subject[names::cancel(&bus.prefix).len()..];
        let cancelled = match self.waiting.try_acquire() {
            _ if !names::is_token(id) => Err(Error::bad_request(format!(
                "only an id of 1 to 128 letters, digits, - or _ can be cancelled, not {}",
                quoted(id)
            ))),
            Ok(_permit) => {
                self.cancel(id).await.map_err(|error| Error::internal(format!("cannot cancel: {error}")))
            }
            Err(_) => Err(Error::busy("too many cancellations are waiting", CLAIM_TIMEOUT)),
        };
        bus.answer(&question, id, cancelled.map(|cancelled| json!({"id": id, "cancelled": cancelled}))).await;
    }

    /// The notice follows the job's stored result, so that a worker that is just beginning the job sees one of them.
    async fn cancel(&self, id: &str) -> Result<bool> {
        let deadline = Instant::now() + CLAIM_TIMEOUT;
        let mut job = pin!(self.cancel_job(id));
        let early = timeout(MAX_NOTICE_DELAY, &mut job).await;
        let mut claims = self.executor.bus.ask_all_peers("cancel", id).await?;
        let had_job = match early {
            Ok(Ok(true)) => return Ok(true),
            Ok(had_job) => had_job,
            Err(_) => job.await,
        };
        if matches!(timeout_at(deadline, claims.next()).await, Ok(Some(claim)) if !claim.payload.is_empty()) {
            return Ok(true);
        }
        if matches!(had_job, Ok(true)) {
            self.executor.bus.ask_all_peers("cancel", id).await?;
        }
        had_job
    }

    /// Asks a worker that takes jobs, which this one may not.
    async fn cancel_job(&self, id: &str) -> Result<bool> {
        match self.executor.bus.ask_peer("cancel-job", id.to_owned(), JOB_TIMEOUT).await {
            Err(error) if error.kind() == RequestErrorKind::NoResponders => Ok(false),
            answer => String::from_utf8_lossy(&answer?).parse().context("JetStream did not answer"),
        }
    }
}
