//! Downloads a checkpoint into the Hugging Face cache, laid out as other clients expect it.
//!
//! `remote` talks to the hub, and `blob` fetches one file. The `hf-hub` crate is not used, because it neither
//! resumes a download nor expands `~`.

mod blob;
mod remote;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::folder::{self, CONFIG, GENERATION_CONFIG, SHARD_INDEX, TOKENIZER, VOCAB, WEIGHTS};
use super::{foreign, lock};
use crate::environment::{path_variable, user_cache_dir, variable};
pub use blob::check_blob;
use remote::{Remote, Repository};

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
        let remote = hub.repository.look_up("main", name)?.with_context(|| format!("it has no {name}"))?;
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
    let home = path_variable("HF_HOME").unwrap_or_else(|| user_cache_dir().join("huggingface"));
    let cache = path_variable("HF_HUB_CACHE").or_else(|| path_variable("HUGGINGFACE_HUB_CACHE"));
    let folder = cache.unwrap_or_else(|| home.join("hub")).join(format!("models--{}", id.replace('/', "--")));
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

    let hub = Hub { repository: Repository::new(id, &home)?, folder };
    let commit =
        download(&hub).with_context(|| format!("cannot download {id} from {}", hub.repository.host()))?;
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

struct Hub {
    repository: Repository,
    folder: PathBuf,
}

impl Hub {
    /// Returns the commit. The weights come last, so a folder that has them is complete.
    fn download(&self, revision: &str) -> Result<String> {
        let has = |name: &str| Ok(self.repository.look_up(revision, name)?.is_some());
        // NeMo names an archive after its repository.
        let nemo = format!("{}.nemo", self.repository.name());
        let Some(config) = self.repository.look_up(revision, CONFIG)? else {
            let exists = has(&nemo)? || has(".gitattributes")? || has("README.md")?;
            ensure!(exists, "there is no such model or revision, and no folder of that name");
            ensure!(!has(WEIGHTS)?, "it has no {CONFIG}");
            bail!(foreign::remedy_for_checkpoint(&nemo, has)?);
        };
        let snapshot = self.folder.join("snapshots").join(&config.commit);
        let get = |name: &str| -> Result<bool> {
            let Some(remote) = self.repository.look_up(revision, name)? else { return Ok(false) };
            ensure!(remote.commit == config.commit, "the model changed during the download; try again");
            self.save(&remote, name, &snapshot).with_context(|| format!("the file {name}"))?;
            Ok(true)
        };
        if !has(WEIGHTS)? && !has(SHARD_INDEX)? {
            bail!(foreign::remedy_for_checkpoint(&nemo, has)?);
        }
        get(CONFIG)?;
        folder::family(&snapshot)?;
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

    fn save(&self, remote: &Remote, name: &str, snapshot: &Path) -> Result<()> {
        let blobs = self.folder.join("blobs");
        let locks = self.folder.with_file_name(".locks").join(self.folder.file_name().unwrap_or_default());
        for folder in [&blobs, &locks, snapshot] {
            fs::create_dir_all(folder).with_context(|| {
                format!("cannot create {}; set HF_HOME to a writable folder", folder.display())
            })?;
        }
        let _lock = lock::acquire(&locks.join(format!("{}.lock", remote.etag)))?;
        let blob = blobs.join(&remote.etag);
        if !blob.metadata().is_ok_and(|metadata| remote.size.is_none_or(|size| size == metadata.len())) {
            blob::download(&self.repository, remote, name, &blob)?;
        }
        let link = snapshot.join(name);
        if link.symlink_metadata().is_err() {
            std::os::unix::fs::symlink(Path::new("../../blobs").join(&remote.etag), link)?;
        }
        Ok(())
    }
}
