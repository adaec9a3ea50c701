//! `whisperq check-engines`: the child process in which a worker on a GPU compares it with the CPU.

use std::io;
use std::process::Command;

use anyhow::Result;
use whisperq_engine::{Freshness, Memory, Prepared, Settings, report_free_memory, report_verdict};

pub fn run(settings: &Settings, free_memory: bool) -> Result<()> {
    if free_memory {
        return report_free_memory(settings);
    }
    report(Prepared::new(&settings.model, Freshness::Cached)?, settings)
}

pub fn report(model: Prepared, settings: &Settings) -> Result<()> {
    let speech = whisperq_audio::samples(&include_bytes!("../../samples/hello.ogg")[..])?;
    report_verdict(model, &speech, settings)
}

pub fn command(settings: &Settings) -> io::Result<Command> {
    let mut child = Command::new(std::env::current_exe()?);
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
    Ok(child)
}
