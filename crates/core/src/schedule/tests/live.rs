//! Streams beside other work.

use super::*;

fn push(scheduler: &mut Scheduler<usize>, now: Instant, ticket: Ticket, cost: usize, recording_s: f64) {
    scheduler.push(now, ticket, Work { lane: lane(0), cost, bytes: 1, recording_s, payload: cost });
}

#[test]
fn finals_go_first_in_order_and_partials_only_when_none_is_left() {
    let (mut scheduler, start) = scheduler(Limits { max_size: 1, ..limits() });
    let stream = scheduler.admit_stream(1).unwrap();
    for cost in [20, 10] {
        let partial = scheduler.admit_partial(start + 5000 * MS);
        push(&mut scheduler, start, partial, cost, 0.0);
    }
    let now = start + 1000 * MS;
    [900, 800].into_iter().for_each(|cost| push(&mut scheduler, now, stream, cost, 0.0));
    let start_all = |scheduler: &mut Scheduler<usize>| -> Vec<_> {
        std::iter::from_fn(|| scheduler.poll(now)).flat_map(|batch| batch.windows).collect()
    };
    let finals = start_all(&mut scheduler);
    finals.iter().for_each(|(id, _)| _ = scheduler.finish(*id));
    let order = |windows: Vec<(u64, usize)>| windows.into_iter().map(|(_, cost)| cost).collect::<Vec<_>>();
    assert_eq!(
        (order(finals), order(start_all(&mut scheduler)), scheduler.depth()),
        (vec![900, 800], vec![20, 10], 0)
    );
}

#[test]
fn files_and_a_stream_that_is_far_ahead_run_in_the_background_while_a_stream_is_open() {
    let (mut scheduler, start) = scheduler(limits());
    (0..8).for_each(|_| _ = submit(&mut scheduler, start, Class::Request, 0, 5));
    let stream = scheduler.admit_stream(1).unwrap();
    push(&mut scheduler, start, stream, 6, f64::MAX);
    let now = start + 9000 * MS;
    let started: Vec<_> =
        std::iter::from_fn(|| scheduler.poll(now)).flat_map(|batch| batch.windows).collect();
    assert!(started.len() == 4 && started.iter().all(|(id, _)| scheduler.is_background(*id)));
    push(&mut scheduler, now, stream, 900, 0.0);
    assert_eq!((costs(scheduler.poll(now)).0, scheduler.scope()), (vec![900], StepScope::Foreground));

    scheduler.release(stream);
    assert!(scheduler.expire(now).len() == 1 && scheduler.poll(now).is_some());
}

#[test]
fn a_final_goes_before_a_priority_that_is_owed_time_and_before_another_models_turn() {
    for seed in 0..200 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (mut scheduler, mut now) = scheduler::<Class>(Limits { max_size: 2, max_depth: 999, ..limits() });
        let stream = scheduler.admit_stream(1).unwrap();
        let mut running = std::collections::VecDeque::new();
        for _ in 0..60 {
            let mut work = |payload| {
                let lane = Lane { model: random.usize(..2), ..lane(random.usize(..2)) };
                Work { lane, cost: random.usize(100..900), bytes: 1, recording_s: 9.0, payload }
            };
            for priority in [Priority::High, Priority::Normal, Priority::Low] {
                let ticket = scheduler.admit(Instant::now(), priority, Class::Request, 0).unwrap();
                scheduler.push(now, ticket, work(Class::Request));
            }
            now += 10 * MS;
            running.extend(scheduler.poll(now).into_iter().flat_map(|batch| batch.windows));
            scheduler.record(50 * MS, 50 * MS);
            while running.len() > 3 {
                scheduler.finish(running.pop_front().unwrap().0);
            }
            let last = work(Class::Stream);
            let model = last.lane.model;
            scheduler.push(now, stream, last);
            let batch = scheduler.poll(now).unwrap().windows;
            let (id, _) = *batch.iter().find(|(_, class)| *class == Class::Stream).expect("the final");
            running.extend(batch.into_iter().filter(|(other, _)| *other != id));
            let has_background = scheduler.running_on(model).any(|running| running.rank.is_background());
            assert!(
                scheduler.model() == model && (!has_background || scheduler.scope() == StepScope::Foreground)
            );
            scheduler.record(50 * MS, 50 * MS);
            scheduler.finish(id);
        }
    }
}

#[test]
fn a_request_is_sized_beside_the_bytes_of_streams() {
    let (mut scheduler, now) = scheduler::<()>(limits());
    scheduler.admit_stream(600).unwrap();
    let ticket = scheduler.admit(Instant::now(), Priority::Normal, Class::Request, 1).unwrap();
    assert!(scheduler.size(now, ticket, demand(1, 400, None)).is_err());
    assert!(scheduler.size(now, ticket, demand(1, 399, None)).is_ok());
}

#[test]
fn a_stream_that_always_has_a_final_waiting_leaves_other_work_a_tenth() {
    let (mut scheduler, mut now) = scheduler(Limits { max_size: 1, ..limits() });
    let stream = scheduler.admit_stream(1).unwrap();
    let file = scheduler.admit(now, Priority::Normal, Class::Request, 1).unwrap();
    let tickets = [stream, file];
    (0..2).for_each(|kind| push(&mut scheduler, now, tickets[kind], kind, 0.0));
    let mut order = Vec::new();
    for _ in 0..1000 {
        now += 100 * MS;
        let (id, kind) = scheduler.poll(now).unwrap().windows[0];
        scheduler.record(Duration::ZERO, 100 * MS);
        push(&mut scheduler, now, tickets[kind], kind, 0.0);
        scheduler.finish(id);
        order.push(kind);
    }
    assert!(!order[..40].contains(&1) && (90..120).contains(&order.iter().sum::<usize>()));
}
