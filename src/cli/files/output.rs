//! Writes transcripts, to standard output or to a folder.

use std::collections::{HashMap, HashSet};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use whisperq_core::transcript::{convert_subtitles, paragraphs_text, rttm};
use whisperq_protocol::{Options, Reply, Speakers, Subtitles};

use super::inputs::{Input, TRANSCRIPT_EXTENSIONS};
use super::origin::identity;
use super::targets;
use crate::cli::common::terminal::{printable, printable_json, report};
use crate::cli::common::unused;

/// The bar's steps for each file.
pub const STEPS: u64 = 1000;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Format {
    #[value(alias = "txt")]
    Text,
    Json,
    Srt,
    #[value(alias = "webvtt")]
    Vtt,
    Rttm,
}

#[derive(clap::Args)]
#[command(next_help_heading = "What to write")]
pub struct Output {
    /// One or, with commas between them, several. JSON is the whole reply, one line for each file. RTTM has who
    /// spoke when
    #[arg(long, short, aliases = ["output-format", "output_format"], value_enum, ignore_case = true, value_delimiter = ',', default_value = "text")]
    format: Vec<Format>,
    /// Write a file for each input and format into this folder, instead of printing
    #[arg(long, short, value_name = "FOLDER")]
    output_dir: Option<PathBuf>,
    /// Keep the transcripts that are in the folder, and write only those that are missing
    #[arg(long, conflicts_with = "overwrite")]
    skip_existing: bool,
    /// Replace files that differ from their new transcripts
    #[arg(long)]
    overwrite: bool,
}

/// One run's transcripts. In a folder each is written as it comes, and on standard output in the inputs' order.
pub struct Writer<'a> {
    output: &'a Output,
    inputs: &'a [Input],
    /// Each input's path in the output folder, without an extension.
    stems: Option<Vec<PathBuf>>,
    /// The inputs' identities. No transcript takes the place of one.
    protected: HashSet<(u64, u64)>,
    pending: Vec<usize>,
    /// Replies that wait for their turn on standard output.
    held: HashMap<usize, Result<Reply>>,
    done: usize,
    failed: usize,
    /// The bar shows only on a terminal.
    bar: ProgressBar,
}

impl Format {
    fn path(self, stem: &Path) -> PathBuf {
        targets::suffixed(stem, TRANSCRIPT_EXTENSIONS[self as usize])
    }

    fn render(self, reply: &Reply, name: &str, labelled: bool) -> Result<String> {
        let subtitles = |format| {
            let text =
                reply.subtitles.as_ref().context("the job was submitted without --format srt or vtt")?;
            Ok(convert_subtitles(text, format))
        };
        match self {
            Self::Text => Ok(match (paragraphs_text(reply), labelled) {
                (None, true) => format!("{}: {}\n", printable(name), reply.text),
                (Some(text), true) => format!("{}:\n{text}\n\n", printable(name)),
                (text, false) => format!("{}\n", text.as_ref().unwrap_or(&reply.text)),
            }),
            Self::Rttm => {
                let turns = reply.turns.as_ref().context("the job was submitted without --speakers")?;
                Ok(rttm(turns, &Path::new(name).file_stem().unwrap_or_default().to_string_lossy()))
            }
            Self::Json => {
                let mut fields = serde_json::to_value(reply)?;
                fields["file"] = name.into();
                Ok(printable_json(&fields) + "\n")
            }
            Self::Srt => subtitles(Subtitles::Srt),
            Self::Vtt => subtitles(Subtitles::Vtt),
        }
    }

    /// Fields that only say how a run went, such as timings, make no difference.
    fn differs(self, old: &[u8], new: &str) -> bool {
        let content = |json: &[u8]| {
            let mut fields: serde_json::Map<_, _> = serde_json::from_slice(json).ok()?;
            fields.retain(|name, _| {
                !["id", "worker", "batch_size", "timings", "file"].contains(&name.as_str())
            });
            Some(fields)
        };
        if self == Self::Json { content(old) != content(new.as_bytes()) } else { old != new.as_bytes() }
    }
}

impl Output {
    /// The format to ask for. WebVTT holds all that SRT does.
    pub fn subtitles(&self) -> Option<Subtitles> {
        let formats = [(Format::Vtt, Subtitles::Vtt), (Format::Srt, Subtitles::Srt)];
        formats.into_iter().find(|(format, _)| self.format.contains(format)).map(|(_, subtitles)| subtitles)
    }

    /// Adds what the formats need.
    pub fn complete(&self, options: &mut Options) {
        options.subtitles = options.subtitles.or(self.subtitles());
        if self.format.contains(&Format::Rttm) && options.speakers.is_none_or(|given| given == Speakers::Off)
        {
            options.speakers = Some(Speakers::Any);
        }
        // Without chunks, only paragraphs show the turns.
        let has_labels = options.splits() || options.speaker_count(false).is_some();
        if has_labels && options.return_timestamps == Some(false) && self.format.contains(&Format::Text) {
            options.paragraphs = Some(true);
        }
    }

    pub fn has_json(&self) -> bool {
        self.format.contains(&Format::Json)
    }

    pub fn has_folder(&self) -> bool {
        self.output_dir.is_some()
    }

    pub fn warn_of_flags(&self, submits: bool) {
        let when =
            if submits { "with --submit; give it to `whisperq collect`" } else { "without --output-dir" };
        for (is_given, flag) in [(self.skip_existing, "--skip-existing"), (self.overwrite, "--overwrite")] {
            if is_given && !self.has_folder() {
                unused::warn(flag, when);
            }
        }
        let is_like_a_file = |folder: &&PathBuf| {
            let name = folder.to_string_lossy();
            !folder.is_dir()
                && (name == "-" || TRANSCRIPT_EXTENSIONS.iter().any(|extension| name.ends_with(extension)))
        };
        if let Some(folder) = self.output_dir.as_ref().filter(is_like_a_file) {
            report(format_args!(
                "whisperq: warning: --output-dir makes a folder named {}; without it, the transcript is printed",
                folder.display()
            ));
        }
    }

    pub fn writer<'a>(&'a self, inputs: &'a [Input]) -> Result<Writer<'a>> {
        match &self.output_dir {
            Some(folder) => std::fs::create_dir_all(folder)
                .with_context(|| format!("cannot make the folder {}", folder.display()))?,
            None => {
                ensure!(
                    self.format.iter().all(|format| *format == self.format[0]),
                    "several formats need --output-dir"
                );
                ensure!(
                    inputs.len() < 2 || self.subtitles().is_none(),
                    "subtitles for several files need --output-dir"
                );
            }
        }
        let mut writer = Writer {
            output: self,
            inputs,
            stems: self.stems(inputs),
            protected: inputs.iter().filter_map(Input::identity).collect(),
            pending: Vec::new(),
            held: HashMap::new(),
            done: 0,
            failed: 0,
            bar: ProgressBar::hidden(),
        };
        writer.pending = writer.unwritten();
        Ok(writer)
    }

    fn stems(&self, inputs: &[Input]) -> Option<Vec<PathBuf>> {
        let folder = self.output_dir.as_ref()?;
        let stems = targets::stems(inputs.iter().map(|input| input.relative.as_path()));
        let mut stems: Vec<_> = stems.iter().map(|stem| folder.join(stem)).collect();
        if self.skip_existing {
            targets::fit_to_folder(&mut stems, inputs, folder);
        }
        Some(stems)
    }
}

impl Writer<'_> {
    fn unwritten(&self) -> Vec<usize> {
        let is_written = |index: &usize| {
            self.stems
                .as_ref()
                .is_some_and(|stems| self.to_write(&self.inputs[*index], &stems[*index]).next().is_none())
        };
        let count = self.inputs.len();
        let pending: Vec<_> = (0..count).filter(|index| !is_written(index)).collect();
        if pending.len() < count {
            report(format_args!(
                "whisperq: skipping {} of {count} files, which have their transcripts",
                count - pending.len()
            ));
        }
        pending
    }

    fn to_write(&self, input: &Input, stem: &Path) -> impl Iterator<Item = (Format, PathBuf)> {
        let paths = self.output.format.iter().map(move |format| (*format, format.path(stem)));
        // Another run may have taken the name meanwhile.
        let is_own =
            |path: &Path| path.is_file() && !self.is_input(path) && input.origin.made(path) != Some(false);
        paths.filter(move |(_, path)| !(self.output.skip_existing && is_own(path)))
    }

    fn is_input(&self, path: &Path) -> bool {
        identity(path).is_some_and(|file| self.protected.contains(&file))
    }

    /// The indices of the inputs that need a reply.
    pub fn pending(&self) -> Vec<usize> {
        self.pending.clone()
    }

    pub fn has_folder(&self) -> bool {
        self.stems.is_some()
    }

    /// Starts the bar, for the caller to advance.
    pub fn begin(&mut self) -> ProgressBar {
        let style = ProgressStyle::with_template("{bar:30} {percent:>3}%  {elapsed}  {msg}");
        self.bar = ProgressBar::new(self.pending.len() as u64 * STEPS)
            .with_style(style.expect("the template is valid"))
            .with_finish(ProgressFinish::AndClear);
        self.bar.enable_steady_tick(Duration::from_millis(500));
        self.bar.clone()
    }

    pub fn write(&mut self, index: usize, reply: Result<Reply>) -> Result<()> {
        if self.stems.is_some() {
            return self.write_now(index, reply);
        }
        self.held.insert(index, reply);
        while let Some(reply) = self.held.remove(&self.done) {
            self.write_now(self.done, reply)?;
        }
        Ok(())
    }

    /// Fails if any file did.
    pub fn finish(&self) -> Result<()> {
        ensure!(self.failed == 0, "{} of {} files failed", self.failed, self.pending.len());
        Ok(())
    }

    /// The error of a run that cannot go on, with how to take it up again.
    pub fn stopped_by(&self, error: anyhow::Error, advice: &str) -> anyhow::Error {
        let done = self.done;
        let all = self.pending.len();
        match (done, &self.stems) {
            (0, _) => anyhow!("{error:#}{advice}"),
            (_, Some(_)) => {
                anyhow!("{error:#}. {done} of {all} files are done, and --skip-existing goes on from there")
            }
            (_, None) => anyhow!("{error:#}. {done} of {all} files are done"),
        }
    }

    fn write_now(&mut self, index: usize, reply: Result<Reply>) -> Result<()> {
        let name = self.inputs[index].path.display().to_string();
        let written = match reply {
            Ok(reply) => {
                reply.warnings.iter().for_each(|warning| self.warn(&name, warning));
                if reply.text.is_empty() {
                    self.warn(&name, "no speech was found");
                }
                match &self.stems {
                    Some(stems) => self.save(&reply, &self.inputs[index], &stems[index]),
                    None => match self.output.format[0].render(&reply, &name, self.inputs.len() > 1) {
                        Ok(text) => Ok(self.bar.suspend(|| std::io::stdout().write_all(text.as_bytes()))?),
                        Err(error) => Err(error),
                    },
                }
            }
            Err(error) => Err(error),
        };
        if let Err(error) = written {
            self.bar.suspend(|| report(format!("{name}: {error:#}")));
            self.failed += 1;
            // A name may be too long or taken. After any other failure to write, the rest would be lost as well.
            ensure!(!error.is::<FolderFault>(), "stopped, because transcripts cannot be written");
        }
        self.done += 1;
        self.bar.set_message(format!("{} of {} files", self.done, self.pending.len()));
        Ok(())
    }

    /// A format that cannot be written does not keep the others from it.
    fn save(&self, reply: &Reply, input: &Input, stem: &Path) -> Result<()> {
        let mut problems = Vec::new();
        for (format, path) in self.to_write(input, stem) {
            match self.save_as(format, reply, input, &path) {
                Err(error) if error.is::<FolderFault>() => return Err(error),
                outcome => problems.extend(outcome.err().map(|error| error.to_string())),
            }
        }
        ensure!(problems.is_empty(), "{}", problems.join("; "));
        Ok(())
    }

    fn save_as(&self, format: Format, reply: &Reply, input: &Input, path: &Path) -> Result<()> {
        let text = format.render(reply, &input.path.display().to_string(), false)?;
        if path.symlink_metadata().is_ok() {
            let name = path.display();
            ensure!(!self.is_input(path), "{name} is an input, and was kept; choose another --output-dir");
            ensure!(path.is_file() || !path.exists(), "cannot write {name}: it is not a regular file");
            let is_same = |old: Vec<u8>| {
                old == text.as_bytes() || !(self.output.overwrite || format.differs(&old, &text))
            };
            if std::fs::read(path).is_ok_and(is_same) {
                input.origin.note_in(path);
                return Ok(());
            }
            ensure!(
                !self.output.skip_existing,
                "{name} is not this recording's, and was kept; run this again"
            );
            ensure!(
                self.output.overwrite,
                "{name} differs from the new transcript, and was kept; --overwrite replaces it, and --skip-existing passes over it"
            );
        }
        targets::write_whole(path, &text, &input.origin, self.output.overwrite)
            .map_err(|cause| write_error(path, cause))
    }

    fn warn(&self, name: &str, warning: &str) {
        self.bar.suspend(|| report(format!("{name}: warning: {warning}")));
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct FolderFault(String);

fn write_error(path: &Path, cause: std::io::Error) -> anyhow::Error {
    use std::io::ErrorKind::{AlreadyExists, InvalidFilename, IsADirectory, NotADirectory};
    let message = format!("cannot write {}: {cause}", path.display());
    let is_of_the_name = path.exists()
        || matches!(cause.kind(), AlreadyExists | InvalidFilename | IsADirectory | NotADirectory);
    if is_of_the_name { anyhow!(message) } else { FolderFault(message).into() }
}
