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
    own: Count,
    stored: DayRecord,
    read_at: Option<Instant>,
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

    /// It is stored within a second.
    pub fn add(&self, key: &str, count: Count) {
        self.today(key).state.lock().own += count;
    }

    /// Returns when it is stored, so that no crash after the answer loses it.
    pub async fn add_and_store(&self, key: &str, count: Count) {
        let day = self.today(key);
        day.state.lock().own += count;
        let _ = tokio::time::timeout(MAX_WAIT, self.sync(&day, Duration::MAX)).await;
    }

    pub async fn flush(&self) {
        let days = Vec::from_iter(self.days.lock().values().cloned());
        for day in days {
            // The totals stay, for the next time.
            let _ = self.sync(&day, Duration::MAX).await;
        }
    }

    /// Over all gateways, and with the jobs that are queued.
    pub async fn audio_seconds_today(&self, key: &str) -> f64 {
        let day = self.today(key);
        if day.state.lock().read_at.is_none_or(|at| at.elapsed() > INTERVAL)
            && !matches!(tokio::time::timeout(MAX_WAIT, self.sync(&day, INTERVAL)).await, Ok(Ok(())))
        {
            day.state.lock().read_at = Some(Instant::now());
        }
        let state = day.state.lock();
        let total = self.with_own(state.stored.clone(), state.own).total();
        total.audio_seconds + total.queued_seconds.max(0.0)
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

    /// Stores what is new, and otherwise reads the record if it was read longer ago than `max_age`.
    async fn sync(&self, day: &Day, max_age: Duration) -> Result<()> {
        let Some(store) = &self.store else { return Ok(()) };
        let part = |record: &DayRecord| record.parts.get(&self.part).copied().unwrap_or_default();
        let wanted = day.state.lock().own;
        let is_current = || {
            let State { stored, read_at, .. } = &*day.state.lock();
            part(stored).requests >= wanted.requests
                && part(stored).audio_seconds >= wanted.audio_seconds
                && part(stored).queued_seconds >= wanted.queued_seconds
                && read_at.map_or(max_age == Duration::MAX, |at| at.elapsed() <= max_age)
        };
        if is_current() {
            return Ok(());
        }
        store.client.check_connection()?;
        let _turn = day.writing.lock().await;
        if is_current() || !store.has_buckets().await {
            return Ok(());
        }
        let change = |record: DayRecord| {
            let own = day.state.lock().own;
            std::future::ready(Ok((part(&record) != own).then(|| self.with_own(record, own))))
        };
        let stored = store.usage.update(&day.key, &day.date, change).await?;
        let mut state = day.state.lock();
        state.stored = stored;
        state.read_at = Some(Instant::now());
        Ok(())
    }
}
