//! `whisperq check-engines`: the child process in which a worker on a GPU compares it with the CPU.

use anyhow::Result;
use whisperq_engine::{Freshness, Prepared, Settings, report_free_memory, report_verdict};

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
