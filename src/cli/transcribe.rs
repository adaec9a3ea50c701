//! `whisperq transcribe` and `whisperq collect`

use std::io::{IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures_util::{StreamExt, stream};

use super::inputs::{self, Input};
use super::output::{Output, STEPS, progress_bar};
use super::signals;
use crate::settings::Settings;
use whisperq_client::{Client, Job, Options};
use whisperq_protocol::value::Value;
use whisperq_protocol::{Channels, Progress, Task};

/// Enough to fill a worker's batches.
const IN_FLIGHT: usize = 32;

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  whisperq transcribe note.ogg
  whisperq transcribe --format srt --output-dir subtitles videos/
  arecord -d 5 | whisperq transcribe -
  whisperq transcribe --submit archive/ > jobs.tsv")]
pub struct Arguments {
    /// Audio or video files, folders of them, or - for standard input
    files: Vec<PathBuf>,
    #[command(flatten)]
    output: Output,
    /// The language spoken [default: the pool's, or detected]
    #[arg(long, short)]
    language: Option<String>,
    /// Translate into English
    #[arg(long)]
    translate: bool,
    /// Text that sets Whisper's style and spelling
    #[arg(long)]
    prompt: Option<String>,
    /// Names and jargon to expect, with commas between them
    #[arg(long, value_delimiter = ',')]
    keywords: Vec<String>,
    /// Time each word, for --format json
    #[arg(long)]
    words: bool,
    /// Transcribe each channel apart, as for the two sides of a call
    #[arg(long)]
    split_channels: bool,
    /// Go before other callers' work, or after it [default: the pool's]
    #[arg(long, ignore_case = true, value_parser = ["high", "normal", "low"])]
    priority: Option<String>,
    /// Queue durable jobs and print their ids, for `whisperq collect`
    #[arg(long, conflicts_with = "output_dir")]
    submit: bool,
}

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  whisperq collect --output-dir transcripts < jobs.tsv
  whisperq collect --no-wait 0b9c6c1e-6a3f-4a55-9d43-52f1f0a7c2de")]
pub struct Collection {
    /// Job ids [default: what `transcribe --submit` printed, from standard input]
    ids: Vec<String>,
    #[command(flatten)]
    output: Output,
    /// Count a job that has not finished as failed, instead of waiting for it
    #[arg(long)]
    no_wait: bool,
}

pub async fn run(mut arguments: Arguments, model: Option<String>, settings: &Settings) -> Result<()> {
    if arguments.files.is_empty() {
        ensure!(!std::io::stdin().is_terminal(), "name a file or a folder, or pipe audio in");
        arguments.files.push("-".into());
    }
    let inputs = inputs::find(&arguments.files)?;
    // Its own long files may keep the pool full for hours.
    let client = Client::with_settings(&settings.pool, false).await?.retry_busy_for(Duration::MAX);
    let mut options = Options::default();
    options.language = arguments.language;
    options.task = arguments.translate.then_some(Task::Translate);
    options.prompt = arguments.prompt;
    options.keywords = Some(arguments.keywords).filter(|keywords| !keywords.is_empty());
    options.model = model;
    if let Some(priority) = arguments.priority {
        options.set("priority", &Value::Text(priority))?;
    }
    options.word_timestamps = arguments.words.then_some(true);
    options.channels = arguments.split_channels.then_some(Channels::Split);
    options.subtitles = arguments.output.subtitles();
    let work = async {
        if arguments.submit {
            submit(&client, &inputs, &options).await
        } else {
            transcribe(&client, &inputs, &options, &arguments.output).await
        }
    };
    // Dropping the work cancels its requests and removes its uploads. Jobs that are queued stay.
    let outcome = signals::interruptible(work).await;
    client.finish().await;
    outcome
}

async fn transcribe(client: &Client, inputs: &[Input], options: &Options, output: &Output) -> Result<()> {
    let bar = progress_bar(inputs.len());
    let send = async |(index, input): (usize, &Input)| {
        let mut shown = 0;
        let mut show = |steps: u64| bar.inc(steps.saturating_sub(std::mem::replace(&mut shown, steps)));
        let on_progress =
            |news: Progress| show(news.duration.map_or(0.0, |all| news.done_s / all * STEPS as f64) as u64);
        let reply =
            async { Ok(client.transcribe_with_progress(input.open().await?, options, on_progress).await?) }
                .await;
        show(STEPS);
        (index, reply)
    };
    // A long file must not keep the others from being sent, yet they are written in order.
    let mut finished = std::collections::HashMap::new();
    let mut next = 0;
    let replies = stream::iter(inputs.iter().enumerate()).map(send).buffer_unordered(IN_FLIGHT).flat_map(
        |(index, reply)| {
            finished.insert(index, reply);
            stream::iter(
                std::iter::from_fn(|| finished.remove(&next).inspect(|_| next += 1)).collect::<Vec<_>>(),
            )
        },
    );
    output.write_all(inputs, replies, &bar).await
}

/// Prints a line for each job: its id, a tab, and the name that its transcript should get.
async fn submit(client: &Client, inputs: &[Input], options: &Options) -> Result<()> {
    let send = async |input: &Input| anyhow::Ok(client.submit(input.open().await?, options).await?);
    let mut jobs = stream::iter(inputs).map(send).buffered(4).zip(stream::iter(inputs));
    let mut failed = 0;
    while let Some((job, input)) = jobs.next().await {
        match job {
            Ok(job) => {
                let name = input.relative.display().to_string().replace(char::is_control, " ");
                writeln!(std::io::stdout(), "{}\t{name}", job.id)?
            }
            Err(error) => {
                eprintln!("{}: {error:#}", input.path.display());
                failed += 1;
            }
        }
    }
    ensure!(failed == 0, "{failed} of {} files failed", inputs.len());
    Ok(())
}

pub async fn collect(Collection { mut ids, output, no_wait }: Collection, settings: &Settings) -> Result<()> {
    if ids.is_empty() && !std::io::stdin().is_terminal() {
        let text = std::io::read_to_string(std::io::stdin())?;
        ids.extend(
            text.trim_start_matches('\u{feff}')
                .lines()
                .filter(|line| !line.trim().is_empty())
                .map(str::to_owned),
        );
    }
    ensure!(!ids.is_empty(), "name a job, or pipe in what `whisperq transcribe --submit` printed");
    let read = |line: &String| {
        let (id, name) = line.split_once('\t').unwrap_or((line, line));
        // The list may have been edited, and must not lead out of the output folder.
        let parts = Path::new(name.trim())
            .components()
            .filter(|part| matches!(part, std::path::Component::Normal(_)));
        let relative: PathBuf = parts.collect();
        (Job::named(id.trim()), Input { path: relative.clone(), relative })
    };
    let (jobs, inputs): (Vec<Job>, Vec<Input>) = ids.iter().map(read).unzip();
    let (client, bar) = (Client::with_settings(&settings.pool, false).await?, progress_bar(jobs.len()));
    let fetch = async |job: &Job| {
        let reply = if no_wait { client.result(job).await } else { client.wait(job).await.map(Some) };
        bar.inc(STEPS);
        reply?.context("the job has not finished")
    };
    output.write_all(&inputs, stream::iter(&jobs).then(fetch), &bar).await
}
