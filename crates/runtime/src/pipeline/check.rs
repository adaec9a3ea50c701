//! The command for the child process that compares a GPU with the CPU at start-up.

use std::path::Path;
use std::process::Command;

use whisperq_engine::{Memory, Settings};

pub fn command(program: &Path, settings: &Settings) -> Command {
    let mut child = Command::new(program);
    child.arg("check-engines");
    // Without the parent's settings file, its variables may not make sense.
    for (name, _) in std::env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"WHISPERQ_"))
    {
        child.env_remove(name);
    }
    let or_auto = |number: Option<usize>| number.map_or("auto".to_owned(), |number| number.to_string());
    let memory = match settings.memory {
        Memory::Fraction(fraction) => fraction.to_string(),
        Memory::Bytes(bytes) => format!("{bytes}B"),
    };
    for (key, value) in [
        ("model.name", &settings.model.name),
        ("model.revision", &settings.model.revision),
        ("model.cache_dir", &settings.model.cache_dir.display().to_string()),
        // If the child cannot open the GPU, it must not compare the CPU with itself.
        ("engine.device", &"gpu".to_owned()),
        ("engine.threads", &settings.threads.to_string()),
        ("batch.max_size", &or_auto(settings.max_size)),
        ("batch.max_inflight", &or_auto(settings.max_inflight)),
        ("batch.memory", &memory),
    ] {
        child.arg(format!("--set={key}={value}"));
    }
    child
}
