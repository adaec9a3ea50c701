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
use crate::model::{Model, Prepared};
use crate::settings::{EngineKind, Memory, ModelSettings, Settings};

const TOO_LARGE: &str = "the device cannot run the largest batch; lower batch.memory";

/// Which of a worker's models to load, where it does not load all at once.
#[derive(Clone, Copy, Default)]
pub struct Stage {
    /// So many of the first are running already.
    pub loaded: usize,
    /// So many more will follow.
    pub deferred: usize,
}

/// `child` gives the command that runs `report_verdict` with the settings that it is given, for a GPU.
///
/// What `batch.memory` leaves beside all the weights is shared evenly.
pub fn load(
    models: &[(ModelSettings, Prepared)],
    stage: Stage,
    settings: &Settings,
    child: impl Fn(&Settings) -> io::Result<Command>,
) -> Result<Vec<Box<dyn Engine>>> {
    let shared = match models.len() + stage.deferred {
        1 => None,
        count => {
            let device = Device::open(settings.gpu, settings.threads)?;
            let weights = models.iter().map(|(_, model)| held_bytes(model, device.is_gpu(), settings)).sum();
            Some((memory::budget(&device, weights, settings.memory)? / count, device.is_gpu()))
        }
    };
    let load = |(own, model): &(ModelSettings, Prepared)| {
        // The check's verdict is remembered by this figure, so it must not follow every change in free memory.
        let rounded = |share: usize| if share >> 28 > 0 { share >> 28 << 28 } else { share.max(1) };
        let memory = shared.map_or(settings.memory, |(share, is_gpu)| {
            Memory::Bytes(held_bytes(model, is_gpu, settings) + rounded(share))
        });
        let settings = &Settings { model: own.clone(), memory, ..settings.clone() };
        let verdict = |device: &Device| check::verdict(model.path(), device, settings, child(settings));
        match model {
            Prepared::Whisper(model) => whisper(model.clone(), settings, verdict),
            Prepared::Parakeet(model) => parakeet(model.clone(), settings, verdict),
        }
    };
    models[stage.loaded..].iter().map(load).collect()
}

fn held_bytes(model: &Prepared, is_gpu: bool, settings: &Settings) -> usize {
    match model {
        Prepared::Whisper(model) if settings.kind == EngineKind::WhisperCpp => model.file.bytes(),
        Prepared::Whisper(model) => batched::held_bytes(model, is_gpu, settings.kernels),
        Prepared::Parakeet(model) => parakeet::held_bytes(model, is_gpu, settings.kernels),
    }
}

fn whisper(
    model: Arc<Model>,
    settings: &Settings,
    verdict: impl Fn(&Device) -> Result<(), String>,
) -> Result<Box<dyn Engine>> {
    #[cfg(feature = "fake")]
    if let Some(fake) = super::fake::Fake::from_environment(&model, settings) {
        return Ok(Box::new(fake));
    }
    let device = Device::open(settings.gpu, settings.threads)?;
    let batched = match settings.kind {
        EngineKind::Auto if device.is_gpu() => match verdict(&device) {
            Ok(()) => true,
            Err(reason) => {
                tracing::warn!(%reason, "using whispercpp, because the batched engine failed its check on this device");
                false
            }
        },
        kind => kind != EngineKind::WhisperCpp,
    };
    if !batched {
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
fn parakeet(
    model: Arc<parakeet::Model>,
    settings: &Settings,
    verdict: impl Fn(&Device) -> Result<(), String>,
) -> Result<Box<dyn Engine>> {
    let mut device = Device::open(settings.gpu, settings.threads)?;
    if device.is_gpu()
        && settings.kind != EngineKind::Batched
        && let Err(reason) = verdict(&device)
    {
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
