//! `whisperq.cancel.<id>`
//!
//! One worker of the queue group takes the question, so that it gets one answer. That worker has a job of that
//! id cancelled in the stream, and then gives all workers notice. Any that holds such work drops it, and says so.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use async_nats::{Message, RequestErrorKind, Subscriber};
use futures_util::StreamExt;
use serde_json::json;
use tokio::sync::Semaphore;
use tokio::time::{Instant, timeout, timeout_at};
use whisperq_protocol::{Error, names, quoted};

use crate::nats::Executor;

/// For a worker to claim the id.
const CLAIM_PATIENCE: Duration = Duration::from_secs(1);
/// A request is not left running for longer than this because JetStream is slow.
const STREAM_PATIENCE: Duration = Duration::from_millis(400);
const JOB_PATIENCE: Duration = Duration::from_secs(8);
const MOST_WAITING: usize = 4096;

pub struct Canceller {
    executor: Arc<Executor>,
    waiting: Semaphore,
}

impl Canceller {
    /// Acts on notices for as long as the worker lives, also while it drains.
    pub async fn listen(executor: Arc<Executor>) -> Result<()> {
        let mut notices = executor.bus.connection.client.subscribe(executor.bus.internal("cancel")).await?;
        tokio::spawn(async move {
            while let Some(notice) = notices.next().await {
                if str::from_utf8(&notice.payload).is_ok_and(|id| executor.cancellable.cancel(id)) {
                    executor.bus.tell_peer(&notice, "claimed").await;
                }
            }
        });
        Ok(())
    }

    /// Takes questions until the worker stops.
    pub async fn start(executor: Arc<Executor>) -> Result<()> {
        let subject = names::cancel(&executor.bus.prefix) + ">";
        let canceller = Arc::new(Self { executor: executor.clone(), waiting: Semaphore::new(MOST_WAITING) });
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
            Err(_) => Err(Error::busy("too many cancellations are waiting", CLAIM_PATIENCE)),
        };
        bus.answer(&question, id, cancelled.map(|cancelled| json!({"id": id, "cancelled": cancelled}))).await;
    }

    /// The notice follows the job's stored result, so that a worker that is just beginning the job sees one of them.
    async fn cancel(&self, id: &str) -> Result<bool> {
        let deadline = Instant::now() + CLAIM_PATIENCE;
        let mut job = pin!(self.cancel_job(id));
        let early = timeout(STREAM_PATIENCE, &mut job).await;
        let mut claims = self.give_notice(id).await?;
        let (is_late, had_job) = match early {
            Ok(had_job) => (false, had_job),
            Err(_) => (true, job.await),
        };
        if !is_late && matches!(had_job, Ok(true)) {
            return had_job;
        }
        if matches!(timeout_at(deadline, claims.next()).await, Ok(Some(claim)) if !claim.payload.is_empty()) {
            return Ok(true);
        }
        if matches!(had_job, Ok(true)) {
            self.give_notice(id).await?;
        }
        had_job
    }

    /// Any worker that takes jobs does it, which this one may not.
    async fn cancel_job(&self, id: &str) -> Result<bool> {
        let connection = &self.executor.bus.connection;
        let question = connection.peer_request(id.to_owned().into(), JOB_PATIENCE);
        match connection.client.send_request(self.executor.bus.internal("cancel-job"), question).await {
            Err(error) if error.kind() == RequestErrorKind::NoResponders => Ok(false),
            answer => String::from_utf8_lossy(&answer?.payload).parse().context("JetStream did not answer"),
        }
    }

    async fn give_notice(&self, id: &str) -> Result<Subscriber> {
        let bus = &self.executor.bus;
        let (client, inbox) = (&bus.connection.client, bus.connection.peer_inbox());
        let claims = client.subscribe(inbox.clone()).await?;
        client.publish_with_reply(bus.internal("cancel"), inbox, id.to_owned().into()).await?;
        Ok(claims)
    }
}
