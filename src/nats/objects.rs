//! A worker's use of the object stores.

use std::collections::HashMap;
use std::fs::File;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::{BoxFuture, FutureExt};
use parking_lot::Mutex;
use whisperq_client::nats::cleanup::Cleanup;
use whisperq_client::nats::jetstream::JetStream;
use whisperq_client::objects::{Entry, Fault, ObjectStores};
use whisperq_core::schedule::Class;
use whisperq_protocol::{Error, MAX_KNOWN_SPEAKERS, Priority};
use whisperq_runtime::files::{ObjectStore, Reserve};
use whisperq_runtime::pipeline::{PrioritySemaphore, temporary};

use super::message;
use crate::nats::call::{Call, UsedObject};
use crate::settings::Settings;

/// Each download holds one chunk, of a message's size at most.
const DOWNLOADS: usize = 8;

pub struct Stores {
    pub pool: ObjectStores,
    downloads: PrioritySemaphore,
    max_items: usize,
}

struct Downloader<'a> {
    stores: &'a Stores,
    class: Class,
    priority: Priority,
    fetched: &'a Mutex<Vec<UsedObject>>,
}

impl UsedObject {
    pub fn new(object: &Entry, delete_after: bool) -> Self {
        let nuid = Some(object.nuid.clone());
        Self { name: object.name.clone(), digest: object.digest().into(), nuid, delete_after }
    }

    /// Whether `object` is the upload that was used.
    pub fn is(&self, object: &Entry) -> bool {
        self.nuid.as_ref().map_or(self.digest == object.digest(), |nuid| *nuid == object.nuid)
    }
}

impl Stores {
    /// At most `max_items` of a request's objects are looked up, besides its known speakers'.
    pub fn new(jetstream: &JetStream, settings: &Settings, max_items: usize) -> Self {
        Self {
            pool: ObjectStores::new(jetstream, &settings.pool, &Cleanup::default()),
            downloads: PrioritySemaphore::new(DOWNLOADS),
            max_items,
        }
    }

    /// Each download is noted in `fetched`.
    pub fn downloader<'a>(
        &'a self,
        class: Class,
        priority: Priority,
        fetched: &'a Mutex<Vec<UsedObject>>,
    ) -> impl ObjectStore + 'a {
        Downloader { stores: self, class, priority, fetched }
    }

    /// Returns the new object's name.
    pub async fn put_reply(&self, body: &[u8]) -> Result<String, Error> {
        Ok(self.pool.replies.upload(body).await?.keep())
    }

    /// Deletes the objects that their request asked to have deleted, unless they have been replaced since.
    pub async fn delete_used(&self, objects: &[UsedObject]) {
        for object in objects.iter().filter(|object| object.delete_after) {
            let deleted = match self.pool.audio.info(&object.name).await {
                Ok(Some(present)) if object.is(&present) => self.pool.audio.delete(present).await,
                other => other.map(drop),
            };
            if let Err(error) = deleted.map_err(Error::from) {
                tracing::warn!(cause = error.message, "cannot delete an audio object; it will expire");
            }
        }
    }

    /// The objects that a request names: the uploads that were fetched, or else those that were there when it was sent,
    /// at `sent_at_us`. A later upload under the same name is not its own.
    pub async fn named(&self, call: &Call, sent_at_us: u64) -> Vec<UsedObject> {
        let fetched = call.fetched.lock().clone();
        self.named_in(call.body.clone(), call.options_header.clone(), &fetched, sent_at_us).await.0
    }

    /// As `named`. If the store fails, the list is cut short and comes with the fault.
    pub async fn named_in(
        &self,
        body: Bytes,
        options_header: Option<String>,
        fetched: &[UsedObject],
        sent_at_us: u64,
    ) -> (Vec<UsedObject>, Result<(), Fault>) {
        let read =
            tokio::task::spawn_blocking(move || message::objects_named(body, options_header.as_deref()));
        let mut named: HashMap<String, bool> = HashMap::new();
        for object in read.await.into_iter().flatten().take(self.max_items.saturating_add(MAX_KNOWN_SPEAKERS))
        {
            *named.entry(object.name).or_default() |= object.delete_after;
        }
        let mut found = Vec::new();
        for (name, delete_after) in named {
            if let Some(fetched) = fetched.iter().rfind(|object| object.name == name) {
                found.push(UsedObject { delete_after, ..fetched.clone() });
                continue;
            }
            let info = match self.pool.audio.info(&name).await {
                Ok(info) => info,
                Err(fault) => return (found, Err(fault)),
            };
            found.extend(
                info.filter(|info| info.stored_at_us <= sent_at_us)
                    .map(|info| UsedObject::new(&info, delete_after)),
            );
        }
        (found, Ok(()))
    }

    /// Decoders seek, so the object is streamed to a file that has no name.
    async fn download(
        &self,
        name: &str,
        priority: Priority,
        reserve: Reserve<'_>,
    ) -> Result<(File, UsedObject), Fault> {
        let info = self.pool.audio.find(name).await?;
        reserve(info.size as u64).map_err(Fault::Refused)?;
        let _turn = self.downloads.of(priority).acquire().await;
        let mut file = tokio::fs::File::from_std(tempfile::tempfile().map_err(Fault::Io)?);
        self.pool.audio.copy(&info, &mut file).await?;
        Ok((file.into_std().await, UsedObject::new(&info, false)))
    }
}

impl ObjectStore for Downloader<'_> {
    fn fetch<'a>(&'a self, name: &'a str, reserve: Reserve<'a>) -> BoxFuture<'a, Result<File, Error>> {
        let to_error = |fault: Fault| match fault {
            Fault::Io(error) => temporary::failed(Error::no_temporary_space(error)),
            // A job came from JetStream, which is only out of reach. `busy` gives it back without using an attempt.
            Fault::Unreachable(_) | Fault::NoJetStream if self.class == Class::Job => {
                tracing::warn!(cause = Error::from(fault).message, "cannot fetch a job's audio");
                Error::busy("the object store did not answer", Duration::from_secs(1))
            }
            other => other.into(),
        };
        let note = |(file, object)| {
            self.fetched.lock().push(object);
            file
        };
        let download = self.stores.download(name, self.priority, reserve);
        download.map(move |outcome| outcome.map(note).map_err(to_error)).boxed()
    }
}
