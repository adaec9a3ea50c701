//! Commands and wiring.

mod bench;
mod health;
mod score;
mod serve;
mod transcribe;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Args, Parser, Subcommand};

use crate::audio::{Recording, Sound, Source};
use crate::model::{Freshness, Model};
use crate::settings::Settings;
use crate::{engine, telemetry};

/// A Whisper speech-to-text worker for NATS.
#[derive(Parser)]
#[command(
    version,
    after_help = "\
Examples:
  whisperq serve --model openai/whisper-base
  whisperq transcribe meeting.mp3
  whisperq serve --set batch.max_size=8 --set http.listen=127.0.0.1:9090"
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    flags: Flags,
}

#[derive(Subcommand)]
enum Command {
    /// Run a worker
    Serve,
    /// Send files to the workers and print what is said in them
    Transcribe(transcribe::Arguments),
    /// Replay a manifest of clips through NATS, and report speed and word error rate
    Bench(bench::Arguments),
    /// Manage the model
    #[command(subcommand)]
    Model(ModelCommand),
    /// The start-up check that a worker on a GPU runs in a child process
    #[command(hide = true)]
    CheckEngines,
}

#[derive(Subcommand)]
enum ModelCommand {
    /// Download and convert the model ahead of time, and print the converted file's path
    Pull {
        /// The same as --model
        name: Option<String>,
    },
}

#[derive(Args)]
#[command(next_help_heading = "Settings")]
struct Flags {
    /// A TOML file of settings
    #[arg(long, global = true, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The setting nats.url
    #[arg(long, global = true, value_name = "URL")]
    nats_url: Option<String>,
    /// The setting model.name
    #[arg(long, global = true, value_name = "NAME")]
    model: Option<String>,
    /// Any setting, such as batch.max_size=8
    #[arg(long, global = true, value_name = "KEY=VALUE")]
    set: Vec<String>,
}

impl Flags {
    fn settings(self) -> Result<Settings> {
        let named = [("nats.url", self.nats_url), ("model.name", self.model)];
        let mut flags: Vec<_> =
            named.into_iter().filter_map(|(key, value)| Some((key.to_owned(), value?))).collect();
        for pair in &self.set {
            let Some((key, value)) = pair.split_once('=') else {
                anyhow::bail!("--set takes KEY=VALUE, such as batch.max_size=8")
            };
            flags.push((key.trim().to_owned(), value.to_owned()));
        }
        let environment = std::env::vars_os()
            .map(|(name, value)| (name.to_string_lossy().into(), value.to_string_lossy().into()));
        Settings::load(self.config.as_deref(), environment, &flags)
    }
}

/// Runs the `whisperq` command with this process's arguments.
pub fn run() -> ExitCode {
    match execute(Cli::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("whisperq: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn execute(Cli { command, mut flags }: Cli) -> Result<()> {
    if let Command::Model(ModelCommand::Pull { name: Some(name) }) = &command {
        flags.model = Some(name.clone());
    }
    let settings = flags.settings()?;
    telemetry::start_logging(&settings.log)?;
    match command {
        Command::Serve => block_on(serve::until_signal(settings)),
        Command::Transcribe(arguments) => block_on(transcribe::run(arguments, &settings)),
        Command::Bench(arguments) => block_on(bench::run(arguments, &settings)),
        Command::Model(ModelCommand::Pull { .. }) => {
            println!("{}", Model::prepare(&settings.model, Freshness::Latest)?.file.path.display());
            Ok(())
        }
        Command::CheckEngines => {
            let sample = Sound::File(Source::Bytes(include_bytes!("../../samples/hello.ogg")[..].into()));
            let speech = Recording::open(sample, 30.0, &settings.limits)?.next()?.map(|piece| piece.samples);
            engine::compare_engines(
                Model::prepare(&settings.model, Freshness::Cached)?.into(),
                &speech.unwrap_or_default(),
                &settings,
            )
        }
    }
}

/// One thread is enough for what is left once decoding and inference are elsewhere. It also means
/// that the NATS client cannot read from its socket faster than the worker takes the messages.
fn block_on(command: impl Future<Output = Result<()>>) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(command);
    // A download that was interrupted is not waited for.
    runtime.shutdown_background();
    result
}
