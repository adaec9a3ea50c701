//! A pool as a front end calls it.

use std::time::Duration;

use whisperq_api::{Error, LiveAudio, LiveEvents, LiveOptions, Transcribe, WorkerStatus};
use whisperq_protocol::{Options, Progress, Reply};

use crate::Client;

#[async_trait::async_trait]
impl Transcribe for Client {
    fn retrying_busy_for(&self, max_wait: Duration) -> Box<dyn Transcribe> {
        Box::new(self.clone().retry_busy_for(max_wait))
    }

    async fn transcribe_file(
        &self,
        file: tokio::fs::File,
        options: &Options,
        on_progress: &mut (dyn FnMut(Progress) + Send),
    ) -> Result<Reply, Error> {
        self.transcribe_with_progress(file, options, on_progress).await
    }

    async fn open_stream(&self, options: &LiveOptions) -> Result<(LiveAudio, LiveEvents), Error> {
        self.live(options).await
    }

    async fn list_workers(&self) -> Result<Vec<WorkerStatus>, Error> {
        self.workers().await
    }

    async fn list_models(&self) -> Result<Vec<String>, Error> {
        Ok(self.some_workers().await?.into_iter().flat_map(|worker| worker.models).collect())
    }

    fn check_ready(&self) -> Result<(), Error> {
        self.check_connection()
    }
}
