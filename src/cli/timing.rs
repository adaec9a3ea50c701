//! `whisperq time-engine`

use std::io::Write;
use std::num::NonZeroUsize;

use anyhow::{Result, ensure};

use super::check;
use whisperq_engine::{self as engine, Workload};
use whisperq_engine::{Dims, Freshness, Model, Prepared, Settings};
use whisperq_protocol::SAMPLE_RATE;

#[derive(clap::Args)]
pub struct Arguments {
    /// Generate weights of this shape, instead of loading model.name
    #[arg(long)]
    shape: Option<Shape>,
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

#[derive(Clone, Copy, clap::ValueEnum)]
enum Shape {
    Turbo,
    LargeV3,
    Parakeet,
}

pub fn run(
    Arguments { shape, layers, windows, seconds, steps, check }: Arguments,
    settings: &Settings,
) -> Result<()> {
    let most = layers.map_or(usize::MAX, NonZeroUsize::get);
    let whisper = |dims: Dims| {
        let [encoder_layers, decoder_layers] =
            [dims.encoder_layers, dims.decoder_layers].map(|count| count.min(most));
        anyhow::Ok(Prepared::Whisper(
            Model::generated(&Dims { encoder_layers, decoder_layers, ..dims })?.into(),
        ))
    };
    let model = match shape {
        None => Prepared::new(&settings.model, Freshness::Cached)?,
        Some(Shape::Turbo) => whisper(Dims::TURBO)?,
        Some(Shape::LargeV3) => whisper(Dims::LARGE_V3)?,
        Some(Shape::Parakeet) => Prepared::generated_parakeet(most)?,
    };
    if check {
        return check::report(model, settings);
    }
    let workload =
        Workload { windows: windows.get(), samples: usize::from(seconds) * SAMPLE_RATE, steps: steps.get() };
    let timing = engine::time(model, workload, settings)?;
    ensure!(timing.ended_early == 0, "{} windows ended before {steps} steps", timing.ended_early);
    Ok(writeln!(std::io::stdout(), "{}", serde_json::to_string(&timing)?)?)
}
