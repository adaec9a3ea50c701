//! Whose each job is, and what its caller asked of the gateway. The job itself is an ordinary one.
//!
//! A `Record` is written once, just before its job is queued, so the bucket's order is that of the jobs. A job is there only
//! while both its record and the queued job or its result are. An `End` is written once the job's usage is counted.

use std::pin::pin;

use anyhow::{Context, Result};
use futures_util::{Stream, TryStreamExt, stream};
use time::OffsetDateTime;
use tokio::sync::Mutex;
use whisperq_client::nats::jetstream::Size;
use whisperq_client::{Client, JobState};
use whisperq_protocol::{Answer, names};

use super::record::{End, Job, Record, at_revision, record_key, records_of};
use super::{Count, DayRecord, UsageStore, date};
use crate::nats::Bucket;
use crate::nats::admin::{Admin, Summary};
use crate::settings::Settings;

/// The part of a day's usage that jobs add to.
const JOBS_PART: &str = "jobs";
/// A list reads this many revisions at first, and four times as many each time that it needs more.
const FIRST_WALK: u64 = 64;

pub struct JobStore {
    pub admin: Admin,
    bucket: Bucket,
    /// This gateway's jobs would only undo one another's writes to a day's record.
    counting: Mutex<()>,
}

impl JobStore {
    pub fn new(client: &Client, settings: &Settings) -> Self {
        Self {
            admin: Admin::new(client, settings).for_private_audio(),
            bucket: Bucket::new(
                client.parts().1,
                names::gateway_bucket(&settings.pool.nats.prefix),
                Size::Small,
            ),
            counting: Mutex::default(),
        }
    }

    pub async fn record(&self, id: &str) -> Result<Option<Record>> {
        let Some(key) = record_key(id) else { return Ok(None) };
        let (record, revision) = self.bucket.get(&key).await?;
        Ok(at_revision(record, revision))
    }

    /// False if the id has a record already.
    pub async fn create(&self, record: &mut Record) -> Result<bool> {
        record.created_at_ms =
            (OffsetDateTime::now_utc() - OffsetDateTime::UNIX_EPOCH).whole_milliseconds() as i64;
        let revision = self.bucket.try_put(&record_key(&record.id).context("not an id")?, record, 0).await?;
        record.revision = revision.unwrap_or(0);
        Ok(revision.is_some())
    }

    /// The record goes first, since a record without its `End` would be counted again.
    pub async fn forget(&self, record: &Record) -> Result<()> {
        self.bucket.purge(&record_key(&record.id).context("not an id")?, record.revision).await?;
        match self.bucket.get::<End>(&record.end_key()).await? {
            (Some(_), revision) => self.bucket.purge(&record.end_key(), revision).await,
            (None, _) => Ok(()),
        }
    }

    async fn end(&self, record: &Record) -> Result<Option<End>> {
        Ok(self.bucket.get(&record.end_key()).await?.0)
    }

    pub async fn is_counted(&self, record: &Record) -> Result<bool> {
        Ok(self.end(record).await?.is_some())
    }

    /// `None` if the job was never queued, or its result is gone.
    pub async fn job(&self, record: &Record) -> Result<Option<Job>> {
        if let Some(end) = self.end(record).await? {
            return Ok(self.admin.has_result(&record.id).await?.then(|| record.ended(end)));
        }
        Ok(self.admin.look_up(&record.id).await?.map(
            |(Summary { state, done_s, duration, error, .. }, _)| match state {
                JobState::Done | JobState::Failed => record.ended(End::new(duration, error)),
                _ => record.unfinished(state, done_s, duration),
            },
        ))
    }

    /// The outer `None` is as for `job`, and the inner one is for a job that has not ended.
    pub async fn answer(&self, record: &Record) -> Result<Option<Option<Answer>>> {
        let Some((_, answer)) = self.admin.look_up(&record.id).await? else { return Ok(None) };
        Ok(Some(answer.map(serde_json::from_value).transpose()?))
    }

    /// Counts a job's usage if it has ended, once however often this is called. It counts on the day that it came.
    pub async fn count(&self, record: &Record, job: &Job, usage: &UsageStore) -> Result<()> {
        if !job.has_ended() || self.is_counted(record).await? {
            return Ok(());
        }
        let _turn = self.counting.lock().await;
        let date = date(record.created_at());
        let exists =
            async || anyhow::Ok(self.record(&record.id).await?.is_some_and(|own| own.nonce == record.nonce));
        // The day is read before the job, so the write fails if another gateway has counted the job in between.
        let add = |mut day: DayRecord| async {
            if day.counted_jobs.contains(&record.nonce) || self.is_counted(record).await? || !exists().await?
            {
                return Ok(None);
            }
            *day.parts.entry(JOBS_PART.into()).or_default() +=
                Count { requests: 1, audio_seconds: job.done_s, queued_seconds: -record.expected_s };
            day.counted_jobs.push(record.nonce.clone());
            Ok(Some(day))
        };
        usage.update(&record.key, &date, add).await?;
        let end = End::new(job.duration, job.error.clone());
        // If this fails, as in a full bucket, the job's name stays in the day's record.
        if self.bucket.put(&record.end_key(), &end, 0).await.is_err() {
            return Ok(());
        }
        let tidy = |mut day: DayRecord| {
            let removed = day.counted_jobs.extract_if(.., |nonce| *nonce == record.nonce).count();
            std::future::ready(Ok((removed > 0).then_some(day)))
        };
        usage.update(&record.key, &date, tidy).await?;
        if exists().await? { Ok(()) } else { self.forget(record).await }
    }

    /// Cancels the job if need be. A deletion that is cut short can be run again. False if only the record was left.
    pub async fn delete(&self, record: &Record, usage: &UsageStore) -> Result<bool> {
        let mut job = self.job(record).await?;
        if job.as_ref().is_some_and(|job| !job.has_ended()) {
            // This fails if the job has just ended, which the second look shows.
            let cancelled = self.admin.cancel(&record.id).await;
            job = self.job(record).await?;
            if job.as_ref().is_some_and(|job| !job.has_ended()) {
                return cancelled.and(Err(anyhow::anyhow!("the job has not stopped yet")));
            }
        }
        if let Some(job) = &job {
            self.count(record, job, usage).await?;
            if let Err(error) = self.admin.delete(&record.id).await
                && self.admin.has_result(&record.id).await?
            {
                return Err(error);
            }
        }
        self.forget(record).await.map(|()| job.is_some())
    }

    /// The key's records from before a revision, the newest first.
    pub fn newest_first<'a>(&'a self, key: &'a str, before: u64) -> impl Stream<Item = Result<Record>> + 'a {
        let walk = move |(before, length): (u64, u64)| async move {
            let revisions = self.bucket.revisions().await?;
            let end = before.min(revisions.end() + 1);
            if end <= (*revisions.start()).max(1) {
                return anyhow::Ok(None);
            }
            let start = end.saturating_sub(length).max(*revisions.start());
            let mut records = Vec::new();
            let visit = |_: &str, revision, record| {
                records.extend(at_revision(record, revision).filter(|it| it.key == key))
            };
            self.bucket.walk(&records_of(key), start..=end - 1, visit).await?;
            records.sort_by_key(|record| std::cmp::Reverse(record.revision));
            Ok(Some((
                stream::iter(records.into_iter().map(Ok)),
                (start, length.saturating_mul(4).min(1 << 16)),
            )))
        };
        stream::try_unfold((before, FIRST_WALK), walk).try_flatten()
    }

    /// The same key's next job.
    pub async fn after(&self, record: &Record) -> Result<Option<Record>> {
        let next = self.bucket.next(&records_of(&record.key), record.revision + 1).await?;
        Ok(next.and_then(|(_, revision, record)| at_revision(record, revision)))
    }

    /// Whether the key's latest job is queued or running.
    pub async fn is_waiting(&self, key: &str) -> Result<bool> {
        let Some(latest) = self.bucket.get::<Record>(&records_of(key)).await?.0 else { return Ok(false) };
        Ok(self.job(&latest).await?.is_some_and(|job| !job.has_ended()))
    }

    /// Takes the key's queued seconds out of a day's record if none of its jobs is left to do so. That happens only if one was
    /// lost or deleted before any gateway had counted it.
    pub async fn release_lost(&self, key: &str, day: &str, usage: &UsageStore) -> Result<()> {
        // A job's seconds are added after it is queued, so the jobs are read after the day's record.
        let release = |mut stored: DayRecord| async move {
            let queued_seconds = stored.total().queued_seconds;
            if queued_seconds <= 0.0 || self.has_uncounted(key, day).await? {
                return Ok(None);
            }
            stored.parts.entry(JOBS_PART.into()).or_default().queued_seconds -= queued_seconds;
            Ok(Some(stored))
        };
        usage.update(key, day, release).await.map(drop)
    }

    async fn has_uncounted(&self, key: &str, day: &str) -> Result<bool> {
        let mut records = pin!(self.newest_first(key, u64::MAX));
        while let Some(record) = records.try_next().await?.filter(|record| *date(record.created_at()) >= *day)
        {
            if record.expected_s > 0.0
                && !self.is_counted(&record).await?
                && self.job(&record).await?.is_some()
            {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Forgets the jobs that are older than `age` and whose results are gone.
    pub async fn sweep(&self, age: std::time::Duration) -> Result<()> {
        let mut from = 1;
        while let Some((_, revision, record)) = self.bucket.next("job.>", from).await? {
            from = revision + 1;
            let Some(record) = at_revision(record, revision) else { continue };
            if OffsetDateTime::now_utc() - record.created_at() < age {
                break;
            }
            if self.job(&record).await?.is_none() {
                self.forget(&record).await?;
            }
        }
        Ok(())
    }
}
