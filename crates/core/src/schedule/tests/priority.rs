//! What each priority can rely on.

use std::collections::{HashMap, VecDeque};

use super::*;

#[test]
fn low_priority_leaves_a_quarter_of_the_places_and_the_bytes() {
    for (max_depth, bytes, most) in [(8, 1, 6), (10, 1, 7), (1, 1, 1), (100, 100, 7)] {
        let (mut scheduler, _) = scheduler::<()>(Limits { max_depth, ..limits() });
        let admitted =
            std::iter::from_fn(|| scheduler.admit(Instant::now(), Priority::Low, Class::Request, bytes).ok())
                .count();
        assert_eq!(admitted, most);
        assert_eq!(
            scheduler.admit(Instant::now(), Priority::High, Class::Request, bytes).is_ok(),
            max_depth > 1
        );
    }
}

/// Each caller sends its next request as soon as the last is answered. Gives each one's share of the work, and
/// its longest wait in windows.
fn serve(seed: u64, callers: &[(Priority, usize)]) -> Vec<(f64, usize)> {
    let mut random = fastrand::Rng::with_seed(seed);
    let max_size = random.usize(1..6);
    let limits = Limits { max_size, rows: 2 * max_size, max_depth: 999, starvation: 20 * MS, ..limits() };
    let (mut scheduler, mut now) = scheduler::<(usize, Ticket, usize, usize)>(limits);
    let mut idle: Vec<usize> =
        callers.iter().enumerate().flat_map(|(kind, (_, count))| vec![kind; *count]).collect();
    let mut engine = VecDeque::new();
    let mut work = HashMap::new();
    let mut waits = vec![0; callers.len()];
    for step in 0..3000 {
        for kind in idle.drain(..) {
            let ticket = scheduler.admit(Instant::now(), callers[kind].0, Class::Request, 0).unwrap();
            let cost = random.usize(100..900);
            let lane = lane(seed as usize % 2 * kind);
            let payload = (kind, ticket, cost, step);
            scheduler.push(now, ticket, Work { lane, cost, bytes: 0, recording_s: 9.0, payload });
        }
        now += 10 * MS;
        engine.extend(std::iter::from_fn(|| scheduler.poll(now)).flat_map(|batch| batch.windows));
        let (id, (kind, ticket, cost, sent)) = engine.pop_front().unwrap();
        scheduler.finish(id);
        scheduler.release(ticket);
        *work.entry(kind).or_insert(0.0) += cost as f64;
        waits[kind] = waits[kind].max(step - sent);
        idle.push(kind);
    }
    let total: f64 = work.values().sum();
    waits
        .into_iter()
        .enumerate()
        .map(|(kind, wait)| (work.get(&kind).unwrap_or(&0.0) / total, wait))
        .collect()
}

#[test]
fn under_a_flood_each_lower_priority_gets_its_tenth_and_not_much_more() {
    for seed in 0..12 {
        for callers in [
            &[(Priority::Normal, 120), (Priority::Low, 8)][..],
            &[(Priority::High, 40), (Priority::Normal, 40), (Priority::Low, 40)],
        ] {
            let served = serve(seed, callers);
            assert!(
                served[1..].iter().all(|(share, _)| (0.098..0.13).contains(share)),
                "seed {seed}: {served:?}"
            );
        }
    }
}

#[test]
fn high_priority_does_not_wait_behind_an_overdue_backlog() {
    for seed in 0..12 {
        for flood in [Priority::Normal, Priority::Low] {
            let served = serve(seed, &[(Priority::High, 1), (flood, 120)]);
            assert!(served[0].1 < 25 && served[1].1 > 100, "seed {seed}: {served:?}");
        }
    }
}

#[test]
fn room_is_kept_for_low_priority_while_it_asks_and_no_longer() {
    let mut quota = Quota::new(60);
    let now = Instant::now();
    let held = |all, low, live| Held { all, low, live };
    assert!(quota.admit(now, Priority::Normal, held(59, 0, 0), 1).is_ok());
    assert!(quota.admit(now, Priority::Low, held(60, 0, 0), 1).is_err());
    let fits =
        |seconds: u32, priority, held| quota.check(now + seconds * 1000 * MS, priority, held, 1).is_ok();
    assert!(!fits(29, Priority::High, held(50, 0, 0)) && fits(29, Priority::Low, held(50, 0, 0)));
    assert!(fits(0, Priority::High, held(59, 10, 0)) && fits(0, Priority::High, held(54, 0, 54)));
    assert!(fits(31, Priority::Normal, held(59, 0, 0)));
}
