//! Follows the results bucket. Each result comes to one gateway, and again to any until its job is counted and its
//! callback has been answered. So JetStream does the retrying, and no restart loses one.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use async_nats::jetstream::{AckKind, Message};
use futures_util::{StreamExt, TryStreamExt};
use reqwest::Url;
use time::OffsetDateTime;
use whisperq_protocol::ErrorCode;

use super::callback::{self, Receivers};
use crate::gateway::common::Gateway;
use crate::gateway::store::{Job, Record, Results, Store};
use crate::settings::Settings;
use crate::telemetry::{METRICS, label};

const BATCH: usize = 32;
/// A pull waits this long, so a gateway that stops is not sent results for longer.
const PULL_EXPIRY: Duration = Duration::from_secs(1);
/// The pause after the store has failed.
const RETRY: Duration = Duration::from_secs(1);
/// A pull that has not ended by then was lost with its connection.
const PULL_TIMEOUT: Duration = Duration::from_secs(15);
/// A job that is deleted is cancelled first. So a cancelled job's callback waits this long, to see whether the job stays.
const DELETION: Duration = Duration::from_secs(10);
const LONGEST_SWEEP_INTERVAL: Duration = Duration::from_secs(3600);
/// A younger record may be of a job that is being queued.
const LEAST_SWEPT_AGE: Duration = Duration::from_secs(60);

struct Follower {
    gateway: Arc<Gateway>,
    store: Arc<Store>,
    receivers: Receivers,
}

/// Until the gateway stops.
pub fn follow_results(gateway: &Arc<Gateway>, settings: &Settings) {
    let Some(store) = gateway.store.clone() else { return };
    tokio::spawn(sweep(store.clone(), settings.jobs.results_ttl.max(LEAST_SWEPT_AGE)));
    if gateway.signing_key.is_some() {
        ["delivered", "failed", "given_up"]
            .into_iter()
            .for_each(|outcome| METRICS.callbacks.add(0, &label("outcome", outcome)));
    }
    let follower = Arc::new(Follower { gateway: gateway.clone(), store, receivers: Receivers::new() });
    gateway.tasks.spawn(follower.run());
}

async fn sweep(store: Arc<Store>, age: Duration) {
    store.until_has_buckets().await;
    loop {
        tokio::time::sleep(age.min(LONGEST_SWEEP_INTERVAL).mul_f64(fastrand::f64())).await;
        if let Err(error) = store.jobs.sweep(age).await {
            tracing::warn!(cause = format!("{error:#}"), "cannot delete the records of expired jobs");
        }
    }
}

impl Follower {
    async fn run(self: Arc<Self>) {
        let stop = &self.gateway.stop;
        stop.run_until_cancelled(self.store.until_has_buckets()).await;
        while let Some(prepared) = stop.run_until_cancelled(self.store.consumer()).await {
            let pulled = match prepared {
                Ok(consumer) => tokio::time::timeout(PULL_TIMEOUT, self.pull(&consumer))
                    .await
                    .is_ok_and(|pulled| pulled.is_ok()),
                Err(_) => false,
            };
            if !pulled {
                self.store.doubt_consumer();
                stop.run_until_cancelled(tokio::time::sleep(RETRY)).await;
            }
        }
    }

    async fn pull(self: &Arc<Self>, Results { consumer, max_age }: &Results) -> Result<()> {
        let batch = consumer.batch().max_messages(BATCH).expires(PULL_EXPIRY).messages().await?;
        let results = batch.take_until(async {
            self.gateway.stop.cancelled().await;
            tokio::time::sleep(PULL_EXPIRY).await;
        });
        let handle = |result| async {
            self.clone().handle(result, *max_age).await;
            Ok(())
        };
        results.try_for_each_concurrent(None, handle).await.map_err(anyhow::Error::from_boxed)
    }

    async fn handle(self: Arc<Self>, result: Message, max_age: Option<Duration>) {
        let (record, job) = match self.settle(&result).await {
            Ok(Some(ended)) => ended,
            Ok(None) => return finish(&result, None).await,
            Err(error) => {
                tracing::warn!(cause = format!("{error:#}"), "cannot count a job; trying again");
                return finish(&result, Some(callback::pause(age(&result)))).await;
            }
        };
        let Some(url) = record.callback_url.as_deref().and_then(|url| Url::parse(url).ok()) else {
            return finish(&result, None).await;
        };
        if is_first_time(&result)
            && job.error.as_ref().is_some_and(|error| error.code == ErrorCode::Cancelled)
        {
            return finish(&result, Some(max_age.map_or(DELETION, |max_age| DELETION.min(max_age / 2))))
                .await;
        }
        let Some(slots) = self.receivers.try_take(&url) else {
            // The receiver has not been tried, so its turn comes again sooner than after a failure.
            let pause = callback::pause(age(&result)).mul_f64(0.1 + fastrand::f64() / 4.0);
            return finish(&result, Some(pause)).await;
        };
        self.gateway.tasks.clone().spawn(async move {
            let receiver = url.origin().ascii_serialization();
            let sent = callback::send(&self.gateway, url, &record, &job).await;
            drop(slots);
            let pause = sent.is_err().then(|| callback::retry_after(age(&result), max_age)).flatten();
            let outcome = match (&sent, pause) {
                (Ok(()), _) => "delivered",
                (Err(_), Some(_)) => "failed",
                (Err(_), None) => "given_up",
            };
            METRICS.callbacks.add(1, &label("outcome", outcome));
            tracing::info!(
                job = record.id,
                key = record.key,
                receiver,
                outcome,
                cause = sent.err(),
                "callback"
            );
            finish(&result, pause).await;
        });
    }

    /// Counts the job, if it came over HTTP and is still there.
    async fn settle(&self, result: &Message) -> Result<Option<(Record, Job)>> {
        let jobs = &self.store.jobs;
        let Some(record) = jobs.record(result.subject.rsplit('.').next().unwrap_or_default()).await? else {
            return Ok(None);
        };
        let Some(job) = jobs.job(&record).await?.filter(Job::has_ended) else { return Ok(None) };
        jobs.count(&record, &job, &self.store.usage).await?;
        if is_first_time(result)
            && self.gateway.keys.has_several()
            && let Some(next) = jobs.after(&record).await?
        {
            jobs.admin.expedite(&next.id).await;
        }
        Ok(Some((record, job)))
    }
}

fn is_first_time(result: &Message) -> bool {
    result.info().is_ok_and(|info| info.delivered == 1)
}

/// The time since the job's end.
fn age(result: &Message) -> Duration {
    result
        .info()
        .ok()
        .and_then(|info| (OffsetDateTime::now_utc() - info.published).try_into().ok())
        .unwrap_or_default()
}

/// The result comes again after `pause`, if there is one.
async fn finish(result: &Message, pause: Option<Duration>) {
    let _ = result.ack_with(pause.map_or(AckKind::Ack, |pause| AckKind::Nak(Some(pause)))).await;
}
