//! The engine's own waits sleep until they are woken. One that napped would sleep hundreds of times.

use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use pinlane::progress::{Direction, Engine, EngineBuilder, Options};

use crate::support::*;

fn in_both_modes_with_short_naps(test: impl Fn(EngineBuilder)) {
    in_both_modes(|builder| test(builder.max_backoff(Duration::from_micros(100))));
}

/// Runs `wait`, which only `end` can end, and which has no timeout to fall back on.
#[track_caller]
fn assert_woken(wait: impl FnOnce() + Send, end: impl FnOnce()) {
    let slept = thread::scope(|scope| {
        let waiter = scope.spawn(|| {
            let before = sleeps();
            wait();
            sleeps() - before
        });
        thread::sleep(SHORT * 40);
        assert!(!waiter.is_finished());
        end();
        waiter.join().unwrap()
    });
    assert!(slept < 50, "it slept {slept} times");
}

#[test]
fn a_wait_for_room_is_woken_by_a_ticket_a_dropped_submitter_or_the_engine() {
    in_both_modes_with_short_naps(|builder| {
        let engine = builder.max_in_flight(16).build().unwrap();
        let (lane, counter) = (engine.lane(Direction::Send), engine.counter());
        let mut tickets: Vec<_> = (0..15).map(|_| lane.submit(Carry(())).unwrap()).collect();
        let mut submitter = engine.submitter();
        submitter.wait(&mut lane.submit(Carry(())).unwrap(), LONG).unwrap().unwrap();
        let held = Options::new().hold(&counter, 1).wait_for_room(Duration::MAX);
        let submit = || drop(lane.submit_with(Carry(()), held).unwrap());
        assert_woken(submit, || _ = done(tickets.pop().unwrap()));
        assert_woken(submit, || drop(submitter));
        assert_woken(submit, || counter.release(1));
    });
}

#[test]
fn a_drain_and_a_shutdown_are_woken_when_the_last_op_ends() {
    in_both_modes_with_short_naps(|builder| {
        let engine = builder.build().unwrap();
        let [first, second] = [(); 2].map(|()| engine.lane(Direction::Send));
        let ticket = first.submit(Never).unwrap();
        assert_woken(|| engine.drain(Duration::MAX).unwrap(), || ticket.cancel());
        let ticket = second.submit(Never).unwrap();
        assert_woken(|| engine.shutdown(Duration::MAX).unwrap(), || ticket.cancel());
    });
}

#[test]
fn a_snapshot_is_woken_when_a_busy_driver_gets_to_it() {
    in_both_modes_with_short_naps(|builder| {
        let (engine, entered) = (builder.build().unwrap(), Flag::default());
        let ((unblock, blocked), inside) = (mpsc::channel(), entered.clone());
        let callback = move |_| (inside.raise(), blocked.recv().unwrap()).1;
        engine.lane(Direction::Send).submit_then(Carry(()), Options::new(), callback).unwrap();
        thread::scope(|scope| {
            scope.spawn(|| engine.poll());
            until(|| entered.is_up());
            let snapshot = || drop(engine.snapshot(Duration::MAX).unwrap());
            assert_woken(snapshot, || unblock.send(()).unwrap());
        });
    });
}

#[test]
fn a_thread_that_stands_by_is_woken_when_the_driver_resolves_its_ticket() {
    let engine: Engine = sleepy().inline().build().unwrap();
    let [mut long, mut short] =
        [(); 2].map(|()| engine.lane(Direction::Send).submit(Never).unwrap());
    let counter = engine.counter();
    let held = Options::new().hold(&counter, 1);
    let mut released = engine.lane(Direction::Send).submit_with(Carry(()), held).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| long.wait(LONG).unwrap().unwrap_err());
        thread::sleep(SHORT * 4);
        assert_woken(|| drop(released.wait(Duration::MAX).unwrap()), || counter.release(1));
        assert_woken(|| drop(short.wait(Duration::MAX).unwrap()), || engine.abort());
    });
}
