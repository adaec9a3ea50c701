//! Creates the streams and buckets that are missing, and keeps what depends on them going.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, Result, anyhow};
use async_nats::jetstream::consumer::{AckPolicy, PullConsumer, pull};
use async_nats::jetstream::context::AccountErrorKind;
use async_nats::jetstream::stream::{self, DiscardPolicy, RetentionPolicy};
use async_nats::jetstream::{Context, ErrorCode, object_store};
use tokio::sync::oneshot;

use super::Worker;
use super::jobs::Jobs;
use crate::protocol::names;

const RETRY: Duration = Duration::from_secs(1);
/// How often a server without JetStream is asked again.
const RECHECK: Duration = Duration::from_secs(10);

/// The job stream and its buckets, as they really are.
pub struct Queue {
    pub consumer: PullConsumer,
    /// The largest message that the results bucket takes.
    pub result_limit: usize,
}

/// True only if JetStream is certainly not there; a cluster without a leader may yet have it.
pub async fn is_absent(jetstream: &Context) -> bool {
    jetstream.query_account().await.is_err_and(|error| match error.kind() {
        AccountErrorKind::JetStreamUnavailable => true,
        AccountErrorKind::JetStream(error) => {
            [ErrorCode::JETSTREAM_NOT_ENABLED, ErrorCode::JETSTREAM_NOT_ENABLED_FOR_ACCOUNT]
                .contains(&error.error_code())
        }
        _ => false,
    })
}

impl Worker {
    /// The result comes when the storage is ready, or JetStream is found absent.
    pub(super) fn start_storage(self: &Arc<Self>) -> oneshot::Receiver<Result<()>> {
        let (settled, outcome) = oneshot::channel();
        self.tasks.spawn(self.clone().keep_storage(Some(settled)));
        outcome
    }

    async fn keep_storage(self: Arc<Self>, mut settled: Option<oneshot::Sender<Result<()>>>) {
        let mut settle = |outcome: Result<()>| settled.take().map(|settled| settled.send(outcome));
        let mut jobs = None;
        let mut complaint = String::new();
        while let Some(prepared) = self.stop.run_until_cancelled(self.prepare(jobs.is_none())).await {
            let mut pause = RETRY;
            match prepared {
                Ok(Some(queue)) => {
                    complaint.clear();
                    if jobs.is_none() {
                        jobs = Jobs::start(self.clone()).await.ok();
                    }
                    settle(Ok(()));
                    if let Some(jobs) = &jobs {
                        // Returns on any trouble, such as a server that has lost its streams.
                        jobs.pull(&queue).await;
                        pause = RETRY / 10;
                    }
                }
                Ok(None) => {
                    settle(Ok(()));
                    return;
                }
                Err(Unprepared::Absent) => {
                    let text = "the NATS server has no JetStream, so durable jobs and objects are off";
                    if std::mem::replace(&mut complaint, text.into()) != text {
                        tracing::warn!("{text}");
                    }
                    settle(Err(anyhow!(
                        "jobs.enabled is true, but the NATS server has no JetStream; start it with -js"
                    )));
                    pause = if jobs.is_some() { RETRY } else { RECHECK };
                }
                Err(Unprepared::Failed(error)) => {
                    let text = format!("{error:#}");
                    if std::mem::replace(&mut complaint, text.clone()) != text {
                        tracing::warn!(cause = text, "cannot prepare JetStream; trying again");
                    }
                }
            }
            self.stop.run_until_cancelled(tokio::time::sleep(pause)).await;
        }
    }

    /// `None` if jobs are turned off.
    async fn prepare(&self, first_time: bool) -> Result<Option<Queue>, Unprepared> {
        self.connection.until_confirmed().await;
        if is_absent(&self.objects.jetstream).await {
            return Err(Unprepared::Absent);
        }
        if self.settings.jobs.enabled == Some(false) {
            // Without jobs nothing else names audio, so the server can age it out.
            self.object_stores(self.settings.jobs.audio_ttl).await.map_err(Unprepared::Failed)?;
            return Ok(None);
        }
        self.queue(first_time).await.map(Some).map_err(Unprepared::Failed)
    }

    async fn object_stores(&self, audio_age: Duration) -> Result<()> {
        let (jetstream, prefix, jobs) =
            (&self.objects.jetstream, &self.settings.nats.prefix, &self.settings.jobs);
        for (bucket, max_age) in
            [(names::audio_bucket(prefix), audio_age), (names::replies_bucket(prefix), jobs.results_ttl)]
        {
            if jetstream.get_object_store(&bucket).await.is_err() {
                let config = object_store::Config {
                    bucket: bucket.clone(),
                    max_age,
                    max_bytes: limit(jobs.objects_max_bytes),
                    num_replicas: jobs.replicas,
                    ..Default::default()
                };
                jetstream.create_object_store(config).await.context(bucket)?;
            }
        }
        Ok(())
    }

    /// The client's own call first reads the account's limits, and cannot parse those of server 2.9.
    async fn key_value(
        &self,
        bucket: String,
        max_age: Duration,
        max_bytes: Option<usize>,
    ) -> Result<stream::Config> {
        let stream = self.objects.jetstream.get_or_create_stream(stream::Config {
            name: format!("KV_{bucket}"),
            subjects: vec![format!("$KV.{bucket}.>")],
            max_messages_per_subject: 1,
            discard: DiscardPolicy::New,
            allow_rollup: true,
            allow_direct: true,
            deny_delete: true,
            max_age,
            max_bytes: limit(max_bytes),
            num_replicas: self.settings.jobs.replicas,
            ..Default::default()
        });
        Ok(stream.await.context(bucket)?.cached_info().config.clone())
    }

    /// The stream comes last, so that no job is accepted before its result has a place.
    async fn queue(&self, first_time: bool) -> Result<Queue> {
        let (jetstream, prefix, jobs) =
            (&self.objects.jetstream, &self.settings.nats.prefix, &self.settings.jobs);
        self.object_stores(Duration::ZERO).await?;
        let results =
            self.key_value(names::results_bucket(prefix), jobs.results_ttl, jobs.results_max_bytes).await?;
        self.key_value(names::attempts_bucket(prefix), ATTEMPTS_KEPT, jobs.results_max_bytes).await?;
        let stream = jetstream.get_or_create_stream(stream::Config {
            name: names::jobs_stream(prefix),
            subjects: vec![names::jobs(prefix) + ">"],
            retention: RetentionPolicy::WorkQueue,
            discard: DiscardPolicy::New,
            // An id that is still queued is refused.
            max_messages_per_subject: 1,
            discard_new_per_subject: true,
            max_bytes: limit(jobs.max_bytes),
            max_messages: limit(jobs.max_count),
            num_replicas: jobs.replicas,
            ..Default::default()
        });
        let stream = stream.await.context(names::jobs_stream(prefix))?;
        // Every NAK uses up a delivery, and a job past the last would stay queued for ever.
        let config = pull::Config {
            durable_name: Some(names::CONSUMER.into()),
            ack_wait: jobs.ack_wait,
            max_deliver: -1,
            max_ack_pending: -1,
            ..Default::default()
        };
        let consumer =
            stream.get_or_create_consumer(names::CONSUMER, config).await.context("the consumer of jobs")?;
        if first_time {
            let audio = jetstream.get_stream(format!("OBJ_{}", names::audio_bucket(prefix))).await?;
            warn_of_risks(&stream.cached_info().config, &audio.cached_info().config, &consumer);
        }
        Ok(Queue {
            consumer,
            result_limit: usize::try_from(results.max_message_size)
                .ok()
                .filter(|size| *size > 0)
                .unwrap_or(usize::MAX),
        })
    }
}

/// Longer than any job runs.
const ATTEMPTS_KEPT: Duration = Duration::from_secs(7 * 86_400);

enum Unprepared {
    Absent,
    Failed(anyhow::Error),
}

fn limit(value: Option<usize>) -> i64 {
    value.map_or(-1, |value| value as i64)
}

/// What an operator made is used as it is, but some choices break the promise not to lose a job.
fn warn_of_risks(stream: &stream::Config, audio: &stream::Config, consumer: &PullConsumer) {
    let consumer = &consumer.cached_info().config;
    let is_limited = stream.max_bytes > 0 || stream.max_messages > 0;
    let risks = [
        (!stream.max_age.is_zero(), "the job stream has a maximum age"),
        (
            stream.discard == DiscardPolicy::Old && is_limited,
            "the job stream discards old jobs when it is full",
        ),
        (stream.storage == stream::StorageType::Memory, "the job stream is kept in memory"),
        (!audio.max_age.is_zero(), "the audio bucket has a maximum age"),
        (consumer.max_deliver > 0, "the consumer limits deliveries"),
        (consumer.ack_policy != AckPolicy::Explicit, "the consumer's acks are not explicit"),
    ];
    for (_, risk) in risks.iter().filter(|(applies, _)| *applies) {
        tracing::warn!("{risk}, so jobs can be lost");
    }
}
