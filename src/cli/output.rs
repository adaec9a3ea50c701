//! Writes transcripts, to standard output or to a folder.

use std::collections::HashMap;
use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use futures_util::{Stream, StreamExt};
use indicatif::{ProgressBar, ProgressStyle};

use super::inputs::Input;
use whisperq_protocol::{Reply, Subtitles};

/// The bar's steps for each file.
pub const STEPS: u64 = 1000;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Format {
    Text,
    Json,
    Srt,
    Vtt,
}

#[derive(clap::Args)]
pub struct Output {
    /// What to write. JSON is the whole reply, one line for each file
    #[arg(long, short, value_enum, ignore_case = true, default_value = "text")]
    format: Format,
    /// Write a file for each input into this folder, instead of printing
    #[arg(long, short, value_name = "FOLDER")]
    output_dir: Option<PathBuf>,
}

/// It shows only on a terminal.
pub fn progress_bar(files: usize) -> ProgressBar {
    let style = ProgressStyle::with_template("{bar:30} {percent:>3}%  {elapsed}  {msg}")
        .expect("the template is valid");
    ProgressBar::new(files as u64 * STEPS).with_style(style).with_finish(indicatif::ProgressFinish::AndClear)
}

impl Output {
    pub fn subtitles(&self) -> Option<Subtitles> {
        match self.format {
            Format::Srt => Some(Subtitles::Srt),
            Format::Vtt => Some(Subtitles::Vtt),
            Format::Text | Format::Json => None,
        }
    }

    /// `replies` has one for each input, in order. It fails at the end if any of them did.
    pub async fn write_all(
        &self,
        inputs: &[Input],
        replies: impl Stream<Item = Result<Reply>>,
        bar: &ProgressBar,
    ) -> Result<()> {
        let mut replies = std::pin::pin!(replies);
        let mut failed = 0;
        bar.enable_steady_tick(std::time::Duration::from_millis(500));
        for (done, (input, target)) in inputs.iter().zip(self.targets(inputs)?).enumerate() {
            bar.set_message(format!("{done} of {} files", inputs.len()));
            let reply = replies.next().await.context("a reply is missing")?;
            let name = input.path.display().to_string();
            let text = reply.and_then(|reply| {
                reply
                    .warnings
                    .iter()
                    .for_each(|warning| bar.suspend(|| eprintln!("{name}: warning: {warning}")));
                self.render(&reply, &name, inputs.len() > 1 && target.is_none())
            });
            match (text, target) {
                (Ok(text), None) => bar.suspend(|| std::io::stdout().write_all(text.as_bytes()))?,
                (Ok(text), Some(path)) => {
                    let written = path
                        .parent()
                        .map_or(Ok(()), std::fs::create_dir_all)
                        .and_then(|()| std::fs::write(&path, text));
                    written.with_context(|| format!("cannot write {}", path.display()))?;
                }
                (Err(error), _) => {
                    bar.suspend(|| eprintln!("{name}: {error:#}"));
                    failed += 1;
                }
            }
        }
        ensure!(failed == 0, "{failed} of {} files failed", inputs.len());
        Ok(())
    }

    /// `a.wav` gives `a.txt`, or `a.wav.txt` if there is an `a.mp3` too.
    fn targets(&self, inputs: &[Input]) -> Result<Vec<Option<PathBuf>>> {
        let Some(folder) = &self.output_dir else {
            ensure!(
                inputs.len() < 2 || self.subtitles().is_none(),
                "subtitles for several files need --output-dir"
            );
            return Ok(vec![None; inputs.len()]);
        };
        std::fs::create_dir_all(folder)
            .with_context(|| format!("cannot make the folder {}", folder.display()))?;
        let extension = ["txt", "json", "srt", "vtt"][self.format as usize];
        let mut namesakes: HashMap<PathBuf, usize> = HashMap::new();
        inputs
            .iter()
            .for_each(|input| *namesakes.entry(input.relative.with_extension(extension)).or_default() += 1);
        let mut taken = HashMap::new();
        let target = |input: &Input| {
            let mut name = input.relative.with_extension(extension);
            if namesakes[&name] > 1 {
                name = format!("{}.{extension}", input.relative.display()).into();
            }
            if let Some(other) = taken.insert(name.clone(), input.path.clone()) {
                let (first, second) = (other.display(), input.path.display());
                anyhow::bail!(
                    "{first} and {second} would both be written to {}; name a folder that holds both",
                    name.display()
                );
            }
            Ok(Some(folder.join(name)))
        };
        inputs.iter().map(target).collect()
    }

    fn render(&self, reply: &Reply, name: &str, labelled: bool) -> Result<String> {
        Ok(match self.format {
            Format::Text if labelled => format!("{name}: {}\n", reply.text),
            Format::Text => format!("{}\n", reply.text),
            Format::Json => {
                let mut fields = serde_json::to_value(reply)?;
                fields["file"] = name.into();
                format!("{fields}\n")
            }
            Format::Srt | Format::Vtt => {
                let subtitles = reply.subtitles.clone();
                let subtitles =
                    subtitles.filter(|text| text.starts_with("WEBVTT") == (self.format == Format::Vtt));
                subtitles.context("the job was not submitted with this --format")?
            }
        })
    }
}
