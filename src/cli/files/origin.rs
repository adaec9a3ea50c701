//! What a transcript was made from. It is noted in an extended attribute of the file, so that `--skip-existing`
//! does not take one recording's transcript for that of another of the same name.

use std::ffi::OsStr;
use std::fs::{File, Metadata};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use sha2::{Digest, Sha256};
use whisperq_protocol::names::new_id;

/// The attribute holds `job ID`, `job ID SEQ` or `file SIZE STAMP SHA256`.
const ATTRIBUTE: &str = "user.whisperq.origin";

pub enum Origin {
    File(Arc<Recording>),
    /// `seq` tells the jobs of one id apart. A pipe counts as a job that never comes again.
    Job {
        id: String,
        seq: Option<u64>,
    },
}

/// A file is known by its content, wherever it lies.
pub struct Recording {
    path: PathBuf,
    /// From when the file was found.
    metadata: Metadata,
    content: OnceLock<Content>,
}

struct Content {
    /// From when the file was read.
    metadata: Metadata,
    sha256: String,
}

impl Origin {
    pub fn of_file(path: &Path) -> Self {
        match path.metadata().ok().filter(Metadata::is_file) {
            Some(metadata) => {
                Self::File(Recording { path: path.into(), metadata, content: OnceLock::new() }.into())
            }
            None => Self::of_pipe(),
        }
    }

    pub fn of_pipe() -> Self {
        Self::Job { id: new_id(), seq: None }
    }

    /// Reads a file on another thread, so that the other calls need not.
    pub async fn prepare(&self) {
        if let Self::File(recording) = self {
            let recording = recording.clone();
            let _ = tokio::task::spawn_blocking(move || _ = recording.content()).await;
        }
    }

    /// A UUID that begins with the file's hash, so that the file and its job know each other's transcripts.
    pub async fn new_job_id(&self) -> String {
        self.prepare().await;
        let mut id = new_id();
        let Self::File(recording) = self else { return id };
        let start = id_start(&recording.content().sha256);
        id.replace_range(..start.len(), &start);
        id
    }

    /// Whether the transcript was made from this recording or job. `None` if it has no note.
    pub fn made(&self, transcript: &Path) -> Option<bool> {
        let note = xattr::get_deref(transcript, ATTRIBUTE).ok()??;
        Some(match (self, &String::from_utf8_lossy(&note).split(' ').collect::<Vec<_>>()[..]) {
            (Self::Job { id, seq }, ["job", noted_id, rest @ ..]) => {
                id == noted_id && seq.zip(rest.first()).is_none_or(|(seq, noted)| noted.parse() == Ok(seq))
            }
            (Self::Job { id, .. }, ["file", _, _, sha256]) => id.starts_with(&id_start(sha256)),
            (Self::Job { .. }, _) => false,
            (Self::File(own), ["job", id, ..]) => id.starts_with(&id_start(&own.content().sha256)),
            (Self::File(own), ["file", size, noted_stamp, sha256]) => {
                size.parse() == Ok(own.metadata.len())
                    && (*noted_stamp == stamp(&own.metadata) || *sha256 == own.content().sha256)
            }
            // Transcripts of an earlier release name only the path.
            (Self::File(own), _) => {
                let changed = (own.metadata.ctime(), own.metadata.ctime_nsec());
                Path::new(OsStr::from_bytes(&note)).canonicalize().ok() == own.path.canonicalize().ok()
                    && transcript.metadata().is_ok_and(|file| changed <= (file.mtime(), file.mtime_nsec()))
            }
        })
    }

    /// Some file systems have no attributes, and there names alone decide.
    pub fn note_in(&self, transcript: &Path) {
        let note = match self {
            Self::File(own) => {
                let Content { metadata, sha256 } = own.content();
                format!("file {} {} {sha256}", metadata.len(), stamp(metadata))
            }
            Self::Job { id, seq: Some(seq) } => format!("job {id} {seq}"),
            Self::Job { id, seq: None } => format!("job {id}"),
        };
        let _ = xattr::set_deref(transcript, ATTRIBUTE, note.as_bytes());
    }
}

impl Recording {
    /// A file that cannot be read gets a hash that no file has.
    fn content(&self) -> &Content {
        let read = || {
            let mut file = File::open(&self.path).ok()?;
            let mut hash = Sha256::new();
            let metadata = file.metadata().ok()?;
            std::io::copy(&mut file, &mut hash).ok()?;
            Some(Content { metadata, sha256: format!("{:x}", hash.finalize()) })
        };
        let unknown = || Content { metadata: self.metadata.clone(), sha256: new_id().replace('-', "") };
        self.content.get_or_init(|| read().unwrap_or_else(unknown))
    }
}

/// A UUID's first two groups.
fn id_start(sha256: &str) -> String {
    format!("{:.8}-{:.4}", sha256, sha256.get(8..).unwrap_or_default())
}

/// The stamp changes with every write to the file, so a file that still has it need not be read.
fn stamp(metadata: &Metadata) -> String {
    format!("{}-{}.{}", metadata.ino(), metadata.ctime(), metadata.ctime_nsec())
}

/// A file's device and inode, which are the same whichever name or link leads to it.
pub fn identity(path: &Path) -> Option<(u64, u64)> {
    path.metadata().ok().map(|metadata| (metadata.dev(), metadata.ino()))
}
