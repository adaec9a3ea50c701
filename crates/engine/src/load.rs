//! Chooses an engine for each model and loads it.

use std::process::Command;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use whisperq_model::Engine;

use crate::check;
use crate::common::memory::{self, FreeMemory};
use crate::common::{EngineKind, Memory, ModelSettings, PreparedModel, Settings, Verdict};
use crate::families::Prepared;
use crate::ggml::Device;
use crate::ops::cpu::kernels;

/// Which of a worker's models to load, where it does not load all at once.
#[derive(Clone, Copy, Default)]
pub struct Stage {
    /// The number of models at the start of the list that are running already.
    pub loaded: usize,
    /// The number of models that a later call will add.
    pub deferred: usize,
}

/// For a GPU, `child` gives the command that runs `report_verdict` with the settings that it is given. With the
/// argument `--free-memory`, that command runs `report_free_memory`.
///
/// What `batch.memory` leaves beside all the weights is shared evenly.
pub fn load(
    models: &[(ModelSettings, Prepared)],
    stage: Stage,
    settings: &Settings,
    child: impl Fn(&Settings) -> Command,
) -> Result<Vec<Box<dyn Engine>>> {
    kernels::check_processor()?;
    let gpu = Device::find_gpu(settings.gpu);
    let is_gpu = gpu.is_some();
    let is_checked = is_gpu && settings.kind != EngineKind::Batched;
    let asked = gpu.filter(|_| is_checked).and_then(|description| {
        Some(FreeMemory { description, available: check::free_memory(child(settings))? })
    });
    let free = match asked {
        Some(free) => free,
        None => FreeMemory::of(&settings.open_device()?),
    };
    let uses_whisper_cpp =
        |model: &Prepared| settings.kind == EngineKind::WhisperCpp && model.0.clone().whisper_cpp().is_some();
    let weight_bytes =
        |model: &Prepared| model.0.weight_bytes(is_gpu || uses_whisper_cpp(model), settings.kernels);
    let share = match models.len() + stage.deferred {
        1 => None,
        count => {
            let weights = models.iter().map(|(_, model)| weight_bytes(model)).sum();
            Some(memory::budget(&free, weights, settings.memory)? / count)
        }
    };
    // All checks end before any engine opens the GPU.
    let mut loaders = Vec::new();
    for (own, model) in &models[stage.loaded..] {
        // `memory` is part of the check's cache key, so it is rounded and does not follow every change in free memory.
        let rounded = |share: usize| if share >> 28 > 0 { share >> 28 << 28 } else { share.max(1) };
        let memory =
            share.map_or(settings.memory, |share| Memory::Bytes(weight_bytes(model) + rounded(share)));
        let settings = Settings { model: own.clone(), memory, ..settings.clone() };
        let verdict = if is_checked && !uses_whisper_cpp(model) {
            check::verdict(model.path(), &free, &settings, child(&settings))
        } else {
            Ok(())
        };
        loaders.push(move || load_one(model.0.clone(), &settings, verdict));
    }
    loaders.into_iter().map(|load| load()).collect()
}

/// After a failed check, a model runs on whisper.cpp if it can, and otherwise on the CPU.
fn load_one(model: Arc<dyn PreparedModel>, settings: &Settings, verdict: Verdict) -> Result<Box<dyn Engine>> {
    #[cfg(feature = "fake")]
    if let Some(fake) = model.clone().load_fake(settings) {
        return Ok(fake);
    }
    let mut device = settings.open_device()?;
    match (verdict, model.clone().whisper_cpp()) {
        (Ok(()), Some(load)) if settings.kind == EngineKind::WhisperCpp => return load(&device, settings),
        (Ok(()), _) => {}
        (Err(reason), Some(load)) => {
            tracing::warn!(%reason, "using whispercpp, because the batched engine failed its check on this device");
            return load(&device, settings);
        }
        (Err(reason), None) => {
            ensure!(settings.gpu != Some(true), "{} failed its check on this device: {reason}", model.name());
            tracing::warn!(%reason, model = model.name(), "using the CPU, because the model failed its check on this device");
            device = Device::open(Some(false), settings.threads)?;
        }
    }
    let is_gpu = device.is_gpu();
    let mut engine = model.load(device, settings)?;
    if is_gpu {
        engine.warm_up().context("the device cannot run the largest batch; lower batch.memory")?;
    }
    Ok(engine)
}
