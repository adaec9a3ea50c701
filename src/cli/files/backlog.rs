//! `whisperq transcribe --submit` and `whisperq collect`, and the list of jobs that goes from one to the other.

use std::cell::Cell;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::io::{IsTerminal, Write};
use std::path::{Component, Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use futures_util::{StreamExt, stream};
use whisperq_client::{Client, Job, Options};
use whisperq_protocol::names::is_token;

use super::inputs::Input;
use super::origin::Origin;
use super::output::{Output, STEPS};
use crate::cli::common::permissions::permitted;
use crate::cli::common::signals;
use crate::cli::common::terminal::{printable, report};
use crate::settings::Settings;

const UPLOADS: usize = 4;
const UUID_BYTES: usize = 36;
/// After Ctrl-C, jobs that are on their way have this long to be acknowledged.
const LAST_ACKS: Duration = Duration::from_secs(1);
/// `collect` looks for workers once it has run for this long.
const FIRST_WAIT: Duration = Duration::from_secs(3);

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  whisperq collect --output-dir transcripts --skip-existing < jobs.tsv
  whisperq collect --no-wait 0b9c6c1e-6a3f-4a55-9d43-52f1f0a7c2de")]
pub struct Collection {
    /// Job ids, or a file with what `transcribe --submit` printed [default: that, from standard input]
    ids: Vec<String>,
    /// Count a job that has not finished as failed, instead of waiting for it
    #[arg(long)]
    no_wait: bool,
    #[command(flatten)]
    output: Output,
}

/// Prints a line for each job: its id, a tab, and the name that its transcript should get.
pub async fn submit(inputs: &[Input], options: &Options, settings: &Settings) -> Result<()> {
    ensure!(
        options.id.is_none() || inputs.len() < 2,
        "--id names one job, and there are {} files",
        inputs.len()
    );
    let client = Client::with_settings(&settings.pool, false).await?;
    let send = async |(index, input): (usize, &Input)| {
        let mut options = options.clone();
        if options.id.is_none() {
            options.id = Some(input.origin.new_job_id().await);
        }
        (index, async { anyhow::Ok(client.submit(input.open().await?, &options).await?) }.await)
    };
    let print = |index: usize, job: &Job| {
        let name = printable(inputs[index].relative.display());
        writeln!(std::io::stdout(), "{}\t{name}", job.id)
    };
    // Jobs that are queued, and wait for their turn in the list.
    let mut held = BTreeMap::new();
    let is_stopping = Cell::new(false);
    let mut work = Box::pin(async {
        let waiting = inputs.iter().enumerate().take_while(|_| !is_stopping.get());
        let mut jobs = stream::iter(waiting).map(send).buffer_unordered(UPLOADS);
        let mut next = 0;
        let mut failed = 0;
        while let Some((index, job)) = jobs.next().await {
            let job = job.inspect_err(|error| report(format!("{}: {error:#}", inputs[index].path.display())));
            failed += usize::from(job.is_err());
            held.insert(index, job.ok());
            while let Some(job) = held.remove(&next) {
                job.map_or(Ok(()), |job| print(next, &job))?;
                next += 1;
            }
        }
        ensure!(failed == 0, "{failed} of {} files failed", inputs.len());
        Ok(())
    });
    let outcome = signals::interruptible(permitted(&client, |_| true, &mut work)).await;
    // Jobs that are queued stay, so the list must have them all. Dropping the work removes its unfinished uploads.
    if outcome.as_ref().is_err_and(|error| error.is::<signals::Interrupted>()) {
        is_stopping.set(true);
        let _ = tokio::time::timeout(LAST_ACKS, &mut work).await;
    }
    drop(work);
    client.finish().await;
    held.iter().try_for_each(|(index, job)| job.as_ref().map_or(Ok(()), |job| print(*index, job)))?;
    outcome
}

/// Each job's id and name, from the arguments, a file or standard input. A job that is listed twice counts once.
pub fn read_list(mut lines: Vec<String>) -> Result<Vec<(String, String)>> {
    let list = match &lines[..] {
        [] if !std::io::stdin().is_terminal() => Some(std::io::read_to_string(std::io::stdin())),
        [path] if !is_token(path) && Path::new(path).is_file() => Some(std::fs::read_to_string(path)),
        _ => None,
    };
    if let Some(text) = list.transpose().context("cannot read the list of jobs as UTF-8 text")? {
        lines = text.split(['\r', '\n']).map(|line| line.trim_start_matches('\u{feff}').to_owned()).collect();
    }
    let mut seen = HashSet::new();
    let jobs: Vec<_> = (lines.iter().filter(|line| !line.trim().is_empty()))
        .map(|line| line.split_once('\t').unwrap_or((line, line)))
        .map(|(id, name)| (id.trim().to_owned(), name.trim().to_owned()))
        .filter(|job| seen.insert(job.clone()))
        .collect();
    ensure!(!jobs.is_empty(), "name a job, or pipe in what `whisperq transcribe --submit` printed");
    Ok(jobs)
}

pub async fn collect(Collection { ids, output, no_wait }: Collection, settings: &Settings) -> Result<()> {
    let read = |(id, name): (String, String)| {
        // The list may have been edited, and must not lead out of the output folder.
        let within = |name: &str| -> PathBuf {
            Path::new(name).components().filter(|part| matches!(part, Component::Normal(_))).collect()
        };
        let relative =
            [&name, &id].map(|name| within(name)).into_iter().find(|path| path.file_name().is_some());
        let relative = relative.unwrap_or_else(|| "job".into());
        (Job::named(&id), Input { path: relative.clone(), relative, origin: Origin::Job { id, seq: None } })
    };
    let (jobs, mut inputs): (Vec<Job>, Vec<Input>) = read_list(ids)?.into_iter().map(read).unzip();
    output.warn_of_flags(false);
    let client = Client::with_settings(&settings.pool, false).await?;
    let work = async {
        // An id that a person chose may have been used again since its transcript was written.
        for input in inputs.iter_mut().filter(|_| output.has_folder()) {
            if let Origin::Job { id, seq } = &mut input.origin
                && id.len() != UUID_BYTES
            {
                *seq = client.latest_seq(id).await.unwrap_or_default();
            }
        }
        let last_uses: HashMap<&str, usize> =
            jobs.iter().enumerate().map(|(index, job)| (&*job.id, index)).collect();
        let mut writer = output.writer(&inputs)?;
        let bar = writer.begin();
        for index in writer.pending() {
            let job = &jobs[index];
            let reply = if last_uses[&*job.id] != index {
                Err(anyhow!("a later job in the list has its id, {}, and has replaced its result", job.id))
            } else if no_wait {
                client
                    .result(job)
                    .await
                    .map_err(Into::into)
                    .and_then(|reply| reply.context("the job has not finished"))
            } else {
                client.wait(job).await.map_err(Into::into)
            };
            bar.inc(STEPS);
            writer.write(index, reply)?;
        }
        writer.finish()
    };
    let note_idleness = async {
        tokio::time::sleep(FIRST_WAIT).await;
        if client.workers().await.is_ok_and(|workers| workers.is_empty()) && !no_wait {
            report(
                "whisperq: warning: no worker is running, so queued jobs wait; start one with `whisperq serve`",
            );
        }
        std::future::pending().await
    };
    tokio::select! {
        outcome = permitted(&client, |subject| !subject.starts_with("$SRV."), work) => outcome,
        never = note_idleness => never,
    }
}
