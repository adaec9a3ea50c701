//! How much memory running windows may take.

use std::path::Path;

use anyhow::{Result, ensure};

use super::settings::Memory;
use crate::ggml::Device;

/// What is known of a device without holding it.
pub struct Space {
    pub description: String,
    /// In bytes.
    pub available: usize,
}

impl Space {
    pub fn of(device: &Device) -> Self {
        let limit = if device.is_gpu() { usize::MAX } else { container_limit() };
        Self { description: device.description(), available: device.free_memory().min(limit) }
    }
}

/// Take `space` before the bytes of `weights` go onto the device.
pub fn budget(space: &Space, weights: usize, setting: Memory) -> Result<usize> {
    let allowed = match setting {
        Memory::Fraction(fraction) => (space.available as f64 * fraction) as usize,
        Memory::Bytes(bytes) => bytes,
    };
    ensure!(
        allowed > weights,
        "batch.memory allows {} MiB on {}, and the weights alone take {} MiB; raise it or use a smaller model",
        allowed >> 20,
        space.description,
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
    files
        .filter_map(|file| std::fs::read_to_string(file).ok()?.trim().parse().ok())
        .min()
        .unwrap_or(usize::MAX)
}
