//! A worker's use of the object stores.

use std::fs::File;

use futures_util::future::{BoxFuture, FutureExt};
use tokio::sync::Semaphore;
use whisperq_client::objects::ObjectStores;
use whisperq_protocol::Error;

use crate::pipeline::{Objects, UsedObject};

/// Each download may have a few megabytes buffered.
const DOWNLOADS: usize = 4;

pub struct Stores {
    pub pool: ObjectStores,
    downloads: Semaphore,
}

impl Stores {
    pub fn new(pool: ObjectStores) -> Self {
        Self { pool, downloads: Semaphore::new(DOWNLOADS) }
    }

    /// Those that their request asked to have deleted, unless they have been replaced since.
    pub async fn delete_used(&self, objects: &[UsedObject]) {
        for object in objects.iter().filter(|object| object.delete_after) {
            let deleted = match self.pool.audio_digest(&object.name).await {
                Ok(Some(digest)) if digest == object.digest => self.pool.delete_audio(&object.name).await,
                other => other.map(drop),
            };
            if let Err(error) = deleted {
                tracing::warn!(cause = error.message, "cannot delete an audio object; it will expire");
            }
        }
    }

    /// Decoders seek, so the object is streamed to a file that has no name.
    async fn download(&self, name: &str) -> Result<(File, String), Error> {
        let _turn = self.downloads.acquire().await;
        let file = tempfile::tempfile()
            .map_err(|error| Error::internal(format!("cannot write to the temporary folder: {error}")))?;
        let mut file = tokio::fs::File::from_std(file);
        let digest = self.pool.get_audio(name, &mut file).await?;
        Ok((file.into_std().await, digest))
    }
}

impl Objects for Stores {
    fn fetch<'a>(&'a self, name: &'a str) -> BoxFuture<'a, Result<(File, String), Error>> {
        self.download(name).boxed()
    }
}
