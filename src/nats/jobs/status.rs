//! `whisperq.status.<id>`

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use async_nats::{Message, Request};
use futures_util::StreamExt;
use serde_json::json;
use tokio::sync::Semaphore;

use super::Jobs;
use super::ledger::{Attempts, Mark, StoredResult};
use crate::nats::message;
use whisperq_client::nats::last_message;
use whisperq_protocol::{Answer, Error, names};

/// Each fetches a whole job from the stream, so only this many run at once.
const LOOKUPS: usize = 16;
const MOST_WAITING: usize = 4096;
const PEER_PATIENCE: Duration = Duration::from_millis(300);

struct Limits {
    waiting: Arc<Semaphore>,
    lookups: Semaphore,
}

impl Jobs {
    pub(super) async fn start_status(self: &Arc<Self>) -> Result<()> {
        let (client, prefix) = (&self.bus.connection.client, &self.bus.prefix);
        let mut questions =
            client.queue_subscribe(names::status(prefix) + ">", names::QUEUE_GROUP.into()).await?;
        let mut peers = client.subscribe(self.bus.internal(&format!("running.{}", self.bus.worker))).await?;
        let limits = Arc::new(Limits {
            waiting: Semaphore::new(MOST_WAITING).into(),
            lookups: Semaphore::new(LOOKUPS),
        });
        let jobs = self.clone();
        self.shutdown.tasks.spawn(async move {
            loop {
                tokio::select! {
                    Some(question) = questions.next() => jobs.take_question(question, &limits),
                    Some(question) = peers.next() => {
                        let seq = str::from_utf8(&question.payload).ok().and_then(|seq| seq.parse().ok());
                        let running = seq.is_some_and(|seq| jobs.held().get(&seq) == Some(&true));
                        jobs.bus.tell_peer(&question, if running { "running" } else { "" }).await;
                    }
                    () = jobs.shutdown.stop.cancelled() => break,
                }
            }
            for question in jobs.bus.connection.leave(questions).await {
                jobs.take_question(question, &limits);
            }
        });
        Ok(())
    }

    fn take_question(self: &Arc<Self>, question: Message, limits: &Arc<Limits>) {
        let Some(reply) = self.bus.reply_subject(&question) else { return };
        let id = question.subject[names::status(&self.bus.prefix).len()..].to_owned();
        let encoding = message::encoding(question.headers.as_ref());
        let (jobs, limits, permit) =
            (self.clone(), limits.clone(), limits.waiting.clone().try_acquire_owned());
        self.shutdown.tasks.spawn(async move {
            let status = match permit {
                Ok(_permit) => {
                    let _turn = limits.lookups.acquire().await;
                    jobs.status(&id)
                        .await
                        .map_err(|error| Error::internal(format!("JetStream did not answer: {error}")))
                }
                Err(_) => Err(Error::busy("too many status requests are waiting", Duration::from_secs(1))),
            };
            let body = match &status {
                Ok((seq, state)) => encoding.encode(&json!({"id": id, "seq": seq, "state": state})),
                Err(error) => encoding.encode(&Answer::failure(&id, error.clone())),
            };
            jobs.bus.publish(&reply, body, status.err().as_ref(), encoding).await;
        });
    }

    async fn status(&self, id: &str) -> Result<(Option<u64>, &'static str)> {
        let (key, subject) = (names::job_key(id), names::jobs(&self.bus.prefix) + id);
        // A job leaves the stream only after its result is stored, so the stream is read first.
        let queued =
            if names::is_literal(&subject) { last_message(&self.ledger.jobs, &subject).await? } else { None };
        let queued = queued.map(|message| Mark::new(message.sequence, message.time));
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
    async fn is_running(&self, key: &str, job: Mark) -> Result<bool> {
        let (attempts, _) = self.ledger.attempts.get::<Attempts>(key).await?;
        let Some(attempts) =
            attempts.filter(|attempts| attempts.mark == job && names::is_token(&attempts.worker))
        else {
            return Ok(false);
        };
        let subject = self.bus.internal(&format!("running.{}", attempts.worker));
        let question = Request::new().payload(job.seq.to_string().into()).timeout(Some(PEER_PATIENCE));
        Ok(self
            .bus
            .connection
            .client
            .send_request(subject, question)
            .await
            .is_ok_and(|answer| !answer.payload.is_empty()))
    }
}
