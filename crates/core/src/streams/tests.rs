use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use whisperq_model::Window;
use whisperq_protocol::{samples, seconds};

use super::admission::{CLOSED, COOLDOWN, TOO_LATE};
use super::*;

const SECOND: Duration = Duration::from_secs(1);
const NOBODY: [StreamId; 0] = [];

fn utterance(length_s: f64) -> Window {
    Window::plain(vec![0.0; samples(length_s)])
}

/// A unit of cost is a second of audio.
fn cost(samples: usize) -> usize {
    seconds(samples) as usize
}

/// Submits a final of a live caller at `now`, and has it come back after `wait`.
fn final_after(streams: &mut Streams, now: Instant, id: StreamId, wait: Duration) -> Vec<StreamId> {
    let pending = streams.submit(now, id, &utterance(2.0), 0.0, cost);
    streams.finish(now + wait, pending, SECOND)
}

#[test]
fn a_late_final_evicts_the_newest_stream_and_closes_its_place_for_a_while() {
    let now = Instant::now();
    let mut streams = Streams::default();
    assert!(streams.admit(now, 1, 0).is_err());
    let ids = [2, 1, 1].map(|channels| streams.admit(now, channels, 4).unwrap());
    assert!(streams.admit(now, 1, 4).unwrap_err().message.contains("live.max_streams is 4"));
    assert_eq!(final_after(&mut streams, now, ids[2], TOO_LATE / 2), NOBODY);
    assert_eq!(final_after(&mut streams, now, ids[0], TOO_LATE), [ids[2]]);
    assert_eq!(final_after(&mut streams, now, ids[1], TOO_LATE + COOLDOWN / 2), NOBODY);
    let reopened = now + TOO_LATE + CLOSED;
    assert!(streams.admit(reopened - SECOND, 1, 4).unwrap_err().message.contains("takes 3 channels"));
    assert!(streams.admit(reopened, 1, 4).is_ok());
}

#[test]
fn the_stream_that_has_lately_caused_the_work_is_evicted_and_not_a_newer_calm_one() {
    for (pause, expected) in [(Duration::ZERO, 1), (60 * SECOND, 2)] {
        let now = Instant::now();
        let mut streams = Streams::default();
        let ids = [(); 3].map(|()| streams.admit(now, 1, 4).unwrap());
        streams.submit(now, ids[1], &utterance(20.0), 0.0, cost);
        assert_eq!(final_after(&mut streams, now + pause, ids[2], TOO_LATE), [ids[expected]]);
    }
}

#[test]
fn a_stream_that_is_sent_fast_evicts_nobody_and_does_not_set_the_capacity() {
    let now = Instant::now();
    let mut streams = Streams::default();
    let ids = [(); 2].map(|()| streams.admit(now, 1, 4).unwrap());
    for _ in 0..20 {
        let pending = streams.submit(now, ids[0], &utterance(5.0), 30.0, cost);
        assert_eq!(streams.finish(now + 10 * TOO_LATE, pending, SECOND), NOBODY);
    }
    assert_eq!(streams.capacity(1.0 / 64.0, cost), 38);
    (0..8).for_each(|_| assert_eq!(final_after(&mut streams, now, ids[0], SECOND), NOBODY));
    assert_eq!(streams.capacity(1.0 / 64.0, cost), 1);
    ids.into_iter().for_each(|id| streams.close(id));
    assert_eq!(streams.capacity(1.0 / 64.0, cost), 38);
}

/// Callers keep arriving at a worker whose limit is far above what its engine, which runs one final at a time, can do.
#[test]
fn an_overloaded_worker_keeps_its_limit_and_one_stream_and_evicts_until_finals_are_on_time() {
    let window = utterance(5.0);
    for seed in 0..100 {
        let mut random = fastrand::Rng::with_seed(seed);
        let sustainable = random.u32(4..30);
        let limit = 2 * sustainable as usize;
        let took = 5 * SECOND / sustainable;
        let start = Instant::now();
        let mut streams = Streams::default();
        let mut next_finals = BTreeMap::new();
        let mut queue = std::collections::VecDeque::new();
        let mut evictions: Vec<Instant> = Vec::new();
        let mut waits = Vec::new();
        for step in 0..200 * sustainable {
            let now = start + step * took;
            if step < 20 * sustainable
                && let Ok(id) = streams.admit(now, 1, limit)
            {
                assert!(evictions.last().is_none_or(|at| now - *at >= CLOSED), "seed {seed}");
                next_finals.insert(id, now + (5 * SECOND).mul_f64(random.f64()));
            }
            for (id, due) in next_finals.iter_mut().filter(|(_, due)| **due <= now) {
                queue.push_back((*id, now, streams.submit(now, *id, &window, 0.0, cost)));
                *due += 5 * SECOND;
            }
            let Some((_, submitted, pending)) = queue.pop_front() else { continue };
            waits.push(now - submitted);
            let evicted = streams.finish(now, pending, took);
            if !evicted.is_empty() {
                assert!(evictions.last().is_none_or(|at| now - *at >= COOLDOWN), "seed {seed}");
                assert!(now - submitted >= TOO_LATE && evicted.len() <= (limit / 8).max(1), "seed {seed}");
                evictions.push(now);
            }
            next_finals.retain(|id, _| !evicted.contains(id));
            queue.retain(|(id, ..)| !evicted.contains(id));
            assert!((1..=limit).contains(&streams.channels()), "seed {seed}");
        }
        assert!(!evictions.is_empty() && streams.channels() <= sustainable as usize, "seed {seed}");
        assert!(waits.iter().rev().take(20).all(|wait| *wait < TOO_LATE), "seed {seed}");
    }
}

#[test]
fn the_reported_lag_is_that_of_the_last_minute() {
    let now = Instant::now();
    let mut streams = Streams::default();
    (0..100).for_each(|tenths| streams.record_lag(now, Duration::from_millis(100 * tenths)));
    streams.record_lag(now + 30 * SECOND, SECOND);
    let lags = [30, 70, 100].map(|later| streams.lag_s(now + later * SECOND));
    assert_eq!(lags, [Some(9.4), Some(1.0), None]);
}

#[test]
fn a_caller_that_sends_a_backlog_is_ahead_and_has_no_lag_until_it_speaks_live() {
    let start = Instant::now();
    let mut arrivals = Arrivals::new(start, 100.0);
    arrivals.record(start, 110.0);
    assert_eq!((arrivals.ahead_s, arrivals.due), (10.0, Some(start + 13 * SECOND)));
    assert_eq!(arrivals.lag(start + SECOND, 103.0), None);
    (1..=30).for_each(|second| arrivals.record(start + second * SECOND, 110.0 + f64::from(second)));
    assert_eq!(arrivals.ahead_s, 1.0);
    assert_eq!(arrivals.lag(start + 30 * SECOND, 138.0), Some(2 * SECOND));
    let due = arrivals.due;
    arrivals.record(start + 31 * SECOND, 140.0);
    assert_eq!((arrivals.due, arrivals.latest), (due, start + 31 * SECOND));
}
