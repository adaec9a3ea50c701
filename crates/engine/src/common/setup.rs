//! The first steps of loading any batched engine: its threads, its memory and its back end.

use std::sync::Arc;

use anyhow::{Result, ensure};
use rayon::{ThreadPool, ThreadPoolBuilder};
use whisperq_model::{EngineInfo, FeatureExtractor, SpeechModel};

use super::family::PreparedModel;
use super::memory::{self, FreeMemory};
use super::settings::Settings;
use crate::ggml::Device;
use crate::ops::cpu::kernels::{InstructionSet, Kernels};

pub struct Setup {
    /// The family still has to set the bytes per window and per position.
    pub info: EngineInfo,
    pub pool: Arc<ThreadPool>,
    /// The tuned kernels, if the device, the setting and the model allow them. `None` leaves the work to ggml.
    pub tuned: Option<InstructionSet>,
}

impl Setup {
    pub fn new(
        prepared: &dyn PreparedModel,
        model: Arc<dyn SpeechModel>,
        mel: Arc<dyn FeatureExtractor>,
        device: &Device,
        settings: &Settings,
    ) -> Result<Self> {
        let is_gpu = device.is_gpu();
        let kernels = settings.kernels;
        let memory_budget =
            memory::budget(&FreeMemory::of(device), prepared.weight_bytes(is_gpu, kernels), settings.memory)?;
        let tuned = prepared.tuned(is_gpu, kernels);
        ensure!(
            is_gpu || tuned.is_some() || matches!(kernels, Kernels::Auto | Kernels::Ggml),
            "engine.kernels asks for {kernels:?}, which this processor or this model's shape does not allow"
        );
        let suffix = if is_gpu || tuned.is_some() { "" } else { " (ggml)" };
        let (batch_size, rows) = settings.batch_sizes(is_gpu.then_some(memory_budget));
        let info = EngineInfo {
            name: "batched",
            device: device.description() + suffix,
            model,
            batch_size,
            rows,
            mel: is_gpu.then_some(mel),
            memory_budget,
            bytes_per_window: 0,
            bytes_per_position: 0,
        };
        let pool = ThreadPoolBuilder::new().num_threads(settings.threads);
        let pool = pool.thread_name(|index| format!("kernels-{index}")).build()?.into();
        Ok(Self { info, pool, tuned })
    }
}
