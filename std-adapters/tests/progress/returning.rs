//! Getting a retained op back.

use std::pin::Pin;
use std::sync::mpsc;
use std::task::{self, Poll, Waker};

use pinlane::progress::{Direction, Engine, OpError, Options, WaitError};

use crate::support::*;

const RETURNED: Options<'static> = Options::new().return_retained();

#[test]
fn a_waiter_gets_the_op_once_the_device_lets_go_though_its_lane_fails_at_once() {
    in_both_modes(|builder| {
        let (engine, send) = (builder.build().unwrap(), Unstoppable::default());
        let lane = engine.lane(Direction::Send);
        let mut ticket = lane.submit_with(send.clone(), RETURNED).unwrap();
        engine.wait_until(LONG, || send.started.is_up()).unwrap();
        ticket.cancel();
        assert_returned!(lane.submit(Never).unwrap(), OpError::LaneFailed(_));
        assert_eq!(ticket.wait(SHORT).unwrap_err(), WaitError::TimedOut);
        assert_eq!(engine.snapshot(LONG).unwrap().retained.len(), 1);
        send.released.raise();
        assert_returned!(ticket, OpError::Cancelled);
        let counts = engine.audit(LONG).unwrap();
        assert_eq!(counts.available, counts.capacity);
    });
}

#[test]
fn a_task_and_a_callback_get_it_too_and_a_dropped_ticket_has_it_dropped() {
    let (engine, send) = (Engine::inline().unwrap(), Unstoppable::default());
    let (lane, (sender, called)) = (engine.independent_lane(Direction::Send), mpsc::channel());
    let fails = || FailsWhileSending(send.clone());
    lane.submit_then(fails(), RETURNED, move |outcome| sender.send(outcome).unwrap()).unwrap();
    let mut ticket = lane.submit_with(fails(), RETURNED).unwrap();
    drop(lane.submit_with(fails(), RETURNED).unwrap());
    settle(&engine);
    assert!(called.try_recv().is_err() && !ticket.is_resolved());
    send.released.raise();
    let awaited = loop {
        let mut cx = task::Context::from_waker(Waker::noop());
        if let Poll::Ready(outcome) = Pin::new(&mut ticket).poll(&mut cx) {
            break outcome;
        }
    };
    engine.drain(LONG).unwrap();
    for failure in [awaited, called.recv().unwrap()].map(Result::unwrap_err) {
        assert!(matches!(failure.error, OpError::Failed(_)) && failure.op.is_some());
    }
    assert!(!send.is_alive());
}

#[test]
fn a_waiter_is_told_if_the_op_is_leaked_instead() {
    in_both_modes(|builder| {
        let (engine, send) = (builder.build().unwrap(), Unstoppable::default());
        let ticket = engine.lane(Direction::Send).submit_with(send.clone(), RETURNED).unwrap();
        engine.wait_until(LONG, || send.started.is_up()).unwrap();
        ticket.cancel();
        while engine.snapshot(LONG).unwrap().retained.is_empty() {}
        assert_eq!(engine.shutdown(SHORT).unwrap_err().leaked, 1);
        let failure = failure(ticket);
        assert!(matches!(failure.error, OpError::Cancelled) && failure.op.is_none());
        assert!(send.is_alive());
    });
}
