//! The `model`, `engine` and `batch` settings that an engine reads.

use std::path::PathBuf;

use anyhow::Result;

use crate::ggml::Device;
use crate::ops::cpu::kernels::{self, Kernels};

#[derive(Clone, Debug)]
pub struct Settings {
    pub model: ModelSettings,
    pub kind: EngineKind,
    /// `None` is `auto`, here and below.
    pub gpu: Option<bool>,
    pub threads: usize,
    pub fold_padding: Option<bool>,
    pub kernels: Kernels,
    pub max_size: Option<usize>,
    pub max_inflight: Option<usize>,
    pub memory: Memory,
}

#[derive(Clone, Debug)]
pub struct ModelSettings {
    pub name: String,
    pub revision: String,
    pub cache_dir: PathBuf,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum EngineKind {
    Auto,
    Batched,
    WhisperCpp,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Memory {
    Fraction(f64),
    Bytes(usize),
}

impl Settings {
    /// The most windows in a micro-batch, and in the engine at once. On a GPU, `auto` follows the bytes
    /// that running windows may take there.
    pub fn batch_sizes(&self, gpu_memory: Option<usize>) -> (usize, usize) {
        let (size, rows) = match gpu_memory.map(|bytes| bytes >> 30) {
            Some(16..) => (32, 128),
            Some(8..) => (32, 64),
            _ => (16, 0),
        };
        let size = self.max_size.unwrap_or(size);
        let inflight = self.max_inflight.unwrap_or((rows / size).max(2));
        (size, if size == 1 { 1 } else { size * inflight })
    }

    pub(crate) fn open_device(&self) -> Result<Device> {
        kernels::check_processor()?;
        Device::open(self.gpu, self.threads)
    }

    /// For the engine that a GPU is compared with.
    pub(crate) fn cpu_reference(&self) -> Self {
        Self { gpu: Some(false), kernels: Kernels::Ggml, memory: Memory::Fraction(1.0), ..self.clone() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    impl Settings {
        /// `whisper-tiny` on the CPU, in batches of three.
        pub fn tiny(kernels: Kernels) -> Self {
            let cache_dir = whisperq_hub::user_cache_dir().join("whisperq");
            Self {
                model: ModelSettings {
                    name: "openai/whisper-tiny".into(),
                    revision: "main".into(),
                    cache_dir,
                },
                kind: EngineKind::Batched,
                gpu: Some(false),
                threads: 2,
                fold_padding: None,
                kernels,
                max_size: Some(3),
                max_inflight: None,
                memory: Memory::Fraction(0.8),
            }
        }
    }

    #[test]
    fn automatic_batches_grow_with_a_gpu_and_numbers_hold_anywhere() {
        let sizes = |max_size, max_inflight| {
            let settings = Settings { max_size, max_inflight, ..Settings::tiny(Kernels::Auto) };
            [None, Some(4 << 30), Some(11 << 30), Some(60 << 30)].map(|memory| settings.batch_sizes(memory))
        };
        assert_eq!(sizes(None, None), [(16, 32), (16, 32), (32, 64), (32, 128)]);
        assert_eq!(sizes(Some(8), None), [(8, 16), (8, 16), (8, 64), (8, 128)]);
        assert_eq!(sizes(None, Some(3)), [(16, 48), (16, 48), (32, 96), (32, 96)]);
        assert_eq!(sizes(Some(200), None), [(200, 400); 4]);
        assert_eq!(sizes(Some(16), Some(2)), [(16, 32); 4]);
        assert_eq!(sizes(Some(1), None), [(1, 1); 4]);
    }
}
