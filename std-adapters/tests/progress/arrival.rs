//! An op's turns depend on its lane alone, and not on its options or on what arrives with it.

use std::time::Duration;

use pinlane::progress::{Direction, Engine, Op, OpError, Options, Step};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::support::*;

const PASS: u32 = u32::MAX;

/// What an op does in one poll. After its last, it finishes or fails.
#[derive(Clone, Copy, Debug)]
struct Move {
    posts: bool,
    parks: bool,
    wakes_itself: bool,
}

#[derive(Clone, Debug)]
enum Action {
    Submit { lane: usize, moves: Vec<Move>, fails: bool },
    Reset { lane: usize },
    Cancel { op: usize },
    Pass,
}

fn action() -> impl Strategy<Value = Action> {
    let lane = || prop_oneof![6 => Just(0), 1 => Just(1), 1 => Just(2)];
    let moves = any::<[bool; 3]>().prop_map(|[posts, parks, wakes_itself]| Move {
        posts,
        parks,
        wakes_itself,
    });
    let submit = (lane(), prop::collection::vec(moves, 0..3), prop::bool::weighted(0.05));
    prop_oneof![
        10 => submit.prop_map(|(lane, moves, fails)| Action::Submit { lane, moves, fails }),
        1 => lane().prop_map(|lane| Action::Reset { lane }),
        1 => (0..40usize).prop_map(|op| Action::Cancel { op }),
        10 => Just(Action::Pass),
    ]
}

fn scripted(number: u32, moves: &[Move], fails: bool, log: &Log) -> impl Op + use<> {
    let (mut moves, log) = (Vec::from(moves), log.clone());
    op(move |cx| {
        log.add(number);
        let Some(Move { posts, parks, wakes_itself }) = moves.pop() else {
            return if fails { link_down(number) } else { Step::Done };
        };
        if posts {
            cx.mark_posted();
        }
        if wakes_itself {
            cx.wake(cx.token());
        }
        if parks { Step::Parked } else { Step::Idle }
    })
}

/// Which ops each pass polled, and how each op ended.
fn play(actions: &[Action], options: Options<'_>) -> (Vec<u32>, Vec<Option<String>>) {
    let (engine, log) =
        (Engine::builder().inline().max_in_flight(64).build().unwrap(), Log::default());
    let lanes = [Direction::Send, Direction::Receive, Direction::Send].map(|way| engine.lane(way));
    let mut tickets = Vec::new();
    for action in actions {
        match *action {
            Action::Submit { lane, ref moves, fails } => {
                let op = scripted(tickets.len() as u32, moves, fails, &log);
                tickets.push(lanes[lane].submit_with(op, options).unwrap());
            }
            Action::Reset { lane } => lanes[lane].reset(),
            Action::Cancel { op } => tickets.get(op).into_iter().for_each(|it| it.cancel()),
            Action::Pass => {
                engine.poll();
                log.add(PASS);
            }
        }
    }
    drop(engine);
    let errors = tickets.iter_mut().map(|it| it.try_wait().unwrap().err().map(|it| it.to_string()));
    (log.get(), errors.collect())
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(8),
        failure_persistence: None,
        cases: 2000,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_distant_deadline_changes_no_turn_and_no_outcome(actions in prop::collection::vec(action(), 0..64)) {
        prop_assert_eq!(play(&actions, Options::new()), play(&actions, Options::new().timeout(LONG)));
    }
}

#[test]
fn a_receive_is_polled_before_a_send_that_arrived_with_it() {
    let (engine, log) = (Engine::inline().unwrap(), Log::default());
    let lanes = [Direction::Send, Direction::Receive].map(|direction| engine.lane(direction));
    for _ in 0..2 {
        (0..2).for_each(|lane| drop(lanes[lane as usize].submit(log.op(lane)).unwrap()));
        settle(&engine);
    }
    assert_eq!(log.get(), [1, 0, 1, 0]);
}

#[test]
fn the_token_of_an_op_that_finished_on_arrival_is_not_given_out_again() {
    let engine = Engine::builder().inline().max_in_flight(1).build().unwrap();
    let (lane, (tokens, received)) = (engine.lane(Direction::Send), std::sync::mpsc::channel());
    for _ in 0..4 {
        let tokens = tokens.clone();
        done(
            lane.submit(op(move |cx| {
                tokens.send(cx.token()).map_or(link_down(0), |()| Step::Done)
            }))
            .unwrap(),
        );
    }
    assert_eq!(received.try_iter().collect::<std::collections::HashSet<_>>().len(), 4);
}

/// Waits as a send does, without holding back its lane.
fn posted() -> impl Op + std::fmt::Debug {
    op(|cx| {
        cx.mark_posted();
        Step::Parked
    })
}

#[test]
fn an_overdue_op_fails_its_lane_before_a_new_one_starts() {
    let (engine, log) = (Engine::inline().unwrap(), Log::default());
    let (lane, timeout) = (engine.lane(Direction::Send), Duration::from_millis(300));
    let overdue = lane.submit_with(posted(), Options::new().timeout(timeout)).unwrap();
    settle(&engine);
    std::thread::sleep(timeout);
    let late = lane.submit(log.op(0)).unwrap();
    assert_returned!(late, OpError::LaneFailed(_));
    assert_returned!(overdue, OpError::TimedOut);
    assert_eq!(log.get(), []);
}

#[test]
fn an_op_that_finished_on_arrival_still_parts_two_groups() {
    let engine = Engine::inline().unwrap();
    let lane = engine.lane(Direction::Send);
    let _tickets = [(); 2].map(|()| {
        let member = lane.submit_with(posted(), Options::new().group(7)).unwrap();
        settle(&engine);
        done(lane.submit(Carry(())).unwrap());
        member
    });
    assert_eq!(engine.snapshot(LONG).unwrap().lanes[0].groups.len(), 2);
}
