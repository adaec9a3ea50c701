//! Writes an object, and takes all of it away again unless it is wanted.

use async_nats::jetstream::ErrorCode;
use async_nats::jetstream::object_store::{ObjectInfo, ObjectOptions};
use async_nats::{HeaderMap, header};
use sha2::{Digest, Sha256};
use tokio::io::{AsyncRead, AsyncReadExt};
use whisperq_protocol::{Encoding, Error, names};

use super::{Entry, Fault, Store, sha256_digest};
use crate::nats::body_room;
use crate::nats::jetstream::refusal;

const CHUNK: usize = 128 << 10;

/// An object, or its beginning. Dropping it removes that from the store.
pub struct Upload {
    /// The name of the object, and the id of its chunks.
    pub name: String,
    store: Option<Store>,
}

impl Store {
    pub async fn upload(&self, content: impl AsyncRead + Unpin) -> Result<Upload, Fault> {
        let upload = Upload { name: names::new_id(), store: Some(self.clone()) };
        match self.write(&upload.name, content).await {
            Ok(()) => Ok(upload),
            Err(fault) => {
                upload.discard().await;
                Err(fault)
            }
        }
    }

    async fn write(&self, name: &str, mut content: impl AsyncRead + Unpin) -> Result<(), Fault> {
        let chunk_size = self.chunk_size();
        let mut hash = Sha256::new();
        let mut entry = Entry { name: name.into(), nuid: name.into(), ..Entry::default() };
        loop {
            let mut chunk = Vec::with_capacity(chunk_size);
            if (&mut content).take(chunk_size as u64).read_to_end(&mut chunk).await.map_err(Fault::Io)? == 0 {
                break;
            }
            hash.update(&chunk);
            entry.size += chunk.len();
            entry.chunks += 1;
            self.publish(self.chunks(name), HeaderMap::new(), chunk).await?;
        }
        self.write_entry(Entry { sha256: Some(sha256_digest(hash)), ..entry }).await
    }

    /// A chunk must fit a message even in base64.
    fn chunk_size(&self) -> usize {
        CHUNK.min(body_room(self.jetstream.max_message()) * 2 / 3).max(1)
    }

    /// Nothing is written unless the name's latest entry still has `entry.sequence`, which is 0 for a new name.
    pub(super) async fn write_entry(&self, entry: Entry) -> Result<(), Fault> {
        let mut headers = HeaderMap::new();
        headers.insert(header::NATS_ROLLUP, "sub");
        headers.insert(header::NATS_EXPECTED_LAST_SUBJECT_SEQUENCE, entry.sequence.to_string());
        let info = ObjectInfo {
            name: entry.name,
            description: None,
            metadata: Default::default(),
            headers: None,
            options: Some(ObjectOptions { link: None, max_chunk_size: Some(self.chunk_size()) }),
            bucket: self.bucket.clone(),
            nuid: entry.nuid,
            size: entry.size,
            chunks: entry.chunks,
            modified: Some(async_nats::datetime::now()),
            digest: entry.sha256,
            deleted: entry.is_deleted,
        };
        self.publish(self.entry_subject(&info.name), headers, Encoding::Json.encode(&info)).await
    }

    async fn publish(&self, subject: String, headers: HeaderMap, body: Vec<u8>) -> Result<(), Fault> {
        let sent =
            async { self.jetstream.context.publish_with_headers(subject, headers, body.into()).await?.await };
        match sent.await {
            Ok(_) => Ok(()),
            Err(error) if refusal(&error) == Some(ErrorCode::STREAM_WRONG_LAST_SEQUENCE) => Ok(()),
            Err(error) if refusal(&error).is_some() => Err(Fault::Refused(Error::internal(format!(
                "the object store {} has no room ({error}); raise its size, which jobs.objects_max_bytes gave it",
                self.bucket
            )))),
            Err(error) => Err(self.failure(error).await),
        }
    }

    /// If this fails, a worker's sweep or the bucket's maximum age removes the upload.
    async fn remove(self, name: String) {
        // A purge could overtake a chunk that is still on its way. This empty chunk cannot, so its ack comes after theirs.
        let _ = self.publish(self.chunks(&name), HeaderMap::new(), Vec::new()).await;
        if self.purge(&self.chunks(&name)).await.is_ok() {
            let _ = self.purge(&self.entry_subject(&name)).await;
        }
    }
}

impl Upload {
    pub fn keep(mut self) -> String {
        self.store = None;
        std::mem::take(&mut self.name)
    }

    pub async fn discard(mut self) {
        if let Some(store) = self.store.take() {
            store.cleanup.clone().run(store.remove(self.name.clone())).await;
        }
    }

    /// Leaves the object in the store. The returned function restores its removal on drop.
    pub fn detach(mut self) -> impl FnOnce() -> Self {
        let name = self.name.clone();
        let store = self.store.take();
        move || Self { name, store }
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        if let Some(store) = self.store.take() {
            store.cleanup.clone().spawn(store.remove(self.name.clone()));
        }
    }
}
