//! Chooses an engine and loads it.

use std::io;
use std::process::Command;
use std::sync::Arc;

use anyhow::{Context, Result};

use super::batched::Batched;
use super::whispercpp::WhisperCpp;
use super::{Engine, check};
use crate::ggml::Device;
use crate::model::Model;
use crate::settings::{EngineKind, Settings};

/// `child` gives the command that runs `report_verdict` with these settings, for a GPU.
pub fn load(
    model: Arc<Model>,
    settings: &Settings,
    child: impl FnOnce() -> io::Result<Command>,
) -> Result<Box<dyn Engine>> {
    #[cfg(feature = "fake")]
    if let Some(fake) = super::fake::Fake::from_environment(&model, settings) {
        return Ok(Box::new(fake));
    }
    let device = Device::open(settings.gpu, settings.threads)?;
    let batched = match settings.kind {
        EngineKind::Auto if device.is_gpu() => match check::verdict(&model, &device, settings, child()) {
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
        engine.warm_up().context("the device cannot run the largest batch; lower batch.memory")?;
    }
    Ok(Box::new(engine))
}
