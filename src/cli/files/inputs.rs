//! The files that a command line names.

use std::collections::{HashMap, HashSet};
use std::path::{Component, Path, PathBuf};

use anyhow::{Result, ensure};
use tokio::io::AsyncRead;

use super::origin::{Origin, identity};
use crate::cli::common::terminal::report;

/// In a folder, files with these extensions are sent whatever they hold, so that a damaged one is reported.
const EXTENSIONS: &str = "3g2 3ga 3gp aac ac3 aif aifc aiff amr ape asf au avi awb caf dss flac flv m2ts m4a m4b m4v \
    mka mkv mov mp2 mp3 mp4 mpeg mpg mpga mts oga ogg ogv opus sph spx w64 wav wave weba webm wma wmv wv";
pub const TRANSCRIPT_EXTENSIONS: [&str; 5] = [".txt", ".json", ".srt", ".vtt", ".rttm"];

pub struct Input {
    /// `-` is standard input.
    pub path: PathBuf,
    /// Where the transcript goes within an output folder, but for the extension.
    pub relative: PathBuf,
    pub origin: Origin,
}

impl Input {
    fn new(path: PathBuf, relative: PathBuf) -> Self {
        let origin = if path == Path::new("-") { Origin::of_pipe() } else { Origin::of_file(&path) };
        Self { path, relative, origin }
    }

    pub async fn open(&self) -> std::io::Result<Box<dyn AsyncRead + Unpin>> {
        if self.is_stdin() {
            return Ok(Box::new(tokio::io::stdin()));
        }
        Ok(Box::new(tokio::fs::File::open(&self.path).await?))
    }

    /// False for a pipe.
    pub fn can_be_read_again(&self) -> bool {
        !self.is_stdin() && self.path.is_file()
    }

    /// The file that the input is read from, if that is one on this machine.
    pub fn identity(&self) -> Option<(u64, u64)> {
        match self.origin {
            _ if self.is_stdin() => identity("/dev/stdin".as_ref()),
            Origin::File(_) => identity(&self.path),
            Origin::Job { .. } => None,
        }
    }

    fn is_stdin(&self) -> bool {
        self.path == Path::new("-")
    }
}

/// Links keep the names that the user knows them by.
fn absolute(path: &Path) -> PathBuf {
    let mut absolute = PathBuf::new();
    for part in std::path::absolute(path).unwrap_or_else(|_| path.to_owned()).components() {
        if part == Component::ParentDir {
            absolute.pop();
        } else {
            absolute.push(part);
        }
    }
    absolute
}

/// A file that is named twice, such as by itself and through its folder, stays once.
pub fn drop_repeats(inputs: &mut Vec<Input>) {
    let mut seen = HashSet::new();
    inputs.retain(|input| seen.insert(absolute(&input.path)));
}

/// If files in different folders have the same name, all get their paths from the folder that holds them all.
fn tell_apart(inputs: &mut [Input]) {
    let mut files: Vec<_> = inputs
        .iter_mut()
        .filter(|input| !input.is_stdin())
        .map(|input| (absolute(&input.path), input))
        .collect();
    let mut owners = HashMap::new();
    if files.iter().all(|(path, input)| *owners.entry(&input.relative).or_insert(path) == path) {
        return;
    }
    let holds_all = |folder: &&Path| files.iter().all(|(path, _)| path.starts_with(folder));
    let root = files[0].0.ancestors().find(holds_all).unwrap_or(Path::new("")).to_owned();
    for (path, input) in &mut files {
        input.relative = path.strip_prefix(&root).unwrap_or(&input.relative).to_owned();
    }
}

#[derive(Default)]
pub struct Found {
    pub inputs: Vec<Input>,
    /// Folders that cannot be read or have nothing to transcribe. Each has been reported.
    pub failed_folders: usize,
    /// Files that are not audio, in the folder that is being walked.
    passed_over: usize,
}

pub fn find(paths: &[PathBuf]) -> Result<Found> {
    ensure!(
        paths.iter().filter(|path| *path == Path::new("-")).count() < 2,
        "standard input can be read only once"
    );
    let mut found = Found::default();
    for path in paths {
        if path == Path::new("-") || !path.is_dir() {
            let name = path.file_name().filter(|name| *name != "-").unwrap_or("stdin".as_ref());
            found.inputs.push(Input::new(path.clone(), name.into()));
            continue;
        }
        let before = found.inputs.len() + found.failed_folders;
        found.walk(path, Path::new(""));
        if found.inputs.len() + found.failed_folders == before {
            found.failed_folders += 1;
            report(format!("{}: the folder has no audio or video files", path.display()));
        }
        if let count @ 1.. = std::mem::take(&mut found.passed_over) {
            let files = if count == 1 { "file that is" } else { "files that are" };
            report(format!("{}: passed over {count} {files} not audio or video", path.display()));
        }
    }
    tell_apart(&mut found.inputs);
    Ok(found)
}

impl Found {
    /// Hidden entries are left out, and what may be transcripts is not counted.
    fn walk(&mut self, folder: &Path, within: &Path) {
        let mut entries = match folder.read_dir().and_then(Iterator::collect::<Result<Vec<_>, _>>) {
            Ok(entries) => entries,
            Err(error) => {
                self.failed_folders += 1;
                return report(format!("{}: cannot read the folder: {error}", folder.display()));
            }
        };
        entries.sort_by_key(std::fs::DirEntry::file_name);
        for entry in entries.iter().filter(|entry| !entry.file_name().as_encoded_bytes().starts_with(b".")) {
            let path = entry.path();
            let relative = within.join(entry.file_name());
            let extension = path.extension().unwrap_or_default();
            if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                self.walk(&path, &relative);
            } else if path.is_dir() {
                report(format!(
                    "{}: passed over a link to a folder; name it to transcribe it",
                    path.display()
                ));
            } else if path.exists() && !path.is_file() {
                report(format!("{}: passed over a pipe, a socket or a device", path.display()));
            } else if EXTENSIONS.split(' ').any(|known| extension.eq_ignore_ascii_case(known))
                || is_media(&path)
            {
                self.inputs.push(Input::new(path, relative));
            } else if !TRANSCRIPT_EXTENSIONS.iter().any(|own| extension == &own[1..]) {
                self.passed_over += 1;
            }
        }
    }
}

/// A file that cannot be opened counts as media, so that its error is shown.
fn is_media(path: &Path) -> bool {
    path.is_file() && std::fs::File::open(path).map_or(true, |file| whisperq_audio::is_media(&file.into()))
}
