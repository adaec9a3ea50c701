//! `whisperq transcribe`

use std::io::IsTerminal;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Result, anyhow, ensure};
use futures_util::StreamExt;
use futures_util::future::OptionFuture;
use futures_util::stream::FuturesUnordered;
use whisperq_client::Options;
use whisperq_protocol::Progress;

use super::backend::Backend;
use super::inputs::{self, Found, Input};
use super::output::{Output, STEPS, Writer};
use super::pace::Pace;
use super::remote::Remote;
use super::{backlog, local};
use crate::cli::common::fields::FileFields;
use crate::cli::common::permissions::permitted;
use crate::cli::common::{signals, unused};
use crate::settings::Settings;

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  whisperq transcribe --local note.ogg
  whisperq transcribe --local --speakers meeting.mp3
  whisperq transcribe --format srt,text --output-dir subtitles --skip-existing videos/
  arecord -d 5 | whisperq transcribe -
  whisperq transcribe --submit archive/ > jobs.tsv")]
pub struct Arguments {
    /// Audio or video files, folders of them, or - for standard input
    files: Vec<PathBuf>,
    /// Run the model in this process, with no server
    #[arg(long)]
    pub local: bool,
    /// Queue durable jobs and print their ids, for `whisperq collect`
    #[arg(long, conflicts_with_all = ["local", "output_dir"])]
    submit: bool,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    fields: FileFields,
}

pub async fn run(mut arguments: Arguments, model: Option<String>, settings: &Settings) -> Result<()> {
    if arguments.files.is_empty() {
        ensure!(!std::io::stdin().is_terminal(), "name a file or a folder, or pipe audio in");
        arguments.files.push("-".into());
    }
    let mut options = arguments.fields.options()?;
    let output = &arguments.output;
    arguments.warn_of_flags(&options, settings);
    output.complete(&mut options);
    options.model = model;
    let Found { mut inputs, failed_folders, .. } = inputs::find(&arguments.files)?;
    if output.has_folder() {
        inputs::drop_repeats(&mut inputs);
    }
    if !inputs.is_empty() {
        send(&arguments, &inputs, options, settings).await?;
    }
    ensure!(failed_folders == 0, "{failed_folders} of the folders failed");
    Ok(())
}

async fn send(arguments: &Arguments, inputs: &[Input], options: Options, settings: &Settings) -> Result<()> {
    let timeout = options.timeout();
    if arguments.submit {
        return backlog::submit(inputs, &options, settings).await;
    }
    let writer = arguments.output.writer(inputs)?;
    if writer.pending().is_empty() {
        return Ok(());
    }
    if arguments.local {
        return signals::interruptible(async {
            let transcriber = local::load(&settings.runtime).await?;
            transcribe(&transcriber, local::pace(&transcriber, timeout), inputs, &options, writer).await
        })
        .await;
    }
    let remote = Remote::connect(settings, timeout).await;
    let remote =
        remote.map_err(|error| anyhow!("{error:#}; or add --local to transcribe without a server"))?;
    let work = async {
        let pace = remote.pace(writer.pending().len(), timeout).await;
        transcribe(&remote, pace, inputs, &options, writer).await
    };
    let is_needed = |subject: &str| !subject.starts_with("$SRV.") && !subject.contains(".cancel.");
    // Dropping the work cancels its requests and removes its uploads.
    let outcome = signals::interruptible(permitted(&remote.client, is_needed, work)).await;
    remote.client.finish().await;
    outcome
}

impl Arguments {
    fn warn_of_flags(&self, options: &Options, settings: &Settings) {
        let output = &self.output;
        let shows_all = self.submit || output.has_json();
        let has_subtitles =
            options.subtitles.or(output.subtitles()).or(settings.runtime.defaults.subtitles).is_some();
        let json = "without --format json";
        for (is_unused, flag, when) in [
            (options.word_timestamps == Some(true) && !shows_all && !has_subtitles, "--words", json),
            (options.statistics.is_some() && !shows_all, "--statistics", json),
            (
                options.statistics.is_some() && options.return_timestamps == Some(false),
                "--statistics",
                "without chunks",
            ),
            (
                options.subtitles.is_some() && !shows_all,
                "--subtitles",
                "without --format json; --format srt writes them",
            ),
            (
                options.subtitle_options.is_some() && !has_subtitles,
                "--max-columns, --max-lines or --max-seconds",
                "without --format srt or vtt",
            ),
            (options.priority.is_some() && self.local, "--priority", "with --local"),
        ] {
            if is_unused {
                unused::warn(flag, when);
            }
        }
        output.warn_of_flags(self.submit);
    }
}

async fn transcribe<B: Backend>(
    backend: &B,
    mut pace: Pace,
    inputs: &[Input],
    options: &Options,
    mut writer: Writer<'_>,
) -> Result<()> {
    let bar = writer.begin();
    let has_folder = writer.has_folder();
    let send = async |index: usize, limit: usize| {
        let began = Instant::now();
        let mut shown = 0;
        let mut show = |steps: u64| {
            bar.inc(steps.saturating_sub(shown));
            shown = shown.max(steps);
        };
        let on_progress = |update: Progress| {
            show(update.duration.map_or(0.0, |all| (update.done_s / all).min(1.0) * STEPS as f64) as u64)
        };
        let origin = OptionFuture::from(has_folder.then(|| inputs[index].origin.prepare()));
        let (reply, _) = tokio::join!(backend.transcribe_input(&inputs[index], options, on_progress), origin);
        show(STEPS);
        (index, limit, began.elapsed(), reply)
    };
    let mut waiting = writer.pending().into_iter();
    let mut running = FuturesUnordered::new();
    loop {
        let limit = pace.limit();
        running.extend(
            waiting.by_ref().take(limit.saturating_sub(running.len())).map(|index| send(index, limit)),
        );
        let Some((index, sent_under, took, reply)) = running.next().await else { return writer.finish() };
        let reply = reply.map_err(|error| writer.stopped_by(error, B::ADVICE))?;
        if reply.is_ok() {
            pace.record(sent_under, took);
        }
        writer.write(index, reply)?;
    }
}
