//! Typed settings. `config/whisperq.toml` holds the defaults and says what each one means.

mod access;
mod layers;
mod read;

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, ensure};

use crate::protocol::names;
use crate::protocol::options::Options;
pub use access::{Access, Login};
use read::Reader;

#[derive(Clone)]
pub struct Settings {
    pub nats: Nats,
    pub model: Model,
    pub engine: Engine,
    pub audio: Audio,
    pub batch: Batch,
    pub queue: Queue,
    pub limits: Limits,
    pub jobs: Jobs,
    pub shutdown_grace: Duration,
    pub http_listen: Option<SocketAddr>,
    pub gateway: Gateway,
    pub log: Log,
    pub defaults: Options,
}

#[derive(Clone)]
pub struct Nats {
    pub urls: Vec<String>,
    pub prefix: String,
    pub reply_prefixes: Vec<String>,
    pub access: Access,
}

#[derive(Clone, Debug)]
pub struct Model {
    pub name: String,
    pub revision: String,
    pub cache_dir: PathBuf,
}

#[derive(Clone, Debug)]
pub struct Engine {
    pub kind: EngineKind,
    /// `None` uses one if there is one.
    pub gpu: Option<bool>,
    pub threads: usize,
    pub fold_padding: Option<bool>,
    pub kernels: Kernels,
    pub hang: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum EngineKind {
    Auto,
    Batched,
    WhisperCpp,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kernels {
    Auto,
    Avx512,
    Avx2,
    Ggml,
}

#[derive(Clone, Debug)]
pub struct Audio {
    pub detect_voice: bool,
    pub ffmpeg: Option<String>,
    pub ffmpeg_timeout: Duration,
}

#[derive(Clone, Debug)]
pub struct Batch {
    /// `None` is `auto`, here and in `max_inflight`.
    pub max_size: Option<usize>,
    pub max_wait: Duration,
    pub max_inflight: Option<usize>,
    pub max_encode: Duration,
    pub starvation: Duration,
    pub memory: Memory,
}

impl Batch {
    /// The most windows in a micro-batch, and in the engine at once. On a GPU, `auto` follows the bytes
    /// that running windows may take there.
    pub fn sizes(&self, gpu_memory: Option<usize>) -> (usize, usize) {
        let (size, rows) = match gpu_memory.map(|bytes| bytes >> 30) {
            Some(16..) => (32, 128),
            Some(8..) => (32, 64),
            _ => (16, 0),
        };
        let size = self.max_size.unwrap_or(size);
        let inflight = self.max_inflight.unwrap_or((rows / size).max(2));
        (size, if size == 1 { 1 } else { size * inflight })
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Memory {
    Fraction(f64),
    Bytes(usize),
}

#[derive(Clone, Debug)]
pub struct Queue {
    pub max_depth: usize,
    pub max_bytes: usize,
}

#[derive(Clone, Debug)]
pub struct Limits {
    pub request_timeout: Duration,
    pub min_audio: Duration,
    pub max_audio: Duration,
    pub max_object_bytes: usize,
    pub max_items: usize,
}

#[derive(Clone, Debug)]
pub struct Jobs {
    pub enabled: Option<bool>,
    pub ack_wait: Duration,
    pub max_attempts: usize,
    pub replicas: usize,
    pub max_bytes: Option<usize>,
    pub max_count: Option<usize>,
    pub results_max_bytes: Option<usize>,
    pub objects_max_bytes: Option<usize>,
    pub results_ttl: Duration,
    pub audio_ttl: Duration,
}

#[derive(Clone)]
pub struct Gateway {
    pub listen: Option<SocketAddr>,
    pub key: Option<String>,
    pub max_upload_bytes: usize,
    pub max_requests: usize,
    pub upload_timeout: Duration,
    pub timeout: Duration,
}

#[derive(Clone, Debug)]
pub struct Log {
    pub level: String,
    pub json: bool,
}

impl Settings {
    pub fn load(
        file: Option<&Path>,
        environment: impl IntoIterator<Item = (String, String)>,
        flags: &[(String, String)],
    ) -> Result<Self> {
        let read = &mut Reader(layers::merge(file, environment, flags)?);
        let settings = Self {
            nats: Nats::read(read)?,
            model: Model::read(read)?,
            engine: Engine::read(read)?,
            audio: Audio {
                detect_voice: read.with("audio.detect_voice", |field| field.boolean())?,
                ffmpeg: read.with("audio.ffmpeg", |field| match field.value.boolean() {
                    Some(wanted) => Ok(wanted.then(|| "ffmpeg".to_owned())),
                    None => Ok(Some(field.text()?.trim().to_owned()).filter(|program| !program.is_empty())),
                })?,
                ffmpeg_timeout: read.duration("audio.ffmpeg_timeout_s", 0.001)?,
            },
            batch: Batch::read(read)?,
            queue: Queue {
                max_depth: read.whole("queue.max_depth", 1..=1_000_000)?,
                max_bytes: read.size("queue.max_bytes")?,
            },
            limits: Limits::read(read)?,
            jobs: Jobs::read(read)?,
            shutdown_grace: read.duration("shutdown.grace_s", 0.0)?,
            http_listen: read.address("http.listen")?,
            gateway: Gateway {
                listen: read.address("gateway.listen")?,
                key: access::secret(read, "gateway.key")?,
                max_upload_bytes: read.size("gateway.max_upload_bytes")?,
                max_requests: read.whole("gateway.max_requests", 1..=100_000)?,
                upload_timeout: read.duration("gateway.upload_timeout_s", 0.001)?,
                timeout: read.duration("gateway.timeout_s", 0.001)?,
            },
            log: Log {
                level: read.text("log.level")?,
                json: read.choice("log.format", &[("text", false), ("json", true)])?,
            },
            defaults: read.request_defaults()?,
        };
        ensure!(read.0.is_empty(), "nothing reads the settings {:?}", read.0.keys());
        Ok(settings)
    }

    /// With this process's variables.
    pub fn of_process(file: Option<&Path>, flags: &[(String, String)]) -> Result<Self> {
        let text = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
        Self::load(file, std::env::vars_os().map(|(name, value)| (text(name), text(value))), flags)
    }

    #[cfg(test)]
    pub fn with(flags: &[(&str, &str)]) -> Self {
        let flags: Vec<_> = flags.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect();
        Self::load(None, [], &flags).unwrap()
    }
}

impl Nats {
    fn read(read: &mut Reader) -> Result<Self> {
        Ok(Self {
            urls: read.texts("nats.url")?,
            prefix: read.with("nats.prefix", |field| {
                let prefix = Some(field.text()?.trim()).filter(|text| names::is_token(text));
                prefix.map(str::to_owned).ok_or_else(|| field.wrong("letters, digits, - and _"))
            })?,
            reply_prefixes: read.texts("nats.reply_prefixes")?,
            access: Access::read(read)?,
        })
    }
}

impl Model {
    fn read(read: &mut Reader) -> Result<Self> {
        Ok(Self {
            name: read.text("model.name")?,
            revision: read.text("model.revision")?,
            cache_dir: match read.text("model.cache_dir")?.as_str() {
                "" => user_cache_dir().join("whisperq"),
                path => path.into(),
            },
        })
    }
}

impl Engine {
    fn read(read: &mut Reader) -> Result<Self> {
        use EngineKind::{Batched, WhisperCpp};
        use Kernels::{Avx2, Avx512, Ggml};
        Ok(Self {
            kind: read.choice(
                "engine.kind",
                &[("auto", EngineKind::Auto), ("batched", Batched), ("whispercpp", WhisperCpp)],
            )?,
            gpu: read
                .choice("engine.device", &[("auto", None), ("cpu", Some(false)), ("gpu", Some(true))])?,
            threads: match read.whole("engine.threads", 0..=512)? {
                // This follows the affinity mask and the cgroup's quota.
                0 => std::thread::available_parallelism().map_or(1, usize::from),
                threads => threads,
            },
            fold_padding: read.switch("engine.fold_padding")?,
            hang: read.duration("engine.hang_s", 0.1)?,
            kernels: read.choice(
                "engine.kernels",
                &[("auto", Kernels::Auto), ("avx512", Avx512), ("avx2", Avx2), ("ggml", Ggml)],
            )?,
        })
    }
}

impl Batch {
    fn read(read: &mut Reader) -> Result<Self> {
        Ok(Self {
            max_size: read.whole_or_auto("batch.max_size", 1..=1024)?,
            max_wait: read.duration("batch.max_wait_ms", 0.0)?,
            max_inflight: read.whole_or_auto("batch.max_inflight", 1..=64)?,
            max_encode: read.duration("batch.max_encode_ms", 0.0)?,
            starvation: read.duration("batch.starvation_s", 0.0)?,
            memory: read.memory("batch.memory")?,
        })
    }
}

impl Limits {
    fn read(read: &mut Reader) -> Result<Self> {
        let limits = Self {
            request_timeout: read.duration("limits.request_timeout_s", 0.001)?,
            min_audio: read.duration("limits.min_audio_seconds", 0.0)?,
            max_audio: read.duration("limits.max_audio_seconds", 0.001)?,
            max_object_bytes: read.size("limits.max_object_bytes")?,
            max_items: read.whole("limits.max_items", 1..=10_000)?,
        };
        ensure!(
            limits.min_audio <= limits.max_audio,
            "the setting `limits.min_audio_seconds` is above `limits.max_audio_seconds`"
        );
        Ok(limits)
    }
}

impl Jobs {
    fn read(read: &mut Reader) -> Result<Self> {
        Ok(Self {
            enabled: read.switch("jobs.enabled")?,
            ack_wait: read.duration("jobs.ack_wait_s", 0.1)?,
            max_attempts: read.whole("jobs.max_attempts", 2..=1000)?,
            replicas: read.whole("jobs.replicas", 1..=5)?,
            max_bytes: read.size_limit("jobs.max_bytes")?,
            max_count: Some(read.whole("jobs.max_count", 0..=1_000_000_000)?).filter(|count| *count > 0),
            results_max_bytes: read.size_limit("jobs.results_max_bytes")?,
            objects_max_bytes: read.size_limit("jobs.objects_max_bytes")?,
            results_ttl: read.duration("jobs.results_ttl_s", 1.0)?,
            audio_ttl: read.duration("jobs.audio_ttl_s", 1.0)?,
        })
    }
}

/// An environment variable that is set to something.
pub fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

pub fn user_cache_dir() -> PathBuf {
    let home = || std::env::home_dir().unwrap_or_else(std::env::temp_dir).join(".cache");
    variable("XDG_CACHE_HOME").map_or_else(home, PathBuf::from)
}

#[cfg(test)]
mod tests;
