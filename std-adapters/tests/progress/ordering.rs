//! Lanes, groups and held ops.

use std::thread;

use pinlane::progress::{Direction, Engine, OpError, Options, Refusal, Step};

use crate::support::*;

#[test]
fn a_lane_is_first_in_first_out_whatever_an_ops_size() {
    in_both_modes(|builder| {
        let (engine, finished) = (builder.build().unwrap(), Log::default());
        let lane = engine.lane(Direction::Send);
        for (number, mut steps) in (0..).zip([500, 1, 90, 1, 7]) {
            let finished = finished.clone();
            let sized = op(move |_| {
                steps -= 1;
                if steps == 0 { Step::Done } else { Step::Progressed }
            });
            lane.submit_then(sized, Options::new(), move |_| finished.add(number)).unwrap();
        }
        engine.drain(LONG).unwrap();
        assert_eq!(finished.get(), [0, 1, 2, 3, 4]);
    });
}

#[test]
fn each_submitting_thread_keeps_its_order_on_a_shared_lane() {
    in_both_modes(|builder| {
        let (engine, log) = (builder.max_in_flight(32).build().unwrap(), Log::default());
        let lane = engine.lane(Direction::Send);
        thread::scope(|scope| {
            for thread in 0..4 {
                let (lane, log) = (&lane, &log);
                scope.spawn(move || {
                    for number in (0..500).map(|n| n * 4 + thread) {
                        let patient = Options::new().wait_for_room(LONG);
                        drop(lane.submit_with(log.op(number), patient).unwrap());
                    }
                });
            }
        });
        engine.drain(LONG).unwrap();
        for thread in 0..4 {
            let own = log.get().into_iter().filter(|number| number % 4 == thread);
            assert!(own.eq((0..500).map(|n| n * 4 + thread)));
        }
    });
}

#[test]
fn a_stalled_lane_delays_only_its_own_ops() {
    in_both_modes(|builder| {
        let engine = builder.build().unwrap();
        let stalled = engine.lane(Direction::Receive);
        let _first = stalled.submit(op(|_| Step::Idle)).unwrap();
        let behind = stalled.submit(Carry(())).unwrap();
        // Every channel and direction is a lane of its own, so none can alias the stalled one.
        for direction in [Direction::Send, Direction::Receive].repeat(4) {
            done(engine.lane(direction).submit(Carry(())).unwrap());
        }
        assert!(!behind.is_resolved());
    });
}

#[test]
fn a_group_runs_together_and_holds_back_the_next() {
    let (engine, log) = (Engine::inline().unwrap(), Log::default());
    let (lane, ends) = (engine.lane(Direction::Send), [(); 4].map(|()| Flag::default()));
    for (number, group) in (0..).zip([7, 7, 8, 7]) {
        let member = log.until(number, &ends[number as usize]);
        drop(lane.submit_with(member, Options::new().group(group)).unwrap());
    }
    let started_after = |end: usize| {
        ends[end].raise();
        settle(&engine);
        log.get()
    };
    assert_eq!(started_after(1), [0, 1]);
    assert_eq!(started_after(0), [0, 1, 2]);
    assert_eq!(started_after(2), [0, 1, 2, 3]);
}

#[test]
fn a_posted_op_lets_the_next_start_unless_its_parent_keeps_the_lane() {
    for keeps_lane in [false, true] {
        let engine = Engine::inline().unwrap();
        let lane = engine.lane(Direction::Send);
        let posts = op(move |cx| {
            if keeps_lane {
                cx.keeping_lane(|cx| cx.mark_posted())
            } else {
                cx.mark_posted()
            }
            Step::Parked
        });
        let (first, second) = (lane.submit(posts).unwrap(), lane.submit(Carry(())).unwrap());
        settle(&engine);
        assert_eq!((first.is_resolved(), second.is_resolved()), (false, !keeps_lane));
    }
}

#[test]
fn parked_ops_and_empty_lanes_are_never_visited() {
    let engine = Engine::builder().inline().max_in_flight(100_001).build().unwrap();
    let (receives, polls) = (engine.lane(Direction::Receive), Log::default());
    let _empty: Vec<_> = (0..1000).map(|_| engine.lane(Direction::Send)).collect();
    for _ in 0..100_000 {
        let polls = polls.clone();
        let receive = op(move |cx| {
            polls.add(0);
            cx.mark_posted();
            Step::Parked
        });
        drop(receives.submit(receive).unwrap());
    }
    // Were each round to walk the parked ops, this would be a billion steps.
    let sends = engine.lane(Direction::Send);
    (0..10_000).for_each(|_| _ = done(sends.submit(Carry(())).unwrap()));
    assert_eq!(polls.get().len(), 100_000);
}

#[test]
fn held_ops_block_their_lane_and_start_as_the_counter_rises() {
    in_both_modes(|builder| {
        let (engine, log) = (builder.build().unwrap(), Log::default());
        let (lanes, counter) = ([(); 2].map(|()| engine.lane(Direction::Send)), engine.counter());
        let late = lanes[0].submit_with(log.op(0), Options::new().hold(&counter, 5)).unwrap();
        let mut behind = lanes[0].submit(log.op(1)).unwrap();
        let early = lanes[1].submit_with(log.op(2), Options::new().hold(&counter, 2)).unwrap();
        assert!(behind.wait(SHORT).is_err());

        counter.release(4);
        done(early);
        counter.release(1);
        assert_eq!((counter.get(), log.get()), (4, vec![2]));

        counter.release(5);
        done(late);
        done(behind);
        done(lanes[1].submit_with(log.op(3), Options::new().hold(&counter, 5)).unwrap());
        assert_eq!(log.get(), [2, 0, 1, 3]);
    });
}

#[test]
fn cancelling_a_held_op_unblocks_its_lane_without_failing_it() {
    in_both_modes(|builder| {
        let (engine, log) = (builder.build().unwrap(), Log::default());
        let (lane, counter) = (engine.lane(Direction::Send), engine.counter());
        let mut held = lane.submit_with(log.op(0), Options::new().hold(&counter, 1)).unwrap();
        let behind = lane.submit(log.op(1)).unwrap();
        assert!(held.wait(SHORT).is_err());
        held.cancel();
        assert_returned!(held, OpError::Cancelled);
        done(behind);
        counter.release(1);
        engine.drain(LONG).unwrap();
        assert_eq!(log.get(), [1]);
    });
}

#[test]
fn a_counter_of_another_engine_is_refused() {
    let (engine, other) = (Engine::inline().unwrap(), Engine::inline().unwrap());
    let (lane, counter) = (engine.lane(Direction::Send), other.counter());
    let refused = lane.submit_with(Carry(3), Options::new().hold(&counter, 1)).unwrap_err();
    assert!(matches!(refused.reason, Refusal::ForeignCounter));
    assert_eq!(refused.value.0, 3);
}

#[test]
fn a_dropped_lanes_number_is_reused_only_once_it_is_empty_and_starts_sound() {
    let engine = Engine::inline().unwrap();
    let old = engine.lane(Direction::Send);
    let (id, stuck) = (old.id(), old.submit(Never).unwrap());
    old.reset();
    drop(old);
    settle(&engine);
    let other = engine.lane(Direction::Send);
    assert_ne!(other.id(), id);

    stuck.cancel();
    assert_returned!(stuck, OpError::Cancelled);
    let new = engine.lane(Direction::Receive);
    assert_eq!(new.id(), id);
    done(new.submit(Carry(())).unwrap());
}
