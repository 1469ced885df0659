//! Abort, drain, shutdown and drop.

use std::sync::{Arc, mpsc};
use std::thread;

use pinlane::progress::{Direction, Engine, OpError, Options, Outcome, Phase, Refusal, Step};

use crate::support::*;

#[test]
fn an_abort_from_any_thread_resolves_ops_that_never_finish() {
    in_both_modes(|builder| {
        let engine = builder.build().unwrap();
        let (lane, counter) = (engine.lane(Direction::Send), engine.counter());
        let mut tickets = [Options::new(), Options::new(), Options::new().hold(&counter, 1)]
            .map(|options| lane.submit_with(Never, options).unwrap());
        assert!(tickets[0].wait(SHORT).is_err());
        thread::scope(|scope| {
            scope.spawn(|| engine.abort());
            for ticket in tickets {
                assert_returned!(ticket, OpError::Aborted);
            }
        });
        let refused = lane.submit(Carry(4)).unwrap_err();
        assert!(matches!(refused.reason, Refusal::Stopped(OpError::Aborted)));
        assert_eq!(refused.value.0, 4);
        let refused = lane.submit_then(Carry(5), Options::new(), |_| unreachable!()).unwrap_err();
        assert_eq!(refused.value.0.0, 5);
        counter.release(1);
        let counts = engine.audit(LONG).unwrap();
        assert_eq!(counts.available, counts.capacity);
    });
}

#[test]
fn a_drop_aborts_ops_that_are_stuck_or_that_the_engine_has_not_seen() {
    in_both_modes(|builder| {
        let engine = builder.build().unwrap();
        let lane = engine.lane(Direction::Send);
        let mut spinning = lane.submit(op(|_| Step::Progressed)).unwrap();
        assert!(spinning.wait(SHORT).is_err());
        let unseen = lane.submit(Never).unwrap();
        drop(engine);
        assert!(spinning.is_resolved() && unseen.is_resolved());
        assert_returned!(spinning, OpError::Aborted);
        assert_returned!(unseen, OpError::Aborted);
    });
}

#[test]
fn a_drain_lists_what_is_stuck_and_leaves_the_engine_open() {
    in_both_modes(|builder| {
        let engine = builder.build().unwrap();
        let lane = engine.lane(Direction::Receive);
        let (stuck, behind) = (lane.submit(Never).unwrap(), lane.submit(Carry(())).unwrap());
        while engine.snapshot(LONG).unwrap().ops().all(|op| op.phase != Phase::Parked) {}
        let report = engine.drain(SHORT).unwrap_err();
        let listed: Vec<_> = report.stuck.iter().map(|op| (op.lane, op.phase)).collect();
        assert_eq!(listed, [(lane.id(), Phase::Parked), (lane.id(), Phase::Queued)]);
        assert!(report.to_string().contains("Never on lane 0 (Parked"), "{report}");

        stuck.cancel();
        engine.drain(LONG).unwrap();
        assert!(behind.is_resolved());
        done(engine.lane(Direction::Send).submit(Carry(())).unwrap());
    });
}

#[test]
fn a_shutdown_refuses_new_ops_and_finishes_the_old() {
    in_both_modes(|builder| {
        let (engine, end) = (builder.build().unwrap(), Flag::default());
        let (lane, other) = (engine.lane(Direction::Send), engine.lane(Direction::Send));
        let old = lane.submit(Log::default().until(0, &end)).unwrap();
        let shutdown = thread::spawn(move || engine.shutdown(LONG));
        let submit = || other.submit(Carry(())).map(drop).map_err(Refusal::from);
        until(|| matches!(submit(), Err(Refusal::ShuttingDown)));
        end.raise();
        shutdown.join().unwrap().unwrap();
        done(old);
    });
}

#[test]
fn a_shutdown_reports_what_it_aborted_and_leaks_what_a_device_still_holds() {
    in_both_modes(|builder| {
        let (engine, send) = (builder.build().unwrap(), Unstoppable::default());
        let ticket = engine.lane(Direction::Send).submit(send.clone()).unwrap();
        engine.wait_until(LONG, || send.started.is_up()).unwrap();
        let report = engine.shutdown(SHORT).unwrap_err();
        assert_eq!((report.stuck.len(), report.leaked, report.blocked_in), (1, 1, None));
        assert!(failure(ticket).op.is_none());
        assert!(send.is_alive());
    });
}

#[test]
fn a_timed_shutdown_reports_a_blocked_callback_and_frees_nothing_in_use() {
    let engine = Engine::builder().grace(SHORT).build().unwrap();
    let (lane, entered, buffer) = (engine.lane(Direction::Send), Flag::default(), Arc::new(9));
    let ((unblock, blocked), (reader, read), inside) =
        (mpsc::channel(), mpsc::channel(), entered.clone());
    let callback = move |outcome: Outcome<Carry<Arc<u8>>>| {
        inside.raise();
        let () = blocked.recv().unwrap();
        reader.send(*outcome.unwrap().0).unwrap();
    };
    lane.submit_then(Carry(Arc::clone(&buffer)), Options::new(), callback).unwrap();
    until(|| entered.is_up());
    let behind = lane.submit(Never).unwrap();

    assert!(engine.drain(SHORT).unwrap_err().blocked_in.is_some());
    let report = engine.shutdown(SHORT).unwrap_err();
    assert!(report.to_string().starts_with("the engine is blocked in progress::support::Carry"));
    drop(lane);
    assert_eq!(Arc::strong_count(&buffer), 2);

    // The detached thread still has all that it needs to finish the abort.
    unblock.send(()).unwrap();
    assert_eq!(read.recv_timeout(LONG), Ok(9));
    assert_returned!(behind, OpError::Aborted);
}

#[test]
fn an_engine_dropped_by_its_own_callback_stops_without_joining_itself() {
    in_both_modes(|builder| {
        let engine = builder.grace(std::time::Duration::MAX).build().unwrap();
        let lanes = [(); 2].map(|()| engine.lane(Direction::Send));
        let stuck = lanes[0].submit(Never).unwrap();
        lanes[1].submit_then(Carry(()), Options::new(), move |_| drop(engine)).unwrap();
        // One pass is enough: the thread that is driving finishes what the callback began.
        if lanes[0].engine().poll() {
            assert!(stuck.is_resolved());
        }
        assert_returned!(stuck, OpError::Aborted);
    });
}

#[test]
fn a_stopped_engine_breaks_the_cycles_of_ops_that_hold_their_own_lanes() {
    in_both_modes(|builder| {
        let (engine, buffer) = (builder.build().unwrap(), Arc::new(()));
        let lane = engine.lane(Direction::Send);
        let held = (lane.clone(), engine.counter(), Arc::clone(&buffer));
        drop(lane.submit(op(move |_| (&held, Step::Parked).1)).unwrap());
        drop((lane, engine));
        assert_eq!(Arc::strong_count(&buffer), 1);
    });
}
