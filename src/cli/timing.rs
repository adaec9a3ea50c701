//! `whisperq time-engine`

use std::io::Write;
use std::num::NonZeroUsize;

use anyhow::Result;
use clap::builder::PossibleValuesParser;
use whisperq_engine::{Freshness, Prepared, Settings, Workload};
use whisperq_protocol::SAMPLE_RATE;

use super::check;

#[derive(clap::Args)]
pub struct Arguments {
    /// Generate weights of this shape, instead of loading model.name
    #[arg(long, value_parser = PossibleValuesParser::new(Prepared::shapes()))]
    shape: Option<String>,
    /// Give that shape at most this many layers in the encoder and in the decoder
    #[arg(long, requires = "shape")]
    layers: Option<NonZeroUsize>,
    #[arg(long, default_value = "512")]
    windows: NonZeroUsize,
    /// Each window's length
    #[arg(long, default_value = "10", value_parser = clap::value_parser!(u8).range(1..=30))]
    seconds: u8,
    /// Whisper's decoder steps for each window
    #[arg(long, default_value = "40")]
    steps: NonZeroUsize,
    /// Compare the device with the CPU, and time nothing
    #[arg(long)]
    check: bool,
}

pub fn run(
    Arguments { shape, layers, windows, seconds, steps, check }: Arguments,
    settings: &Settings,
) -> Result<()> {
    let model = match shape {
        None => Prepared::new(&settings.model, Freshness::Cached)?,
        Some(shape) => Prepared::generated(&shape, layers.map_or(usize::MAX, NonZeroUsize::get))?,
    };
    if check {
        return check::report(model, settings);
    }
    let workload =
        Workload { windows: windows.get(), samples: usize::from(seconds) * SAMPLE_RATE, steps: steps.get() };
    let timing = whisperq_engine::time(model, workload, settings)?;
    Ok(writeln!(std::io::stdout(), "{}", serde_json::to_string(&timing)?)?)
}
