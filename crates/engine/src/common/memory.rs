//! How much memory running windows may take.

use std::path::Path;

use anyhow::{Result, ensure};

use super::settings::Memory;
use crate::ggml::Device;

/// A device's free memory, which a child process can find without this one opening the device.
pub struct FreeMemory {
    pub description: String,
    /// In bytes.
    pub available: usize,
}

impl FreeMemory {
    pub fn of(device: &Device) -> Self {
        let limit = if device.is_gpu() { usize::MAX } else { container_limit() };
        Self { description: device.description(), available: device.free_memory().min(limit) }
    }
}

/// The bytes left for running windows. Measure `free` before the weights go onto the device.
pub fn budget(free: &FreeMemory, weights: usize, setting: Memory) -> Result<usize> {
    let allowed = match setting {
        Memory::Fraction(fraction) => (free.available as f64 * fraction) as usize,
        Memory::Bytes(bytes) => bytes,
    };
    ensure!(
        allowed > weights,
        "batch.memory allows {} MiB on {}, and the weights alone take {} MiB; raise it or use a smaller model",
        allowed >> 20,
        free.description,
        weights >> 20
    );
    Ok(allowed - weights)
}

/// The tightest limit of this process's cgroup and those above it, in either version of cgroups.
fn container_limit() -> usize {
    let groups = std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let paths = groups.lines().filter_map(|line| line.split_once("::/").or(line.split_once(":memory:/")));
    let files = paths.flat_map(|(_, path)| Path::new(path).ancestors()).flat_map(|group| {
        let root = Path::new("/sys/fs/cgroup");
        [root.join(group).join("memory.max"), root.join("memory").join(group).join("memory.limit_in_bytes")]
    });
    let limits = files.filter_map(|file| std::fs::read_to_string(file).ok()?.trim().parse().ok());
    limits.min().unwrap_or(usize::MAX)
}
