//! Who is in the pool.

use std::time::Duration;

use futures_util::StreamExt;
use serde::Serialize;
use serde_json::Value;

use super::{Client, Error, unavailable};
use whisperq_protocol::names;

/// Nothing says how many will answer, so the list ends when none has for this long.
const SILENCE: Duration = Duration::from_millis(300);
const FIRST_ANSWER: Duration = Duration::from_secs(2);

#[derive(Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[doc(hidden)]
pub struct WorkerStatus {
    pub worker: String,
    pub model: String,
    /// All that it has, from `model` on.
    pub models: Vec<String>,
    pub engine: String,
    pub device: String,
    pub depth: u64,
    pub max_depth: u64,
    pub audio_s_per_s: f64,
    pub requests: u64,
    pub errors: u64,
    pub streams: u64,
    pub max_streams: u64,
    pub lag_s: Option<f64>,
    /// It is still trying to download `audio.voice_model`, and uses the simpler detector meanwhile.
    pub voice_model_missing: bool,
}

impl Client {
    #[doc(hidden)]
    pub async fn workers(&self) -> Result<Vec<WorkerStatus>, Error> {
        self.check_connection()?;
        let (client, inbox) = (&self.nats, self.nats.new_inbox());
        let mut answers = client.subscribe(inbox.clone()).await.map_err(unavailable)?;
        let subject = format!("$SRV.STATS.{}", names::SERVICE);
        client.publish_with_reply(subject, inbox, "".into()).await.map_err(unavailable)?;
        let (mut workers, mut patience) = (Vec::new(), FIRST_ANSWER);
        while let Ok(Some(answer)) = tokio::time::timeout(patience, answers.next()).await {
            let stats: Value = serde_json::from_slice(&answer.payload).unwrap_or_default();
            let text =
                |path: &str| stats.pointer(path).and_then(Value::as_str).unwrap_or_default().to_owned();
            let number =
                |name: &str| stats["endpoints"][0].pointer(name).and_then(Value::as_f64).unwrap_or_default();
            let also = (2..)
                .map(|place| text(&format!("/metadata/model_{place}")))
                .take_while(|name| !name.is_empty());
            workers.extend((text("/metadata/prefix") == self.settings.nats.prefix).then(|| WorkerStatus {
                worker: text("/id"),
                model: text("/metadata/model"),
                models: [text("/metadata/model")].into_iter().chain(also).collect(),
                engine: text("/metadata/engine"),
                device: text("/metadata/device"),
                depth: number("/data/depth") as u64,
                max_depth: number("/data/max_depth") as u64,
                audio_s_per_s: number("/data/audio_s_per_s"),
                requests: number("/num_requests") as u64,
                errors: number("/num_errors") as u64,
                streams: number("/data/streams") as u64,
                max_streams: number("/data/max_streams") as u64,
                lag_s: stats["endpoints"][0]["data"]["lag_s"].as_f64(),
                voice_model_missing: stats["endpoints"][0]["data"]["voice_model_missing"] == true,
            }));
            patience = SILENCE;
        }
        workers.sort_by(|a, b| a.worker.cmp(&b.worker));
        Ok(workers)
    }

    /// An empty pool is an error.
    #[doc(hidden)]
    pub async fn some_workers(&self) -> Result<Vec<WorkerStatus>, Error> {
        Some(self.workers().await?).filter(|workers| !workers.is_empty()).ok_or_else(|| self.no_worker())
    }
}
