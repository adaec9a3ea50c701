//! `whisperq transcribe --local`: the models in this process, without NATS.

use std::time::Duration;

use anyhow::Result;
use whisperq_api::Error;
use whisperq_protocol::{Options, Progress, Reply};
use whisperq_runtime::pipeline::{Loading, Settings};
use whisperq_runtime::{Audio, Transcriber};

use super::backend::Backend;
use super::inputs::Input;
use super::pace::Pace;
use crate::cli::common::process;

pub async fn load(settings: &Settings) -> Result<Transcriber> {
    process::keep_audio_off_the_heap();
    Transcriber::start(settings.clone(), Loading::WhenNeeded, process::check_program()).await
}

pub fn pace(transcriber: &Transcriber, timeout: Option<Duration>) -> Pace {
    Pace::new(1, transcriber.files_at_once(), timeout)
}

impl Backend for Transcriber {
    async fn transcribe_input(
        &self,
        input: &Input,
        options: &Options,
        on_progress: impl FnMut(Progress),
    ) -> Result<Result<Reply>> {
        let reply = async {
            let audio = if input.can_be_read_again() {
                Audio::from(&input.path)
            } else {
                Audio::from_reader(input.open().await?).await?
            };
            self.transcribe_with_progress(audio, options, on_progress).await
        };
        match reply.await {
            Err(fault @ Error::Unavailable(_)) => Err(fault.into()),
            reply => Ok(reply.map_err(Into::into)),
        }
    }
}
