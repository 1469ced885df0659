//! Batches, and the bound on ops in flight.

use std::thread;

use pinlane::buffer::Pool;
use pinlane::progress::{Direction, Engine, OpError, Options, Refusal, Step};

use crate::support::*;

#[test]
fn a_batch_starts_receives_before_sends_and_keeps_each_lanes_order() {
    in_both_modes(|builder| {
        let (engine, log) = (builder.build().unwrap(), Log::default());
        let lanes = [Direction::Send, Direction::Receive].map(|direction| engine.lane(direction));
        let mut batch = engine.batch();
        for number in 0..6 {
            drop(batch.push(&lanes[number as usize % 2], log.op(number)).unwrap());
        }
        engine.drain(LONG).unwrap();
        assert_eq!(log.get(), [], "staged ops are private");
        batch.commit().unwrap();
        engine.drain(LONG).unwrap();
        assert_eq!(log.get(), [1, 3, 5, 0, 2, 4]);
    });
}

#[test]
fn dropping_a_batch_cancels_it_and_returns_its_buffers() {
    let (engine, log) = (Engine::spawn().unwrap(), Log::default());
    let pool = Pool::builder(64).initial(3).max_entries(3).build().unwrap();
    let (lane, called) = (engine.lane(Direction::Send), log.clone());
    let mut batch = engine.batch();
    let kept = batch.push(&lane, Carry(pool.take().unwrap())).unwrap();
    drop(batch.push(&lane, Carry(pool.take().unwrap())).unwrap());
    let callback = move |outcome: Result<_, _>| called.add(outcome.is_err().into());
    batch.push_then(&lane, Carry(pool.take().unwrap()), Options::new(), callback).unwrap();
    assert!(pool.take().is_err());

    drop(batch);
    assert_returned!(kept, OpError::Cancelled);
    assert_eq!(log.get(), [1]);
    assert!([(); 3].map(|()| pool.take()).iter().all(Result::is_ok));
    done(lane.submit(Carry(())).unwrap());
}

#[test]
fn an_op_cancelled_while_staged_never_starts() {
    let (engine, log) = (Engine::inline().unwrap(), Log::default());
    let lane = engine.lane(Direction::Send);
    let mut batch = engine.batch();
    let tickets = [0, 1].map(|number| batch.push(&lane, log.op(number)).unwrap());
    let [cancelled, kept] = tickets;
    cancelled.cancel();
    settle(&engine);
    batch.commit().unwrap();
    assert_returned!(cancelled, OpError::Cancelled);
    done(kept);
    assert_eq!(log.get(), [1]);
}

#[test]
fn a_batch_refuses_another_engines_lane_and_a_stopped_engine_refuses_the_batch() {
    let (engine, other) = (Engine::inline().unwrap(), Engine::inline().unwrap());
    let (lane, foreign) = (engine.lane(Direction::Send), other.lane(Direction::Send));
    let mut batch = engine.batch();
    let ticket = batch.push(&lane, Carry(1)).unwrap();
    assert!(matches!(batch.push(&foreign, Carry(2)).unwrap_err().reason, Refusal::ForeignLane));
    engine.abort();
    assert!(matches!(batch.commit(), Err(Refusal::Stopped(OpError::Aborted))));
    assert_eq!(failure(ticket).op.unwrap().0, 1);
}

#[test]
fn a_full_engine_hands_the_op_back_at_exactly_its_limit() {
    in_both_modes(|builder| {
        let engine = builder.max_in_flight(300).build().unwrap();
        let lane = engine.lane(Direction::Send);
        let mut tickets: Vec<_> = (0..300).map(|n| lane.submit(Carry(n)).unwrap()).collect();
        for options in [Options::new(), Options::new().wait_for_room(SHORT)] {
            let refused = lane.submit_with(Carry(300), options).unwrap_err();
            assert!(matches!(refused.reason, Refusal::Full { limit: 300 }));
            assert_eq!(refused.value.0, 300);
        }
        assert_eq!(done(tickets.remove(0)).0, 0);
        assert_eq!(done(lane.submit(Carry(300)).unwrap()).0, 300);
    });
}

#[test]
fn a_wait_for_room_ends_when_there_is_room_or_the_engine_stops() {
    in_both_modes(|builder| {
        let engine = builder.max_in_flight(1).build().unwrap();
        let (lane, end) = (engine.lane(Direction::Send), Flag::default());
        let patient = Options::new().wait_for_room(std::time::Duration::MAX);
        drop(lane.submit(Log::default().until(0, &end)).unwrap());
        thread::scope(|scope| {
            let waiter = scope.spawn(|| lane.submit_with(Never, patient));
            thread::sleep(SHORT);
            end.raise();
            let _occupant = waiter.join().unwrap().unwrap();

            let waiter = scope.spawn(|| lane.submit_with(Never, patient));
            thread::sleep(SHORT);
            engine.abort();
            assert!(matches!(waiter.join().unwrap().unwrap_err().reason, Refusal::Stopped(_)));
        });
    });
}

#[test]
fn an_op_that_asks_to_wait_for_room_is_refused_at_once() {
    in_both_modes(|builder| {
        let engine = builder.max_in_flight(1).build().unwrap();
        let lane = engine.lane(Direction::Send);
        let inner = lane.clone();
        let submits = op(move |_| {
            let patient = Options::new().wait_for_room(std::time::Duration::MAX);
            let refused = inner.submit_with(Never, patient).unwrap_err();
            assert!(matches!(refused.reason, Refusal::Full { .. }));
            Step::Done
        });
        done(lane.submit(submits).unwrap());
    });
}

#[test]
fn a_submitter_keeps_a_few_descriptors_of_its_own_engine_until_it_is_dropped() {
    in_both_modes(|builder| {
        let (engine, other) =
            (builder.max_in_flight(64).build().unwrap(), Engine::inline().unwrap());
        let (lane, foreign) = (engine.lane(Direction::Send), other.lane(Direction::Send));
        let mut submitter = engine.submitter();
        submitter.wait(&mut foreign.submit(Carry(0)).unwrap(), LONG).unwrap().unwrap();
        assert_eq!(other.audit(LONG).unwrap().staged, 0);
        for _ in 0..2 {
            let tickets: Vec<_> =
                (0..64).map(|n| submitter.submit(&lane, Carry(n)).unwrap()).collect();
            let wait =
                |mut ticket| submitter.wait::<Carry<_>>(&mut ticket, LONG).unwrap().unwrap().0;
            assert!(tickets.into_iter().map(wait).eq(0..64));
            assert_eq!(engine.audit(LONG).unwrap().staged, 4);
        }
        let refused = submitter.submit(&foreign, Carry(0)).unwrap_err();
        assert!(matches!(refused.reason, Refusal::ForeignLane));
        drop(submitter);
        assert_eq!(engine.audit(LONG).unwrap().available, 64);
    });
}
