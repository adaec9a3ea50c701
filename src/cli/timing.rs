//! `whisperq time-engine`

use std::io::Write;
use std::num::NonZeroUsize;

use anyhow::{Result, ensure};

use whisperq_engine::{self as engine, Workload};
use whisperq_engine::{Dims, Freshness, Model, Settings};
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
    /// Decoder steps for each window
    #[arg(long, default_value = "40")]
    steps: NonZeroUsize,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Shape {
    Turbo,
    LargeV3,
}

pub fn run(
    Arguments { shape, layers, windows, seconds, steps }: Arguments,
    settings: &Settings,
) -> Result<()> {
    let model = match shape {
        None => Model::prepare(&settings.model, Freshness::Cached)?,
        Some(shape) => {
            let dims = match shape {
                Shape::Turbo => Dims::TURBO,
                Shape::LargeV3 => Dims::LARGE_V3,
            };
            let [encoder_layers, decoder_layers] = [dims.encoder_layers, dims.decoder_layers]
                .map(|count| layers.map_or(count, |most| count.min(most.get())));
            Model::generated(&Dims { encoder_layers, decoder_layers, ..dims }, &settings.model)?
        }
    };
    let workload =
        Workload { windows: windows.get(), samples: usize::from(seconds) * SAMPLE_RATE, steps: steps.get() };
    let timing = engine::time(model.into(), workload, settings)?;
    ensure!(timing.ended_early == 0, "{} windows ended before {steps} steps", timing.ended_early);
    Ok(writeln!(std::io::stdout(), "{}", serde_json::to_string(&timing)?)?)
}
