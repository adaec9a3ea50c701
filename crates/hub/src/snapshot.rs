//! A repository's files at one commit, laid out in the Hugging Face cache as other clients expect them.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::environment::{is_on, path_variable, user_cache_dir};
use crate::remote::{RemoteFile, Repository, is_plain};
use crate::{blob, lock};

#[derive(Clone, Copy, PartialEq)]
pub enum Freshness {
    /// A cached model is used without asking the hub.
    Cached,
    Latest,
}

/// Fetches one file of a repository's main branch.
pub fn fetch_file(id: &str, name: &str, freshness: Freshness) -> Result<PathBuf> {
    let download = |download: &mut Download| download.get(name)?.with_context(|| format!("it has no {name}"));
    Ok(fetch_snapshot(id, "main", freshness, |folder| folder.join(name).is_file(), download)?.join(name))
}

/// Returns the snapshot's folder. Unless a cached one `is_complete`, `get_files` downloads it and returns that folder.
pub fn fetch_snapshot(
    id: &str,
    revision: &str,
    freshness: Freshness,
    is_complete: impl Fn(&Path) -> bool,
    get_files: impl FnOnce(&mut Download) -> Result<PathBuf>,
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

    let mut download = Download { repository: Repository::new(id, &home)?, revision, folder, commit: None };
    let snapshot = get_files(&mut download);
    let snapshot =
        snapshot.with_context(|| format!("cannot download {id} from {}", download.repository.host()))?;
    if let Some(commit) = download.commit.filter(|commit| commit != revision) {
        let refs = reference.parent().context("a reference has a folder")?;
        fs::create_dir_all(refs)?;
        let partial = refs.join(format!(".{}", uuid::Uuid::new_v4()));
        fs::write(&partial, &commit)?;
        fs::rename(&partial, &reference)?;
    }
    Ok(snapshot)
}

/// One revision of a repository while its files are downloaded.
pub struct Download<'a> {
    repository: Repository,
    revision: &'a str,
    /// The repository's folder in the cache.
    folder: PathBuf,
    /// The first file's commit, which all later files must share.
    commit: Option<String>,
}

impl Download<'_> {
    pub fn has(&self, name: &str) -> Result<bool> {
        Ok(self.repository.look_up(self.revision, name)?.is_some())
    }

    /// Saves a file and returns the snapshot's folder. `None` if the repository has no such file.
    pub fn get(&mut self, name: &str) -> Result<Option<PathBuf>> {
        let Some(remote) = self.repository.look_up(self.revision, name)? else { return Ok(None) };
        let commit = self.commit.get_or_insert_with(|| remote.commit.clone());
        ensure!(remote.commit == *commit, "the model changed during the download; try again");
        let snapshot = self.folder.join("snapshots").join(commit);
        self.save(&remote, name, &snapshot).with_context(|| format!("the file {name}"))?;
        Ok(Some(snapshot))
    }

    fn save(&self, remote: &RemoteFile, name: &str, snapshot: &Path) -> Result<()> {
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
