//! Finds the voice detector's model.

use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use whisperq_audio::silero::Silero;
use whisperq_core::session::Detection;
use whisperq_engine::{Freshness, fetch_file, is_id};

const FILE: &str = "ggml-silero-v6.2.0.bin";
/// A worker that is offline must still start promptly.
const PATIENCE: Duration = Duration::from_secs(3);
const MAX_BYTES: u64 = 16 << 20;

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

/// Begins to load it, and gives a function that waits for the result. Only a file that the settings name
/// must be there. A download that takes too long goes on, for the next start.
pub fn start_loading(name: Option<String>) -> impl FnOnce() -> Result<Detection> {
    let (deadline, (sender, loaded)) = (Instant::now() + PATIENCE, mpsc::channel());
    if let Some(name) = name.clone() {
        std::thread::spawn(move || sender.send(load(&name, Freshness::Cached)).is_ok());
    }
    move || {
        let Some(name) = name else { return Ok(Detection::Signal) };
        if !is_repository(&name) {
            return Ok(Detection::Silero(loaded.recv()??.into()));
        }
        let waited = loaded.recv_timeout(deadline.saturating_duration_since(Instant::now()));
        Ok(waited.context("its download has not finished").flatten().map_or_else(
            |error| {
                tracing::warn!(
                    cause = format!("{error:#}"),
                    "without audio.voice_model, more noise and music will get text; run `whisperq model pull` and start again"
                );
                Detection::Signal
            },
            |model| Detection::Silero(model.into()),
        ))
    }
}
