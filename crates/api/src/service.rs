//! The trait that front ends call, whether the models run in a pool or in this process.

use std::time::Duration;

use serde::Serialize;
use whisperq_protocol::{Options, Progress, Reply};

use crate::{Error, LiveAudio, LiveEvents, LiveOptions};

#[async_trait::async_trait]
pub trait Transcribe: Send + Sync {
    /// The same models, with `busy` retried for this long.
    fn retrying_busy_for(&self, max_wait: Duration) -> Box<dyn Transcribe>;

    /// `file` is positioned at its start. Dropping the future cancels the work.
    async fn transcribe_file(
        &self,
        file: tokio::fs::File,
        options: &Options,
        on_progress: &mut (dyn FnMut(Progress) + Send),
    ) -> Result<Reply, Error>;

    async fn open_stream(&self, options: &LiveOptions) -> Result<(LiveAudio, LiveEvents), Error>;

    /// The processes that run the models.
    async fn list_workers(&self) -> Result<Vec<WorkerStatus>, Error>;

    /// Each model's name, once for each worker that has it. No worker is an error.
    async fn list_models(&self) -> Result<Vec<String>, Error>;

    /// Fails at once if no call could succeed now.
    fn check_ready(&self) -> Result<(), Error>;
}

#[derive(Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct WorkerStatus {
    pub worker: String,
    pub model: String,
    /// All the worker's models, from `model` on.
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
    /// The worker is still trying to download `audio.voice_model`, and uses the simpler detector meanwhile.
    pub voice_model_missing: bool,
}
