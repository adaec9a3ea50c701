//! Each key's usage: one record for a day, to which every gateway adds.
//!
//! A write can be repeated without counting twice. A gateway writes the total of its own requests and streams as its own
//! part, and a job leaves its name in the record until the job itself is marked as counted.

use std::collections::BTreeMap;

use anyhow::Result;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use time::OffsetDateTime;
use whisperq_client::nats::jetstream::{JetStream, Size};
use whisperq_protocol::{names, rounded};

use super::VERSION;
use crate::nats::Bucket;

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "UsageCount")]
pub struct Count {
    /// Requests that got a transcript, jobs that have ended, and streams.
    pub requests: u64,
    pub audio_seconds: f64,
    /// The expected length of jobs that were queued, less that of those that have ended. Only a daily limit counts it.
    #[serde(default, skip_serializing_if = "is_zero")]
    #[schemars(skip)]
    pub queued_seconds: f64,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct DayRecord {
    v: u32,
    /// By the gateway process that counted them, or `jobs`.
    pub parts: BTreeMap<String, Count>,
    pub counted_jobs: Vec<String>,
}

#[derive(Serialize, JsonSchema)]
pub struct Usage {
    /// The key's name.
    pub key: String,
    /// The oldest first.
    pub days: Vec<Day>,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "UsageDay")]
pub struct Day {
    /// By UTC, as in 2026-01-31.
    pub date: String,
    #[serde(flatten)]
    pub count: Count,
}

pub struct UsageStore(Bucket);

pub fn date(time: OffsetDateTime) -> String {
    time.date().to_string()
}

fn is_zero(seconds: &f64) -> bool {
    *seconds == 0.0
}

impl Count {
    pub fn new(requests: u64, audio_seconds: f64) -> Self {
        Self { requests, audio_seconds, queued_seconds: 0.0 }
    }

    /// Whether this is at least `other` in every figure.
    pub fn covers(self, other: Self) -> bool {
        self.requests >= other.requests
            && self.audio_seconds >= other.audio_seconds
            && self.queued_seconds >= other.queued_seconds
    }
}

impl std::ops::AddAssign for Count {
    fn add_assign(&mut self, other: Self) {
        self.requests += other.requests;
        self.audio_seconds += other.audio_seconds;
        self.queued_seconds += other.queued_seconds;
    }
}

impl DayRecord {
    pub fn total(&self) -> Count {
        let mut total = Count::default();
        self.parts.values().for_each(|part| total += *part);
        total
    }
}

impl Usage {
    pub fn new(key: &str, days: BTreeMap<String, DayRecord>) -> Self {
        let day = |(date, record): (String, DayRecord)| {
            let total = record.total();
            // Half a millisecond makes up for the errors of summing.
            Day { date, count: Count::new(total.requests, rounded(total.audio_seconds + 0.0005)) }
        };
        Self {
            key: key.into(),
            days: days.into_iter().map(day).filter(|day| day.count != Count::default()).collect(),
        }
    }
}

impl UsageStore {
    pub fn new(jetstream: &JetStream, prefix: &str) -> Self {
        Self(Bucket::new(jetstream, names::usage_bucket(prefix), Size::Small))
    }

    /// Reads a day's record, and writes it if `change` gives another. That runs again if someone else wrote meanwhile.
    pub async fn update<F>(&self, key: &str, date: &str, change: impl Fn(DayRecord) -> F) -> Result<DayRecord>
    where
        F: Future<Output = Result<Option<DayRecord>>>,
    {
        let name = format!("{key}.{date}");
        loop {
            let (stored, revision) = self.0.get::<DayRecord>(&name).await?;
            let stored = stored.unwrap_or_default();
            let Some(changed) = change(stored.clone()).await? else { return Ok(stored) };
            let changed = DayRecord { v: VERSION, ..changed };
            if self.0.try_put(&name, &changed, revision).await?.is_some() {
                return Ok(changed);
            }
        }
    }

    /// By key and date. They are read one by one, so that none is missed while it is written again.
    pub async fn records(&self, key: Option<&str>) -> Result<BTreeMap<String, BTreeMap<String, DayRecord>>> {
        anyhow::ensure!(key.is_none_or(names::is_token), "that is not a key's name");
        let filter = format!("{}.*", key.unwrap_or("*"));
        let mut records = BTreeMap::<String, BTreeMap<_, _>>::new();
        let mut from = 1;
        while let Some((name, revision, record)) = self.0.next(&filter, from).await? {
            if let Some(((key, date), record)) = name.split_once('.').zip(record) {
                records.entry(key.into()).or_default().insert(date.to_owned(), record);
            }
            from = revision + 1;
        }
        Ok(records)
    }

    pub async fn report(&self, key: Option<&str>) -> Result<Vec<Usage>> {
        Ok(self.records(key).await?.into_iter().map(|(key, days)| Usage::new(&key, days)).collect())
    }
}
