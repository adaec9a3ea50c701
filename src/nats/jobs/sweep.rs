//! Deletes old audio. The server cannot age it out, because audio that a queued job names must stay.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use async_nats::datetime::{DateTime, now};
use async_nats::jetstream::message::StreamMessage;
use async_nats::jetstream::object_store::ObjectInfo;
use async_nats::jetstream::stream::{LastRawMessageErrorKind, Stream};
use futures_util::TryStreamExt;

use super::Jobs;
use crate::nats::message;
use whisperq_client::nats::last_message;
use whisperq_protocol::Options;
use whisperq_protocol::names;
use whisperq_protocol::request::Envelope;

/// Holds the time of the last sweep. No job's key has this form.
const TURN_KEY: &str = "sweep=audio";

impl Jobs {
    pub(super) async fn sweep_audio(self: Arc<Self>) {
        let interval = (self.settings.audio_ttl / 2).min(Duration::from_secs(3600));
        while !self.shutdown.stop.is_cancelled() {
            if let Err(error) = self.sweep(interval).await {
                tracing::warn!(cause = format!("{error:#}"), "cannot delete old audio");
            }
            tokio::time::sleep(interval).await;
        }
    }

    async fn sweep(&self, interval: Duration) -> Result<()> {
        // One worker of the pool sweeps in each interval.
        let time_ms = (now().unix_timestamp_nanos() / 1_000_000) as u64;
        let (last_ms, revision) = self.ledger.attempts.get::<u64>(TURN_KEY).await?;
        let is_recent =
            last_ms.is_some_and(|last_ms| time_ms.abs_diff(last_ms) < interval.as_millis() as u64);
        if is_recent || self.ledger.attempts.put(TURN_KEY, &time_ms, revision).await.is_err() {
            return Ok(());
        }

        let bucket = names::audio_bucket(&self.bus.prefix);
        let store = self.executor.objects.pool.jetstream.get_stream_no_info(format!("OBJ_{bucket}")).await?;
        let is_old = |time: DateTime| now() - time > self.settings.audio_ttl;
        let (mut expired, mut in_use) = (Vec::new(), HashSet::new());
        for subject in subjects(&store, format!("$O.{bucket}.M.>")).await? {
            let Some(entry) = last_message(&store, &subject).await? else { continue };
            let info: ObjectInfo = match serde_json::from_slice(&entry.payload) {
                Ok(info) => info,
                // Its chunks cannot be told from abandoned ones.
                Err(_) => anyhow::bail!("{bucket} has an entry that is not an object's"),
            };
            let chunks = format!("$O.{bucket}.C.{}", info.nuid);
            if is_old(entry.time) {
                expired.push((info, entry, chunks));
            } else {
                in_use.insert(chunks);
            }
        }
        let named = if expired.iter().all(|(info, ..)| info.deleted) {
            HashSet::new()
        } else {
            self.named_by_queued_jobs().await?
        };
        for (info, entry, chunks) in expired {
            if named.contains(&info.name) {
                in_use.insert(chunks);
            } else {
                // Only up to the entry that was seen, in case the object has just been replaced.
                store.purge().filter(entry.subject.as_str()).sequence(entry.sequence + 1).await?;
            }
        }
        // This also clears uploads that never finished.
        for subject in subjects(&store, format!("$O.{bucket}.C.>")).await? {
            if !in_use.contains(&subject)
                && last_message(&store, &subject).await?.is_some_and(|chunk| is_old(chunk.time))
            {
                store.purge().filter(subject).await?;
            }
        }
        Ok(())
    }

    async fn named_by_queued_jobs(&self) -> Result<HashSet<String>> {
        let (mut named, mut next) = (HashSet::new(), 1);
        loop {
            let job = match self.ledger.jobs.get_first_raw_message_by_subject(">", next).await {
                Ok(job) => job,
                Err(error) if error.kind() == LastRawMessageErrorKind::NoMessageFound => return Ok(named),
                Err(error) => return Err(error.into()),
            };
            next = job.sequence + 1;
            named.extend(tokio::task::spawn_blocking(move || objects_named(job)).await?);
        }
    }
}

fn objects_named(job: StreamMessage) -> Vec<String> {
    let request = Envelope::open(job.payload, message::header(Some(&job.headers), names::OPTIONS))
        .read(&Options::default());
    request.iter().flat_map(|request| request.objects()).map(|object| object.name.clone()).collect()
}

async fn subjects(stream: &Stream<()>, filter: String) -> Result<Vec<String>> {
    let found: Vec<String> =
        stream.info_with_subjects(filter).await?.map_ok(|(subject, _)| subject).try_collect().await?;
    // A wildcard in a stored subject would purge its neighbours.
    Ok(found
        .into_iter()
        .filter(|subject| !subject.split('.').any(|token| matches!(token, "*" | ">")))
        .collect())
}
