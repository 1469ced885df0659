//! Ops that depend on those before them.

use std::time::Duration;

use pinlane::progress::{Direction, Engine, Lane, Op, OpError, Options, Phase, Step, Ticket};

use crate::support::*;

const DEPENDENT: Options<'static> = Options::new().depend_on_earlier();

fn on_both_kinds_of_lane(test: impl Fn(&Engine, Lane)) {
    let engine = Engine::inline().unwrap();
    test(&engine, engine.lane(Direction::Send));
    test(&engine, engine.independent_lane(Direction::Send));
    engine.audit(LONG).unwrap();
}

/// Gives up its lane at once, and takes the step that `last` makes when `end` is up.
fn posted(end: &Flag, last: fn() -> Step) -> impl Op + use<> {
    let end = end.clone();
    op(move |cx| {
        cx.mark_posted();
        if end.is_up() { last() } else { Step::Idle }
    })
}

/// Submits a dependent op that must never be polled.
fn doomed(lane: &Lane) -> Ticket<impl Op + use<>> {
    lane.submit_with(op(|_| panic!("it started")), DEPENDENT).unwrap()
}

#[track_caller]
fn cause<O>(ticket: Ticket<O>) -> OpError {
    let failure = failure(ticket);
    assert!(matches!(failure.error, OpError::DependencyFailed(_)), "{failure:?}");
    assert!(failure.op.is_some());
    failure.error.root().clone()
}

#[test]
fn it_waits_for_posted_ops_even_of_its_own_group_and_holds_those_behind_it() {
    on_both_kinds_of_lane(|engine, lane| {
        let (log, ends) = (Log::default(), [(); 2].map(|()| Flag::default()));
        for end in &ends {
            drop(lane.submit_with(posted(end, || Step::Done), Options::new().group(1)).unwrap());
        }
        drop(lane.submit_with(log.op(0), DEPENDENT.group(1)).unwrap());
        drop(lane.submit(log.op(1)).unwrap());
        for end in ends.iter().rev() {
            settle(engine);
            assert_eq!(log.get(), []);
            end.raise();
        }
        settle(engine);
        assert_eq!(log.get(), [0, 1]);
    });
}

#[test]
fn it_fails_if_a_posted_op_fails_or_panics_before_or_after_it_is_submitted() {
    let endings: [fn() -> Step; 2] = [|| link_down(4), || panic!("link 4 is down")];
    for last in endings {
        on_both_kinds_of_lane(|engine, lane| {
            let end = Flag::default();
            drop(lane.submit(posted(&end, last)).unwrap());
            let early = [doomed(&lane), doomed(&lane)];
            settle(engine);
            end.raise();
            settle(engine);
            for ticket in early.into_iter().chain([doomed(&lane)]) {
                assert!(cause(ticket).to_string().ends_with("link 4 is down"));
            }
        });
    }
}

#[test]
fn it_fails_at_once_if_a_queued_or_held_op_times_out_or_is_cancelled() {
    on_both_kinds_of_lane(|engine, lane| {
        let (counter, _ahead) = (engine.counter(), lane.submit(Never).unwrap());
        for options in [Options::new(), Options::new().hold(&counter, 1)] {
            drop(lane.submit_with(Never, options.timeout(SHORT)).unwrap());
            assert!(matches!(cause(doomed(&lane)), OpError::TimedOut));
            lane.reset();

            let (queued, dependent) = (lane.submit_with(Never, options).unwrap(), doomed(&lane));
            settle(engine);
            queued.cancel();
            assert!(matches!(cause(dependent), OpError::Cancelled));
            lane.reset();
        }
    });
}

#[test]
fn it_ignores_later_ops_and_the_fate_of_those_before_a_reset() {
    on_both_kinds_of_lane(|engine, lane| {
        let end = Flag::default();
        drop(lane.submit(posted(&end, || link_down(1))).unwrap());
        let before = doomed(&lane);
        lane.reset();
        let after = lane.submit_with(Carry(()), DEPENDENT).unwrap();
        let later = lane.submit_with(Never, Options::new().timeout(Duration::ZERO)).unwrap();
        assert_returned!(later, OpError::TimedOut);
        assert!(!after.is_resolved() && !before.is_resolved());
        end.raise();
        settle(engine);
        assert_eq!(cause(before).downcast_ref(), Some(&LinkDown(1)));
        done(after);
    });
}

#[test]
fn it_fails_behind_a_retained_op_which_does_not_hold_it_after_a_reset() {
    on_both_kinds_of_lane(|engine, lane| {
        let (send, dependent) = (lane.submit(Unstoppable::default()).unwrap(), doomed(&lane));
        settle(engine);
        send.cancel();
        assert!(matches!(cause(dependent), OpError::Cancelled));
        lane.reset();
        done(lane.submit_with(Carry(()), DEPENDENT).unwrap());
        assert!(engine.snapshot(LONG).unwrap().ops().all(|op| op.phase == Phase::Retained));
    });
}

#[test]
fn it_fails_after_a_dropped_batch_on_that_batchs_lanes_until_a_reset() {
    on_both_kinds_of_lane(|engine, lane| {
        let mut batch = engine.batch();
        drop(batch.push(&lane, Carry(())).unwrap());
        drop(batch);
        assert!(matches!(cause(doomed(&lane)), OpError::Cancelled));
        done(engine.lane(Direction::Send).submit_with(Carry(()), DEPENDENT).unwrap());

        let mut batch = engine.batch();
        drop(batch.push(&lane, Carry(())).unwrap());
        lane.reset();
        drop(batch);
        done(lane.submit_with(Carry(()), DEPENDENT).unwrap());
    });
}

#[test]
fn a_lane_that_reuses_a_number_inherits_no_failure() {
    let engine = Engine::inline().unwrap();
    let old = engine.independent_lane(Direction::Send);
    let id = old.id();
    failure(old.submit(op(|_| link_down(1))).unwrap());
    drop(old);
    settle(&engine);
    let new = engine.independent_lane(Direction::Send);
    assert_eq!(new.id(), id);
    done(new.submit_with(Carry(()), DEPENDENT).unwrap());
}
