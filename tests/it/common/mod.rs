//! What the tests and the fleet benchmark share.

// Each of the two uses only a part.
#![allow(dead_code, unused_imports)]

pub mod checkpoint;
pub mod media;
mod network;
mod process;
pub mod stream;
mod wire;

use std::path::PathBuf;
use std::time::{Duration, Instant};

pub use network::{certificates, link, slow_link};
pub use process::{Nats, Process, VOICE_MODEL, Worker, command, command_of, free_port, get, run};
pub use serde_json::{Value, json};
pub use wire::*;

pub const WEATHER: &str = "the weather will be cold and windy tomorrow morning";
pub const HEARS_HUM: &str = "audio.detect_voice=false";
pub const ENGINES: [&str; 2] = ["engine.kind=batched", "engine.kind=whispercpp"];
pub const PERMISSIONS: &str = include_str!("../../../config/nats-server.conf");
pub const AS_WORKER: [&str; 2] = ["nats.user=worker", "nats.password=w"];
/// A worker with it keeps what it has admitted, and can still drop it.
pub const NEVER_RUNS: &str = "batch.max_wait_ms=600000";
/// Only a failing test waits this long.
pub const PATIENCE: Duration = Duration::from_secs(180);

// The lengths that set off the fake engine's faults.
pub const FAILS: usize = 1001;
pub const NEEDS_ALL_MEMORY: usize = 1002;
pub const PANICS: usize = 1003;
pub const ABORTS: usize = 1004;
pub const HANGS: usize = 1005;

/// A server with JetStream, and a worker whose fake engine takes `ms` for a window.
pub async fn pool(ms: usize, settings: &[&str]) -> (Nats, Worker, Jobs) {
    let nats = Nats::jetstream().await;
    let (worker, client) = (Worker::fake(&nats, ms, settings).await, nats.client().await);
    (nats, worker, Jobs::new(client))
}

pub fn fixture_path(name: &str) -> PathBuf {
    PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

pub fn fixture(name: &str) -> Vec<u8> {
    std::fs::read(fixture_path(name)).unwrap()
}

/// 16 kHz, mono, s16le.
pub fn weather_pcm() -> Vec<u8> {
    let file = fixture("weather.wav");
    file[file.windows(4).position(|bytes| bytes == b"data").unwrap() + 8..].to_vec()
}

pub fn wav(pcm: &[u8]) -> Vec<u8> {
    let size = pcm.len() as u32;
    [
        b"RIFF",
        &(size + 36).to_le_bytes()[..],
        &fixture("weather.wav")[8..36],
        b"data",
        &size.to_le_bytes(),
        pcm,
    ]
    .concat()
}

/// Lower case, without punctuation.
pub fn words(text: &Value) -> String {
    let text = text.as_str().unwrap_or_else(|| panic!("{text} is no text")).to_lowercase();
    text.split(|letter: char| !letter.is_alphanumeric())
        .filter(|word| !word.is_empty())
        .collect::<Vec<_>>()
        .join(" ")
}

pub fn list(value: &Value) -> &[Value] {
    value.as_array().unwrap_or_else(|| panic!("{value} is no list"))
}

/// Each entry's start and end.
pub fn times(entries: &Value) -> Vec<f64> {
    list(entries).iter().flat_map(|entry| ["start", "end"].map(|key| entry[key].as_f64().unwrap())).collect()
}

pub fn scaled(short: usize, long: usize) -> usize {
    if std::env::var_os("WHISPERQ_LONG").is_some() { long } else { short }
}

pub async fn eventually<T>(what: &str, mut attempt: impl AsyncFnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        if let Some(found) = attempt().await {
            return found;
        }
        assert!(Instant::now() < deadline, "gave up waiting for {what}");
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

pub async fn until(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    eventually(what, async || holds().await.then_some(())).await
}
