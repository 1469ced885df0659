//! Sends that wait for their receiver's credit.

use std::time::Duration;

use pinlane::Rank;
use pinlane::buffer::{Registered, View};
use pinlane::progress::{Direction, Lane, OpError, Options, Ticket};
use pinlane::transport::{RecvOp, SendOp, Tag, TransportError, WithCredit};

use crate::job::{
    Fabric, Member, PATIENCE, TAG, cause, done, failed, faulty_pair, inline, pattern, threaded,
};
use crate::open::LENGTHS;

const CREDITS: Tag = Tag::new(8);
const LONG: usize = 300_000;

on_transports!([embedded, tcp, shm] {
    messages_of_every_length_keep_their_order,
    a_long_send_waits_where_it_can_be_cancelled,
    short_sends_run_only_so_far_ahead,
    a_receive_that_is_submitted_again_grants_one_credit,
    a_refused_receive_grants_no_credit,
    a_send_that_waits_fails_when_its_peer_goes,
    an_empty_view_needs_no_registration,
});

/// The embedded transport can recall a send.
mod beyond_recall {
    use super::*;

    on_transports!([tcp, shm] { a_send_that_is_cancelled_with_the_provider_has_used_its_credit });
}

/// One member's sends to another, or its receives from that.
struct End<'a>(&'a Member, Rank, Lane);

impl<'a> End<'a> {
    fn pair(from: &'a Member, to: &'a Member, ranks: (Rank, Rank)) -> (Self, Self) {
        let lane = |member: &Member, direction| member.engine.lane(direction);
        (Self(from, ranks.0, lane(from, Direction::Send)), Self(to, ranks.1, to.receives.clone()))
    }

    fn send(&self, bytes: Vec<u8>) -> Ticket<WithCredit<SendOp<Registered>>> {
        let send = self.0.endpoint.send(self.1, TAG, self.0.buffer(bytes));
        self.2.submit(send.with_credit(CREDITS)).unwrap()
    }

    fn receive_op(&self, room: usize) -> WithCredit<RecvOp<Registered>> {
        self.0.endpoint.recv(self.1, TAG, self.0.buffer(vec![0; room])).with_credit(CREDITS)
    }

    fn receive(&self, room: usize) -> Vec<u8> {
        let op = done(self.2.submit(self.receive_op(room)).unwrap());
        op.buffer()[..op.received()].to_vec()
    }

    /// Shows that a send of `len` bytes has no credit, and so never reaches the provider.
    fn expect_to_wait(&self, len: usize) {
        let send = self.0.endpoint.send(self.1, TAG, self.0.buffer(vec![0xBA; len]));
        let failure =
            failed(self.0.sends.submit_with(send.with_credit(CREDITS), briefly()).unwrap());
        assert!(matches!(failure.error, OpError::TimedOut), "{failure}");
        assert!(!failure.op.unwrap().is_sent());
    }
}

fn briefly() -> Options<'static> {
    Options::new().timeout(Duration::from_millis(50))
}

fn messages_of_every_length_keep_their_order(fabric: Fabric) {
    let [a, b] = fabric.job();
    let (sender, receiver) = End::pair(&a, &b, (b.rank(), a.rank()));
    let messages = || LENGTHS.repeat(3).into_iter().zip(0..).map(|(len, seed)| pattern(len, seed));
    let sends: Vec<_> = messages().map(|bytes| sender.send(bytes)).collect();
    for bytes in messages() {
        assert!(receiver.receive(LONG) == bytes);
    }
    sends.into_iter().for_each(|send| drop(done(send)));
    sender.expect_to_wait(LONG);
}

fn a_long_send_waits_where_it_can_be_cancelled(fabric: Fabric) {
    let [a, b] = fabric.strangers();
    let (sender, receiver) = End::pair(&a, &b, a.meet(&b));
    sender.expect_to_wait(LONG);
    let send = sender.send(pattern(LONG, 1));
    assert!(receiver.receive(LONG) == pattern(LONG, 1));
    done(send);
}

fn short_sends_run_only_so_far_ahead(fabric: Fabric) {
    let [a, b] = fabric.strangers();
    let (sender, receiver) = End::pair(&a, &b, a.meet(&b));
    (0..=255).for_each(|number| drop(done(sender.send(vec![number]))));
    sender.expect_to_wait(1);
    let last = sender.send(vec![1, 0]);
    (0..=255).for_each(|number| assert_eq!(receiver.receive(8), [number]));
    assert_eq!(receiver.receive(8), [1, 0]);
    done(last);
}

fn a_receive_that_is_submitted_again_grants_one_credit(fabric: Fabric) {
    let [a, b] = fabric.strangers();
    let (sender, receiver) = End::pair(&a, &b, a.meet(&b));
    let again = failed(receiver.2.submit_with(receiver.receive_op(LONG), briefly()).unwrap());
    let mut receive = again.op.unwrap();
    for seed in 0..2 {
        let ticket = receiver.2.submit(receive).unwrap();
        done(sender.send(pattern(LONG, seed)));
        receive = done(ticket);
        assert!(receive.buffer()[..] == pattern(LONG, seed));
    }
    sender.expect_to_wait(LONG);
}

fn a_send_that_is_cancelled_with_the_provider_has_used_its_credit(fabric: Fabric) {
    let [a, b] = fabric.open();
    let (a, b) = (Member::open(a, threaded()), Member::open(b, inline()));
    let (to, from) = b.meet(&a);
    let (sender, receiver) = End::pair(&a, &b, (from, to));
    let receive = receiver.2.submit(receiver.receive_op(LONG)).unwrap();
    b.flush(to);

    // The receiver is not driven from here on, so the send stays with the provider.
    let send = a.endpoint.send(from, TAG, a.buffer(pattern(LONG, 1))).with_credit(CREDITS);
    let mut retained = a.sends.submit_with(send, Options::new().return_retained()).unwrap();
    // Behind it in its lane, this ends once it is posted.
    a.flush(a.rank());
    retained.cancel();
    sender.expect_to_wait(LONG);
    assert!(done(receive).buffer()[..] == pattern(LONG, 1));
    b.engine.wait_until(PATIENCE, || retained.is_resolved()).unwrap();
    let send = retained.try_wait().unwrap().unwrap_or_else(|failure| failure.op.unwrap());
    assert!(send.is_sent());
    sender.expect_to_wait(LONG);
}

fn a_refused_receive_grants_no_credit(fabric: Fabric) {
    let [a, b] = fabric.strangers();
    let (sender, receiver) = End::pair(&a, &b, a.meet(&b));
    let foreign = b.endpoint.recv(receiver.1, TAG, a.buffer([0; 8]));
    assert_eq!(b.refusal(foreign.with_credit(CREDITS)), TransportError::NotRegistered);
    b.flush(receiver.1);
    sender.expect_to_wait(LONG);
}

fn a_send_that_waits_fails_when_its_peer_goes(fabric: Fabric) {
    let [a, b] = fabric.strangers();
    let (sender, _) = End::pair(&a, &b, a.meet(&b));
    let (send, _lane) = (sender.send(vec![0; LONG]), sender.2);
    drop(b);
    let failure = failed(send);
    assert_eq!(cause(&failure), TransportError::PeerLost);
    assert!(failure.op.is_some());
}

fn an_empty_view_needs_no_registration(fabric: Fabric) {
    let [a, b] = fabric.job();
    done(a.sends.submit(a.endpoint.send(b.rank(), TAG, View::empty())).unwrap());
    done(a.send(&b, TAG, "long"));
    let receive = || b.receives.submit(b.endpoint.recv(a.rank(), TAG, View::empty())).unwrap();
    assert_eq!(done(receive()).received(), 0);
    assert_eq!(cause(&failed(receive())), TransportError::Truncated { capacity: 0 });
}

#[test]
fn a_send_that_fails_leaves_its_credit_for_the_next() {
    let ([a, b], [faults, _]) = faulty_pair();
    let (sender, receiver) = End::pair(&a, &b, (b.rank(), a.rank()));
    let send = a.endpoint.send(b.rank(), TAG, a.buffer(vec![0; LONG])).with_credit(CREDITS);
    let doomed = a.receives.submit(send).unwrap();
    // After this it has posted the receive for its credit, so the fault is left for its message.
    done(a.send(&b, Tag::new(0), ""));
    faults.fail_transfers(1);
    let receive = receiver.2.submit(receiver.receive_op(LONG)).unwrap();
    assert_eq!(cause(&failed(doomed)), TransportError::Injected);
    done(sender.send(pattern(LONG, 1)));
    assert!(done(receive).buffer()[..] == pattern(LONG, 1));
}

#[test]
fn a_wrong_op_fails_without_waiting_for_a_credit() {
    let ([a, b], _) = faulty_pair();
    let foreign = a.endpoint.send(b.rank(), TAG, b.buffer(vec![0; LONG]));
    assert_eq!(a.refusal(foreign.with_credit(CREDITS)), TransportError::NotRegistered);
    let ([a, b], too_large) = (Fabric::Embedded.strangers(), Tag::new(u32::MAX));
    let (peer, _) = a.meet(&b);
    let is_too_large = |error| matches!(error, TransportError::TagTooLarge { .. });
    let (send, receive) =
        (a.endpoint.send(peer, TAG, View::empty()), a.endpoint.recv(peer, TAG, View::empty()));
    assert!(is_too_large(a.refusal(send.with_credit(too_large))));
    assert!(is_too_large(a.refusal(receive.with_credit(too_large))));
}
