//! The files that a command line names.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use tokio::io::AsyncRead;

/// In a folder, files with these are sent whatever they hold, so that a damaged one is reported.
const EXTENSIONS: &str = "3g2 3ga 3gp aac ac3 aif aifc aiff amr ape asf au avi awb caf dss flac flv m2ts m4a m4b m4v \
    mka mkv mov mp2 mp3 mp4 mpeg mpg mpga mts oga ogg ogv opus sph spx w64 wav wave weba webm wma wmv wv";

pub struct Input {
    /// `-` is standard input.
    pub path: PathBuf,
    /// Where its transcript goes within an output folder, but for the extension.
    pub relative: PathBuf,
}

impl Input {
    pub fn file(path: &Path) -> Self {
        let name = path.file_name().filter(|name| *name != "-").unwrap_or("stdin".as_ref());
        Self { path: path.into(), relative: name.into() }
    }

    pub async fn open(&self) -> std::io::Result<Box<dyn AsyncRead + Unpin>> {
        if self.path == Path::new("-") {
            return Ok(Box::new(tokio::io::stdin()));
        }
        Ok(Box::new(tokio::fs::File::open(&self.path).await?))
    }
}

pub fn find(paths: &[PathBuf]) -> Result<Vec<Input>> {
    ensure!(
        paths.iter().filter(|path| *path == Path::new("-")).count() < 2,
        "standard input can be read only once"
    );
    let mut inputs = Vec::new();
    for path in paths {
        if !path.is_dir() {
            inputs.push(Input::file(path));
            continue;
        }
        let (before, mut passed_over) = (inputs.len(), 0);
        walk(path, Path::new(""), &mut inputs, &mut passed_over)?;
        ensure!(inputs.len() > before, "the folder {} has no audio or video files", path.display());
        if passed_over > 0 {
            eprintln!("{}: passed over {passed_over} files that are not audio or video", path.display());
        }
    }
    Ok(inputs)
}

/// Hidden entries and links to folders are left out.
fn walk(folder: &Path, within: &Path, inputs: &mut Vec<Input>, passed_over: &mut usize) -> Result<()> {
    let entries = folder.read_dir().and_then(Iterator::collect::<Result<Vec<_>, _>>);
    let mut entries = entries.with_context(|| format!("cannot read the folder {}", folder.display()))?;
    entries.sort_by_key(std::fs::DirEntry::file_name);
    for entry in entries.iter().filter(|entry| !entry.file_name().as_encoded_bytes().starts_with(b".")) {
        let (path, relative) = (entry.path(), within.join(entry.file_name()));
        let extension = path.extension().unwrap_or_default();
        if entry.file_type()?.is_dir() {
            walk(&path, &relative, inputs, passed_over)?;
        } else if EXTENSIONS.split(' ').any(|known| extension.eq_ignore_ascii_case(known)) || is_media(&path)
        {
            inputs.push(Input { path, relative });
        } else {
            *passed_over += 1;
        }
    }
    Ok(())
}

/// One that cannot be opened may be, and then the error is shown.
fn is_media(path: &Path) -> bool {
    path.is_file() && std::fs::File::open(path).map_or(true, |file| whisperq_audio::is_media(&file.into()))
}
