//! Fetches one file into the cache. A download resumes from any client's `<etag>.incomplete`.

use std::fs::{self, File};
use std::io::{self, Seek};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use reqwest::StatusCode;
use sha2::{Digest, Sha256};

use crate::environment::is_on;
use crate::remote::{RemoteFile, Repository};

const ATTEMPTS_WITHOUT_PROGRESS: u32 = 3;

/// The caller holds the blob's lock.
pub fn download(repository: &Repository, remote: &RemoteFile, name: &str, blob: &Path) -> Result<()> {
    let partial = blob.with_file_name(format!("{}.incomplete", remote.etag));
    // Without a hash, nothing would show that another client's partial file is wrong.
    if !is_sha256(&remote.etag) {
        let _ = fs::remove_file(&partial);
    }
    loop {
        let was_begun = partial.exists();
        transfer(repository, remote, name, &partial)?;
        let size = partial.metadata()?.len();
        if remote.size.is_none_or(|expected| expected == size) && matches_etag(&partial, &remote.etag)? {
            return Ok(fs::rename(&partial, blob)?);
        }
        fs::remove_file(&partial)?;
        ensure!(was_begun, "it arrived damaged; try again");
    }
}

/// Whether a canonical path is a file of the hub's cache, which is named after its content.
pub fn is_blob(path: &Path) -> bool {
    path.parent().is_some_and(|parent| parent.ends_with("blobs"))
}

/// Fails for a file of the hub's cache that has changed since it was downloaded.
pub fn check_blob(path: &Path) -> Result<()> {
    let path = path.canonicalize()?;
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    ensure!(
        !is_blob(&path) || matches_etag(&path, &name)?,
        "{} is damaged; delete it, and it is downloaded again",
        path.display()
    );
    Ok(())
}

/// Only a large file's ETag is its SHA-256.
fn is_sha256(etag: &str) -> bool {
    etag.len() == 64
}

fn matches_etag(path: &Path, etag: &str) -> Result<bool> {
    if !is_sha256(etag) {
        return Ok(true);
    }
    let mut hash = Sha256::new();
    io::copy(&mut File::open(path)?, &mut hash)?;
    Ok(format!("{:x}", hash.finalize()) == etag)
}

fn transfer(repository: &Repository, remote: &RemoteFile, name: &str, partial: &Path) -> Result<()> {
    let mut file = File::options().create(true).append(true).open(partial)?;
    let mut progress = Progress::new(name, remote.size);
    let mut failures = 0;
    let mut furthest = 0;
    loop {
        let had = file.metadata()?.len();
        if remote.size.is_some_and(|size| had >= size) {
            break;
        }
        let Err(error) = append(repository, remote, &mut file, had, &mut progress) else { break };
        let has = file.metadata()?.len();
        (failures, furthest) = if has > furthest.max(had) { (0, has) } else { (failures + 1, furthest) };
        // `Repository` has already retried a refusal, so only a broken connection is retried here.
        let is_broken = error.is::<io::Error>() || error.is::<reqwest::Error>();
        if failures == ATTEMPTS_WITHOUT_PROGRESS || !is_broken {
            return Err(error);
        }
        std::thread::sleep(Duration::from_secs(failures.into()));
    }
    Ok(file.sync_all()?)
}

fn append(
    repository: &Repository,
    remote: &RemoteFile,
    file: &mut File,
    had: u64,
    progress: &mut Progress,
) -> Result<()> {
    let mut response = repository.get(remote, had)?;
    if response.status() != StatusCode::PARTIAL_CONTENT {
        file.set_len(0)?;
    }
    while io::copy(&mut io::Read::take(&mut response, 1 << 20), file)? > 0 {
        progress.show(file.stream_position()?);
    }
    Ok(())
}

/// A bar on a terminal, and otherwise a log line every few seconds.
struct Progress<'a> {
    name: &'a str,
    bar: ProgressBar,
    logged: Instant,
}

impl<'a> Progress<'a> {
    fn new(name: &'a str, size: Option<u64>) -> Self {
        tracing::info!(file = name, bytes = size, "downloading");
        let is_hidden = is_on("HF_HUB_DISABLE_PROGRESS_BARS");
        let bar = if is_hidden { ProgressBar::hidden() } else { ProgressBar::no_length() };
        bar.set_length(size.unwrap_or(0));
        if let Ok(style) = ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes} {eta}") {
            bar.set_style(style);
        }
        Self { name, bar, logged: Instant::now() }
    }

    fn show(&mut self, bytes: u64) {
        self.bar.set_position(bytes);
        if self.bar.is_hidden() && self.logged.elapsed() > Duration::from_secs(3) {
            tracing::info!(file = self.name, bytes, of = self.bar.length(), "downloading");
            self.logged = Instant::now();
        }
    }
}
