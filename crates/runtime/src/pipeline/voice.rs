//! Loads the voice detector's model, and gives new sessions the best detector that there is.

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock, mpsc};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use whisperq_audio::silero::Silero;
use whisperq_core::session::Detection;
use whisperq_hub::{Freshness, fetch_file, is_id};

use crate::telemetry::METRICS;

const FILE: &str = "ggml-silero-v6.2.0.bin";
/// A worker that is offline must still start promptly.
const MAX_WAIT: Duration = Duration::from_secs(3);
/// The pause between attempts at the download doubles each time.
const FIRST_PAUSE: Duration = Duration::from_secs(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(300);
const MAX_BYTES: u64 = 16 << 20;

/// Without Silero's model, the signal detector is used.
pub enum VoiceDetector {
    /// The settings want no model.
    Off,
    /// Empty until the model has been downloaded.
    Silero(Arc<OnceLock<Arc<Silero>>>),
}

impl VoiceDetector {
    fn loaded(model: Silero) -> Self {
        Self::Silero(Arc::new(Arc::new(model).into()))
    }

    pub fn is_missing(&self) -> bool {
        matches!(self, Self::Silero(model) if model.get().is_none())
    }

    pub fn detection(&self) -> Detection {
        match self {
            Self::Off => Detection::Signal,
            Self::Silero(model) => model.get().cloned().map_or(Detection::Signal, Detection::Silero),
        }
    }
}

fn is_repository(name: &str) -> bool {
    is_id(name) && !name.ends_with(".safetensors") && !Path::new(name).exists()
}

pub fn load(name: &str, freshness: Freshness) -> Result<Silero> {
    let path = if is_repository(name) { fetch_file(name, FILE, freshness)? } else { PathBuf::from(name) };
    let read = || {
        ensure!(path.metadata()?.len() <= MAX_BYTES, "it is too large to be Silero VAD");
        Silero::read(&std::fs::read(&path)?)
    };
    read().with_context(|| format!("audio.voice_model, {}, cannot be used", path.display()))
}

/// Begins to load the model, and gives a function that waits for the result. Only a file that the settings name
/// must be there. A download that is slow or fails goes on in the background until it succeeds.
pub fn start_loading(name: Option<String>) -> impl FnOnce() -> Result<VoiceDetector> {
    let deadline = Instant::now() + MAX_WAIT;
    let (sender, attempts) = mpsc::channel();
    if let Some(name) = name.clone() {
        std::thread::spawn(move || keep_trying(&name, &sender));
    }
    move || {
        let Some(name) = name else { return Ok(VoiceDetector::Off) };
        if !is_repository(&name) {
            return Ok(VoiceDetector::loaded(attempts.recv()??));
        }
        let waited = attempts.recv_timeout(deadline.saturating_duration_since(Instant::now()));
        let error = match waited.context("its download has not finished").flatten() {
            Ok(model) => return Ok(VoiceDetector::loaded(model)),
            Err(error) => error,
        };
        tracing::warn!(
            cause = format!("{error:#}"),
            "until audio.voice_model has been downloaded, more noise and music will get text"
        );
        let slot = Arc::new(OnceLock::new());
        let detector = VoiceDetector::Silero(slot.clone());
        METRICS.voice_model_missing.add(1, &[]);
        std::thread::spawn(move || {
            if let Some(model) = attempts.iter().flatten().next() {
                METRICS.voice_model_missing.add(-1, &[]);
                slot.get_or_init(|| model.into());
                tracing::info!("audio.voice_model has been downloaded, and is in use");
            }
        });
        Ok(detector)
    }
}

/// Sends each attempt's result, until one succeeds or nobody listens.
fn keep_trying(name: &str, results: &mpsc::Sender<Result<Silero>>) {
    let mut pause = FIRST_PAUSE;
    loop {
        let result = load(name, Freshness::Cached);
        if result.is_ok() | results.send(result).is_err() {
            return;
        }
        std::thread::sleep(pause);
        pause = LONGEST_PAUSE.min(2 * pause);
    }
}
