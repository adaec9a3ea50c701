//! What a transcript was made from. It is noted in an extended attribute of the file, so that `--skip-existing`
//! does not take one recording's transcript for that of another of the same name.

use std::cell::OnceCell;
use std::ffi::OsStr;
use std::fs::{File, Metadata};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};
use whisperq_protocol::names::new_id;

/// It holds `job ID` or `file SIZE STAMP SHA256`.
const ATTRIBUTE: &str = "user.whisperq.origin";

pub enum Origin {
    File(Recording),
    /// By its id. A pipe counts as a job that never comes again.
    Job(String),
}

/// A file is known by its content, wherever it lies.
pub struct Recording {
    path: PathBuf,
    /// As it was found.
    metadata: Metadata,
    sha256: OnceCell<String>,
}

impl Origin {
    pub fn of_file(path: &Path) -> Self {
        match path.metadata().ok().filter(Metadata::is_file) {
            Some(metadata) => Self::File(Recording { path: path.into(), metadata, sha256: OnceCell::new() }),
            None => Self::Job(new_id()),
        }
    }

    /// Whether the transcript was made from this. `None` if it has no note that could tell.
    pub fn made(&self, transcript: &Path) -> Option<bool> {
        let note = xattr::get_deref(transcript, ATTRIBUTE).ok()??;
        match (self, note.strip_prefix(b"job ")) {
            (Self::Job(own), Some(id)) => Some(own.as_bytes() == id),
            (Self::File(recording), None) => Some(recording.is_named_by(&note, transcript)),
            _ => None,
        }
    }

    /// Some file systems have no attributes, and there names alone decide.
    pub fn note_in(&self, transcript: &Path) {
        let note = match self {
            Self::File(own) => {
                format!("file {} {} {}", own.metadata.len(), stamp(&own.metadata), own.sha256())
            }
            Self::Job(id) => format!("job {id}"),
        };
        let _ = xattr::set_deref(transcript, ATTRIBUTE, note.as_bytes());
    }
}

impl Recording {
    fn is_named_by(&self, note: &[u8], transcript: &Path) -> bool {
        match String::from_utf8_lossy(note).split(' ').collect::<Vec<_>>()[..] {
            ["file", size, noted_stamp, sha256] => {
                size.parse() == Ok(self.metadata.len())
                    && (noted_stamp == stamp(&self.metadata) || sha256 == self.sha256())
            }
            // Transcripts of an earlier release name only the path.
            _ => {
                let modified = |file: &Path| file.metadata().and_then(|metadata| metadata.modified()).ok();
                Path::new(OsStr::from_bytes(note)).canonicalize().ok() == self.path.canonicalize().ok()
                    && modified(&self.path) <= modified(transcript)
            }
        }
    }

    /// If the file has changed since it was found, this is a value that no file has.
    fn sha256(&self) -> &str {
        let hash = || {
            let (mut file, mut hash) = (File::open(&self.path).ok()?, Sha256::new());
            std::io::copy(&mut file, &mut hash).ok()?;
            (stamp(&file.metadata().ok()?) == stamp(&self.metadata)).then(|| format!("{:x}", hash.finalize()))
        };
        self.sha256.get_or_init(|| hash().unwrap_or_else(new_id))
    }
}

/// It changes with every write to the file, so a file that still has it need not be read.
fn stamp(metadata: &Metadata) -> String {
    format!("{}-{}.{}", metadata.ino(), metadata.ctime(), metadata.ctime_nsec())
}
