//! `whisperq.status.<id>`

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use async_nats::Message;
use futures_util::StreamExt;
use serde_json::json;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::Jobs;
use super::ledger::{Attempts, Mark, StoredResult};
use crate::nats::lock;
use whisperq_protocol::{Error, names};

const MOST_WAITING: usize = 4096;
const PEER_PATIENCE: Duration = Duration::from_millis(300);

impl Jobs {
    pub(super) async fn start_status(self: &Arc<Self>) -> Result<()> {
        let mut peers = self
            .bus
            .connection
            .client
            .subscribe(self.bus.internal(&format!("running.{}", self.bus.worker)))
            .await?;
        let jobs = self.clone();
        tokio::spawn(async move {
            while let Some(question) = peers.next().await {
                let seq = str::from_utf8(&question.payload).ok().and_then(|seq| seq.parse().ok());
                let running = lock(&jobs.held).iter().any(|(job, running)| *running && Some(job.seq) == seq);
                jobs.bus.tell_peer(&question, if running { "running" } else { "" }).await;
            }
        });
        let (jobs, waiting) = (self.clone(), Arc::new(Semaphore::new(MOST_WAITING)));
        let answer =
            move |question| jobs.clone().answer_status(question, waiting.clone().try_acquire_owned().ok());
        self.executor.serve_group(names::status(&self.bus.prefix) + ">", answer).await
    }

    async fn answer_status(self: Arc<Self>, question: Message, permit: Option<OwnedSemaphorePermit>) {
        if self.bus.reply_subject(&question).is_none() {
            return;
        }
        let id = &question.subject[names::status(&self.bus.prefix).len()..];
        let status = match permit {
            Some(_permit) => {
                let _turn = self.lookups.acquire().await;
                self.status(id)
                    .await
                    .map_err(|error| Error::internal(format!("JetStream did not answer: {error}")))
            }
            None => Err(Error::busy("too many status requests are waiting", Duration::from_secs(1))),
        };
        let status = status.map(|(seq, state)| json!({"id": id, "seq": seq, "state": state}));
        self.bus.answer(&question, id, status).await;
    }

    async fn status(&self, id: &str) -> Result<(Option<u64>, &'static str)> {
        // A job leaves the stream only after its result is stored, so the stream is read first.
        let (key, queued) = (names::job_key(id), self.ledger.queued(id).await?.map(|(mark, _)| mark));
        let (result, _) = self.ledger.results.get::<StoredResult>(&key).await?;
        Ok(match (result.filter(|result| queued.is_none_or(|job| result.mark.settles(job))), queued) {
            (Some(result), _) => {
                (Some(result.mark.seq), if result.answer.contains_key("error") { "failed" } else { "done" })
            }
            (None, Some(job)) => {
                (Some(job.seq), if self.is_running(&key, job).await? { "running" } else { "queued" })
            }
            (None, None) => (None, "unknown"),
        })
    }

    /// The worker on record is asked, since it may have died.
    pub(super) async fn is_running(&self, key: &str, job: Mark) -> Result<bool> {
        let (attempts, _) = self.ledger.attempts.get::<Attempts>(key).await?;
        let Some(attempts) =
            attempts.filter(|attempts| attempts.mark == job && names::is_token(&attempts.worker))
        else {
            return Ok(false);
        };
        let subject = self.bus.internal(&format!("running.{}", attempts.worker));
        let question = self.bus.connection.peer_request(job.seq.to_string().into(), PEER_PATIENCE);
        Ok(self
            .bus
            .connection
            .client
            .send_request(subject, question)
            .await
            .is_ok_and(|answer| !answer.payload.is_empty()))
    }
}
