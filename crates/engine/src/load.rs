//! Chooses an engine for each model and loads it.

use std::io;
use std::process::Command;
use std::sync::Arc;

use anyhow::{Context, Result, bail};

use super::batched::{self, Batched};
use super::parakeet::{self, Parakeet};
use super::whispercpp::WhisperCpp;
use super::{Engine, check, memory};
use crate::ggml::Device;
use crate::memory::Space;
use crate::model::{Model, Prepared};
use crate::settings::{EngineKind, Memory, ModelSettings, Settings};

const TOO_LARGE: &str = "the device cannot run the largest batch; lower batch.memory";

/// The error says why the batched engine cannot be trusted on the GPU.
type Verdict = Result<(), String>;

/// Which of a worker's models to load, where it does not load all at once.
#[derive(Clone, Copy, Default)]
pub struct Stage {
    /// So many of the first are running already.
    pub loaded: usize,
    /// So many more will follow.
    pub deferred: usize,
}

/// `child` gives the command that runs `report_verdict` with the settings that it is given, for a GPU. With the argument
/// `--free-memory`, it runs `report_free_memory`.
///
/// What `batch.memory` leaves beside all the weights is shared evenly.
pub fn load(
    models: &[(ModelSettings, Prepared)],
    stage: Stage,
    settings: &Settings,
    child: impl Fn(&Settings) -> io::Result<Command>,
) -> Result<Vec<Box<dyn Engine>>> {
    let gpu = Device::find_gpu(settings.gpu);
    let is_gpu = gpu.is_some();
    let is_checked = is_gpu && settings.kind != EngineKind::Batched;
    let asked = gpu
        .filter(|_| is_checked)
        .and_then(|description| Some(Space { description, available: check::free_memory(child(settings))? }));
    let space = match asked {
        Some(space) => space,
        None => Space::of(&Device::open(settings.gpu, settings.threads)?),
    };
    let share = match models.len() + stage.deferred {
        1 => None,
        count => {
            let weights = models.iter().map(|(_, model)| held_bytes(model, is_gpu, settings)).sum();
            Some(memory::budget(&space, weights, settings.memory)? / count)
        }
    };
    let mut checked = Vec::new();
    for (own, model) in &models[stage.loaded..] {
        // The check's verdict is remembered by this figure, so it must not follow every change in free memory.
        let rounded = |share: usize| if share >> 28 > 0 { share >> 28 << 28 } else { share.max(1) };
        let memory = share.map_or(settings.memory, |share| {
            Memory::Bytes(held_bytes(model, is_gpu, settings) + rounded(share))
        });
        let settings = Settings { model: own.clone(), memory, ..settings.clone() };
        let is_whisper_cpp = settings.kind == EngineKind::WhisperCpp && matches!(model, Prepared::Whisper(_));
        let verdict = if is_checked && !is_whisper_cpp {
            check::verdict(model.path(), &space, &settings, child(&settings))
        } else {
            Ok(())
        };
        checked.push((model, settings, verdict));
    }
    let load = |(model, settings, verdict): (&Prepared, Settings, Verdict)| match model {
        Prepared::Whisper(model) => whisper(model.clone(), &settings, verdict),
        Prepared::Parakeet(model) => parakeet(model.clone(), &settings, verdict),
    };
    checked.into_iter().map(load).collect()
}

fn held_bytes(model: &Prepared, is_gpu: bool, settings: &Settings) -> usize {
    let (quantised, file) = match model {
        Prepared::Whisper(model) if settings.kind == EngineKind::WhisperCpp => (None, model.file.bytes()),
        Prepared::Whisper(model) => (batched::quantised_bytes(model, settings.kernels), model.file.bytes()),
        Prepared::Parakeet(model) => (parakeet::quantised_bytes(model, settings.kernels), model.file.bytes()),
    };
    memory::weights(file, quantised, is_gpu)
}

fn whisper(model: Arc<Model>, settings: &Settings, verdict: Verdict) -> Result<Box<dyn Engine>> {
    #[cfg(feature = "fake")]
    if let Some(fake) = super::fake::Fake::from_environment(&model, settings) {
        return Ok(Box::new(fake));
    }
    let device = Device::open(settings.gpu, settings.threads)?;
    if let Err(reason) = &verdict {
        tracing::warn!(%reason, "using whispercpp, because the batched engine failed its check on this device");
    }
    if verdict.is_err() || settings.kind == EngineKind::WhisperCpp {
        return Ok(Box::new(WhisperCpp::load(model, &device, settings)?));
    }
    let is_gpu = device.is_gpu();
    let mut engine = Batched::load(model, device, settings)?;
    if is_gpu {
        engine.warm_up().context(TOO_LARGE)?;
    }
    Ok(Box::new(engine))
}

/// It has no other engine to fall back on, only the CPU.
fn parakeet(model: Arc<parakeet::Model>, settings: &Settings, verdict: Verdict) -> Result<Box<dyn Engine>> {
    let mut device = Device::open(settings.gpu, settings.threads)?;
    if let Err(reason) = verdict {
        if settings.gpu == Some(true) {
            bail!("{} failed its check on this device: {reason}", model.name);
        }
        tracing::warn!(%reason, model = model.name, "using the CPU, because the model failed its check on this device");
        device = Device::open(Some(false), settings.threads)?;
    }
    let is_gpu = device.is_gpu();
    let mut engine = Parakeet::load(model, device, settings)?;
    if is_gpu {
        engine.warm_up().context(TOO_LARGE)?;
    }
    Ok(Box::new(engine))
}
