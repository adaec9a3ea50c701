//! The path of one delivery in each case. `pool` runs many deliveries against one another.

mod pool;

use super::Action::*;
use super::*;

const JOB: Mark = Mark { seq: 5, queued_at_us: 500 };
const MAX_ATTEMPTS: usize = 3;
const ACKNOWLEDGE: Action = End(Ending::Acknowledge);
/// Answers `AskPeer`.
const NOBODY: Event = Event::Done;

fn give_back(ms: u64) -> Action {
    End(Ending::GiveBack(Duration::from_millis(ms)))
}

fn stored(mark: Option<Mark>, revision: u64) -> Event {
    Event::Result { mark, revision }
}

fn busy(ms: u64) -> Event {
    Event::Busy { retry_after: Duration::from_millis(ms) }
}

/// The action that follows each of the `steps`, which come after the events in `before`.
#[track_caller]
fn check(before: &[Event], steps: &[(Event, Action)]) {
    let mut policy = Policy::new(JOB, MAX_ATTEMPTS, true);
    let mut action = before.iter().fold(Policy::FIRST, |action, event| policy.next(action, *event));
    for (event, expected) in steps {
        action = policy.next(action, *event);
        assert_eq!(action, *expected, "after {event:?}");
    }
}

/// The events up to `Run`, for a job that has had `count` attempts. Its attempt record gets revision 8.
fn running(count: usize) -> Vec<Event> {
    let mut events = vec![stored(None, 2), Event::Attempts { count, revision: 7 }];
    events.extend((count > 0).then_some(NOBODY));
    events.extend([Event::Done, Event::Recorded { revision: 8 }]);
    events
}

#[test]
fn a_job_is_recorded_run_stored_and_announced_before_it_is_acknowledged() {
    let steps = [
        (stored(None, 2), ReadAttempts),
        (Event::Attempts { count: 0, revision: 7 }, Admit { exclusive: false }),
        (Event::Done, BeginAttempt { count: 1, revision: 7 }),
        (Event::Recorded { revision: 8 }, Run),
        (Event::Done, Conclude(Verdict::Answered)),
        (Event::Done, Store { revision: 2 }),
        (Event::Done, Announce),
        (Event::Done, ACKNOWLEDGE),
    ];
    check(&[], &steps);
}

#[test]
fn a_stored_result_is_announced_passed_over_or_reused_by_whose_it_is() {
    let mark = |seq, queued_at_us| stored(Some(Mark { seq, queued_at_us }), 2);
    check(&[], &[(mark(5, 500), Announce), (Event::Done, ACKNOWLEDGE)]);
    check(&[], &[(mark(6, 600), ACKNOWLEDGE)]);
    check(&[], &[(mark(4, 400), Reuse), (Event::Done, Conclude(Verdict::Reused))]);
    check(&[], &[(mark(9, 400), Reuse), (Event::NotReusable, ReadAttempts)]);
    check(&[], &[(mark(1, 600), CheckStream), (Event::Stream { is_current: false }, ACKNOWLEDGE)]);
    check(&[], &[(mark(1, 600), CheckStream), (Event::Stream { is_current: true }, Reuse)]);
}

#[test]
fn a_faulty_job_is_retried_alone_at_growing_intervals_and_then_given_up() {
    check(&running(0), &[(Event::InternalError, give_back(1000))]);
    check(&running(1), &[(Event::InternalError, give_back(2000))]);
    check(&running(2), &[(Event::InternalError, Conclude(Verdict::Answered))]);
    check(&running(2), &[(Event::Crashed, give_back(1000))]);
    let attempts = |count| Event::Attempts { count, revision: 7 };
    check(&[stored(None, 2)], &[(attempts(1), AskPeer), (NOBODY, Admit { exclusive: true })]);
    check(&[stored(None, 2), attempts(3)], &[(NOBODY, Conclude(Verdict::GivenUp { attempts: 3 }))]);
}

#[test]
fn a_job_that_a_peer_runs_is_neither_run_again_nor_given_up() {
    for count in 1..=MAX_ATTEMPTS {
        check(
            &running(count)[..2],
            &[(Event::RunsElsewhere { retry_after: Duration::from_secs(5) }, give_back(5000))],
        );
    }
}

#[test]
fn a_busy_or_stopping_worker_costs_a_job_no_attempt() {
    for (event, ms) in [(busy(1), 100), (busy(700), 700), (busy(60_000), 5000), (Event::Stopping, 1000)] {
        check(&running(1)[..3], &[(event, give_back(ms))]);
        let undo = UndoAttempt { count: 1, revision: 8, delay: Duration::from_millis(ms) };
        check(&running(1), &[(event, undo), (Event::Recorded { revision: 9 }, give_back(ms))]);
    }
}

#[test]
fn a_result_is_held_through_failures_until_one_is_stored_or_the_worker_stops() {
    let storing = [&running(0)[..], &[Event::Done, Event::Done]].concat();
    check(&storing, &[(Event::Failed, ReadResult), (stored(Some(JOB), 3), Announce)]);
    let steps = [
        (Event::Failed, ReadResult),
        (Event::Failed, Pause),
        (Event::Done, ReadResult),
        (stored(Some(Mark { seq: 4, queued_at_us: 400 }), 3), Store { revision: 3 }),
        (Event::Failed, Pause),
        (Event::Stopping, give_back(1000)),
    ];
    check(&storing, &steps);
}

#[test]
fn on_its_way_to_a_result_a_job_is_given_back_by_a_failure_and_concluded_by_a_cancellation() {
    check(&[], &[(Event::Failed, give_back(1000))]);
    for done in 1..=5 {
        check(&running(1)[..done], &[(Event::Failed, give_back(1000))]);
        let steps = [(Event::Cancelled, Conclude(Verdict::Cancelled)), (Event::Done, Store { revision: 2 })];
        check(&running(1)[..done], &steps);
    }
}

#[test]
fn a_job_of_an_unknown_version_is_refused_without_a_run() {
    let mut policy = Policy::new(JOB, MAX_ATTEMPTS, false);
    let action = policy.next(Policy::FIRST, running(0)[0]);
    assert_eq!(action, Conclude(Verdict::UnknownVersion));
}
