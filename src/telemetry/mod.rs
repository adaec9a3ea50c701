//! Logs and metrics. Audio, prompts and transcripts go into neither.

mod metrics;

use std::io::IsTerminal;

use anyhow::{Context, Result};
use tracing_subscriber::EnvFilter;

use crate::settings::{Log, variable};
pub use metrics::{METRICS, label};

pub fn start_logging(settings: &Log) -> Result<()> {
    let wanted = variable("RUST_LOG").unwrap_or_else(|| settings.level.clone());
    // whisper.cpp's debug lines hold transcripts and the NATS client's hold credentials, so no
    // setting turns those on. Their errors come back to us, and are logged here.
    let filter =
        EnvFilter::try_new(format!("{wanted},whisper_rs=warn,async_nats=off,ureq=warn,symphonia=off"));
    let filter =
        filter.with_context(|| format!("the setting `log.level` is not a valid filter: {wanted:?}"))?;
    let logs =
        tracing_subscriber::fmt().with_env_filter(filter).with_writer(std::io::stderr).with_target(false);
    if settings.json {
        logs.json().flatten_event(true).init();
    } else {
        logs.with_ansi(std::io::stderr().is_terminal()).init();
    }
    whisper_rs::install_logging_hooks();
    Ok(())
}
