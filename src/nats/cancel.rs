//! `whisperq.cancel.<id>`
//!
//! One worker of the queue group takes the question, so that it gets one answer. That worker cancels a job of that
//! id in the stream, and then gives all workers notice. Any that holds such work drops it, and says so.

use std::pin::pin;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::Result;
use async_nats::{Message, Subscriber};
use futures_util::StreamExt;
use serde_json::json;
use tokio::sync::Semaphore;
use tokio::time::{Instant, timeout, timeout_at};
use whisperq_protocol::{Error, names, quoted};

use super::Executor;
use super::jobs::Jobs;

/// For a worker to claim the id.
const CLAIM_PATIENCE: Duration = Duration::from_secs(1);
/// A request is not left running for longer than this because JetStream is slow.
const STREAM_PATIENCE: Duration = Duration::from_millis(400);
const MOST_WAITING: usize = 4096;

pub struct Canceller {
    executor: Arc<Executor>,
    jobs: Arc<OnceLock<Arc<Jobs>>>,
    waiting: Semaphore,
}

impl Canceller {
    pub async fn start(executor: Arc<Executor>, jobs: Arc<OnceLock<Arc<Jobs>>>) -> Result<()> {
        let (bus, client) = (executor.bus.clone(), &executor.bus.connection.client);
        let mut notices = client.subscribe(bus.internal("cancel")).await?;
        let mut questions =
            client.queue_subscribe(names::cancel(&bus.prefix) + ">", names::QUEUE_GROUP.into()).await?;
        let canceller =
            Arc::new(Self { executor: executor.clone(), jobs, waiting: Semaphore::new(MOST_WAITING) });
        // It is not waited for: work can be cancelled while the worker drains.
        tokio::spawn(async move {
            loop {
                tokio::select! {
                    Some(notice) = notices.next() => {
                        if str::from_utf8(&notice.payload).is_ok_and(|id| executor.cancellable.cancel(id)) {
                            bus.tell_peer(&notice, "claimed").await;
                        }
                    }
                    Some(question) = questions.next() => {
                        executor.shutdown.tasks.spawn(canceller.clone().answer(question));
                    }
                    else => break,
                }
            }
        });
        Ok(())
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
        let mut job = pin!(async {
            match self.jobs.get() {
                Some(jobs) => jobs.cancel(id).await,
                None => Ok(false),
            }
        });
        let early = timeout(STREAM_PATIENCE, &mut job).await;
        let mut claims = self.give_notice(id).await?;
        let had_job = match early {
            Ok(had_job) => had_job,
            Err(_) => match job.await {
                Ok(true) => self.give_notice(id).await.map(|_| true),
                other => other,
            },
        };
        if matches!(had_job, Ok(true)) {
            return had_job;
        }
        match timeout_at(deadline, claims.next()).await {
            Ok(Some(claim)) if !claim.payload.is_empty() => Ok(true),
            _ => had_job,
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
