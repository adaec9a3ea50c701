//! What a process that runs models needs.

use std::path::PathBuf;
use std::sync::OnceLock;

/// How to start this command again, where the executable is an interpreter.
pub static PROGRAM: OnceLock<PathBuf> = OnceLock::new();

/// The program that a worker runs for its start-up check on a GPU, which is this one.
pub fn check_program() -> PathBuf {
    PROGRAM.get().cloned().or_else(|| std::env::current_exe().ok()).unwrap_or_else(|| "whisperq".into())
}

/// glibc learns to serve ever larger blocks from its heaps, where audio of all lengths leaves holes
/// that are never given back. Fixed thresholds stop that.
pub fn keep_audio_off_the_heap() {
    // SAFETY: calls to the C library that only set two of its parameters.
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 128 << 10);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 16 << 20);
    }
}
