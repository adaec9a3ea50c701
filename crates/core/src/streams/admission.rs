//! Which streams a worker takes, and which it evicts when their finals come too late.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use whisperq_model::Window;
use whisperq_protocol::live::MAX_AHEAD_S;
use whisperq_protocol::{Error, samples};

pub const RETRY_AFTER: Duration = Duration::from_secs(1);
/// The capacity is for callers who talk without a rest, in utterances of this length.
const USUAL_UTTERANCE_S: f64 = 5.0;
/// Finals may take this share of the engine's time. The rest absorbs utterances that end together.
const UTILISATION: f64 = 0.6;
/// A caller who is less than this many seconds ahead of the clock is speaking live.
const LIVE_AHEAD_S: f64 = 5.0;
/// A window takes the engine about as long as this many seconds of audio, however little it has. The pace of shorter
/// windows therefore says nothing of ordinary utterances.
const OVERHEAD_S: f64 = 2.0;
/// A final that waits longer than this for the engine shows that the worker has too many streams.
pub(super) const TOO_LATE: Duration = Duration::from_secs(5);
/// After an eviction, the backlog has this long to shrink before the next.
pub(super) const COOLDOWN: Duration = Duration::from_secs(3);
/// The places of evicted streams stay closed for this long.
pub(super) const CLOSED: Duration = Duration::from_secs(20);
/// A stream's load fades to 1/e in this time.
const LOAD_FADES: Duration = Duration::from_secs(10);
/// The reported lag is that of the finals within this time, and of at most so many.
const LAG_PERIOD: Duration = Duration::from_secs(60);
const MAX_LAGS: usize = 1000;
/// The pace is the median of at least and at most so many finals.
const MIN_PACES: usize = 8;
const MAX_PACES: usize = 64;

/// A newer stream has a higher id.
pub type StreamId = u64;

#[derive(Default)]
pub struct Streams {
    open: BTreeMap<StreamId, Stream>,
    next_id: StreamId,
    last_eviction: Option<Eviction>,
    /// When each final was sent, and its lag in seconds.
    lags: VecDeque<(Instant, f64)>,
    /// The engine's seconds for a unit of cost, in the latest finals since there were last no streams.
    paces: VecDeque<f64>,
}

struct Stream {
    channels: usize,
    /// The cost of the stream's recent finals, as of `load_at`.
    load: f64,
    load_at: Instant,
}

#[derive(Clone, Copy)]
struct Eviction {
    at: Instant,
    channels_left: usize,
}

/// What is measured of a final's window when it comes back from the engine.
pub struct PendingFinal {
    /// `None` if the stream is sent faster than it is spoken, and so waits for its own work.
    submitted: Option<Instant>,
    /// `None` if the window is no ordinary utterance.
    cost: Option<usize>,
}

impl Stream {
    fn load(&self, now: Instant) -> f64 {
        self.load * (-(now - self.load_at).div_duration_f64(LOAD_FADES)).exp()
    }
}

impl Streams {
    pub fn channels(&self) -> usize {
        self.open.values().map(|stream| stream.channels).sum()
    }

    /// The channels that the engine can keep up with. `cost` is that of a window with so many samples.
    ///
    /// The pace of full batches of files, or of the last streams to leave, says little about a new crowd. So until
    /// there have been a few finals, `trial_pace` stands in.
    pub fn capacity(&self, trial_pace: f64, cost: impl Fn(usize) -> usize) -> usize {
        let mut paces = Vec::from(self.paces.clone());
        paces.sort_by(f64::total_cmp);
        let pace = if paces.len() >= MIN_PACES { paces[paces.len() / 2] } else { trial_pace };
        let utterance_s = pace * cost(samples(USUAL_UTTERANCE_S)) as f64;
        (UTILISATION * USUAL_UTTERANCE_S / utterance_s).clamp(1.0, 100_000.0) as usize
    }

    /// A worker without streams takes one of any number of channels, unless `limit` is 0.
    pub fn admit(&mut self, now: Instant, channels: usize, limit: usize) -> Result<StreamId, Error> {
        let recent = self.last_eviction.filter(|eviction| now - eviction.at < CLOSED);
        let ceiling = recent.map_or(limit, |eviction| eviction.channels_left.min(limit));
        let wanted = self.channels() + channels;
        if limit == 0 || (!self.open.is_empty() && wanted > ceiling) {
            let cause = if ceiling < limit {
                format!("the worker has fallen behind with its streams, and takes {ceiling} channels for now")
            } else {
                format!("live.max_streams is {limit}")
            };
            let message = format!(
                "there would be {wanted} live channels and {cause}; retry after retry_after_ms, or add workers"
            );
            return Err(Error::busy(message, RETRY_AFTER));
        }
        self.next_id += 1;
        self.open.insert(self.next_id, Stream { channels, load: 0.0, load_at: now });
        Ok(self.next_id)
    }

    pub fn close(&mut self, id: StreamId) {
        self.open.remove(&id);
        if self.open.is_empty() {
            self.paces.clear();
        }
    }

    /// A final's window goes to the engine. `cost` is that of such a window with so many samples.
    pub fn submit(
        &mut self,
        now: Instant,
        id: StreamId,
        window: &Window,
        ahead_s: f64,
        cost: impl Fn(usize) -> usize,
    ) -> PendingFinal {
        let length = window.samples.len();
        // A stream that is further ahead runs in the background, and holds up no final.
        if let Some(stream) = self.open.get_mut(&id).filter(|_| ahead_s <= MAX_AHEAD_S) {
            stream.load = stream.load(now) + cost(length.max(samples(OVERHEAD_S))) as f64;
            stream.load_at = now;
        }
        let is_live = ahead_s < LIVE_AHEAD_S;
        let is_ordinary = is_live && window.seconds() >= OVERHEAD_S && !window.detect_only;
        PendingFinal { submitted: is_live.then_some(now), cost: is_ordinary.then(|| cost(length)) }
    }

    /// A final's window is back, and `took` is its part of the engine's time. Returns the streams that must move to
    /// another worker.
    pub fn finish(&mut self, now: Instant, pending: PendingFinal, took: Duration) -> Vec<StreamId> {
        if let Some(cost) = pending.cost {
            push_bounded(&mut self.paces, took.as_secs_f64() / cost.max(1) as f64, MAX_PACES);
        }
        let is_late = pending.submitted.is_some_and(|at| now - at >= TOO_LATE);
        let is_cooling = self.last_eviction.is_some_and(|eviction| now - eviction.at < COOLDOWN);
        if is_late && !is_cooling { self.evict(now) } else { Vec::new() }
    }

    /// Evicts up to an eighth of the streams: the newest of those that cause at least half as much work as the
    /// heaviest. One stream always stays.
    fn evict(&mut self, now: Instant) -> Vec<StreamId> {
        let heaviest = self.open.values().map(|stream| stream.load(now)).fold(0.0, f64::max);
        let heavy = self.open.iter().rev().filter(|(_, stream)| 2.0 * stream.load(now) >= heaviest);
        let count = (self.open.len() / 8).max(1).min(self.open.len().saturating_sub(1));
        let evicted: Vec<StreamId> = heavy.map(|(id, _)| *id).take(count).collect();
        self.open.retain(|id, _| !evicted.contains(id));
        self.last_eviction = Some(Eviction { at: now, channels_left: self.channels() });
        evicted
    }

    pub fn record_lag(&mut self, now: Instant, lag: Duration) {
        push_bounded(&mut self.lags, (now, lag.as_secs_f64()), MAX_LAGS);
    }

    /// The lag that 95% of the last minute's finals stayed under.
    pub fn lag_s(&self, now: Instant) -> Option<f64> {
        let recent = self.lags.iter().filter(|(at, _)| now - *at < LAG_PERIOD);
        let mut lags: Vec<f64> = recent.map(|(_, lag)| *lag).collect();
        lags.sort_by(f64::total_cmp);
        lags.get(lags.len() * 95 / 100).copied()
    }
}

fn push_bounded<T>(values: &mut VecDeque<T>, value: T, limit: usize) {
    if values.len() == limit {
        values.pop_front();
    }
    values.push_back(value);
}
