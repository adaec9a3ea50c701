//! Deletes old audio. The server cannot age it out, because audio that a queued job names must stay.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use async_nats::datetime::{DateTime, now};
use futures_util::TryStreamExt;
use futures_util::future::try_join_all;
use serde::{Deserialize, Serialize};
use whisperq_client::nats::jetstream::{Size, microseconds};
use whisperq_client::objects::Entry;
use whisperq_protocol::names;

use super::Jobs;
use super::ledger::SWEEP_KEY;
use super::needed::NeededAudio;

/// An upload that has had no chunk for this long is taken to be abandoned.
const ABANDONED_AFTER: Duration = Duration::from_secs(3600);
/// How many objects are deleted together, after each look at the jobs that were queued meanwhile.
const DELETIONS_AT_ONCE: usize = 32;
/// The key in the attempts bucket that holds the `Bookmark`.
const BOOKMARK_KEY: &str = "sweep=chunks";

/// How far the chunks have been searched for orphans. The search reads every chunk, so it is not repeated.
#[derive(Serialize, Deserialize)]
struct Bookmark {
    sequence: u64,
    /// The search starts over after `jobs.audio_ttl_s`, since a client may leave an object's chunks when it replaces it.
    began_ms: u64,
}

struct Listed {
    subject: String,
    entry: Entry,
    time: DateTime,
}

impl Jobs {
    pub(super) async fn sweep_audio(self: Arc<Self>) {
        let interval = (self.settings.audio_ttl / 2).min(Duration::from_secs(3600));
        while !self.executor.shutdown.stop.is_cancelled() {
            if let Err(error) = self.sweep(interval).await {
                tracing::warn!(cause = format!("{error:#}"), "cannot delete old audio");
            }
            tokio::time::sleep(interval).await;
        }
    }

    async fn sweep(&self, interval: Duration) -> Result<()> {
        // One worker of the pool sweeps in each interval.
        let time_ms = now_ms();
        let (last_ms, revision) = self.ledger.attempts.get::<u64>(SWEEP_KEY).await?;
        let is_recent =
            last_ms.is_some_and(|last_ms| time_ms.abs_diff(last_ms) < interval.as_millis() as u64);
        if is_recent || self.ledger.attempts.put(SWEEP_KEY, &time_ms, revision).await.is_err() {
            return Ok(());
        }

        let jetstream = &self.ledger.jetstream;
        let audio = &self.ledger.objects.pool.audio;
        let began = now();
        let stream = audio.stream();
        let filter = audio.entries();
        let mut objects = Vec::new();
        let mut read_until = 0;
        let mut state = jetstream.state(&stream).await?;
        // An entry that is written again moves to the end, where the second pass finds it.
        for _ in 0..2 {
            let sequences = state.first_sequence.max(read_until + 1)..=state.last_sequence;
            let mut entries = jetstream.walk(&stream, &filter, sequences, Size::Small);
            while let Some(message) = entries.try_next().await? {
                let subject = message.subject.to_string();
                objects.push(Listed { subject, entry: Entry::read(&message), time: message.time });
            }
            read_until = state.last_sequence;
            state = jetstream.state(&stream).await?;
        }
        self.delete_expired(&objects).await?;

        // Chunks are read only if the entries do not account for them all.
        let accounted: usize =
            objects.iter().map(|listed| listed.entry.chunks.saturating_add(1).min(1 << 32)).sum();
        if state.last_sequence == read_until && state.messages == accounted as u64 {
            return Ok(());
        }
        let in_use = objects.iter().filter(|listed| !listed.entry.is_deleted);
        let in_use = in_use.map(|listed| audio.chunks(&listed.entry.nuid)).collect();
        // Most recent audio will have been deleted before it needs to be read.
        let recent = objects.iter().filter(|listed| !self.is_abandoned(listed.time, began));
        let last = recent.map(|listed| listed.entry.sequence - 1).min().unwrap_or(read_until);
        self.delete_abandoned(&in_use, last, began).await
    }

    fn is_abandoned(&self, last_write: DateTime, began: DateTime) -> bool {
        began - last_write > self.settings.audio_ttl.min(ABANDONED_AFTER)
    }

    async fn delete_expired(&self, objects: &[Listed]) -> Result<()> {
        let audio = &self.ledger.objects.pool.audio;
        let store = self.ledger.jetstream.stream(&audio.stream()).await?;
        let is_old = |listed: &Listed| now() - listed.time > self.settings.audio_ttl;
        // An object that is renamed keeps its chunks.
        let young: HashSet<&str> =
            objects.iter().filter(|listed| !is_old(listed)).map(|listed| &*listed.entry.nuid).collect();
        // A wildcard in a stored subject would purge its neighbours.
        let mut expired: Vec<&Listed> = objects.iter().collect();
        expired.retain(|listed| is_old(listed) && names::is_literal(&listed.subject));
        expired.sort_by_key(|listed| listed.entry.sequence);
        let mut needed = NeededAudio::default();
        for group in expired.chunks(DELETIONS_AT_ONCE) {
            needed.refresh(&self.ledger.jetstream, &self.ledger.prefix).await?;
            let mut deletions = Vec::new();
            for Listed { subject, entry, .. } in group {
                if needed.has(&entry.name) {
                    continue;
                }
                let has_chunks =
                    !entry.is_deleted && names::is_token(&entry.nuid) && !young.contains(&*entry.nuid);
                let store = &store;
                deletions.push(async move {
                    if has_chunks {
                        store.purge().filter(audio.chunks(&entry.nuid)).await?;
                    }
                    // Only up to the entry that was seen, in case the object has just been replaced.
                    store.purge().filter(subject).sequence(entry.sequence + 1).await
                });
            }
            try_join_all(deletions).await?;
        }
        Ok(())
    }

    /// Deletes the chunks up to the sequence `last` whose subjects are not `in_use`.
    async fn delete_abandoned(&self, in_use: &HashSet<String>, last: u64, began: DateTime) -> Result<()> {
        let jetstream = &self.ledger.jetstream;
        let stream = self.ledger.objects.pool.audio.stream();
        let filter = self.ledger.objects.pool.audio.chunks(">");
        let (bookmark, revision) = self.ledger.attempts.get::<Bookmark>(BOOKMARK_KEY).await?;
        let is_valid = |bookmark: &Bookmark| {
            bookmark.sequence <= last
                && u128::from(now_ms().abs_diff(bookmark.began_ms)) < self.settings.audio_ttl.as_millis()
        };
        let bookmark = bookmark.filter(is_valid).unwrap_or(Bookmark { sequence: 0, began_ms: now_ms() });
        let mut orphans = HashMap::<String, u64>::new();
        let mut chunks = jetstream.walk(&stream, &filter, bookmark.sequence + 1..=last, Size::Any);
        while let Some(chunk) = chunks.try_next().await? {
            if !in_use.contains(chunk.subject.as_str()) && names::is_literal(&chunk.subject) {
                let first = orphans.entry(chunk.subject.to_string()).or_insert(chunk.sequence);
                *first = chunk.sequence.min(*first);
            }
        }
        let mut sequence = last;
        for (subject, first) in orphans {
            match jetstream.last(&stream, &subject, Size::Any).await? {
                Some(chunk) if self.is_abandoned(chunk.time, began) => {
                    jetstream.stream(&stream).await?.purge().filter(subject).await?;
                }
                Some(_) => sequence = sequence.min(first - 1),
                None => {}
            }
        }
        self.ledger.attempts.put(BOOKMARK_KEY, &Bookmark { sequence, ..bookmark }, revision).await.map(drop)
    }
}

fn now_ms() -> u64 {
    microseconds(now()) / 1000
}
