//! Creates the streams and buckets that are missing.

use std::time::Duration;

use anyhow::{Result, anyhow};
use async_nats::jetstream::consumer::{AckPolicy, PullConsumer, pull};
use async_nats::jetstream::stream::{self, DiscardPolicy, RetentionPolicy};
use async_nats::jetstream::{ErrorCode, context};

use crate::nats::Executor;
use crate::settings;
use whisperq_client::nats::jetstream::JetStream;
use whisperq_client::objects::Store;
use whisperq_protocol::names;

/// The job stream and its buckets, as the server has them.
pub struct Queue {
    pub consumer: PullConsumer,
    /// The largest message that the results bucket takes.
    pub result_limit: usize,
}

pub struct Storage<'a> {
    pub executor: &'a Executor,
    pub settings: &'a settings::Jobs,
}

impl Storage<'_> {
    /// `None` if jobs are turned off.
    pub async fn prepare(&self, first_time: bool) -> Result<Option<Queue>, PrepareError> {
        self.executor.bus.connection.until_confirmed().await;
        if self.executor.jetstream.is_absent().await {
            return Err(PrepareError::Absent);
        }
        if self.settings.enabled == Some(false) {
            // Without jobs nothing else names audio, so the server can age it out.
            self.object_stores(self.settings.audio_ttl).await.map_err(PrepareError::Failed)?;
            return Ok(None);
        }
        self.queue(first_time).await.map(Some).map_err(PrepareError::Failed)
    }

    async fn ensure(&self, config: stream::Config, size: &str) -> Result<stream::Stream> {
        ensure_stream(&self.executor.jetstream, self.settings, config, size).await
    }

    /// Returns the stream of the audio store.
    async fn object_stores(&self, audio_age: Duration) -> Result<stream::Stream> {
        let stores = &self.executor.objects.pool;
        let ensure = |store: &Store, max_age: Duration| {
            let config = stream::Config {
                name: store.stream(),
                subjects: vec![store.chunks(">"), store.entries()],
                allow_rollup: true,
                max_age,
                max_bytes: limit(self.settings.objects_max_bytes),
                ..Default::default()
            };
            self.ensure(config, "jobs.objects_max_bytes")
        };
        let audio = ensure(&stores.audio, audio_age).await?;
        ensure(&stores.replies, self.settings.results_ttl).await.map(|_| audio)
    }

    async fn key_value(
        &self,
        bucket: String,
        max_age: Duration,
        max_bytes: Option<usize>,
    ) -> Result<stream::Stream> {
        self.ensure(bucket_config(&bucket, max_age, max_bytes), "jobs.results_max_bytes").await
    }

    /// The stream comes last, so that no job is accepted before its result has a place.
    async fn queue(&self, first_time: bool) -> Result<Queue> {
        let jetstream = &self.executor.jetstream;
        let prefix = &self.executor.bus.prefix;
        let jobs = self.settings;
        let audio = self.object_stores(Duration::ZERO).await?;
        let results =
            self.key_value(names::results_bucket(prefix), jobs.results_ttl, jobs.results_max_bytes).await?;
        let attempts_bytes = jobs.results_max_bytes.map(|bytes| bytes.min(ATTEMPTS_BYTES));
        self.key_value(names::attempts_bucket(prefix), ATTEMPTS_TTL, attempts_bytes).await?;
        let config = stream::Config {
            name: names::jobs_stream(prefix),
            subjects: vec![names::jobs(prefix) + ">"],
            retention: RetentionPolicy::WorkQueue,
            // An id that is still queued is refused.
            max_messages_per_subject: 1,
            discard_new_per_subject: true,
            max_bytes: limit(jobs.max_bytes),
            max_messages: limit(jobs.max_count),
            max_message_size: if jetstream.has_domain() { jetstream.max_message() as i32 } else { -1 },
            ..Default::default()
        };
        let stream = self.ensure(config, "jobs.max_bytes").await?;
        // Every NAK uses up a delivery, and a job past the last would stay queued for ever.
        let config = pull::Config {
            durable_name: Some(names::CONSUMER.into()),
            ack_wait: jobs.ack_wait,
            max_deliver: -1,
            max_ack_pending: -1,
            ..Default::default()
        };
        let consumer = ensure_consumer(&stream, names::CONSUMER, config).await?;
        let stream = &stream.cached_info().config;
        if first_time {
            warn_of_risks(stream, &audio.cached_info().config, &consumer);
            if stream.num_replicas > 1 && !self.executor.bus.connection.client.is_server_compatible(2, 10, 0)
            {
                tracing::warn!(
                    "a cluster needs NATS server 2.10 or later; this one can lose usage and keep finished jobs"
                );
            }
            if jetstream.has_domain() && !stream.allow_direct {
                tracing::warn!(
                    "the job stream lacks allow_direct, so reading a large job can break a leaf node's link"
                );
            }
        }
        let result_limit =
            usize::try_from(results.cached_info().config.max_message_size).ok().filter(|size| *size > 0);
        Ok(Queue { consumer, result_limit: result_limit.unwrap_or(usize::MAX).min(jetstream.max_message()) })
    }
}

/// Creates the stream if it is missing. `size` names the setting that gives its `max_bytes`.
pub async fn ensure_stream(
    jetstream: &JetStream,
    settings: &settings::Jobs,
    config: stream::Config,
    size: &str,
) -> Result<stream::Stream> {
    let name = config.name.clone();
    let config = stream::Config {
        discard: DiscardPolicy::New,
        allow_direct: true,
        num_replicas: settings.replicas,
        ..config
    };
    jetstream.context.get_or_create_stream(config).await.map_err(|error| {
        let code = match error.kind() {
            context::CreateStreamErrorKind::JetStream(error) => Some(error.error_code()),
            _ => None,
        };
        anyhow!("{name}: {error}{}", remedy(code, size))
    })
}

pub async fn ensure_consumer<I>(
    stream: &stream::Stream<I>,
    name: &str,
    config: pull::Config,
) -> Result<PullConsumer> {
    stream.get_or_create_consumer(name, config).await.map_err(|error| {
        let code = match error.kind() {
            stream::ConsumerErrorKind::JetStream(error) => Some(error.error_code()),
            _ => None,
        };
        anyhow!("the consumer {name}: {error}{}", remedy(code, "jobs.max_bytes"))
    })
}

/// The NATS client's `create_key_value` first reads the account's limits, and cannot parse those of server 2.9.
pub fn bucket_config(bucket: &str, max_age: Duration, max_bytes: Option<usize>) -> stream::Config {
    stream::Config {
        name: format!("KV_{bucket}"),
        subjects: vec![format!("$KV.{bucket}.>")],
        max_messages_per_subject: 1,
        allow_rollup: true,
        deny_delete: true,
        max_age,
        max_bytes: limit(max_bytes),
        ..Default::default()
    }
}

/// Attempt records last longer than any job runs.
const ATTEMPTS_TTL: Duration = Duration::from_secs(7 * 86_400);
/// Only running jobs need a record, and an account reserves the whole size.
const ATTEMPTS_BYTES: usize = 16 << 20;

/// What to change when the server refuses to make a stream or a consumer.
fn remedy(code: Option<ErrorCode>, size: &str) -> String {
    match code {
        Some(ErrorCode::STREAM_MAX_BYTES_REQUIRED) => {
            "; give jobs.max_bytes, jobs.results_max_bytes and jobs.objects_max_bytes each a size".into()
        }
        Some(
            ErrorCode::STREAM_MAX_STREAM_BYTES_EXCEEDED
            | ErrorCode::STORAGE_RESOURCES_EXCEEDED
            | ErrorCode::ACCOUNT_RESOURCES_EXCEEDED,
        ) => format!("; lower {size}, or give the account more storage"),
        Some(ErrorCode::MAXIMUM_STREAMS_LIMIT) => {
            "; a pool needs five and its gateways two, so raise the account's max_streams".into()
        }
        Some(ErrorCode::MAXIMUM_CONSUMERS_LIMIT) => {
            "; a pool needs one and its gateways one, so raise the account's max_consumers".into()
        }
        Some(
            ErrorCode::STREAM_REPLICAS_NOT_SUPPORTED | ErrorCode::CLUSTER_NO_PEERS | ErrorCode::NO_LIMITS,
        ) => "; check jobs.replicas".into(),
        _ => String::new(),
    }
}

pub enum PrepareError {
    Absent,
    Failed(anyhow::Error),
}

fn limit(value: Option<usize>) -> i64 {
    value.map_or(-1, |value| value as i64)
}

/// A stream or consumer that an operator made is used as it is, but some choices break the promise not to lose a job.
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
