//! Downloads a checkpoint into the Hugging Face cache, laid out as other clients expect it.
//!
//! The `hf-hub` crate is not used: alone it has nearly as many dependencies as all of this package.

use std::fs::{self, File};
use std::io::{self, Seek};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use sha2::{Digest, Sha256};
use ureq::config::RedirectAuthHeaders;

use super::folder::{self, CONFIG, GENERATION_CONFIG, SHARD_INDEX, TOKENIZER, VOCAB, WEIGHTS};
use super::foreign;
use crate::environment::{user_cache_dir, variable};

/// A stalled transfer cannot be told from a slow one, so each is resumed after this long.
const TRANSFER_SLICE: Duration = Duration::from_secs(300);
const ATTEMPTS_WITHOUT_PROGRESS: u32 = 3;

#[derive(Clone, Copy, PartialEq)]
pub enum Freshness {
    /// A cached model is used without asking the hub.
    Cached,
    Latest,
}

pub fn is_id(name: &str) -> bool {
    name.split('/').count() == 2 && name.split('/').all(is_plain) && !name.ends_with(".bin")
}

/// Safe as one part of a path and of a URL.
fn is_plain(part: &str) -> bool {
    let allowed = |letter: char| letter.is_ascii_alphanumeric() || "-_.".contains(letter);
    !part.is_empty() && !part.starts_with('.') && part.chars().all(allowed)
}

/// Returns the checkpoint's folder.
pub fn fetch(id: &str, revision: &str, freshness: Freshness) -> Result<PathBuf> {
    snapshot(id, revision, freshness, folder::is_complete, |hub| hub.download(revision))
}

/// One file of a repository's main branch.
pub fn fetch_file(id: &str, name: &str, freshness: Freshness) -> Result<PathBuf> {
    let download = |hub: &Hub| {
        let remote = hub.look_up("main", name)?.with_context(|| format!("it has no {name}"))?;
        hub.save(&remote, name, &hub.folder.join("snapshots").join(&remote.commit))?;
        Ok(remote.commit)
    };
    Ok(snapshot(id, "main", freshness, |folder| folder.join(name).is_file(), download)?.join(name))
}

/// `download` returns the commit that it saved.
fn snapshot(
    id: &str,
    revision: &str,
    freshness: Freshness,
    is_complete: impl Fn(&Path) -> bool,
    download: impl Fn(&Hub) -> Result<String>,
) -> Result<PathBuf> {
    ensure!(revision.split('/').all(is_plain), "model.revision, {revision:?}, is no branch, tag or commit");
    let home = variable("HF_HOME").map_or_else(|| user_cache_dir().join("huggingface"), PathBuf::from);
    let cache = variable("HF_HUB_CACHE").or_else(|| variable("HUGGINGFACE_HUB_CACHE"));
    let folder = cache
        .map_or_else(|| home.join("hub"), PathBuf::from)
        .join(format!("models--{}", id.replace('/', "--")));
    let reference = folder.join("refs").join(revision);
    let commit = fs::read_to_string(&reference).unwrap_or_else(|_| revision.to_owned());
    let cached = folder.join("snapshots").join(commit.trim());
    let offline = is_on("HF_HUB_OFFLINE");
    if (offline || freshness == Freshness::Cached) && is_complete(&cached) {
        return Ok(cached);
    }
    ensure!(
        !offline,
        "{id} is not in {} and HF_HUB_OFFLINE is set; run `whisperq model pull` with a network first",
        folder.display()
    );

    let hub = Hub::new(id, &home, folder);
    let commit = download(&hub).with_context(|| format!("cannot download {id} from {}", hub.endpoint))?;
    if commit != revision {
        let refs = reference.parent().context("a reference has a folder")?;
        fs::create_dir_all(refs)?;
        let partial = refs.join(format!(".{}", uuid::Uuid::new_v4()));
        fs::write(&partial, &commit)?;
        fs::rename(&partial, &reference)?;
    }
    Ok(hub.folder.join("snapshots").join(commit))
}

fn is_on(name: &str) -> bool {
    variable(name).is_some_and(|value| ["1", "true", "yes", "on"].contains(&value.to_lowercase().as_str()))
}

struct Hub<'a> {
    id: &'a str,
    endpoint: String,
    token: Option<String>,
    folder: PathBuf,
    agent: ureq::Agent,
}

struct Remote {
    url: String,
    commit: String,
    etag: String,
    size: Option<u64>,
}

impl<'a> Hub<'a> {
    fn new(id: &'a str, home: &Path, folder: PathBuf) -> Self {
        let token_file = variable("HF_TOKEN_PATH").map_or_else(|| home.join("token"), PathBuf::from);
        let token = variable("HF_TOKEN").or_else(|| variable("HUGGING_FACE_HUB_TOKEN"));
        let patience = variable("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|seconds| seconds.parse::<u32>().ok());
        let patience = Some(Duration::from_secs(patience.unwrap_or(30).into()));
        let agent = ureq::Agent::config_builder()
            .tls_config(crate::https::tls())
            .user_agent(concat!("whisperq/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .timeout_connect(patience)
            .timeout_recv_response(patience)
            .timeout_recv_body(Some(TRANSFER_SLICE));
        Self {
            id,
            endpoint: variable("HF_ENDPOINT")
                .as_deref()
                .unwrap_or("https://huggingface.co")
                .trim_end_matches('/')
                .to_owned(),
            token: token.or_else(|| fs::read_to_string(token_file).ok()).map(|token| token.trim().to_owned()),
            folder,
            agent: agent.build().into(),
        }
    }

    /// Returns the commit. The weights come last, so a folder that has them is complete.
    fn download(&self, revision: &str) -> Result<String> {
        let config = self
            .look_up(revision, CONFIG)?
            .context("there is no such model or revision, and no folder of that name")?;
        let snapshot = self.folder.join("snapshots").join(&config.commit);
        let get = |name: &str| -> Result<bool> {
            let Some(remote) = self.look_up(revision, name)? else { return Ok(false) };
            ensure!(remote.commit == config.commit, "the model changed during the download; try again");
            self.save(&remote, name, &snapshot).with_context(|| format!("the file {name}"))?;
            Ok(true)
        };
        let has = |name: &str| Ok(self.look_up(revision, name)?.is_some());
        if !has(WEIGHTS)? && !has(SHARD_INDEX)? {
            bail!(foreign::remedy_for_checkpoint(has)?);
        }
        get(CONFIG)?;
        get(GENERATION_CONFIG)?;
        ensure!(get(TOKENIZER)? || (get(VOCAB[0])? && get(VOCAB[1])?), "it has no {TOKENIZER}");
        if !get(WEIGHTS)? {
            get(SHARD_INDEX)?;
            for shard in folder::shard_names(&snapshot)?.unwrap_or_default() {
                ensure!(get(&shard)?, "the shard {shard} is missing");
            }
        }
        Ok(config.commit)
    }

    fn authorised<B>(&self, request: ureq::RequestBuilder<B>) -> ureq::RequestBuilder<B> {
        match &self.token {
            Some(token) => request.header("Authorization", format!("Bearer {token}")),
            None => request,
        }
    }

    fn look_up(&self, revision: &str, name: &str) -> Result<Option<Remote>> {
        let mut url =
            format!("{}/{}/resolve/{}/{name}", self.endpoint, self.id, revision.replace('/', "%2F"));
        // Large files redirect to a store that knows nothing of commits, so only moves within the
        // hub are followed here.
        for _ in 0..5 {
            let response = self.authorised(self.agent.head(&url)).config().max_redirects(0).build().call()?;
            let header = |name: &str| response.headers().get(name)?.to_str().ok();
            let status = response.status();
            match (status.as_u16(), header("location")) {
                (404, _) => return Ok(None),
                (401 | 403, _) => bail!(
                    "access was refused ({status}); check the name, and set HF_TOKEN for a private model"
                ),
                (300..=399, Some(path)) if path.starts_with('/') => url = format!("{}{path}", self.endpoint),
                (200..=399, _) => {
                    let etag = header("x-linked-etag")
                        .or(header("etag"))
                        .map(|etag| etag.trim_start_matches("W/").trim_matches('"'));
                    let size =
                        header("x-linked-size").or(header("content-length").filter(|_| status.is_success()));
                    let plain = |text: Option<&str>| text.filter(|text| is_plain(text)).map(str::to_owned);
                    return Ok(Some(Remote {
                        commit: plain(header("x-repo-commit"))
                            .context("the answer names no commit; is HF_ENDPOINT right?")?,
                        etag: plain(etag).context("the answer has no ETag; is HF_ENDPOINT right?")?,
                        size: size.and_then(|size| size.parse().ok()),
                        url,
                    }));
                }
                _ => bail!("the hub answered {status} for {name}"),
            }
        }
        bail!("too many redirects for {name}")
    }

    fn save(&self, remote: &Remote, name: &str, snapshot: &Path) -> Result<()> {
        let blobs = self.folder.join("blobs");
        let locks = self.folder.with_file_name(".locks").join(self.folder.file_name().unwrap_or_default());
        for folder in [&blobs, &locks, snapshot] {
            fs::create_dir_all(folder).with_context(|| {
                format!("cannot create {}; set HF_HOME to a writable folder", folder.display())
            })?;
        }
        let lock = File::create(locks.join(format!("{}.lock", remote.etag)))?;
        lock.lock()?;
        let blob = blobs.join(&remote.etag);
        if !blob.metadata().is_ok_and(|metadata| remote.size.is_none_or(|size| size == metadata.len())) {
            let partial = blob.with_extension("incomplete");
            self.transfer(remote, name, &partial)?;
            if let Err(error) = verify(remote, &partial) {
                fs::remove_file(&partial)?;
                return Err(error);
            }
            fs::rename(&partial, &blob)?;
        }
        let link = snapshot.join(name);
        if link.symlink_metadata().is_err() {
            std::os::unix::fs::symlink(Path::new("../../blobs").join(&remote.etag), link)?;
        }
        Ok(())
    }

    fn transfer(&self, remote: &Remote, name: &str, partial: &Path) -> Result<()> {
        let mut file = File::options().create(true).append(true).open(partial)?;
        let mut progress = Progress::new(name, remote.size);
        let mut failures = 0;
        loop {
            let had = file.metadata()?.len();
            if remote.size.is_some_and(|size| had >= size) {
                break;
            }
            let Err(error) = self.append(remote, &mut file, had, &mut progress) else { break };
            failures = if file.metadata()?.len() > had { 0 } else { failures + 1 };
            if failures == ATTEMPTS_WITHOUT_PROGRESS {
                return Err(error);
            }
        }
        Ok(file.sync_all()?)
    }

    fn append(&self, remote: &Remote, file: &mut File, had: u64, progress: &mut Progress) -> Result<()> {
        let mut request = self.authorised(self.agent.get(&remote.url));
        if had > 0 {
            request = request.header("Range", format!("bytes={had}-"));
        }
        let response = request.call()?;
        match response.status().as_u16() {
            200 => file.set_len(0)?,
            206 => {}
            status => bail!("the hub answered {status}"),
        }
        let mut body = response.into_body().into_reader();
        while io::copy(&mut io::Read::take(&mut body, 1 << 20), file)? > 0 {
            progress.show(file.stream_position()?);
        }
        Ok(())
    }
}

fn verify(remote: &Remote, path: &Path) -> Result<()> {
    let mut hash = Sha256::new();
    let size = io::copy(&mut File::open(path)?, &mut hash)?;
    // Only a large file's ETag is its SHA-256.
    let intact = remote.etag.len() != 64 || format!("{:x}", hash.finalize()) == remote.etag;
    ensure!(intact && remote.size.is_none_or(|expected| expected == size), "it arrived damaged; try again");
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
        let bar = if is_on("HF_HUB_DISABLE_PROGRESS_BARS") {
            ProgressBar::hidden()
        } else {
            ProgressBar::no_length()
        };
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
