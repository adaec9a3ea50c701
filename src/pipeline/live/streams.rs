//! A worker's open streams: how many there are, how late their finals come, and which must go if that is too late.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use tokio_util::sync::CancellationToken;
use whisperq_protocol::Error;

use crate::telemetry::METRICS;

/// A final that comes later than this shows that the worker has too many streams.
const TOO_LATE: Duration = Duration::from_secs(5);
/// After streams have been sent away, the backlog has this long to shrink.
const RELIEF: Duration = Duration::from_secs(3);
/// And their places stay closed for this long.
const CLOSED: Duration = Duration::from_secs(20);
const RECENT: Duration = Duration::from_secs(60);
const MOST_LAGS: usize = 1000;
/// A stream's load fades to 1/e in this time.
const LOAD_FADES: Duration = Duration::from_secs(10);
/// The pace is the median of at most so many finals, and of at least so many.
const MOST_PACES: usize = 64;
const LEAST_PACES: usize = 8;

#[derive(Clone, Default)]
pub struct Streams(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    /// From the oldest on.
    open: BTreeMap<u64, Open>,
    next: u64,
    /// When streams were last sent away, and the channels that stayed.
    shed: Option<(Instant, usize)>,
    lags: VecDeque<(Instant, f64)>,
    /// The engine's seconds for a unit of cost, in the latest finals since there were last no streams.
    paces: VecDeque<f64>,
}

struct Open {
    channels: usize,
    shed: CancellationToken,
    /// The cost of its recent finals, and the time at which that was reckoned.
    load: (f64, Instant),
}

impl Open {
    fn load(&self) -> f64 {
        self.load.0 * (-self.load.1.elapsed().div_duration_f64(LOAD_FADES)).exp()
    }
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
    pub fn admit(&self, channels: usize, limit: usize) -> Result<Place, Error> {
        let mut state = self.lock();
        let ceiling =
            state.shed.filter(|(at, _)| at.elapsed() < CLOSED).map_or(limit, |(_, stayed)| stayed.min(limit));
        if limit == 0 || (!state.open.is_empty() && state.channels() + channels > ceiling) {
            let wanted = state.channels() + channels;
            let cause = if ceiling < limit {
                format!("the worker has fallen behind with its streams, and takes {ceiling} channels for now")
            } else {
                format!("live.max_streams is {limit}")
            };
            let message = format!(
                "there would be {wanted} live channels and {cause}; retry after retry_after_ms, or add workers"
            );
            return Err(Error::busy(message, super::RETRY_AFTER));
        }
        let (key, shed) = (state.next, CancellationToken::new());
        state.next += 1;
        state.open.insert(key, Open { channels, shed: shed.clone(), load: (0.0, Instant::now()) });
        METRICS.live_streams.add(channels as i64, &[]);
        Ok(Place { streams: self.clone(), key, channels, shed })
    }

    pub fn channels(&self) -> usize {
        self.lock().channels()
    }

    /// The engine's seconds for a unit of a final's cost, once there have been a few.
    pub fn pace(&self) -> Option<f64> {
        let mut paces = Vec::from(self.lock().paces.clone());
        paces.sort_by(f64::total_cmp);
        (paces.len() >= LEAST_PACES).then(|| paces[paces.len() / 2])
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
        self.open.values().map(|open| open.channels).sum()
    }
}

impl Place {
    pub fn record_lag(&self, lag: Duration) {
        METRICS.live_lag.record(lag.as_secs_f64(), &[]);
        let mut state = self.streams.lock();
        if state.lags.len() == MOST_LAGS {
            state.lags.pop_front();
        }
        state.lags.push_back((Instant::now(), lag.as_secs_f64()));
    }

    pub fn record_load(&self, cost: usize) {
        if let Some(open) = self.streams.lock().open.get_mut(&self.key) {
            open.load = (open.load() + cost as f64, Instant::now());
        }
    }

    pub fn record_pace(&self, took: Duration, cost: usize) {
        let paces = &mut self.streams.lock().paces;
        if paces.len() == MOST_PACES {
            paces.pop_front();
        }
        paces.push_back(took.as_secs_f64() / cost.max(1) as f64);
    }

    /// A final's time in the engine and its queue. If that is too long, up to an eighth of the streams goes: the newest
    /// of those that cause at least half as much work as the heaviest. One always stays.
    pub fn record_wait(&self, wait: Duration) {
        let mut state = self.streams.lock();
        if wait < TOO_LATE || state.shed.is_some_and(|(at, _)| at.elapsed() < RELIEF) {
            return;
        }
        let heaviest = state.open.values().map(Open::load).fold(0.0, f64::max);
        let heavy = state.open.iter().rev().filter(|(_, open)| 2.0 * open.load() >= heaviest);
        let most = (state.open.len() / 8).max(1).min(state.open.len().saturating_sub(1));
        for key in heavy.map(|(key, _)| *key).take(most).collect::<Vec<_>>() {
            state.open.remove(&key).into_iter().for_each(|open| open.shed.cancel());
        }
        state.shed = Some((Instant::now(), state.channels()));
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        let mut state = self.streams.lock();
        state.open.remove(&self.key);
        if state.open.is_empty() {
            state.paces.clear();
        }
        METRICS.live_streams.add(-(self.channels as i64), &[]);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn channels_are_counted_and_a_late_final_sends_the_newest_stream_away_and_closes_its_place() {
        let streams = Streams::default();
        assert!(streams.admit(1, 0).is_err() && streams.admit(2, 1).is_ok());
        let places = [2, 1, 1].map(|channels| streams.admit(channels, 4).unwrap());
        assert!(streams.admit(1, 4).is_err());
        let shed = || places.each_ref().map(|place| place.shed.is_cancelled());
        places[0].record_wait(TOO_LATE / 2);
        assert_eq!(shed(), [false; 3]);
        places.iter().for_each(|place| place.record_wait(TOO_LATE));
        assert_eq!((shed(), streams.channels()), ([false, false, true], 3));
        assert!(streams.admit(1, 4).is_err());
    }

    #[test]
    fn the_stream_that_causes_the_work_goes_and_not_a_newer_calm_one() {
        let streams = Streams::default();
        let places = [(); 3].map(|()| streams.admit(1, 4).unwrap());
        places.iter().zip([100, 900, 120]).for_each(|(place, cost)| place.record_load(cost));
        places[2].record_wait(TOO_LATE);
        assert_eq!(places.each_ref().map(|place| place.shed.is_cancelled()), [false, true, false]);
    }
}
