//! `whisperq transcribe`

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use futures_util::{StreamExt, stream};
use serde_json::json;

use crate::client::{Client, Fields};
use crate::settings::Settings;

/// Enough to fill a worker's batches.
const IN_FLIGHT: usize = 32;

#[derive(clap::Args)]
pub struct Arguments {
    /// Audio files. With several, each line starts with its file's name
    #[arg(required = true)]
    files: Vec<PathBuf>,
    /// The language spoken [default: the pool's, or detected]
    #[arg(long)]
    language: Option<String>,
    /// Translate into English
    #[arg(long)]
    translate: bool,
    /// Names and jargon to expect
    #[arg(long)]
    prompt: Option<String>,
}

pub async fn run(arguments: Arguments, settings: &Settings) -> Result<()> {
    let client = Client::connect(settings).await?;
    let fields = Fields::from_iter([
        ("language".into(), json!(arguments.language)),
        ("task".into(), json!(arguments.translate.then_some("translate"))),
        ("prompt".into(), json!(arguments.prompt)),
    ]);
    let send = async |path: &PathBuf| client.transcribe_file(path, &fields).await;
    let mut replies = stream::iter(&arguments.files)
        .map(async |path| (path.display(), send(path).await))
        .buffered(IN_FLIGHT);
    let mut failed = 0;
    while let Some((name, reply)) = replies.next().await {
        match reply {
            Ok(reply) => {
                reply.warnings.iter().for_each(|warning| eprintln!("{name}: warning: {warning}"));
                let label = if arguments.files.len() > 1 { format!("{name}: ") } else { String::new() };
                writeln!(std::io::stdout(), "{label}{}", reply.text)?;
            }
            Err(error) => {
                eprintln!("{name}: {error:#}");
                failed += 1;
            }
        }
    }
    ensure!(failed == 0, "{failed} of {} files failed", arguments.files.len());
    Ok(())
}
