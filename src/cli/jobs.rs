//! `whisperq jobs`

use std::io::Write;

use anyhow::{Result, ensure};
use futures_util::{StreamExt, stream};
use serde_json::{Value, json};
use whisperq_client::Client;

use super::common::permissions::permitted;
use super::common::terminal::{printable, printable_json, report, table};
use super::files::backlog::read_list;
use crate::nats::admin::{Admin, Summary};
use crate::settings::Settings;

const AT_ONCE: usize = 16;

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  whisperq jobs list --state failed
  whisperq jobs show 0b9c6c1e-6a3f-4a55-9d43-52f1f0a7c2de
  whisperq jobs cancel < jobs.tsv")]
pub struct Arguments {
    #[command(subcommand)]
    action: Action,
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
}

#[derive(clap::Subcommand)]
enum Action {
    /// List the jobs that are queued or running, and those whose results are stored
    List {
        /// Only those in these states
        #[arg(long, value_delimiter = ',', ignore_case = true, value_parser = ["queued", "running", "done", "failed"])]
        state: Vec<String>,
    },
    /// Show a job's state, and its transcript or error
    Show { id: String },
    /// Withdraw jobs that have not finished. Each gets the error `cancelled` as its result
    Cancel(Ids),
    /// Delete finished jobs' stored transcripts and their audio
    Delete(Ids),
}

#[derive(clap::Args)]
struct Ids {
    /// Job ids, or a file with what `transcribe --submit` printed [default: that, from standard input]
    ids: Vec<String>,
}

pub async fn run(Arguments { action, json }: Arguments, settings: &Settings) -> Result<()> {
    let client = Client::with_settings(&settings.pool, false).await?;
    let admin = Admin::new(&client, settings);
    let work = async {
        match action {
            Action::List { state } => {
                let mut jobs = admin.list().await?;
                jobs.retain(|job| {
                    state.is_empty() || state.iter().any(|state| state.eq_ignore_ascii_case(job.state.name()))
                });
                print(if json { printable_json(&json!(jobs)) } else { listing(&jobs) })
            }
            Action::Show { id } => {
                let (summary, result) = admin.show(id.trim()).await?;
                let mut job = serde_json::to_value(&summary)?;
                job["result"] = result.unwrap_or_default();
                print(if json { printable_json(&job) } else { description(&summary, &job["result"]) })
            }
            Action::Cancel(Ids { ids }) => {
                for_each(ids, "cancelled", json, async |id| admin.cancel(id).await.map(|()| None)).await
            }
            Action::Delete(Ids { ids }) => {
                for_each(ids, "deleted", json, async |id| admin.delete(id).await).await
            }
        }
    };
    permitted(&client, |_| true, work).await
}

/// `act` may give a note on a job for which it succeeded. With `json`, there is a line for each job.
async fn for_each(
    ids: Vec<String>,
    done: &str,
    json: bool,
    act: impl AsyncFn(&str) -> Result<Option<String>>,
) -> Result<()> {
    let jobs = read_list(ids)?;
    let mut failed = 0;
    let mut outcomes = stream::iter(&jobs).map(async |(id, _)| (id, act(id).await)).buffered(AT_ONCE);
    while let Some((id, outcome)) = outcomes.next().await {
        failed += usize::from(outcome.is_err());
        match (outcome.map_err(|error| format!("{error:#}")), json) {
            (Ok(note), true) => print(printable_json(&json!({"id": id, done: true, "note": note})))?,
            (Err(error), true) => print(printable_json(&json!({"id": id, done: false, "error": error})))?,
            (Ok(note), false) => print(format!(
                "{}: {done}{}",
                printable(id),
                note.map_or("".into(), |note| format!("; {note}"))
            ))?,
            (Err(error), false) => report(format!("{id}: {error}")),
        }
    }
    ensure!(failed == 0, "{failed} of {} jobs were not {done}", jobs.len());
    Ok(())
}

fn listing(jobs: &[Summary]) -> String {
    let row = |job: &Summary| {
        [
            printable(&job.id),
            job.state.name().to_owned(),
            job.queued_at.clone().unwrap_or("-".into()),
            job.duration.map_or("-".into(), |seconds| format!("{seconds:.1}")),
            job.error.as_ref().map_or("-".into(), |error| error.code.name().into()),
        ]
    };
    table(["ID", "STATE", "QUEUED", "AUDIO S", "ERROR"], jobs.iter().map(row))
}

fn description(job: &Summary, result: &Value) -> String {
    let texts = |values: &Value| values.as_array().into_iter().flatten().cloned().collect::<Vec<_>>();
    let mut lines =
        vec![("id", json!(job.id)), ("state", json!(job.state)), ("queued", json!(job.queued_at))];
    lines.extend(["duration", "language", "model", "worker"].map(|name| (name, result[name].clone())));
    lines.extend(texts(&result["warnings"]).into_iter().map(|warning| ("warning", warning)));
    lines.push(("error", json!(job.error.as_ref().map(ToString::to_string))));
    for reply in [result].into_iter().chain(&texts(&result["results"])) {
        lines.push(("text", reply["text"].clone()));
    }
    let line = |(name, value): &(&str, Value)| {
        format!("{name:10}{}", value.as_str().map_or_else(|| value.to_string(), printable))
    };
    lines.iter().filter(|(_, value)| !value.is_null()).map(line).collect::<Vec<_>>().join("\n")
}

fn print(text: impl std::fmt::Display) -> Result<()> {
    Ok(writeln!(std::io::stdout(), "{text}")?)
}
