//! Commands and wiring.

mod bench;
mod check;
mod common;
mod files;
mod health;
mod jobs;
mod keys;
mod listen;
mod score;
mod serve;
mod status;
mod timing;

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Args, CommandFactory, Parser, Subcommand};

use crate::gateway::Server;
use crate::settings::Settings;
use crate::telemetry;
use common::unused::Role;
use common::{signals, terminal};
use files::{backlog, transcribe};
use whisperq_client::Client;
use whisperq_engine::Freshness;
use whisperq_runtime::pipeline::{self, models, voice};
use whisperq_settings::{Layers, environment};

/// A speech-to-text worker for NATS, with Whisper and Parakeet.
#[derive(Parser)]
#[command(
    version,
    after_help = "\
Examples:
  whisperq transcribe --local meeting.mp3
  whisperq serve --model openai/whisper-base
  whisperq transcribe meeting.mp3
  whisperq status
  whisperq gateway --listen 127.0.0.1:8000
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
    /// Print what is said in files, by the workers or with --local in this process
    Transcribe(Box<transcribe::Arguments>),
    /// Show live text of the audio on standard input
    Listen(listen::Arguments),
    /// Print the transcripts of jobs that `transcribe --submit` queued
    Collect(backlog::Collection),
    /// List, show, cancel or delete durable jobs
    Jobs(jobs::Arguments),
    /// Show each worker's models, device, queue depth and streams, and the last minute's throughput and lag
    Status(status::Arguments),
    /// Serve a page to try it, and OpenAI's and Hugging Face's HTTP APIs, in front of the workers
    #[command(
        after_help = "Example:\n  curl -F file=@note.ogg http://127.0.0.1:8000/v1/audio/transcriptions"
    )]
    Gateway {
        /// The setting gateway.listen
        #[arg(long, value_name = "ADDRESS")]
        listen: Option<String>,
        /// Run the models in this process, without NATS. There are then no jobs
        #[arg(long)]
        local: bool,
    },
    /// Add, list or remove the gateway's keys, or show their usage
    Keys(keys::Arguments),
    /// Replay a manifest of clips through NATS, and report speed and word error rate
    Bench(bench::Arguments),
    /// Manage the model
    #[command(subcommand)]
    Model(ModelCommand),
    /// Print a completion script for a shell
    #[command(after_help = "Example:\n  source <(whisperq completions bash)")]
    Completions { shell: clap_complete::Shell },
    /// The start-up check that a worker on a GPU runs in a child process
    #[command(hide = true)]
    CheckEngines {
        /// Only print the device's free bytes
        #[arg(long)]
        free_memory: bool,
    },
    /// Time the batched engine's graphs at a fixed number of steps, for the GPU kit
    #[command(hide = true)]
    TimeEngine(timing::Arguments),
}

#[derive(Subcommand)]
enum ModelCommand {
    /// Download and convert the models and the voice detector ahead of time, and print each converted file's path
    Pull {
        /// The model to take in place of the setting model.name
        name: Option<String>,
        /// Also download the speaker models
        #[arg(long)]
        speakers: bool,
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
    /// The setting model.name. For listen, bench and transcribe without --local, the one of the pool's models to ask for
    #[arg(long, global = true, value_name = "NAME")]
    model: Option<String>,
    /// Any setting, such as batch.max_size=8
    #[arg(long, global = true, value_name = "KEY=VALUE")]
    set: Vec<String>,
}

impl Command {
    fn role(&self) -> Role {
        match self {
            // Models are pulled with the flags of the worker that will use them.
            Self::Serve | Self::Model(_) => Role::Worker,
            Self::Gateway { local: true, .. } => Role::LocalGateway,
            Self::Gateway { .. } | Self::Keys(_) => Role::Gateway,
            Self::Transcribe(arguments) if arguments.local => Role::Local,
            Self::Transcribe(_) => Role::Caller,
            Self::Listen(_) => Role::Listener,
            Self::Collect(_) | Self::Jobs(_) | Self::Status(_) => Role::Observer,
            Self::Bench(_) | Self::Completions { .. } | Self::CheckEngines { .. } | Self::TimeEngine(_) => {
                Role::Tool
            }
        }
    }
}

impl Flags {
    fn settings(self, role: Role) -> Result<Settings> {
        let model = self.model.filter(|_| !matches!(role, Role::Caller | Role::Listener));
        let named = [("nats.url", self.nats_url), ("model.name", model)];
        let mut flags: Vec<_> =
            named.into_iter().filter_map(|(key, value)| Some((key.to_owned(), value?))).collect();
        for pair in &self.set {
            let Some((key, value)) = pair.split_once('=') else {
                anyhow::bail!("--set takes KEY=VALUE, such as batch.max_size=8")
            };
            flags.push((key.trim().to_owned(), value.to_owned()));
        }
        let layers = Layers::new(self.config.as_deref(), environment(), &flags)?;
        let mut settings = Settings::read(&layers)?;
        let keys: Vec<_> = flags.into_iter().map(|(key, _)| key).collect();
        role.warn_of_settings(&keys, &layers.changed_keys);
        role.drop_worker_limits(&mut settings)?;
        Ok(settings)
    }
}

/// Runs the `whisperq` command with this process's arguments.
pub fn run() -> ExitCode {
    run_with(std::env::args_os()).into()
}

/// The same for a script that `program` names. `arguments` begin with the command's name.
pub fn run_as(program: PathBuf, arguments: Vec<OsString>) -> u8 {
    let _ = common::process::PROGRAM.set(program);
    let status = run_with(arguments.into_iter());
    // No Rust runtime will do it at the exit.
    let _ = io::stdout().flush();
    status
}

fn run_with(arguments: impl Iterator<Item = OsString>) -> u8 {
    match execute(Cli::parse_from(common::fields::with_counts_joined(arguments))) {
        Ok(()) => 0,
        // As when the output goes to `head`.
        Err(error)
            if error
                .downcast_ref()
                .is_some_and(|error: &io::Error| error.kind() == io::ErrorKind::BrokenPipe) =>
        {
            1
        }
        Err(error) => {
            format!("whisperq: {error:#}").lines().for_each(terminal::report);
            // As a shell reports a signal.
            error.downcast_ref().map_or(1, |signals::Interrupted(number)| 128 + *number as u8)
        }
    }
}

fn execute(Cli { command, mut flags }: Cli) -> Result<()> {
    let mut service = None;
    match &command {
        Command::Model(ModelCommand::Pull { name: Some(name), .. }) => {
            flags.set.push(format!("model.name={name}"))
        }
        Command::Serve => service = Some("whisperq"),
        Command::Gateway { listen, .. } => {
            flags.set.extend(listen.iter().map(|address| format!("gateway.listen={address}")));
            service = Some("whisperq-gateway");
        }
        _ => {}
    }
    let role = command.role();
    let named_model = flags.model.clone().filter(|_| role != Role::Local);
    let settings = flags.settings(role)?;
    let _telemetry = telemetry::start(&settings.log, service)?;
    match command {
        Command::Serve => block_on(async {
            let (stop, abandon) = signals::stop_and_abandon()?;
            serve::serve(settings, stop, abandon, || {}).await
        }),
        Command::Gateway { local: true, .. } => block_on(async {
            let (stop, abandon) = signals::stop_and_abandon()?;
            serve::local_gateway(&settings, stop, abandon).await
        }),
        Command::Keys(arguments) => block_on(keys::run(arguments, &settings)),
        Command::Gateway { .. } => block_on(async {
            let (stop, abandon) = signals::stop_and_abandon()?;
            let client = Client::with_settings(&settings.pool, true).await?;
            let outcome =
                async { Server::bind(&settings).await?.serve(&client, Some(&client), stop, abandon).await }
                    .await;
            client.finish().await;
            outcome
        }),
        Command::Transcribe(arguments) => block_on(transcribe::run(*arguments, named_model, &settings)),
        Command::Listen(arguments) => block_on(listen::run(arguments, named_model, &settings)),
        Command::Collect(arguments) => block_on(backlog::collect(arguments, &settings)),
        Command::Jobs(arguments) => block_on(jobs::run(arguments, &settings)),
        Command::Status(arguments) => block_on(status::run(arguments, &settings)),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "whisperq", &mut script);
            Ok(io::stdout().write_all(&script)?)
        }
        Command::Bench(mut arguments) => {
            arguments.named_model = named_model;
            block_on(bench::run(arguments, &settings))
        }
        Command::Model(ModelCommand::Pull { speakers, .. }) => pull_models(&settings.runtime, speakers),
        Command::TimeEngine(arguments) => timing::run(arguments, &settings.runtime.engine),
        Command::CheckEngines { free_memory } => check::run(&settings.runtime.engine, free_memory),
    }
}

fn pull_models(settings: &pipeline::Settings, speakers: bool) -> Result<()> {
    for (_, model) in models::prepare(settings.models(), settings, Freshness::Latest)? {
        println!("{}", model.path().display());
    }
    if let Some(Err(error)) =
        settings.audio.voice_model.as_ref().map(|name| voice::load(name, Freshness::Latest))
    {
        terminal::report(format_args!("whisperq: warning: the voice detector is missing: {error:#}"));
    }
    if speakers {
        pipeline::speakers::files(settings)?;
    }
    Ok(())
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
