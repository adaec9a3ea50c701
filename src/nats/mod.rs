//! The worker's side of NATS. It knows nothing of audio or models.

mod connection;
mod discovery;
mod handoff;
mod jobs;
mod message;
mod objects;
mod requests;
mod room;
mod storage;

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use async_nats::HeaderMap;
use futures_util::FutureExt;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tracing::Instrument;

use crate::pipeline::{Admission, Answered, Call, Pipeline};
use crate::protocol::names;
use crate::settings::Settings;
pub use connection::Connection;
pub use jobs::last_message;
pub use message::size as headers_size;
pub use objects::ObjectStores;

/// How long readiness waits for JetStream, unless `jobs.enabled` insists on it.
const JETSTREAM_PATIENCE: Duration = Duration::from_secs(5);

/// What the worker's tasks share.
pub struct Worker {
    connection: Connection,
    pipeline: Arc<Pipeline>,
    settings: Settings,
    objects: ObjectStores,
    room: room::Room,
    /// Bytes for requests on their way to peers.
    leaving: Arc<Semaphore>,
    stats: discovery::Stats,
    /// Those that must end before the worker does.
    tasks: TaskTracker,
    /// Take no more work.
    stop: CancellationToken,
    /// Give up what is unfinished.
    abandon: CancellationToken,
}

/// Why a call has no answer.
enum Interrupted {
    Stopping,
    Crashed,
}

impl Worker {
    pub fn new(
        connection: Connection,
        pipeline: Arc<Pipeline>,
        settings: &Settings,
        stop: CancellationToken,
        abandon: CancellationToken,
    ) -> Arc<Self> {
        Arc::new(Self {
            objects: ObjectStores::new(&connection, settings),
            room: room::Room::default(),
            leaving: Semaphore::new(handoff::MOST_BYTES).into(),
            stats: discovery::Stats::new(),
            settings: settings.clone(),
            tasks: TaskTracker::new(),
            connection,
            pipeline,
            stop,
            abandon,
        })
    }

    /// Calls `ready` once the server routes work here, and returns when all of it is answered.
    pub async fn serve(self: Arc<Self>, ready: impl FnOnce()) -> Result<()> {
        let started = self.stop.run_until_cancelled(self.start()).await.transpose();
        if let Ok(Some(())) = started {
            ready();
            self.stop.cancelled().await;
        }
        self.stop.cancel();
        tracing::info!(admitted = self.pipeline.runner.depth(), "stopping");
        self.tasks.close();
        if tokio::time::timeout(
            self.settings.shutdown_grace,
            self.abandon.run_until_cancelled(self.tasks.wait()),
        )
        .await
        .is_err()
        {
            tracing::warn!("shutdown.grace_s has passed; giving up unfinished work");
        }
        self.abandon.cancel();
        let _ = tokio::time::timeout(2 * connection::PATIENCE, self.tasks.wait()).await;
        // Publishing only queues, so the last replies are known to be out when this returns.
        self.connection.confirm().await;
        started.map(drop)
    }

    async fn start(self: &Arc<Self>) -> Result<()> {
        self.connection.until_confirmed().await;
        let storage = self.start_storage();
        if self.settings.jobs.enabled == Some(true) {
            storage.await.unwrap_or(Ok(()))?;
        } else {
            let _ = tokio::time::timeout(JETSTREAM_PATIENCE, storage).await;
        }
        self.start_requests().await?;
        self.start_handoffs().await?;
        self.start_discovery().await?;
        self.connection.until_confirmed().await;
        Ok(())
    }

    /// Runs a call through the pipeline, unless the worker gives up first.
    async fn answer(
        &self,
        admission: Admission,
        call: &Call,
        headers: Option<&HeaderMap>,
    ) -> Result<Answered, Interrupted> {
        let (mut call, (sender, mut news)) = (call.clone(), tokio::sync::mpsc::unbounded_channel());
        let subject = self.subject_in(headers, names::PROGRESS_TO, &mut call.warnings);
        call.progress = subject.as_ref().map(|_| sender);
        let work = async move {
            let answering =
                self.pipeline.answer(admission, &call, &self.objects).instrument(call.span.clone());
            AssertUnwindSafe(answering).catch_unwind().await
        };
        // It ends with the call, so all progress is out before the reply.
        let report = async {
            while let Some((subject, progress)) = subject.as_ref().zip(news.recv().await) {
                let encoding = message::encoding(headers);
                self.publish(subject, encoding.encode(&progress), None, encoding).await;
            }
        };
        let outcome = self.abandon.run_until_cancelled(async { tokio::join!(work, report).0 }).await;
        self.room.changed();
        match outcome {
            Some(answered) => answered.map_err(|_| Interrupted::Crashed),
            None => Err(self.interruption()),
        }
    }

    fn internal(&self, name: &str) -> String {
        names::internal(&self.settings.nats.prefix, name)
    }

    fn interruption(&self) -> Interrupted {
        if self.pipeline.runner.fault().is_some() { Interrupted::Crashed } else { Interrupted::Stopping }
    }
}
