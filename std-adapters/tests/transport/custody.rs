//! Who has a buffer, when an op ends early or its owner lets go.

use std::time::Duration;

use pinlane::buffer::{Entry, Pool};
use pinlane::progress::{Context, Custody, Op, OpError, Options, Step};
use pinlane::transport::{RecvOp, Tag, TransportError};
use pinlane_test_support::with_a_panicking_subscriber;

use crate::job::{Fabric, Member, PATIENCE, TAG, cause, done, failed, inline, join, threaded};

on_transports!({
    a_forgotten_ticket_and_a_dropped_pool_leave_the_receive_alive,
    a_cancelled_receive_gives_its_buffer_back_and_takes_no_message,
    a_reused_receive_that_takes_no_message_reports_none,
    stopping_the_engine_frees_a_posted_receive,
    dropping_the_endpoint_fails_its_ops_and_frees_their_buffers,
    an_op_dropped_in_flight_leaks_its_buffer_rather_than_free_it,
    a_long_send_to_a_stopped_peer_meets_its_deadline_and_is_retained_until_the_peer_resumes,
});

/// Returns once every op submitted to `member`'s receive lane is posted, because they start in order.
fn wait_until_posted(member: &Member) {
    let sent = member.send(member, Tag::new(99), "mark");
    member.receive(member, Tag::new(99), 4);
    done(sent);
}

fn wait_for_entry(member: &Member, pool: &Pool) {
    member.engine.wait_until(PATIENCE, || pool.try_take().is_some()).unwrap();
}

fn a_forgotten_ticket_and_a_dropped_pool_leave_the_receive_alive(fabric: Fabric) {
    let [a, b] = fabric.job();
    let pool = b.pool_of_one(1 << 20);
    std::mem::forget(b.receives.submit(b.endpoint.recv(a.rank(), TAG, pool.take().unwrap())));
    wait_until_posted(&b);
    drop(pool);
    // Had the chunk been unmapped, this would fault.
    let sent = [a.send(&b, TAG, vec![1; 1 << 20]), a.send(&b, TAG, "second")];
    assert_eq!(b.receive(&a, TAG, 8), b"second");
    drop(sent.map(done));
    b.engine.drain(PATIENCE).unwrap();
}

fn a_cancelled_receive_gives_its_buffer_back_and_takes_no_message(fabric: Fabric) {
    let [a, b] = fabric.job();
    let pool = b.pool_of_one(8);
    let ticket = b.receives.submit(b.endpoint.recv(a.rank(), TAG, pool.take().unwrap())).unwrap();
    wait_until_posted(&b);
    ticket.cancel();
    let failure = failed(ticket);
    assert!(matches!(failure.error, OpError::Cancelled));
    assert_eq!(failure.op.expect("the provider cancels receives").received(), 0);
    wait_for_entry(&b, &pool);

    let sent = a.send(&b, TAG, "later");
    assert_eq!(b.receive(&a, TAG, 8), b"later");
    done(sent);
}

fn a_reused_receive_that_takes_no_message_reports_none(fabric: Fabric) {
    let [only] = fabric.job();
    let fill = |receive| {
        let sent = only.send(&only, TAG, "first");
        let receive: RecvOp<_> = done(only.receives.submit(receive).unwrap());
        assert_eq!(receive.received(), 5);
        done(sent);
        receive
    };
    let receive = fill(only.endpoint.recv(only.rank(), TAG, only.buffer([0; 8])));

    let never = only.engine.counter();
    let held = only.receives.submit_with(receive, Options::new().hold(&never, 1)).unwrap();
    held.cancel();
    let receive = failed(held).op.unwrap();
    assert_eq!(receive.received(), 0);

    let elsewhere = inline();
    let refused = elsewhere.lane(only.receives.direction()).submit(fill(receive)).unwrap();
    assert_eq!(failed(refused).op.unwrap().received(), 0);
}

fn stopping_the_engine_frees_a_posted_receive(fabric: Fabric) {
    let [only] = fabric.job();
    let ticket =
        only.receives.submit(only.endpoint.recv(only.rank(), TAG, only.buffer([5; 8]))).unwrap();
    wait_until_posted(&only);
    only.engine.abort();
    let failure = failed(ticket);
    assert!(matches!(failure.error, OpError::Aborted));
    assert_eq!(failure.op.unwrap().buffer()[..], [5; 8]);
}

fn dropping_the_endpoint_fails_its_ops_and_frees_their_buffers(fabric: Fabric) {
    let [only] = fabric.job();
    let receive = || only.endpoint.recv(only.rank(), TAG, only.buffer([0; 8]));
    let (posted, late) = (only.receives.submit(receive()).unwrap(), receive());
    wait_until_posted(&only);
    drop(only.endpoint);
    for failure in [failed(posted), failed(only.receives.submit(late).unwrap())] {
        assert_eq!(cause(&failure), TransportError::Closed);
        assert!(failure.op.is_some());
    }
}

/// Posts a receive, and then wrongly drops it and claims to be done.
#[derive(Debug)]
struct Careless(Option<RecvOp<Entry>>);

impl Op for Careless {
    fn poll(&mut self, cx: &mut Context<'_>) -> Step {
        assert!(matches!(self.0.take().unwrap().poll(cx), Step::Parked));
        Step::Done
    }

    fn stop(&mut self, _: &mut Context<'_>) -> Custody {
        Custody::Released
    }
}

fn an_op_dropped_in_flight_leaks_its_buffer_rather_than_free_it(fabric: Fabric) {
    let [only] = fabric.job();
    let pool = only.pool_of_one(8);
    let receive = only.endpoint.recv(only.rank(), TAG, pool.take().unwrap());
    done(only.receives.submit(Careless(Some(receive))).unwrap());
    assert!(pool.try_take().is_none());
    // It does not keep later messages from their receives.
    wait_until_posted(&only);
    for message in ["", "late"] {
        let sent = only.send(&only, TAG, message);
        assert_eq!(only.receive(&only, TAG, 8), message.as_bytes());
        done(sent);
    }
}

#[test]
fn an_op_dropped_in_flight_leaks_its_buffer_even_if_reporting_that_panics() {
    with_a_panicking_subscriber("pinlane::transport", || {
        let [only] = Fabric::Embedded.job();
        let pool = only.pool_of_one(8);
        let receive = only.endpoint.recv(only.rank(), TAG, pool.take().unwrap());
        let mut ticket = only.receives.submit(Careless(Some(receive))).unwrap();
        drop(ticket.wait(PATIENCE).unwrap());
        // Stopping the thread empties its caches into the pool.
        drop(only);
        assert!(pool.try_take().is_none());
    });
}

#[test]
fn an_op_that_leaks_does_not_keep_a_closed_endpoint_from_failing_the_others() {
    // shm cannot withdraw a long send, so its endpoint closes with that still pending.
    let [a, b] = join(crate::job::shm().open(), [inline(), inline()]);
    let greeting = a.send(&b, TAG, "hello");
    a.engine.wait_until(PATIENCE, || !b.engine.poll() && greeting.is_resolved()).unwrap();
    while b.engine.poll() {}

    let pool = a.pool_of_one(8);
    let receive = a.endpoint.recv(b.rank(), TAG, pool.take().unwrap());
    done(a.receives.submit(Careless(Some(receive))).unwrap());
    let send = a.send(&b, TAG, vec![0; a.endpoint.max_message_len().min(64 << 20)]);
    while a.engine.poll() {}
    drop(a.endpoint);
    while a.engine.poll() {}
    assert!(send.is_resolved());
    let failure = failed(send);
    assert_eq!((cause(&failure), failure.op.is_none()), (TransportError::Closed, true));
}

fn a_long_send_to_a_stopped_peer_meets_its_deadline_and_is_retained_until_the_peer_resumes(
    fabric: Fabric,
) {
    // An inline engine that nobody polls is a stopped rank.
    let [a, b] = join(fabric.open(), [threaded(), inline()]);
    let greeting = a.send(&b, TAG, "hello");
    b.receive(&a, TAG, 8);
    b.engine.wait_until(PATIENCE, || greeting.is_resolved()).unwrap();

    let len = a.endpoint.max_message_len().min(64 << 20);
    let pool = a.pool_of_one(len);
    let mut entry = pool.take().unwrap();
    entry[len - 1] = 42;
    let deadline = Options::new().timeout(Duration::from_millis(500));
    let failure =
        failed(a.sends.submit_with(a.endpoint.send(b.rank(), TAG, entry), deadline).unwrap());
    assert!(matches!(failure.error, OpError::TimedOut), "{failure}");
    assert!(failure.op.is_none());
    assert_eq!(a.engine.drain(Duration::from_millis(100)).unwrap_err().stuck.len(), 1);
    assert_eq!(a.engine.snapshot(PATIENCE).unwrap().retained.len(), 1);
    assert!(pool.try_take().is_none());

    assert_eq!(b.receive(&a, TAG, len)[len - 1], 42);
    wait_for_entry(&b, &pool);
    a.engine.drain(PATIENCE).unwrap();
}
