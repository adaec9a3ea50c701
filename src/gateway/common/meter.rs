//! Counts the usage of requests and streams. This process's totals are in memory, and are stored wherever there is a store.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use parking_lot::Mutex;
use time::OffsetDateTime;
use whisperq_protocol::names;

use crate::gateway::store::{Count, DayRecord, Store, Usage, date};

/// What is not stored yet is tried this often, and a limit is checked against a record that is no older.
const INTERVAL: Duration = Duration::from_secs(1);
/// A caller waits no longer for the store.
const MAX_WAIT: Duration = Duration::from_millis(500);
/// Checking a key's queued seconds may read the records of all its jobs of the day.
const DOUBT_INTERVAL: Duration = Duration::from_secs(60);

pub struct Meter {
    store: Option<Arc<Store>>,
    /// This process's part of each record.
    part: String,
    /// By key and date.
    days: Mutex<BTreeMap<(String, String), Arc<Day>>>,
}

struct Day {
    key: String,
    date: String,
    state: Mutex<State>,
    /// Requests that end during one write share the next.
    writing: tokio::sync::Mutex<()>,
}

#[derive(Default)]
struct State {
    /// What this process has counted, and how much of that is stored.
    own: Count,
    stored: Count,
    /// What jobs and other gateways had added at `read_at`.
    others: Count,
    read_at: Option<Instant>,
    doubted_at: Option<Instant>,
}

impl Meter {
    pub fn start(store: Option<Arc<Store>>) -> Arc<Self> {
        let part = names::new_id()[..13].to_owned();
        let meter = Arc::new(Self { store, part, days: Mutex::default() });
        let own = meter.clone();
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(INTERVAL).await;
                own.flush().await;
            }
        });
        meter
    }

    /// It is stored within a second, or by `store`.
    pub fn add(&self, key: &str, count: Count) {
        self.today(key).state.lock().own += count;
    }

    /// Returns when what the key has used is stored, so that no crash after an answer loses it.
    pub async fn store(&self, key: &str) {
        let _ = tokio::time::timeout(MAX_WAIT, self.write(&self.today(key))).await;
    }

    pub async fn flush(&self) {
        let days = Vec::from_iter(self.days.lock().values().cloned());
        for day in days {
            // The totals stay, for the next time.
            let _ = self.write(&day).await;
        }
    }

    /// Over all gateways.
    pub async fn total_today(&self, key: &str) -> Count {
        let day = self.today(key);
        let is_fresh = |state: &State| state.read_at.is_some_and(|at| at.elapsed() <= INTERVAL);
        if !matches!(tokio::time::timeout(MAX_WAIT, self.sync(&day, is_fresh)).await, Ok(Ok(()))) {
            // A store that is away is not waited for at every check.
            day.state.lock().read_at = Some(Instant::now());
        }
        let state = day.state.lock();
        let mut total = state.others;
        total += state.own;
        total
    }

    /// Has the store check, in the background, that the key's queued seconds are of jobs that still exist.
    pub fn doubt_queued(&self, key: &str) {
        let day = self.today(key);
        let mut state = day.state.lock();
        let is_due = state.doubted_at.is_none_or(|at| at.elapsed() > DOUBT_INTERVAL);
        let Some(store) = self.store.clone().filter(|_| is_due) else { return };
        state.doubted_at = Some(Instant::now());
        drop(state);
        tokio::spawn(async move {
            if let Err(error) = store.jobs.release_lost(&day.key, &day.date, &store.usage).await {
                tracing::warn!(
                    key = day.key,
                    cause = format!("{error:#}"),
                    "cannot check a key's queued seconds"
                );
            }
        });
    }

    pub async fn usage(&self, key: &str) -> Result<Usage> {
        let mut records = BTreeMap::new();
        if let Some(store) = &self.store {
            store.client.check_connection()?;
            if store.has_buckets().await {
                records = store.usage.records(Some(key)).await?.remove(key).unwrap_or_default();
            }
        }
        for day in self.days.lock().values().filter(|day| day.key == key) {
            let stored = records.remove(&day.date).unwrap_or_default();
            records.insert(day.date.clone(), self.with_own(stored, day.state.lock().own));
        }
        Ok(Usage::new(key, records))
    }

    fn today(&self, key: &str) -> Arc<Day> {
        let mut days = self.days.lock();
        let new = |(key, date): &(String, String)| {
            Day { key: key.clone(), date: date.clone(), state: Mutex::default(), writing: Default::default() }
                .into()
        };
        days.entry((key.to_owned(), date(OffsetDateTime::now_utc()))).or_insert_with_key(new).clone()
    }

    fn with_own(&self, mut record: DayRecord, own: Count) -> DayRecord {
        record.parts.insert(self.part.clone(), own);
        record
    }

    /// Stores what has been counted so far.
    async fn write(&self, day: &Day) -> Result<()> {
        let wanted = day.state.lock().own;
        self.sync(day, |state| state.stored.covers(wanted)).await
    }

    /// Reads the day's record and adds what is new to it, unless that `is_done` by now.
    async fn sync(&self, day: &Day, is_done: impl Fn(&State) -> bool) -> Result<()> {
        let Some(store) = self.store.as_ref().filter(|_| !is_done(&day.state.lock())) else { return Ok(()) };
        store.client.check_connection()?;
        let _turn = day.writing.lock().await;
        if is_done(&day.state.lock()) || !store.has_buckets().await {
            return Ok(());
        }
        let change = |record: DayRecord| {
            let own = day.state.lock().own;
            let stored = record.parts.get(&self.part).copied().unwrap_or_default();
            std::future::ready(Ok((stored != own).then(|| self.with_own(record, own))))
        };
        let mut record = store.usage.update(&day.key, &day.date, change).await?;
        let mut state = day.state.lock();
        state.stored = record.parts.remove(&self.part).unwrap_or_default();
        state.others = record.total();
        state.read_at = Some(Instant::now());
        Ok(())
    }
}
