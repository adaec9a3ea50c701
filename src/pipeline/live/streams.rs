//! A worker's open streams: how many there are, how late their finals come, and which must go if that is too late.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use tokio_util::sync::CancellationToken;

use crate::telemetry::METRICS;

/// A final that comes later than this shows that the worker has too many streams.
const TOO_LATE: Duration = Duration::from_secs(5);
/// After streams have been sent away, the backlog has this long to shrink.
const RELIEF: Duration = Duration::from_secs(3);
/// And their places stay closed for this long.
const CLOSED: Duration = Duration::from_secs(20);
const RECENT: Duration = Duration::from_secs(60);
const MOST_LAGS: usize = 1000;

#[derive(Clone, Default)]
pub struct Streams(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    /// From the oldest on, each with its channels.
    open: BTreeMap<u64, (usize, CancellationToken)>,
    next: u64,
    /// When streams were last sent away, and the channels that stayed.
    shed: Option<(Instant, usize)>,
    lags: VecDeque<(Instant, f64)>,
    /// Since there were last no streams.
    have_finals: bool,
}

/// One stream's, until it is dropped.
pub struct Place {
    streams: Streams,
    key: u64,
    channels: usize,
    /// The stream must move to another worker.
    pub shed: CancellationToken,
}

impl Streams {
    /// A worker without streams takes one of any number of channels, unless `limit` is 0.
    pub fn admit(&self, channels: usize, limit: usize) -> Option<Place> {
        let mut state = self.lock();
        let ceiling =
            state.shed.filter(|(at, _)| at.elapsed() < CLOSED).map_or(limit, |(_, stayed)| stayed.min(limit));
        if limit == 0 || (!state.open.is_empty() && state.channels() + channels > ceiling) {
            return None;
        }
        let (key, shed) = (state.next, CancellationToken::new());
        state.next += 1;
        state.open.insert(key, (channels, shed.clone()));
        METRICS.live_streams.add(channels as i64, &[]);
        Some(Place { streams: self.clone(), key, channels, shed })
    }

    pub fn channels(&self) -> usize {
        self.lock().channels()
    }

    pub fn have_finals(&self) -> bool {
        self.lock().have_finals
    }

    /// In seconds, what 95% of the last minute's finals stayed under.
    pub fn lag(&self) -> Option<f64> {
        let state = self.lock();
        let mut lags: Vec<f64> =
            state.lags.iter().filter(|(at, _)| at.elapsed() < RECENT).map(|lag| lag.1).collect();
        lags.sort_by(f64::total_cmp);
        lags.get(lags.len() * 95 / 100).copied()
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl State {
    fn channels(&self) -> usize {
        self.open.values().map(|(channels, _)| channels).sum()
    }
}

impl Place {
    pub fn record_lag(&self, lag: Duration) {
        METRICS.live_lag.record(lag.as_secs_f64(), &[]);
        let mut state = self.streams.lock();
        if state.lags.len() == MOST_LAGS {
            state.lags.pop_front();
        }
        state.have_finals = true;
        state.lags.push_back((Instant::now(), lag.as_secs_f64()));
    }

    /// A final's time in the engine and its queue. If that is too long, the newest eighth of the streams goes, but
    /// never the oldest.
    pub fn record_wait(&self, wait: Duration) {
        let mut state = self.streams.lock();
        if wait < TOO_LATE || state.shed.is_some_and(|(at, _)| at.elapsed() < RELIEF) {
            return;
        }
        for _ in 0..(state.open.len() / 8).max(1).min(state.open.len().saturating_sub(1)) {
            state.open.pop_last().into_iter().for_each(|(_, (_, shed))| shed.cancel());
        }
        state.shed = Some((Instant::now(), state.channels()));
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        let mut state = self.streams.lock();
        state.open.remove(&self.key);
        state.have_finals &= !state.open.is_empty();
        METRICS.live_streams.add(-(self.channels as i64), &[]);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn channels_are_counted_and_a_late_final_sends_the_newest_stream_away_and_closes_its_place() {
        let streams = Streams::default();
        assert!(streams.admit(1, 0).is_none() && streams.admit(2, 1).is_some());
        let places = [2, 1, 1].map(|channels| streams.admit(channels, 4).unwrap());
        assert!(streams.admit(1, 4).is_none());
        let shed = || places.each_ref().map(|place| place.shed.is_cancelled());
        places[0].record_wait(TOO_LATE / 2);
        assert_eq!(shed(), [false; 3]);
        places.iter().for_each(|place| place.record_wait(TOO_LATE));
        assert_eq!((shed(), streams.channels()), ([false, false, true], 3));
        assert!(streams.admit(1, 4).is_none());
    }
}
