//! Creates the streams and buckets that are missing, and keeps what depends on them going.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, Result, anyhow};
use async_nats::jetstream::consumer::{AckPolicy, PullConsumer, pull};
use async_nats::jetstream::stream::{self, DiscardPolicy, RetentionPolicy};
use async_nats::jetstream::{Context, object_store};
use tokio::sync::oneshot;

use super::Executor;
use super::jobs::Jobs;
use crate::settings;
use whisperq_client::nats::lacks_jetstream;
use whisperq_protocol::names;

const RETRY: Duration = Duration::from_secs(1);
/// How often a server without JetStream is asked again.
const RECHECK: Duration = Duration::from_secs(10);

/// The job stream and its buckets, as they really are.
pub struct Queue {
    pub consumer: PullConsumer,
    /// The largest message that the results bucket takes.
    pub result_limit: usize,
}

pub struct Storage {
    executor: Arc<Executor>,
    jetstream: Context,
    settings: settings::Jobs,
    max_depth: usize,
}

impl Storage {
    /// The result comes when the storage is ready, or JetStream is found absent.
    pub fn start(
        executor: Arc<Executor>,
        settings: &settings::Jobs,
        max_depth: usize,
    ) -> oneshot::Receiver<Result<()>> {
        let (tasks, jetstream) = (executor.shutdown.tasks.clone(), executor.objects.pool.jetstream.clone());
        let (settled, outcome) = oneshot::channel();
        tasks.spawn(Self { executor, jetstream, settings: settings.clone(), max_depth }.keep(Some(settled)));
        outcome
    }

    async fn keep(self, mut settled: Option<oneshot::Sender<Result<()>>>) {
        let stop = &self.executor.shutdown.stop;
        let mut settle = |outcome: Result<()>| settled.take().map(|settled| settled.send(outcome));
        let mut jobs = None;
        let mut complaint = String::new();
        while let Some(prepared) = stop.run_until_cancelled(self.prepare(jobs.is_none())).await {
            let mut pause = RETRY;
            match prepared {
                Ok(Some(queue)) => {
                    complaint.clear();
                    if jobs.is_none() {
                        jobs = Jobs::start(self.executor.clone(), &self.settings, self.max_depth).await.ok();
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
            stop.run_until_cancelled(tokio::time::sleep(pause)).await;
        }
    }

    /// `None` if jobs are turned off.
    async fn prepare(&self, first_time: bool) -> Result<Option<Queue>, Unprepared> {
        self.executor.bus.connection.until_confirmed().await;
        if lacks_jetstream(&self.jetstream).await {
            return Err(Unprepared::Absent);
        }
        if self.settings.enabled == Some(false) {
            // Without jobs nothing else names audio, so the server can age it out.
            self.object_stores(self.settings.audio_ttl).await.map_err(Unprepared::Failed)?;
            return Ok(None);
        }
        self.queue(first_time).await.map(Some).map_err(Unprepared::Failed)
    }

    async fn object_stores(&self, audio_age: Duration) -> Result<()> {
        let (jetstream, prefix, jobs) = (&self.jetstream, &self.executor.bus.prefix, &self.settings);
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
        let stream = self.jetstream.get_or_create_stream(stream::Config {
            name: format!("KV_{bucket}"),
            subjects: vec![format!("$KV.{bucket}.>")],
            max_messages_per_subject: 1,
            discard: DiscardPolicy::New,
            allow_rollup: true,
            allow_direct: true,
            deny_delete: true,
            max_age,
            max_bytes: limit(max_bytes),
            num_replicas: self.settings.replicas,
            ..Default::default()
        });
        Ok(stream.await.context(bucket)?.cached_info().config.clone())
    }

    /// The stream comes last, so that no job is accepted before its result has a place.
    async fn queue(&self, first_time: bool) -> Result<Queue> {
        let (jetstream, prefix, jobs) = (&self.jetstream, &self.executor.bus.prefix, &self.settings);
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
