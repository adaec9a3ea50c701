//! Typed settings. `config/whisperq.toml` holds the defaults and says what each one means.

mod gateway;

use std::net::SocketAddr;
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};
use whisperq_client::settings::{self as client, Reader, size};
use whisperq_core::schedule;
use whisperq_engine::{self as engine, EngineKind, Kernels, Memory, ModelSettings, user_cache_dir};
use whisperq_protocol::Options;

pub use gateway::Gateway;

/// What `model.name = "auto"` stands for.
pub const PARAKEET: &str = "nvidia/parakeet-tdt-0.6b-v3";
pub const WHISPER: &str = "openai/whisper-small";

#[derive(Clone)]
pub struct Settings {
    /// What callers read too.
    pub pool: client::Settings,
    pub engine: engine::Settings,
    /// The names of the models beside `engine.model`.
    pub also: Vec<String>,
    /// `model.name` is "auto", so `engine.model` is `PARAKEET` and `also` begins with `WHISPER`.
    pub is_default_pair: bool,
    pub engine_hang: Duration,
    pub schedule: schedule::Settings,
    pub audio: Audio,
    pub max_temp_bytes: usize,
    pub max_items: usize,
    pub jobs: Jobs,
    pub live: Live,
    pub shutdown_grace: Duration,
    pub http_listen: Option<SocketAddr>,
    pub gateway: Gateway,
    pub log: Log,
    pub defaults: Options,
}

#[derive(Clone, Debug)]
pub struct Audio {
    pub detect_voice: bool,
    pub voice_model: Option<String>,
    pub ffmpeg: Option<String>,
    pub limits: whisperq_audio::Limits,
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

#[derive(Clone, Debug)]
pub struct Live {
    pub max_streams: Option<usize>,
    pub idle: Duration,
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
        let read = &mut Reader::new(file, environment, flags)?;
        let pool = client::Settings::read(read)?;
        let mut settings = Self {
            engine: read_engine(read)?,
            also: read.with("model.also", |field| {
                let names = field.value.texts().ok_or_else(|| field.wrong("a list of models"))?;
                Ok(names
                    .into_iter()
                    .map(str::trim)
                    .filter(|name| !name.is_empty())
                    .map(str::to_owned)
                    .collect())
            })?,
            is_default_pair: false,
            engine_hang: read.duration("engine.hang_s", 0.1)?,
            schedule: schedule::Settings {
                max_wait: read.duration("batch.max_wait_ms", 0.0)?,
                max_encode: read.duration("batch.max_encode_ms", 0.0)?,
                starvation: read.duration("batch.starvation_s", 0.0)?,
                max_depth: read.whole("queue.max_depth", 1..=1_000_000)?,
                max_bytes: read.size("queue.max_bytes")?,
            },
            audio: Audio::read(read, &pool)?,
            max_temp_bytes: read.size("queue.max_temp_bytes")?,
            max_items: read.whole("limits.max_items", 1..=10_000)?,
            jobs: Jobs::read(read)?,
            live: Live {
                max_streams: read.whole_or_auto("live.max_streams", 0..=100_000)?,
                idle: read.duration("live.idle_s", 0.1)?,
            },
            shutdown_grace: read.duration("shutdown.grace_s", 0.0)?,
            http_listen: read.address("http.listen")?,
            gateway: Gateway::read(read)?,
            log: Log {
                level: read.text("log.level")?,
                json: read.choice("log.format", &[("text", false), ("json", true)])?,
            },
            defaults: read.request_defaults()?,
            pool,
        };
        read.finish()?;
        if settings.engine.model.name.trim().eq_ignore_ascii_case("auto") {
            settings.choose_models()?;
        }
        Ok(settings)
    }

    fn choose_models(&mut self) -> Result<()> {
        ensure!(
            self.engine.model.revision == "main",
            "the setting `model.revision` needs a `model.name` other than \"auto\", such as \"{WHISPER}\""
        );
        self.is_default_pair = self.engine.kind != EngineKind::WhisperCpp;
        self.engine.model.name = if self.is_default_pair { PARAKEET } else { WHISPER }.into();
        self.also.insert(0, WHISPER.into());
        Ok(())
    }

    /// Each model once, from `model.name` on.
    pub fn models(&self) -> Vec<ModelSettings> {
        let mut models = vec![self.engine.model.clone()];
        for name in &self.also {
            if models.iter().all(|model| model.name != *name) {
                models.push(ModelSettings {
                    name: name.clone(),
                    revision: "main".into(),
                    ..models[0].clone()
                });
            }
        }
        models
    }
}

fn read_engine(read: &mut Reader) -> Result<engine::Settings> {
    use EngineKind::{Batched, WhisperCpp};
    use Kernels::{Avx2, Avx512, Ggml};
    Ok(engine::Settings {
        model: ModelSettings {
            name: read.text("model.name")?,
            revision: read.text("model.revision")?,
            cache_dir: match read.text("model.cache_dir")?.as_str() {
                "" => user_cache_dir().join("whisperq"),
                path => engine::expanded(path),
            },
        },
        kind: read.choice(
            "engine.kind",
            &[("auto", EngineKind::Auto), ("batched", Batched), ("whispercpp", WhisperCpp)],
        )?,
        gpu: read.choice("engine.device", &[("auto", None), ("cpu", Some(false)), ("gpu", Some(true))])?,
        threads: match read.whole("engine.threads", 0..=512)? {
            // This follows the affinity mask and the cgroup's quota.
            0 => std::thread::available_parallelism().map_or(1, usize::from),
            threads => threads,
        },
        fold_padding: read.switch("engine.fold_padding")?,
        kernels: read.choice(
            "engine.kernels",
            &[("auto", Kernels::Auto), ("avx512", Avx512), ("avx2", Avx2), ("ggml", Ggml)],
        )?,
        max_size: read.whole_or_auto("batch.max_size", 1..=1024)?,
        max_inflight: read.whole_or_auto("batch.max_inflight", 1..=64)?,
        memory: read.with("batch.memory", |field| match field.value.number() {
            Some(fraction) if fraction > 0.0 && fraction <= 1.0 => Ok(Memory::Fraction(fraction)),
            _ => size(field.value)
                .map(Memory::Bytes)
                .ok_or_else(|| field.wrong("a fraction up to 1 or a size such as \"4GiB\"")),
        })?,
    })
}

impl Audio {
    fn read(read: &mut Reader, pool: &client::Settings) -> Result<Self> {
        let min_audio = read.duration("limits.min_audio_seconds", 0.0)?;
        ensure!(
            min_audio <= pool.max_audio,
            "the setting `limits.min_audio_seconds` is above `limits.max_audio_seconds`"
        );
        let (max_audio, max_object_bytes) = (pool.max_audio, pool.max_object_bytes);
        Ok(Self {
            detect_voice: read.with("audio.detect_voice", |field| field.boolean())?,
            voice_model: read.with("audio.voice_model", |field| match field.value.boolean() {
                Some(wanted) => Ok(wanted.then(|| "ggml-org/whisper-vad".to_owned())),
                None => Ok(Some(field.text()?.trim().to_owned()).filter(|name| !name.is_empty())),
            })?,
            ffmpeg: read.with("audio.ffmpeg", |field| match field.value.boolean() {
                Some(wanted) => Ok(wanted.then(|| "ffmpeg".to_owned())),
                None => Ok(Some(field.text()?.trim().to_owned()).filter(|program| !program.is_empty())),
            })?,
            limits: whisperq_audio::Limits { min_audio, max_audio, max_object_bytes },
        })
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

#[cfg(test)]
mod tests;
