//! What all of a process's requests and streams share: the models, the settings, and the limits on threads and space.

mod check;
mod deferred;
pub mod models;
mod semaphore;
pub mod settings;
pub mod speakers;
mod status;
mod streams;
pub mod temporary;
pub mod voice;

use std::path::PathBuf;
use std::sync::{Arc, LazyLock};

use parking_lot::Mutex;
use whisperq_core::session::{self, Detection, Routes};
use whisperq_model::SpeechModel;
use whisperq_protocol::{Error, Options};

use crate::runner::Runner;
use deferred::{Deferred, Need};
pub use models::Loading;
pub use semaphore::{Permits, PrioritySemaphore};
use settings::MAX_WINDOWS_AHEAD;
pub use settings::Settings;
use status::Totals;
pub use streams::{StreamSlot, StreamTable};
use voice::VoiceDetector;

/// This process's name: unique in a pool, and safe as a token of a subject.
pub static INSTANCE: LazyLock<String> = LazyLock::new(|| {
    let host = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_else(|_| "worker".into());
    let host: String =
        host.chars().take_while(|letter| letter.is_ascii_alphanumeric() || *letter == '-').take(64).collect();
    format!("{host}-{}", &whisperq_protocol::names::new_id()[..8])
});

pub struct Pipeline {
    pub runner: Runner,
    pub voice: VoiceDetector,
    pub settings: Settings,
    /// For parsing and decoding, which take moments.
    pub decode_permits: PrioritySemaphore,
    /// For measuring a file on disk, which can take seconds.
    pub(crate) probe_permits: PrioritySemaphore,
    /// For ffmpeg, which can take minutes.
    pub(crate) ffmpeg_permits: PrioritySemaphore,
    pub(crate) temporary: temporary::Budget,
    pub(crate) streams: StreamTable,
    deferred: Option<Deferred>,
    speaker_models: Deferred,
    totals: Mutex<Totals>,
}

impl Pipeline {
    /// Fetches, converts and loads the models, and blocks meanwhile.
    pub(crate) fn load(settings: Settings, loading: Loading, check_program: PathBuf) -> anyhow::Result<Self> {
        let wait_for_voice = voice::start_loading(settings.audio.voice_model.clone());
        let (runner, deferred) = models::start(&settings, loading, check_program)?;
        let threads = settings.engine.threads;
        let pipeline = Self {
            speaker_models: speakers::deferred(&runner, &settings),
            runner,
            voice: wait_for_voice()?,
            decode_permits: PrioritySemaphore::new(threads.max(2)),
            probe_permits: PrioritySemaphore::new(threads.clamp(2, 8)),
            ffmpeg_permits: PrioritySemaphore::new(threads.clamp(2, 8)),
            temporary: temporary::Budget::new(settings.max_temp_bytes),
            streams: StreamTable::default(),
            deferred,
            totals: Mutex::default(),
            settings,
        };
        match pipeline.session_settings(&pipeline.settings.defaults, &mut Vec::new()) {
            Err(error) if pipeline.deferred.is_none() => {
                anyhow::bail!("the [defaults] settings: {}", error.message)
            }
            _ => Ok(pipeline),
        }
    }

    /// Loads the deferred models if those that are loaded cannot begin on a request with these options.
    pub(crate) async fn load_models_for(&self, options: &Options) -> Result<(), Error> {
        match &self.deferred {
            Some(deferred) if !Routes::suffice(options, &self.models()) => {
                deferred.load(Need::Required).await.map_err(Error::internal)
            }
            _ => Ok(()),
        }
    }

    /// Whether a model that is not loaded could give second opinions. A request that names its model gets none.
    pub(crate) fn has_more_models_for(&self, options: &Options) -> bool {
        options.model.as_deref().is_none_or(|name| name.trim().is_empty())
            && self.deferred.as_ref().is_some_and(|deferred| !deferred.is_loaded())
    }

    /// Loads the deferred models for second opinions. A session can do without, so a failure gives only a warning.
    pub(crate) async fn load_second_opinion(&self) -> Option<String> {
        let cause = self.deferred.as_ref()?.load(Need::Optional).await.err()?;
        Some(format!("doubtful speech got no second opinion: {cause}"))
    }

    pub(crate) fn session_settings(
        &self,
        options: &Options,
        warnings: &mut Vec<String>,
    ) -> Result<session::Settings, Error> {
        let detects = options.detect_voice.unwrap_or(self.settings.audio.detect_voice);
        let detection = if detects { self.voice.detection() } else { Detection::Off };
        session::Settings::new(options, &self.models(), detection, self.windows_ahead(), warnings)
    }

    /// How many of a recording's windows may wait for the engine: a batch, if a quarter of the queue holds it.
    fn windows_ahead(&self) -> usize {
        let engines = self.runner.engines();
        let window = engines[0].model.capabilities().max_window_samples * size_of::<f32>();
        let batch = engines.iter().map(|info| info.batch_size).max().unwrap_or(0);
        batch.min(MAX_WINDOWS_AHEAD).min(self.runner.queue_bytes() / 4 / window).max(2)
    }

    fn models(&self) -> Vec<Arc<dyn SpeechModel>> {
        self.runner.engines().iter().map(|info| info.model.clone()).collect()
    }
}
