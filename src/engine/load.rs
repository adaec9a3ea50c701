//! Chooses an engine and loads it.

use std::sync::Arc;

use anyhow::Result;

use super::batched::Batched;
use super::whispercpp::WhisperCpp;
use super::{Engine, Fault, Heard, Turn, WINDOW_SAMPLES, Window, check};
use crate::ggml::Device;
use crate::model::Model;
use crate::settings::{EngineKind, Settings};

pub fn load(model: Arc<Model>, settings: &Settings) -> Result<Box<dyn Engine>> {
    #[cfg(feature = "fake-engine")]
    if let Some(fake) = super::fake::Fake::from_environment(settings) {
        return Ok(Box::new(fake));
    }
    let device = Device::open(settings.engine.gpu, settings.engine.threads)?;
    let batched = match settings.engine.kind {
        EngineKind::Auto if device.is_gpu() => match check::verdict(&model, &device, settings) {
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
        rehearse(&mut engine, settings.batch.max_size)?;
    }
    Ok(Box::new(engine))
}

/// Runs a step with every row at full length. CUDA aborts when its own scratch memory runs out, and
/// that is better found before any request depends on this worker.
fn rehearse(engine: &mut dyn Engine, batch_size: usize) -> Result<(), Fault> {
    let window = Arc::new(Window::plain(vec![0.0; WINDOW_SAMPLES]));
    let windows: Vec<_> = (0..engine.about().rows as u64).map(|id| (id, window.clone())).collect();
    for batch in windows.chunks(batch_size) {
        match engine.start(batch) {
            // Such a batch will be halved.
            Err(Fault::OutOfMemory) => break,
            result => result?,
        }
    }
    let failure = engine.step(Turn::All).into_iter().find_map(|(_, outcome)| outcome.err());
    windows.iter().for_each(|(id, _)| engine.cancel(*id));
    failure.map_or(Ok(()), Err)
}

/// Runs windows through an idle engine, as many at once as it takes, and returns results in order.
pub fn hear_all(engine: &mut dyn Engine, windows: &[Window]) -> Result<Vec<Heard>, Fault> {
    let windows: Vec<_> = (0..).zip(windows.iter().cloned().map(Arc::new)).collect();
    let mut outcomes = Vec::new();
    for batch in windows.chunks(engine.about().rows) {
        engine.start(batch)?;
        let expected = outcomes.len() + batch.len();
        while outcomes.len() < expected {
            outcomes.extend(engine.step(Turn::All));
        }
    }
    outcomes.sort_by_key(|(id, _)| *id);
    outcomes.into_iter().map(|(_, outcome)| outcome).collect()
}
