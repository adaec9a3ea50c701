//! `whisperq listen`

mod input;
mod screen;

use std::io::{self, IsTerminal};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use whisperq_client::{Client, LiveOptions};
use whisperq_protocol::SampleEncoding;

use super::common::fields::LiveFields;
use super::common::signals;
use crate::settings::Settings;
use screen::Screen;

#[derive(clap::Args)]
#[command(after_help = "\
Without --encoding, --sampling-rate or --channels, a known format goes through ffmpeg, and anything else is taken
for 16 kHz mono s16le. Partials are shown only in a terminal, or with --json.

Examples:
  arecord -q -t raw -f S16_LE -r 16000 | whisperq listen
  curl -sN https://radio.example/stream.mp3 | whisperq listen --language en")]
pub struct Arguments {
    /// How the raw samples are written [default: s16le]
    #[arg(long, ignore_case = true, value_parser = encodings())]
    encoding: Option<SampleEncoding>,
    /// Of the raw samples [default: 16000]
    #[arg(long, value_name = "HZ")]
    sampling_rate: Option<u32>,
    /// Of the raw samples. Each is transcribed apart [default: 1]
    #[arg(long, value_name = "COUNT")]
    channels: Option<u16>,
    /// The pause that ends an utterance
    #[arg(long, value_name = "MS", default_value_t = whisperq_protocol::live::SILENCE_MS)]
    silence_ms: u64,
    /// Ask only for finals, which costs the pool far less
    #[arg(long)]
    no_partials: bool,
    /// Print every event as a line of JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    fields: LiveFields,
}

fn encodings() -> impl TypedValueParser<Value = SampleEncoding> {
    let names = SampleEncoding::NAMES;
    PossibleValuesParser::new(names.map(|(name, _)| name)).map(move |given| {
        names.iter().find(|(name, _)| name.eq_ignore_ascii_case(&given)).unwrap_or(&names[0]).1
    })
}

/// The first Ctrl-C ends the audio, and the last finals still come. The second does not wait for them.
pub async fn run(arguments: Arguments, model: Option<String>, settings: &Settings) -> Result<()> {
    ensure!(!io::stdin().is_terminal(), "pipe audio into `whisperq listen`; --help has examples");
    let Arguments { encoding, sampling_rate, channels, fields, silence_ms, no_partials, json } = arguments;
    let is_raw = encoding.is_some() || sampling_rate.is_some() || channels.is_some();
    let mut live = LiveOptions::default();
    live.encoding = encoding.unwrap_or(live.encoding);
    live.sampling_rate = sampling_rate.unwrap_or(live.sampling_rate);
    live.channels = channels.unwrap_or(live.channels);
    live.partials = !no_partials && (json || io::stdout().is_terminal());
    live.silence_ms = silence_ms;
    live.options = fields.options()?;
    live.options.model = model;

    // Whoever is speaking should soon learn that nobody listens.
    let client = Client::with_settings(&settings.pool, false).await?.retry_busy_for(Duration::from_secs(5));
    let (mut audio, mut events) = client.live(&live).await?;
    let (stop, abandon) = signals::stop_and_abandon()?;
    let mut pieces = input::read(is_raw, settings.runtime.audio.ffmpeg.clone());
    let send = async move {
        while let Some(Some(piece)) = stop.run_until_cancelled(pieces.recv()).await {
            // If the stream is over, its events say why.
            let _ = audio.send(&piece?).await;
        }
        anyhow::Ok(())
    };
    let sending = tokio::spawn(send);
    let show = async move {
        let mut screen = Screen::new(json, live.channels.into());
        while let Some(event) = events.next().await {
            screen.show(&event?)?;
        }
        sending.await?
    };
    let outcome = abandon.run_until_cancelled(show).await;
    client.finish().await;
    match outcome {
        Some(outcome) => outcome,
        None => bail!(signals::Interrupted(libc::SIGINT)),
    }
}
