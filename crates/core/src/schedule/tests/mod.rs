mod live;
mod models;
mod overload;
mod priority;

use std::cell::RefCell;
use std::rc::Rc;

use super::*;
use whisperq_model::StepScope;
use whisperq_protocol::language::Language;
use whisperq_protocol::{Priority, Task};

const MS: Duration = Duration::from_millis(1);

/// `Settings` and `Capacity` in one.
#[derive(Clone)]
struct Limits {
    max_size: usize,
    max_encode: Duration,
    starvation: Duration,
    rows: usize,
    memory: usize,
    max_depth: usize,
    max_bytes: usize,
}

impl Limits {
    fn scheduler<T>(self, took: Duration, cost: usize) -> Scheduler<T> {
        let Self { max_size, max_encode, starvation, rows, memory, max_depth, max_bytes } = self;
        let settings = Settings { max_wait: 5 * MS, max_encode, starvation, max_depth };
        Scheduler::new(
            settings,
            max_bytes,
            vec![Capacity { batch_size: max_size, rows, memory, window_cost: 1500 }; 2],
            took,
            cost,
        )
    }
}

fn demand(cost: usize, bytes: usize, deadline: Option<Instant>) -> Demand {
    Demand { cost, bytes, deadline }
}

fn limits() -> Limits {
    Limits {
        max_size: 4,
        max_encode: 10_000 * MS,
        starvation: 500 * MS,
        rows: 8,
        memory: 1000,
        max_depth: 100,
        max_bytes: 1000,
    }
}

fn lane(index: usize) -> Lane {
    Lane {
        model: 0,
        language: Language::all().nth(index / 2).filter(|_| index < 4),
        task: [Task::Transcribe, Task::Translate][index % 2],
    }
}

/// A cost of 1,000 takes 100 ms.
fn scheduler<T>(limits: Limits) -> (Scheduler<T>, Instant) {
    (limits.scheduler(100 * MS, 1000), Instant::now())
}

/// Admits a request of one window, whose payload is its cost.
fn submit(
    scheduler: &mut Scheduler<usize>,
    now: Instant,
    class: Class,
    lane_index: usize,
    cost: usize,
) -> Ticket {
    let ticket = scheduler.admit(Instant::now(), Priority::Normal, class, 1).unwrap();
    scheduler.size(now, ticket, demand(cost, 0, None)).unwrap();
    scheduler.push(
        now,
        ticket,
        Work { lane: lane(lane_index), cost, bytes: 100, recording_s: 9.0, payload: cost },
    );
    ticket
}

fn costs(batch: Option<Batch<usize>>) -> (Vec<usize>, Reason) {
    let batch = batch.expect("a batch is due");
    (batch.windows.into_iter().map(|(_, cost)| cost).collect(), batch.reason)
}

#[test]
fn a_batch_leaves_on_deadline_size_or_memory() {
    let (mut scheduler, now) = scheduler(Limits { memory: 700, ..limits() });
    submit(&mut scheduler, now, Class::Request, 0, 1);
    assert!(scheduler.poll(now + 4 * MS).is_none());
    assert_eq!(scheduler.next_wake(), Some(now + 5 * MS));
    assert_eq!(costs(scheduler.poll(now + 5 * MS)), (vec![1], Reason::Deadline));
    for cost in 2..9 {
        submit(&mut scheduler, now, Class::Request, 0, cost);
    }
    assert_eq!(costs(scheduler.poll(now)), (vec![2, 3, 4, 5], Reason::Size));
    assert_eq!(costs(scheduler.poll(now)), (vec![6, 7], Reason::Memory));
    assert!(scheduler.poll(now + 9000 * MS).is_none());
}

#[test]
fn short_work_and_requests_go_first_until_something_starves() {
    for (waited, expected) in [(0, [100, 110, 120, 1400]), (500, [1500, 50, 1400, 1450])] {
        let (mut scheduler, start) = scheduler(limits());
        submit(&mut scheduler, start, Class::Request, 0, 1500);
        submit(&mut scheduler, start, Class::Job, 0, 50);
        let now = start + waited * MS;
        for cost in [100, 110, 120, 1400, 1450] {
            submit(&mut scheduler, now, Class::Request, 0, cost);
        }
        assert_eq!(costs(scheduler.poll(now)).0, expected);
    }
}

#[test]
fn priority_outranks_class_and_length_and_low_work_runs_in_the_background() {
    let (mut scheduler, now) = scheduler(Limits { max_size: 1, ..limits() });
    let arrivals = [
        (Priority::Low, Class::Request, 1),
        (Priority::Normal, Class::Request, 2),
        (Priority::High, Class::Job, 900),
    ];
    for (priority, class, cost) in arrivals {
        let ticket = scheduler.admit(Instant::now(), priority, class, 1).unwrap();
        scheduler.size(now, ticket, demand(cost, 0, None)).unwrap();
        scheduler.push(now, ticket, Work { lane: lane(0), cost, bytes: 1, recording_s: 9.0, payload: cost });
    }
    let started: Vec<_> =
        std::iter::from_fn(|| scheduler.poll(now)).flat_map(|batch| batch.windows).collect();
    let order: Vec<_> = started.iter().map(|(id, cost)| (*cost, scheduler.is_background(*id))).collect();
    assert_eq!(
        (order, scheduler.scope()),
        (vec![(900, false), (2, false), (1, true)], StepScope::Foreground)
    );
}

#[test]
fn a_window_with_a_near_deadline_is_not_overtaken_for_long() {
    for (waited, first) in [(190, 100), (200, 1500)] {
        let (mut scheduler, start) = scheduler(limits());
        let ticket = scheduler.admit(Instant::now(), Priority::Normal, Class::Request, 1).unwrap();
        let demand = demand(1500, 0, Some(start + 600 * MS));
        scheduler.size(start, ticket, demand).unwrap();
        scheduler.push(
            start,
            ticket,
            Work { lane: lane(0), cost: 1500, bytes: 1, recording_s: 9.0, payload: 1500 },
        );
        let now = start + waited * MS;
        for _ in 0..4 {
            submit(&mut scheduler, now, Class::Request, 0, 100);
        }
        assert_eq!(costs(scheduler.poll(now)).0[0], first);
    }
}

#[test]
fn a_batch_is_capped_in_estimated_time() {
    let (mut scheduler, now) = scheduler(Limits { max_encode: 250 * MS, ..limits() });
    for cost in [1000, 1001, 1002, 1003] {
        submit(&mut scheduler, now, Class::Request, 0, cost);
    }
    assert_eq!(costs(scheduler.poll(now)).0, [1000, 1001]);
}

#[test]
fn long_recordings_leave_rows_and_most_of_the_time_to_short_ones() {
    let (mut scheduler, start) = scheduler(limits());
    let ticket = scheduler.admit(Instant::now(), Priority::Normal, Class::Request, 1).unwrap();
    for _ in 0..20 {
        scheduler.push(
            start,
            ticket,
            Work { lane: lane(0), cost: 9, bytes: 1, recording_s: 999.0, payload: 9 },
        );
    }
    let now = start + 1000 * MS;
    assert_eq!(std::iter::from_fn(|| scheduler.poll(now)).flat_map(|batch| batch.windows).count(), 7);
    assert_eq!(scheduler.scope(), StepScope::All);
    submit(&mut scheduler, now, Class::Request, 0, 500);
    let short = scheduler.poll(now).unwrap().windows;
    assert_eq!((short.len(), short[0].1, scheduler.scope()), (1, 500, StepScope::Foreground));
    let mut background_time = Duration::ZERO;
    let mut total = Duration::ZERO;
    for _ in 0..1000 {
        let took = if scheduler.scope() == StepScope::All { 50 * MS } else { 2 * MS };
        background_time += if scheduler.scope() == StepScope::All { took } else { Duration::ZERO };
        total += took;
        scheduler.record(Duration::ZERO, took);
    }
    assert!((0.23..0.27).contains(&background_time.div_duration_f64(total)));
    scheduler.finish(short[0].0);
    assert_eq!(scheduler.scope(), StepScope::All);
}

#[test]
fn refusals_name_the_limit_and_when_to_come_back() {
    let (mut scheduler, now) = scheduler(Limits { max_depth: 3, ..limits() });
    let first = submit(&mut scheduler, now, Class::Request, 0, 1000);
    submit(&mut scheduler, now, Class::Request, 0, 1000);
    let excess = |wanted, limit| Excess { wanted, allowed: limit, limit, part: quota::Part::Whole };
    let refusal = scheduler.admit(Instant::now(), Priority::Normal, Class::Request, 999).unwrap_err();
    assert_eq!(refusal.limit, Limit::Bytes(excess(1001, 1000)));
    let ticket = scheduler.admit(Instant::now(), Priority::Normal, Class::Request, 1).unwrap();
    let within = |ms: u32| demand(500, 0, Some(now + ms * MS));
    assert_eq!(
        scheduler.size(now, ticket, within(200)),
        Err(Busy { limit: Limit::Deadline { needed: 300 * MS, left: 200 * MS }, retry_after: 150 * MS })
    );
    assert_eq!(scheduler.size(now, ticket, within(301)), Ok(()));
    assert_eq!(
        scheduler.admit(Instant::now(), Priority::Normal, Class::Request, 1),
        Err(Busy { limit: Limit::Depth(excess(4, 3)), retry_after: 250 * MS })
    );
    scheduler.release(first);
    assert!(scheduler.admit(Instant::now(), Priority::Normal, Class::Request, 1).is_ok());
}

#[test]
fn a_lone_request_is_admitted_whatever_it_needs() {
    let (mut scheduler, now) = scheduler::<()>(limits());
    let ticket = scheduler.admit(Instant::now(), Priority::Normal, Class::Request, 5000).unwrap();
    assert_eq!(scheduler.size(now, ticket, demand(1 << 30, 5000, Some(now))), Ok(()));
}

#[test]
fn estimates_follow_the_engine() {
    let (mut scheduler, now) = scheduler(limits());
    for _ in 0..50 {
        let tickets = [0; 4].map(|_| submit(&mut scheduler, now, Class::Request, 0, 1000));
        let batch = scheduler.poll(now).unwrap();
        scheduler.record(1500 * MS, 500 * MS);
        batch.windows.iter().for_each(|(id, _)| _ = scheduler.finish(*id));
        tickets.into_iter().for_each(|ticket| scheduler.release(ticket));
    }
    assert!((495 * MS..505 * MS).contains(&scheduler.pace.time(1000)));
}

#[test]
fn alternating_languages_still_fill_batches() {
    for seed in 0..200 {
        let mut random = fastrand::Rng::with_seed(seed);
        let size = random.usize(2..9);
        let lanes = random.usize(2..6);
        let (mut scheduler, now) =
            scheduler(Limits { max_size: size, rows: 100, memory: usize::MAX, ..limits() });
        let mut sizes = Vec::new();
        for index in 0..size * lanes * 2 {
            submit(&mut scheduler, now, Class::Request, index % lanes, random.usize(100..1500));
            sizes.extend(scheduler.poll(now).map(|batch| batch.windows.len()));
        }
        assert_eq!(sizes, vec![size; lanes * 2], "seed {seed}");
    }
}

/// Like the real payload, it tells its request when it is dropped, run or not.
struct Probe {
    ticket: Ticket,
    lane: Lane,
    bytes: usize,
    pushed: Instant,
    deadline: Option<Instant>,
    ran: bool,
    outcomes: Rc<RefCell<Vec<(Ticket, bool)>>>,
}

impl Drop for Probe {
    fn drop(&mut self) {
        self.outcomes.borrow_mut().push((self.ticket, self.ran));
    }
}

#[test]
fn under_random_load_each_request_is_answered_once_within_all_limits() {
    let mut refusals = 0;
    let mut expiries = 0;
    for seed in 0..300 {
        let mut random = fastrand::Rng::with_seed(seed);
        let max_size = random.usize(1..9);
        let rows = if max_size == 1 { 1 } else { max_size * random.usize(1..3) };
        let limits = Limits {
            max_size,
            rows,
            memory: random.usize(200..2000),
            max_depth: random.usize(1..30),
            starvation: 40 * MS,
            ..limits()
        };
        let (mut scheduler, mut now) = scheduler::<Probe>(limits.clone());
        let outcomes = Rc::new(RefCell::new(Vec::new()));
        // For each open request: its windows not yet run, and its deadline.
        let mut open = BTreeMap::<Ticket, (usize, Option<Instant>)>::new();
        let mut engine = BTreeMap::<u64, (Probe, u32)>::new();
        let mut admitted = 0;
        let mut answered = 0;
        // An overdue window waits at most for each one that was admitted before it to run alone.
        let longest_wait = limits.starvation + (limits.max_depth as u32 * 3 + 1) * 5 * MS;

        for tick in 0..2000 {
            now += MS;
            for _ in 0..if tick < 1200 { random.usize(..3) } else { 0 } {
                let Ok(ticket) = scheduler.admit(
                    Instant::now(),
                    Priority::Normal,
                    [Class::Request, Class::Job][random.usize(..2)],
                    random.usize(1..60),
                ) else {
                    refusals += 1;
                    continue;
                };
                let windows = random.usize(1..4);
                let cost = if random.u8(..10) == 0 { 15 } else { random.usize(1..4) };
                let deadline = (random.u8(..4) == 0).then(|| now + random.u32(1..60) * MS);
                if scheduler.size(now, ticket, demand(windows * cost, 10, deadline)).is_err() {
                    scheduler.release(ticket);
                    continue;
                }
                admitted += 1;
                open.insert(ticket, (windows, deadline));
                let lane = lane(random.usize(..6));
                let bytes = cost * 20;
                for _ in 0..windows {
                    let payload = Probe {
                        ticket,
                        lane,
                        bytes,
                        pushed: now,
                        deadline,
                        ran: false,
                        outcomes: outcomes.clone(),
                    };
                    scheduler.push(
                        now,
                        ticket,
                        Work { lane, cost, bytes, recording_s: 25.0 * windows as f64, payload },
                    );
                }
            }
            assert!(scheduler.depth() <= limits.max_depth && scheduler.depth() == open.len(), "seed {seed}");
            assert!(
                scheduler.requests.values().map(|request| request.bytes).sum::<usize>() <= limits.max_bytes,
                "seed {seed}"
            );

            for id in scheduler.expire(now) {
                assert!(engine.remove(&id).is_some(), "seed {seed}");
            }
            while let Some(batch) = scheduler.poll(now) {
                assert!((1..=max_size).contains(&batch.windows.len()), "seed {seed}");
                let lane = batch.windows[0].1.lane;
                for (id, probe) in batch.windows {
                    assert!(
                        probe.lane == lane && probe.deadline.is_none_or(|deadline| now < deadline),
                        "seed {seed}"
                    );
                    assert!(now - probe.pushed <= longest_wait, "seed {seed}: a window starved");
                    assert!(engine.insert(id, (probe, random.u32(1..5))).is_none(), "seed {seed}");
                }
                let bytes: usize = engine.values().map(|(probe, _)| probe.bytes).sum();
                assert!(engine.len() <= rows && (bytes <= limits.memory || engine.len() == 1), "seed {seed}");
            }
            engine.retain(|id, (probe, steps)| {
                *steps -= 1;
                probe.ran = *steps == 0;
                if probe.ran {
                    scheduler.finish(*id);
                }
                !probe.ran
            });

            for (ticket, ran) in outcomes.take() {
                let Some((left, deadline)) = open.get_mut(&ticket) else {
                    assert!(!ran, "seed {seed}: work ran for an answered request");
                    continue;
                };
                assert!(
                    ran || deadline.is_some_and(|deadline| deadline <= now),
                    "seed {seed}: work was lost"
                );
                *left -= 1;
                if *left == 0 || !ran {
                    expiries += usize::from(!ran);
                    answered += 1;
                    open.remove(&ticket);
                    scheduler.release(ticket);
                }
            }
        }
        assert!(
            admitted > 0 && answered == admitted && engine.is_empty() && scheduler.next_wake().is_none(),
            "seed {seed}"
        );
    }
    assert!(refusals > 1000 && expiries > 1000);
}
