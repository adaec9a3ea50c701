//! A worker's use of the object stores.

use std::fs::File;
use std::time::Duration;

use futures_util::future::{BoxFuture, FutureExt};
use tokio::sync::Semaphore;
use whisperq_client::cleanup::Cleanup;
use whisperq_client::jetstream::JetStream;
use whisperq_client::objects::{Fault, ObjectStores, digest};
use whisperq_client::settings::Settings;
use whisperq_core::schedule::Class;
use whisperq_protocol::Error;

use super::message;
use crate::pipeline::{Call, Objects, Reserve, UsedObject};

/// Each holds one chunk, of a message's size at most.
const DOWNLOADS: usize = 8;

pub struct Stores {
    pub pool: ObjectStores,
    downloads: Semaphore,
}

struct Downloader<'a> {
    stores: &'a Stores,
    class: Class,
}

impl Stores {
    pub fn new(jetstream: &JetStream, settings: &Settings) -> Self {
        Self {
            pool: ObjectStores::new(jetstream, settings, &Cleanup::default()),
            downloads: Semaphore::new(DOWNLOADS),
        }
    }

    pub fn for_class(&self, class: Class) -> impl Objects {
        Downloader { stores: self, class }
    }

    /// Returns the new object's name.
    pub async fn put_reply(&self, body: &[u8]) -> Result<String, Error> {
        Ok(self.pool.replies.upload(body).await?.keep())
    }

    /// Those that their request asked to have deleted, unless they have been replaced since.
    pub async fn delete_used(&self, objects: &[UsedObject]) {
        for object in objects.iter().filter(|object| object.delete_after) {
            self.delete(&object.name, Some(&object.digest)).await;
        }
    }

    /// Those that a cancelled request asked to have deleted.
    pub async fn delete_named(&self, call: &Call) {
        let (body, header) = (call.body.clone(), call.options_header.clone());
        let named = tokio::task::spawn_blocking(move || message::objects_named(body, header.as_deref()));
        for object in named.await.iter().flatten().filter(|object| object.delete_after) {
            self.delete(&object.name, None).await;
        }
    }

    async fn delete(&self, name: &str, wanted: Option<&str>) {
        let deleted = match self.pool.audio.info(name).await {
            Ok(Some(info)) if wanted.is_none_or(|wanted| wanted == digest(&info)) => {
                self.pool.audio.delete(info).await
            }
            other => other.map(drop),
        };
        if let Err(error) = deleted.map_err(Error::from) {
            tracing::warn!(cause = error.message, "cannot delete an audio object; it will expire");
        }
    }

    /// Decoders seek, so the object is streamed to a file that has no name.
    async fn download(&self, name: &str, reserve: Reserve<'_>) -> Result<(File, String), Fault> {
        let info = self.pool.audio.find(name).await?;
        reserve(info.size as u64).map_err(Fault::Refused)?;
        let _turn = self.downloads.acquire().await;
        let mut file = tokio::fs::File::from_std(tempfile::tempfile().map_err(Fault::Io)?);
        self.pool.audio.copy(&info, &mut file).await?;
        Ok((file.into_std().await, digest(&info)))
    }
}

impl Objects for Downloader<'_> {
    fn fetch<'a>(
        &'a self,
        name: &'a str,
        reserve: Reserve<'a>,
    ) -> BoxFuture<'a, Result<(File, String), Error>> {
        let judge = |fault: Fault| {
            let busy = match fault {
                Fault::Io(error) => Error::no_temporary_space(error),
                // That is no fault of the job's, and `busy` gives it back without using an attempt.
                Fault::Unreachable(message) if self.class == Class::Job => {
                    Error::busy(message, Duration::from_secs(1))
                }
                other => return other.into(),
            };
            tracing::warn!(cause = busy.message, "cannot fetch an audio object");
            busy
        };
        self.stores.download(name, reserve).map(move |outcome| outcome.map_err(judge)).boxed()
    }
}
