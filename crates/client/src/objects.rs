//! The pool's two object stores: audio on its way in, and large replies on their way out.

use std::time::Duration;

use async_nats::jetstream::object_store::{InfoErrorKind, Object, ObjectInfo, ObjectMetadata, ObjectStore};
use async_nats::jetstream::{self, Context};
use futures_util::TryFutureExt;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use whisperq_protocol::{Error, ErrorCode, names, quoted};

use crate::nats::{body_room, lacks_jetstream};
use crate::settings::Settings;

const STALLED: Duration = Duration::from_secs(15);
const CHUNK: usize = 128 << 10;

pub struct ObjectStores {
    client: async_nats::Client,
    pub jetstream: Context,
    audio: String,
    replies: String,
    max_bytes: usize,
}

fn failed(cause: impl std::fmt::Display) -> Error {
    Error::internal(format!("the object store failed: {cause}"))
}

impl ObjectStores {
    pub fn new(client: async_nats::Client, settings: &Settings) -> Self {
        Self {
            client: client.clone(),
            jetstream: jetstream::new(client),
            audio: names::audio_bucket(&settings.nats.prefix),
            replies: names::replies_bucket(&settings.nats.prefix),
            max_bytes: settings.max_object_bytes,
        }
    }

    /// Returns the new object's name.
    pub async fn put_audio(&self, audio: &mut (impl AsyncRead + Unpin)) -> Result<String, Error> {
        self.put(&self.audio, audio).await
    }

    pub async fn put_reply(&self, mut body: &[u8]) -> Result<String, Error> {
        self.put(&self.replies, &mut body).await
    }

    pub async fn get_reply(&self, name: &str) -> Result<Vec<u8>, Error> {
        let mut body = Vec::new();
        copy(self.open(&self.replies, name).await?, self.max_bytes, &mut body).await?;
        Ok(body)
    }

    /// Returns the object's digest.
    pub async fn get_audio(&self, name: &str, to: &mut (impl AsyncWrite + Unpin)) -> Result<String, Error> {
        let object = self.open(&self.audio, name).await?;
        let digest = digest(object.info());
        copy(object, self.max_bytes, to).await.map(|()| digest)
    }

    /// `None` if there is no such object.
    pub async fn audio_digest(&self, name: &str) -> Result<Option<String>, Error> {
        Ok(info(&self.bucket(&self.audio).await?, name).await?.map(|info| digest(&info)))
    }

    pub async fn delete_audio(&self, name: &str) -> Result<(), Error> {
        self.bucket(&self.audio).await?.delete(name).await.map_err(failed)
    }

    async fn bucket(&self, name: &str) -> Result<ObjectStore, Error> {
        match self.jetstream.get_object_store(name).await {
            Ok(bucket) => Ok(bucket),
            Err(_) if lacks_jetstream(&self.jetstream).await => {
                Err(Error::bad_request("objects need JetStream, and the server has none; start it with -js"))
            }
            Err(error) => Err(failed(format!("{name}: {error}"))),
        }
    }

    async fn put(&self, bucket: &str, content: &mut (impl AsyncRead + Unpin)) -> Result<String, Error> {
        let chunk_size = Some(CHUNK.min(body_room(self.client.max_payload())));
        let metadata = ObjectMetadata { name: names::new_id(), chunk_size, ..ObjectMetadata::default() };
        Ok(self.bucket(bucket).await?.put(metadata, content).await.map_err(failed)?.name)
    }

    async fn open(&self, bucket_name: &str, name: &str) -> Result<Object, Error> {
        let bucket = self.bucket(bucket_name).await?;
        let refusal = |problem: &str| {
            Error::bad_request(format!("the object {} in {bucket_name} {problem}", quoted(name)))
        };
        let info = info(&bucket, name).await?.ok_or_else(|| refusal("does not exist"))?;
        // A link could lead into any bucket that the worker may read.
        let is_link = || refusal("is a link, and links are not followed");
        if info.options.is_some_and(|options| options.link.is_some())
            || info.bucket != bucket_name
            || !names::is_token(&info.nuid)
        {
            return Err(is_link());
        }
        let object = bucket.get(name).await.map_err(failed)?;
        if object.info().bucket == bucket_name { Ok(object) } else { Err(is_link()) }
    }
}

async fn info(bucket: &ObjectStore, name: &str) -> Result<Option<ObjectInfo>, Error> {
    match bucket.info(name).await {
        Ok(info) => Ok(Some(info).filter(|info| !info.deleted)),
        Err(error) if matches!(error.kind(), InfoErrorKind::NotFound | InfoErrorKind::InvalidName) => {
            Ok(None)
        }
        Err(error) => Err(failed(error)),
    }
}

fn digest(info: &ObjectInfo) -> String {
    info.digest.clone().unwrap_or_else(|| info.nuid.clone())
}

async fn copy(mut object: Object, max_bytes: usize, to: &mut (impl AsyncWrite + Unpin)) -> Result<(), Error> {
    let size = object.info().size;
    if size > max_bytes {
        return Err(Error::too_large(format!(
            "the object has {size} bytes and limits.max_object_bytes is {max_bytes}"
        )));
    }
    let damaged =
        || Error::new(ErrorCode::BadRequest, "the object does not match its size or digest; upload it again");
    let (mut buffer, mut copied) = (vec![0; CHUNK], 0);
    // The client would wait for ever on an object without chunks.
    while copied < size {
        let count = match tokio::time::timeout(STALLED, object.read(&mut buffer))
            .map_err(|_| failed("the download stalled"))
            .await?
        {
            Err(error) if error.kind() != std::io::ErrorKind::InvalidData => return Err(failed(error)),
            Ok(count) if count > 0 && copied + count <= size => count,
            _ => return Err(damaged()),
        };
        to.write_all(&buffer[..count]).await.map_err(failed)?;
        copied += count;
    }
    to.flush().await.map_err(failed)
}
