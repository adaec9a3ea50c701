//! The start-up check on a GPU: does the batched engine compute there what it does on the CPU?
//!
//! ggml aborts on errors, so the check runs in a child process. Only a comparison that ran to its end
//! is a verdict. A crash or a lack of memory may not happen again, and is not remembered. A card in exclusive-process
//! mode serves one process at a time, so the parent does not touch it until its children have ended.

use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::Result;
use sha2::{Digest, Sha256};

use crate::common::memory::FreeMemory;
use crate::common::{Settings, Verdict};
use crate::families::Prepared;

const AGREED: &str = "The device agrees with the CPU.";

/// The GPU's free bytes. Asking makes a context on it, so a child does, with `report_free_memory`.
pub(super) fn free_memory(mut child: Command) -> Option<usize> {
    run_child(child.arg("--free-memory")).ok()?.parse().ok()
}

pub fn report_free_memory(settings: &Settings) -> Result<()> {
    println!("{}", settings.open_device()?.free_memory());
    Ok(())
}

/// The verdict is cached for this build, model, device and size of batch. Free memory limits that size too.
pub(super) fn verdict(model: &Path, device: &FreeMemory, settings: &Settings, mut child: Command) -> Verdict {
    let stamp = |path: &Path| path.metadata().map(|metadata| (metadata.len(), metadata.modified().ok())).ok();
    let batch = (settings.max_size, settings.max_inflight, settings.memory, device.available >> 30);
    let key =
        format!("{:?}", (stamp(child.get_program().as_ref()), stamp(model), &device.description, batch));
    let path = settings.model.cache_dir.join("checks").join(format!("{:.32x}", Sha256::digest(key)));
    cached_verdict(&path, &mut child)
}

fn cached_verdict(path: &Path, child: &mut Command) -> Verdict {
    let verdict = match std::fs::read_to_string(path).ok().filter(|verdict| !verdict.is_empty()) {
        Some(verdict) => verdict,
        None => {
            tracing::info!("comparing this device with the CPU");
            let verdict =
                run_child(child).map_err(|cause| format!("{cause} (the next start checks again)"))?;
            let folder = path.parent().map_or(Ok(()), std::fs::create_dir_all);
            if let Err(error) = folder.and_then(|()| std::fs::write(path, &verdict)) {
                tracing::warn!(%error, "cannot remember the check's verdict");
            }
            verdict
        }
    };
    if verdict == AGREED {
        Ok(())
    } else {
        Err(format!("{verdict} (delete {} to check again)", path.display()))
    }
}

/// The verdict is the last line that a child prints before it exits in good order.
fn run_child(child: &mut Command) -> Result<String, String> {
    let output =
        child.stdin(Stdio::null()).output().map_err(|error| format!("cannot start the check: {error}"))?;
    let last_line = |bytes: &[u8]| String::from_utf8_lossy(bytes).lines().last().map(str::to_owned);
    last_line(&output.stdout).filter(|_| output.status.success()).ok_or_else(|| {
        format!("the check ended with {}: {}", output.status, last_line(&output.stderr).unwrap_or_default())
    })
}

/// Runs in the child: compares the GPU with the CPU, and prints the verdict.
pub fn report_verdict(model: Prepared, speech: &[f32], settings: &Settings) -> Result<()> {
    let verdict = model.0.compare_with_cpu(speech, settings)?;
    println!("{}", verdict.err().as_deref().unwrap_or(AGREED));
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_finished_comparison_is_remembered() {
        let folder = tempfile::tempdir().unwrap();
        let check = |name: &str, script: &str| {
            cached_verdict(&folder.path().join("checks").join(name), Command::new("sh").args(["-c", script]))
        };
        let agree = format!("echo '{AGREED}'");
        assert!(check("a", "echo out of memory >&2; exit 1").unwrap_err().contains("out of memory"));
        assert!(check("a", "echo begun; kill -ABRT $$").unwrap_err().contains("the next start checks again"));
        assert_eq!(check("a", &agree), Ok(()));
        assert_eq!(check("a", "exit 1"), Ok(()));
        assert!(check("b", "echo it differs").is_err());
        assert!(check("b", &agree).unwrap_err().contains("it differs (delete "));
    }
}
