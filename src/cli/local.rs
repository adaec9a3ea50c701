//! `whisperq transcribe --local`: a worker's pipeline, in this process and without NATS.

use std::fs::File;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use futures_util::future::{self, BoxFuture, FutureExt};
use tokio::sync::mpsc;
use whisperq_client::Options;
use whisperq_core::schedule::Class;
use whisperq_protocol::wire::{self, Audio};
use whisperq_protocol::{Answer, Encoding, Error, Progress, Reply};

use super::inputs::Input;
use super::models::{self, Loading};
use super::pace::Pace;
use super::serve;
use super::transcribe::Transcriber;
use crate::pipeline::{Call, Objects, Pipeline, Reserve, UsedObject};
use crate::settings::Settings;

/// A file waits this long at most before it asks again for room in the queue.
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

pub struct Local(Pipeline);

/// It stands for the one object that its request names, and is read where it lies.
struct OpenFile(File);

impl Local {
    pub async fn load(settings: &Settings) -> Result<Self> {
        serve::keep_audio_off_the_heap();
        Ok(Self(models::load(&settings.runtime, Loading::WhenNeeded).await?))
    }

    pub fn pace(&self, settings: &Settings, timeout: Option<Duration>) -> Pace {
        let rows: usize = self.0.runner.engines().iter().map(|info| info.rows).sum();
        // The next files are decoded while the engine is full.
        Pace::new(1, (2 * rows).max(8).min(settings.runtime.schedule.max_depth), timeout)
    }

    async fn answer(
        &self,
        file: &OpenFile,
        options: &Options,
        on_progress: &mut impl FnMut(Progress),
    ) -> Answer {
        let audio = Audio::Object { object: "file".into(), delete_after: None };
        let request = wire::Request { input: wire::Input::Audio { audio }, options: options.clone() };
        let (progress, mut news) = mpsc::unbounded_channel();
        let call = Call {
            body: Encoding::MessagePack.encode(&request).into(),
            options_header: None,
            arrived: Instant::now(),
            id: None,
            // A job has no deadline but its own.
            class: Class::Job,
            priority: None,
            keep_alive: false,
            warnings: Vec::new(),
            progress: Some(progress),
            fetched: Default::default(),
            span: tracing::Span::none(),
        };
        let work = async move {
            match self.0.admit(&call) {
                Ok(admission) => self.0.answer(admission, &call, file).await.answer,
                Err(busy) => Answer::failure("", busy),
            }
        };
        let report = async {
            while let Some(progress) = news.recv().await {
                on_progress(progress);
            }
        };
        tokio::join!(work, report).0
    }

    pub async fn fault(&self) -> Result<()> {
        bail!(serve::engine_fault(&self.0).await)
    }
}

impl Transcriber for Local {
    async fn transcribe(
        &self,
        input: &Input,
        options: &Options,
        mut on_progress: impl FnMut(Progress),
    ) -> Result<Result<Reply>> {
        let file = match input.open_seekable().await {
            Ok(file) => OpenFile(file),
            Err(error) => return Ok(Err(error.into())),
        };
        loop {
            let error = match self.answer(&file, options, &mut on_progress).await {
                Answer::Reply(reply) => return Ok(Ok(*reply)),
                answer => answer.error().cloned().unwrap_or_else(|| Error::internal("there is no reply")),
            };
            // With nothing else running, it is the temporary folder that has no room, and waiting will not help.
            match error.retry_after_ms.filter(|_| self.0.runner.depth() > 0) {
                Some(ms) => tokio::time::sleep(Duration::from_millis(ms).min(LONGEST_PAUSE)).await,
                None => return Ok(Err(error.into())),
            }
        }
    }
}

impl Objects for OpenFile {
    fn fetch<'a>(&'a self, _: &'a str, _: Reserve<'a>) -> BoxFuture<'a, Result<(File, UsedObject), Error>> {
        let file = self.0.try_clone().map_err(|error| Error::internal(error.to_string()));
        future::ready(file.map(|file| (file, UsedObject::default()))).boxed()
    }
}
