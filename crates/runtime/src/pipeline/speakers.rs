//! Fetches and loads the speaker models when a request first needs them.

use std::time::{Duration, Instant};

use anyhow::Context;
use whisperq_engine::{SpeakerFiles, load_speakers};
use whisperq_protocol::Error;

use super::Pipeline;
use super::deferred::Deferred;
use super::settings::{Settings, SpeakerModels};
use crate::runner::Addition;

/// Requests get a failed attempt's error until this long after it began.
const RETRY_AFTER: Duration = Duration::from_secs(30);
const OFF: &str = "speakers cannot be found here, because the setting speakers.models is \"off\"";

pub struct Attempt {
    loading: Deferred,
    began: Instant,
}

/// Downloads the files if the settings say so, and blocks meanwhile.
pub fn files(settings: &Settings) -> anyhow::Result<SpeakerFiles> {
    match &settings.speaker_models {
        SpeakerModels::Off => anyhow::bail!(OFF),
        SpeakerModels::Folder(folder) => SpeakerFiles::read(folder).context("speakers.models cannot be used"),
        SpeakerModels::Auto => {
            let folder = settings.engine.model.cache_dir.join("speakers");
            SpeakerFiles::download(&folder)
                .context("the speaker models are missing; speakers.models can name a folder that has them")?;
            SpeakerFiles::read(&folder)
                .context("a speaker model cannot be used; delete it to download it again")
        }
    }
}

impl Pipeline {
    pub(crate) fn check_speakers(&self) -> Result<(), Error> {
        if self.settings.speaker_models == SpeakerModels::Off { Err(Error::bad_request(OFF)) } else { Ok(()) }
    }

    pub(crate) async fn load_speakers(&self) -> Result<(), Error> {
        self.check_speakers()?;
        let begin = || {
            let add = self.runner.adder();
            let settings = self.settings.clone();
            let load = move || {
                let files = files(&settings)?;
                add(Addition::Voices(Box::new(move || load_speakers(&files, &settings.engine))))
            };
            Attempt { loading: Deferred::new(load), began: Instant::now() }
        };
        let loading = {
            let mut attempt = self.speaker_models.lock();
            attempt.take_if(|last| last.loading.has_failed() && last.began.elapsed() > RETRY_AFTER);
            attempt.get_or_insert_with(begin).loading.clone()
        };
        loading.load().await.map_err(Error::internal)
    }
}
