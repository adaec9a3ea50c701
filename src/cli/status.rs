//! `whisperq status`

use std::io::Write;

use anyhow::Result;

use super::common::permissions::permitted;
use super::common::terminal::table;
use crate::settings::Settings;
use whisperq_api::WorkerStatus;
use whisperq_client::Client;

#[derive(clap::Args)]
pub struct Arguments {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub async fn run(arguments: Arguments, settings: &Settings) -> Result<()> {
    let client = Client::with_settings(&settings.pool, false).await?;
    let workers = permitted(&client, |_| true, async { Ok(client.some_workers().await?) }).await?;
    let text = if arguments.json { serde_json::to_string(&workers)? } else { listing(&workers) };
    Ok(writeln!(std::io::stdout(), "{text}")?)
}

fn listing(workers: &[WorkerStatus]) -> String {
    let heading = [
        "WORKER",
        "MODEL",
        "ENGINE",
        "DEVICE",
        "DEPTH",
        "AUDIO S/S",
        "REQUESTS",
        "ERRORS",
        "STREAMS",
        "LAG S",
    ];
    let table = table(
        heading,
        workers.iter().map(|status| {
            [
                status.worker.clone(),
                status.models.join(","),
                status.engine.clone(),
                status.device.clone(),
                format!("{}/{}", status.depth, status.max_depth),
                format!("{:.1}", status.audio_s_per_s),
                status.requests.to_string(),
                status.errors.to_string(),
                format!("{}/{}", status.streams, status.max_streams),
                status.lag_s.map_or("-".into(), |lag| format!("{lag:.2}")),
            ]
        }),
    );
    let notes = workers.iter().filter(|status| status.voice_model_missing).map(|status| {
        format!(
            "\n{} is still trying to download audio.voice_model, and uses a simpler detector",
            status.worker
        )
    });
    table + &notes.collect::<String>()
}
