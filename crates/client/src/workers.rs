//! Who is in the pool.

use std::collections::HashMap;
use std::time::Duration;

use futures_util::StreamExt;
use serde::Deserialize;
use whisperq_api::WorkerStatus;

use super::{Client, Error, no_worker};
use whisperq_protocol::names;

/// Nothing says how many workers will answer, so the list ends when none has for this long.
const SILENCE: Duration = Duration::from_millis(300);
const FIRST_ANSWER: Duration = Duration::from_secs(2);

/// A worker's answer to `$SRV.STATS`.
#[derive(Deserialize)]
struct Stats {
    id: String,
    metadata: HashMap<String, String>,
    endpoints: [Endpoint; 1],
}

#[derive(Deserialize)]
struct Endpoint {
    num_requests: u64,
    num_errors: u64,
    data: Load,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Load {
    depth: u64,
    max_depth: u64,
    audio_s_per_s: Option<f64>,
    streams: u64,
    max_streams: u64,
    lag_s: Option<f64>,
    voice_model_missing: bool,
}

impl From<Stats> for WorkerStatus {
    fn from(Stats { id, metadata, endpoints: [endpoint] }: Stats) -> Self {
        let text = |name: &str| metadata.get(name).cloned().unwrap_or_default();
        let also = (2..).map_while(|place| metadata.get(&format!("model_{place}")).cloned());
        Self {
            worker: id,
            model: text("model"),
            models: [text("model")].into_iter().chain(also).collect(),
            engine: text("engine"),
            device: text("device"),
            depth: endpoint.data.depth,
            max_depth: endpoint.data.max_depth,
            audio_s_per_s: endpoint.data.audio_s_per_s.unwrap_or_default(),
            requests: endpoint.num_requests,
            errors: endpoint.num_errors,
            streams: endpoint.data.streams,
            max_streams: endpoint.data.max_streams,
            lag_s: endpoint.data.lag_s,
            voice_model_missing: endpoint.data.voice_model_missing,
        }
    }
}

impl Client {
    #[doc(hidden)]
    pub async fn workers(&self) -> Result<Vec<WorkerStatus>, Error> {
        self.check_connection()?;
        let inbox = self.nats.new_inbox();
        let mut answers = self.nats.subscribe(inbox.clone()).await.map_err(Error::unavailable)?;
        let subject = format!("$SRV.STATS.{}", names::SERVICE);
        self.nats.publish_with_reply(subject, inbox, "".into()).await.map_err(Error::unavailable)?;
        let mut workers: Vec<WorkerStatus> = Vec::new();
        let mut max_wait = FIRST_ANSWER;
        while let Ok(Some(answer)) = tokio::time::timeout(max_wait, answers.next()).await {
            let is_ours = |stats: &Stats| stats.metadata.get("prefix") == Some(&self.settings.nats.prefix);
            workers.extend(serde_json::from_slice(&answer.payload).ok().filter(is_ours).map(Into::into));
            max_wait = SILENCE;
        }
        workers.sort_by(|a, b| a.worker.cmp(&b.worker));
        Ok(workers)
    }

    /// An empty pool is an error.
    #[doc(hidden)]
    pub async fn some_workers(&self) -> Result<Vec<WorkerStatus>, Error> {
        let workers = self.workers().await?;
        if workers.is_empty() { Err(no_worker(&self.transcribe_subject())) } else { Ok(workers) }
    }
}
