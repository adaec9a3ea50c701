//! Runs a request or a job through the pipeline, and counts the answers.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use async_nats::{HeaderMap, Message};
use futures_util::{FutureExt, StreamExt};
use opentelemetry::KeyValue;
use tokio::sync::mpsc;
use tokio::time::{Instant, MissedTickBehavior, interval_at};
use tracing::Instrument;
use whisperq_client::nats::jetstream::JetStream;
use whisperq_core::schedule::Class;
use whisperq_protocol::{Answer, Heartbeat, Progress, names};
use whisperq_runtime::pipeline::Pipeline;
use whisperq_runtime::runner::Admission;

use super::cancellable::Cancellable;
use super::headers::{encoding, is_set};
use super::objects::Stores;
use super::{Bus, Shutdown, intake, message};
use crate::nats::call::{Advance, Answered, Call};
use crate::settings::Settings;
use crate::telemetry::{METRICS, trace};

const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(2);
/// However short `limits.request_timeout_s` is, a few heartbeats may be late.
const MIN_HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Executor {
    pub bus: Arc<Bus>,
    pub pipeline: Arc<Pipeline>,
    pub jetstream: JetStream,
    pub objects: Arc<Stores>,
    pub cancellable: Cancellable,
    pub shutdown: Shutdown,
    heartbeat: Heartbeat,
}

/// Why a call has no answer.
pub enum Interrupted {
    Stopping,
    Crashed,
}

impl Executor {
    pub fn new(bus: Arc<Bus>, pipeline: Arc<Pipeline>, settings: &Settings, shutdown: Shutdown) -> Self {
        let jetstream = JetStream::new(bus.connection.client.clone(), &settings.pool.nats);
        let objects = Stores::new(&jetstream, settings, settings.runtime.max_items).into();
        Self {
            bus,
            pipeline,
            jetstream,
            objects,
            cancellable: Cancellable::default(),
            shutdown,
            heartbeat: Heartbeat {
                timeout_ms: settings.pool.limits.request_timeout.max(MIN_HEARTBEAT_TIMEOUT).as_millis()
                    as u64,
            },
        }
    }

    pub async fn answer(
        &self,
        admission: Admission,
        call: &Call,
        headers: Option<&HeaderMap>,
    ) -> Result<Answered, Interrupted> {
        let mut warnings = call.warnings.clone();
        let (sender, updates) = mpsc::unbounded_channel();
        let subject = self.bus.subject_in(headers, names::PROGRESS_TO, &mut warnings);
        let progress = (subject.is_some() || call.class == Class::Job).then_some(sender);
        let work = async move {
            let objects =
                self.objects.downloader(call.class, self.pipeline.priority(call.priority), &call.fetched);
            let answering = intake::answer(&self.pipeline, admission, call, &objects, warnings, progress)
                .instrument(call.span.clone());
            AssertUnwindSafe(answering).catch_unwind().await
        };
        // Reporting ends with the call, so all progress is out before the reply.
        let report = self.report(call, headers, subject.as_deref(), updates);
        match self.shutdown.abandon.run_until_cancelled(async { tokio::join!(work, report).0 }).await {
            Some(answered) => answered.map_err(|_| Interrupted::Crashed),
            None => Err(self.interruption()),
        }
    }

    /// Notes how far the call is. With a `subject`, it publishes that, and heartbeats if they are wanted.
    async fn report(
        &self,
        call: &Call,
        headers: Option<&HeaderMap>,
        subject: Option<&str>,
        mut updates: mpsc::UnboundedReceiver<Progress>,
    ) {
        let encoding = encoding(headers);
        let heartbeats_to = subject.filter(|_| is_set(headers, names::HEARTBEAT));
        let beat = async || {
            let Some(subject) = heartbeats_to else { return };
            self.bus.publish(subject, encoding.encode(&self.heartbeat), None, encoding).await;
        };
        // The first heartbeat goes before any progress.
        beat().await;
        let mut beats = interval_at(Instant::now() + HEARTBEAT_INTERVAL, HEARTBEAT_INTERVAL);
        beats.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                progress = updates.recv() => {
                    let Some(progress) = progress else { return };
                    if progress.item.is_none() {
                        *call.advance.lock() = Advance { done_s: Some(progress.done_s), duration: progress.duration };
                    }
                    if let Some(subject) = subject {
                        self.bus.publish(subject, encoding.encode(&progress), None, encoding).await;
                    }
                }
                _ = beats.tick(), if heartbeats_to.is_some() => beat().await,
            }
        }
    }

    /// Joins the queue group for `subject`, and runs `answer` for each message until the worker stops.
    pub async fn serve_group<F: Future<Output = ()> + Send + 'static>(
        &self,
        subject: String,
        answer: impl Fn(Message) -> F + Send + 'static,
    ) -> anyhow::Result<()> {
        let connection = self.bus.connection.clone();
        let shutdown = self.shutdown.clone();
        let mut messages = connection.client.queue_subscribe(subject, names::QUEUE_GROUP.into()).await?;
        self.shutdown.tasks.spawn(async move {
            while let Some(Some(message)) = shutdown.stop.run_until_cancelled(messages.next()).await {
                shutdown.tasks.spawn(answer(message));
            }
            for message in connection.leave(messages).await {
                shutdown.tasks.spawn(answer(message));
            }
        });
        Ok(())
    }

    pub fn interruption(&self) -> Interrupted {
        if self.pipeline.runner.fault().is_some() { Interrupted::Crashed } else { Interrupted::Stopping }
    }

    /// Counts and logs an answer, without its content.
    pub fn record(&self, answer: &Answer, Call { arrived, span, class, .. }: &Call) {
        let (destination, group) = message::destination(&self.bus.prefix, *class);
        let key = if *class == Class::Job {
            "messaging.destination.template"
        } else {
            "messaging.destination.name"
        };
        let mut labels = vec![
            KeyValue::new("messaging.system", "nats"),
            KeyValue::new("messaging.operation.name", "process"),
            KeyValue::new("messaging.consumer.group.name", group),
            KeyValue::new(key, destination),
        ];
        labels.extend(answer.error().map(|error| KeyValue::new("error.type", error.code.name())));
        METRICS.duration.record(arrived.elapsed().as_secs_f64(), &labels);
        METRICS.consumed.add(1, &labels);
        trace::note(span, "messaging.message.id", answer.id().to_owned());
        trace::note(span, "whisperq.audio_s", answer.audio_seconds());
        answer.error().into_iter().for_each(|error| trace::fail(span, error.code.name()));

        let id = answer.id();
        let ms = arrived.elapsed().as_millis() as u64;
        self.pipeline.count(
            arrived.elapsed(),
            answer.audio_seconds(),
            answer.error().map(|error| error.code),
        );
        match answer.error() {
            None => tracing::info!(id, ms, audio_s = answer.audio_seconds(), "transcribed"),
            // An overloaded worker should not spend its time logging that.
            Some(error) if error.retry_after_ms.is_some() => tracing::debug!(id, "busy"),
            // Messages may quote a caller's values, so only our own faults' are logged.
            Some(error) if error.code.status() >= 500 => {
                tracing::warn!(id, ms, code = error.code.name(), cause = error.message, "failed")
            }
            Some(error) => tracing::info!(id, ms, code = error.code.name(), "refused"),
        }
    }
}
