//! The settings that a process needs to transcribe, with or without NATS.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use serde::{Deserialize, Deserializer};
use whisperq_core::schedule;
use whisperq_engine::{self as engine, EngineKind, Kernels, Memory, ModelSettings};
use whisperq_hub::{expanded, user_cache_dir};
use whisperq_model::EngineInfo;
use whisperq_protocol::field::Field;
use whisperq_protocol::front_end::{FrontEnd, OptionSpec};
use whisperq_protocol::value::Value;
use whisperq_protocol::{Error, Options};
use whisperq_settings::{Layers, Limits, parse};

/// The two models that `model.name = "auto"` stands for.
pub const PARAKEET: &str = "nvidia/parakeet-tdt-0.6b-v3";
pub const WHISPER: &str = "openai/whisper-small";

/// The most windows of one recording that wait for the engine. One decoder does not outrun a device that takes more.
pub const MAX_WINDOWS_AHEAD: usize = 32;
const LEAST_AUTO_BYTES: usize = 512 << 20;
/// With "auto", the queue has room for the waiting windows of this many long recordings.
const LONG_RECORDINGS: usize = 16;

#[derive(Clone)]
pub struct Settings {
    pub engine: engine::Settings,
    /// The names of the models beside `engine.model`.
    pub also: Vec<String>,
    /// `model.name` is "auto", so `engine.model` is `PARAKEET` and `also` begins with `WHISPER`.
    pub is_default_pair: bool,
    pub engine_hang: Duration,
    pub schedule: schedule::Settings,
    /// `None` is "auto", which `queue_bytes` resolves.
    max_queue_bytes: Option<usize>,
    pub speaker_models: SpeakerModels,
    pub audio: Audio,
    pub audio_limits: whisperq_audio::Limits,
    pub request_timeout: Duration,
    pub ffmpeg_timeout: Duration,
    pub max_temp_bytes: usize,
    pub max_items: usize,
    pub live: Live,
    pub defaults: Options,
}

#[derive(Clone, PartialEq)]
pub enum SpeakerModels {
    Auto,
    Folder(PathBuf),
    Off,
}

#[derive(Deserialize)]
struct Speakers {
    #[serde(deserialize_with = "speaker_models")]
    models: SpeakerModels,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Audio {
    #[serde(deserialize_with = "parse::boolean")]
    pub detect_voice: bool,
    #[serde(deserialize_with = "voice_model")]
    pub voice_model: Option<String>,
    #[serde(deserialize_with = "ffmpeg")]
    pub ffmpeg: Option<String>,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Live {
    #[serde(deserialize_with = "parse::whole_or_auto::<_, 0, 100_000>")]
    pub max_streams: Option<usize>,
    #[serde(rename = "idle_s", deserialize_with = "parse::seconds::<_, 100>")]
    pub idle: Duration,
}

#[derive(Deserialize)]
struct Model {
    #[serde(deserialize_with = "parse::text")]
    name: String,
    #[serde(deserialize_with = "model_names")]
    also: Vec<String>,
    #[serde(deserialize_with = "parse::text")]
    revision: String,
    #[serde(deserialize_with = "parse::text")]
    cache_dir: String,
}

#[derive(Deserialize)]
struct Engine {
    #[serde(deserialize_with = "engine_kind")]
    kind: EngineKind,
    #[serde(deserialize_with = "is_gpu")]
    device: Option<bool>,
    #[serde(deserialize_with = "parse::whole::<_, 0, 512>")]
    threads: usize,
    #[serde(deserialize_with = "parse::boolean_or_auto")]
    fold_padding: Option<bool>,
    #[serde(deserialize_with = "kernels")]
    kernels: Kernels,
    #[serde(deserialize_with = "parse::seconds::<_, 100>")]
    hang_s: Duration,
}

#[derive(Deserialize)]
struct Batch {
    #[serde(deserialize_with = "parse::whole_or_auto::<_, 1, 1024>")]
    max_size: Option<usize>,
    #[serde(deserialize_with = "parse::milliseconds")]
    max_wait_ms: Duration,
    #[serde(deserialize_with = "parse::whole_or_auto::<_, 1, 64>")]
    max_inflight: Option<usize>,
    #[serde(deserialize_with = "parse::milliseconds")]
    max_encode_ms: Duration,
    #[serde(deserialize_with = "parse::seconds::<_, 0>")]
    starvation_s: Duration,
    #[serde(deserialize_with = "memory")]
    memory: Memory,
}

#[derive(Deserialize)]
struct Queue {
    #[serde(deserialize_with = "parse::whole::<_, 1, 1_000_000>")]
    max_depth: usize,
    #[serde(deserialize_with = "parse::size_or_auto")]
    max_bytes: Option<usize>,
    #[serde(deserialize_with = "parse::size")]
    max_temp_bytes: usize,
}

/// The limits that callers do not read.
#[derive(Deserialize)]
struct OwnLimits {
    #[serde(deserialize_with = "parse::seconds::<_, 0>")]
    min_audio_seconds: Duration,
    #[serde(deserialize_with = "parse::whole::<_, 1, 10_000>")]
    max_items: usize,
}

impl Settings {
    pub fn read(layers: &Layers) -> Result<Self> {
        let model: Model = layers.section("model")?;
        let engine: Engine = layers.section("engine")?;
        let batch: Batch = layers.section("batch")?;
        let queue: Queue = layers.section("queue")?;
        let limits = Limits::read(layers)?;
        let OwnLimits { min_audio_seconds, max_items } = layers.section("limits")?;
        ensure!(
            min_audio_seconds <= limits.max_audio,
            "the setting `limits.min_audio_seconds` is above `limits.max_audio_seconds`"
        );
        let cache_dir = match model.cache_dir.as_str() {
            "" => user_cache_dir().join("whisperq"),
            path => expanded(path),
        };
        let mut settings = Self {
            engine: engine::Settings {
                model: ModelSettings { name: model.name, revision: model.revision, cache_dir },
                kind: engine.kind,
                gpu: engine.device,
                threads: match engine.threads {
                    // This follows the affinity mask and the cgroup's quota.
                    0 => std::thread::available_parallelism().map_or(1, usize::from),
                    threads => threads,
                },
                fold_padding: engine.fold_padding,
                kernels: engine.kernels,
                max_size: batch.max_size,
                max_inflight: batch.max_inflight,
                memory: batch.memory,
            },
            also: model.also,
            is_default_pair: false,
            engine_hang: engine.hang_s,
            schedule: schedule::Settings {
                max_wait: batch.max_wait_ms,
                max_encode: batch.max_encode_ms,
                starvation: batch.starvation_s,
                max_depth: queue.max_depth,
            },
            max_queue_bytes: queue.max_bytes,
            speaker_models: layers.section::<Speakers>("speakers")?.models,
            audio: layers.section("audio")?,
            audio_limits: whisperq_audio::Limits {
                min_audio: min_audio_seconds,
                max_audio: limits.max_audio,
                max_object_bytes: limits.max_object_bytes,
            },
            request_timeout: limits.request_timeout,
            ffmpeg_timeout: limits.ffmpeg_timeout,
            max_temp_bytes: queue.max_temp_bytes,
            max_items,
            live: layers.section("live")?,
            defaults: request_defaults(layers.section("defaults")?)?,
        };
        if settings.engine.model.name.eq_ignore_ascii_case("auto") {
            settings.choose_models()?;
        }
        Ok(settings)
    }

    /// `queue.max_bytes`, once the first model's engine is known.
    pub fn queue_bytes(&self, engine: &EngineInfo) -> usize {
        let samples = engine.model.capabilities().max_window_samples;
        let window = samples * size_of::<f32>() + engine.mel.as_ref().map_or(0, |mel| mel.bytes(samples));
        let wanted = LONG_RECORDINGS * engine.batch_size.min(MAX_WINDOWS_AHEAD) * window;
        self.max_queue_bytes.unwrap_or(wanted.max(LEAST_AUTO_BYTES))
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
                let cache_dir = self.engine.model.cache_dir.clone();
                models.push(ModelSettings { name: name.clone(), revision: "main".into(), cache_dir });
            }
        }
        models
    }
}

fn request_defaults(values: BTreeMap<String, Value>) -> Result<Options> {
    let mut options = Options::default();
    for &OptionSpec { name, .. } in FrontEnd::Defaults.options() {
        let key = format!("defaults.{name}");
        let value = values.get(name).ok_or_else(|| anyhow!("the setting `{key}` has no default"))?;
        options
            .set(name, value)
            .map_err(|error| anyhow!("the setting {}", error.message.replacen(name, &key, 1)))?;
    }
    Ok(options)
}

fn model_names<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<String>, D::Error> {
    parse::with(input, |field| {
        let names = field.value.texts().ok_or_else(|| field.wrong("a list of models"))?;
        Ok(names.into_iter().map(str::trim).filter(|name| !name.is_empty()).map(str::to_owned).collect())
    })
}

fn engine_kind<'de, D: Deserializer<'de>>(input: D) -> Result<EngineKind, D::Error> {
    use EngineKind::{Auto, Batched, WhisperCpp};
    parse::with(input, |field| {
        field.choice(&[("auto", Auto), ("batched", Batched), ("whispercpp", WhisperCpp)])
    })
}

fn is_gpu<'de, D: Deserializer<'de>>(input: D) -> Result<Option<bool>, D::Error> {
    parse::with(input, |field| field.choice(&[("auto", None), ("cpu", Some(false)), ("gpu", Some(true))]))
}

fn kernels<'de, D: Deserializer<'de>>(input: D) -> Result<Kernels, D::Error> {
    use Kernels::{Auto, Avx2, Avx512, AvxVnni, Dotprod, Ggml, I8mm};
    parse::with(input, |field| {
        field.choice(&[
            ("auto", Auto),
            ("avx512", Avx512),
            ("avx-vnni", AvxVnni),
            ("avx2", Avx2),
            ("i8mm", I8mm),
            ("dotprod", Dotprod),
            ("ggml", Ggml),
        ])
    })
}

fn memory<'de, D: Deserializer<'de>>(input: D) -> Result<Memory, D::Error> {
    parse::with(input, |field| match field.value.number() {
        Some(fraction) if fraction > 0.0 && fraction <= 1.0 => Ok(Memory::Fraction(fraction)),
        _ => parse::bytes(field.value)
            .map(Memory::Bytes)
            .ok_or_else(|| field.wrong("a fraction up to 1 or a size such as \"4GiB\"")),
    })
}

fn voice_model<'de, D: Deserializer<'de>>(input: D) -> Result<Option<String>, D::Error> {
    parse::with(input, |field| name_or_off(&field, "ggml-org/whisper-vad"))
}

fn speaker_models<'de, D: Deserializer<'de>>(input: D) -> Result<SpeakerModels, D::Error> {
    parse::with(input, |field| {
        Ok(match name_or_off(&field, "auto")? {
            None => SpeakerModels::Off,
            Some(name) if name.eq_ignore_ascii_case("auto") => SpeakerModels::Auto,
            Some(folder) => SpeakerModels::Folder(expanded(&folder)),
        })
    })
}

fn ffmpeg<'de, D: Deserializer<'de>>(input: D) -> Result<Option<String>, D::Error> {
    parse::with(input, |field| name_or_off(&field, "ffmpeg"))
}

/// True stands for `default`, and false or an empty name for none.
fn name_or_off(field: &Field, default: &str) -> Result<Option<String>, Error> {
    match field.value.boolean() {
        Some(is_on) => Ok(is_on.then(|| default.to_owned())),
        None => Ok(Some(field.text()?.trim().to_owned()).filter(|name| !name.is_empty())),
    }
}
