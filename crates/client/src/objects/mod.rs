//! The pool's two object stores: audio on its way in, and large replies on their way out.
//!
//! The NATS client's own object store is not used. It may ask a replica that is behind whether an object exists,
//! needs a consumer for each download, which accounts can cap, and leaves the chunks of a failed upload.

mod entry;
mod upload;

use base64::prelude::{BASE64_URL_SAFE, Engine};
use sha2::{Digest, Sha256};
use tokio::io::{AsyncWrite, AsyncWriteExt};
use whisperq_protocol::{Error, names, quoted};

use crate::nats::cleanup::Cleanup;
use crate::nats::jetstream::{CATCH_UP_INTERVAL, CATCH_UP_TRIES, JetStream, Size};
use crate::settings::Settings;
pub use entry::Entry;
pub use upload::Upload;

pub struct ObjectStores {
    pub audio: Store,
    pub replies: Store,
}

#[derive(Clone)]
pub struct Store {
    jetstream: JetStream,
    cleanup: Cleanup,
    bucket: String,
    /// The largest object that may be read.
    max_bytes: usize,
}

pub enum Fault {
    /// The object is missing, damaged or too large, or there is no room for it.
    Refused(Error),
    NoJetStream,
    /// The server did not answer, which says nothing about the object.
    Unreachable(String),
    /// The file that the object comes from or goes to failed.
    Io(std::io::Error),
}

impl From<Fault> for Error {
    fn from(fault: Fault) -> Self {
        match fault {
            Fault::Refused(error) => error,
            Fault::NoJetStream => {
                Self::bad_request("objects need JetStream, and the server has none; start it with -js")
            }
            Fault::Unreachable(message) => Self::internal(message),
            Fault::Io(error) => Self::internal(error.to_string()),
        }
    }
}

impl ObjectStores {
    pub fn new(jetstream: &JetStream, settings: &Settings, cleanup: &Cleanup) -> Self {
        let store = |bucket: String| Store {
            jetstream: jetstream.clone(),
            cleanup: cleanup.clone(),
            bucket,
            max_bytes: settings.limits.max_object_bytes,
        };
        let prefix = &settings.nats.prefix;
        Self { audio: store(names::audio_bucket(prefix)), replies: store(names::replies_bucket(prefix)) }
    }
}

impl Store {
    pub fn stream(&self) -> String {
        format!("OBJ_{}", self.bucket)
    }

    /// The subject of an object's chunks, or with `>` of all.
    pub fn chunks(&self, nuid: &str) -> String {
        format!("$O.{}.C.{nuid}", self.bucket)
    }

    /// The subjects of all objects' entries.
    pub fn entries(&self) -> String {
        format!("$O.{}.M.>", self.bucket)
    }

    fn entry_subject(&self, name: &str) -> String {
        format!("$O.{}.M.{}", self.bucket, BASE64_URL_SAFE.encode(name))
    }

    /// The name's latest entry, even if it marks a deletion.
    pub async fn entry(&self, name: &str) -> Result<Option<Entry>, Fault> {
        match self.jetstream.last(&self.stream(), &self.entry_subject(name), Size::Small).await {
            Ok(message) => Ok(message.as_ref().map(Entry::read)),
            Err(error) => Err(self.failure(error).await),
        }
    }

    /// `None` if there is no such object.
    pub async fn info(&self, name: &str) -> Result<Option<Entry>, Fault> {
        Ok(self.entry(name).await?.filter(|entry| !entry.is_deleted))
    }

    /// An object that may be read.
    pub async fn find(&self, name: &str) -> Result<Entry, Fault> {
        let info = self.info(name).await?.ok_or_else(|| self.refusal(name, "does not exist"))?;
        // A link could lead into any bucket that the worker may read.
        if info.is_link {
            return Err(self.refusal(name, "is a link, and links are not followed"));
        }
        if !names::is_token(&info.nuid) {
            return Err(self.refusal(name, "is damaged"));
        }
        if info.size > self.max_bytes {
            let message = format!(
                "the object has {} bytes and limits.max_object_bytes is {}",
                info.size, self.max_bytes
            );
            return Err(Fault::Refused(Error::too_large(message)));
        }
        Ok(info)
    }

    pub async fn read(&self, name: &str) -> Result<Vec<u8>, Fault> {
        let mut body = Vec::new();
        self.copy(&self.find(name).await?, &mut body).await.map(|()| body)
    }

    pub async fn copy(&self, info: &Entry, to: &mut (impl AsyncWrite + Unpin)) -> Result<(), Fault> {
        let damaged = || self.refusal(&info.name, "does not match its size or digest; upload it again");
        let mut hash = Sha256::new();
        let mut copied = 0;
        let mut next = 1;
        while copied < info.size {
            let (sequence, chunk) = self.chunk(info, next).await?;
            copied += chunk.len();
            next = sequence + 1;
            if copied > info.size {
                return Err(damaged());
            }
            hash.update(&chunk);
            to.write_all(&chunk).await.map_err(Fault::Io)?;
        }
        let is_other =
            |digest: &String| digest.trim_end_matches('=') != sha256_digest(hash).trim_end_matches('=');
        if info.size > 0 && info.sha256.as_ref().is_some_and(is_other) {
            return Err(damaged());
        }
        to.flush().await.map_err(Fault::Io)
    }

    async fn chunk(&self, info: &Entry, from: u64) -> Result<(u64, bytes::Bytes), Fault> {
        let stream = self.stream();
        let subject = self.chunks(&info.nuid);
        for _ in 0..CATCH_UP_TRIES {
            if let Some(chunk) =
                self.jetstream.next(&stream, &subject, from, Size::Any).await.map_err(unreachable)?
            {
                return Ok((chunk.sequence, chunk.payload));
            }
            if self.jetstream.count(&stream, &subject).await.map_err(unreachable)? < info.chunks.max(1) {
                // The object may just have been replaced, so another try can succeed.
                let message = format!(
                    "the object {} in {} lacks chunks; upload it again",
                    quoted(&info.name),
                    self.bucket
                );
                return Err(Fault::Refused(Error::internal(message)));
            }
            tokio::time::sleep(CATCH_UP_INTERVAL).await;
        }
        let message = format!("the object {} is shorter than its size", quoted(&info.name));
        Err(Fault::Refused(Error::internal(message)))
    }

    /// Deletes that upload, and leaves any that has replaced it. The chunks go first, because a full store has no room
    /// for the entry that says so.
    pub async fn delete(&self, object: Entry) -> Result<(), Fault> {
        if names::is_token(&object.nuid) {
            self.purge(&self.chunks(&object.nuid)).await.map_err(unreachable)?;
        }
        self.write_entry(Entry { size: 0, chunks: 0, is_deleted: true, ..object }).await
    }

    async fn purge(&self, subject: &str) -> anyhow::Result<()> {
        self.jetstream.stream(&self.stream()).await?.purge().filter(subject).await?;
        Ok(())
    }

    fn refusal(&self, name: &str, problem: &str) -> Fault {
        let message = format!("the object {} in {} {problem}", quoted(name), self.bucket);
        Fault::Refused(Error::bad_request(message))
    }

    async fn failure(&self, error: impl std::fmt::Display) -> Fault {
        if self.jetstream.is_absent().await {
            Fault::NoJetStream
        } else {
            unreachable(format!("{}: {error}", self.bucket))
        }
    }
}

fn unreachable(cause: impl std::fmt::Display) -> Fault {
    Fault::Unreachable(format!("the object store failed: {cause}"))
}

fn sha256_digest(hash: Sha256) -> String {
    format!("SHA-256={}", BASE64_URL_SAFE.encode(hash.finalize()))
}
