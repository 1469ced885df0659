//! One peer's process is stopped or killed, on real libfabric.

use std::fmt::Debug;
use std::time::Duration;

use pinlane::buffer::Pool;
use pinlane::domain::{Libfabric, LibfabricOptions, ProviderBehaviour};
use pinlane::progress::{OpError, Options, Ticket, WaitError};
use pinlane::transport::{Tag, TransportError};

use crate::job::{Fabric, Member, PATIENCE, TAG, cause, done, failed, pattern};
use crate::victim::{Contact, EXPOSED_LEN, LAST_WORDS, VICTIM, job_with_victim};

on_transports!([tcp, shm] {
    a_full_backlog_for_a_killed_peer_fails_and_the_others_are_served,
    a_full_backlog_for_a_stopped_peer_holds_up_no_other,
    a_long_send_that_a_killed_peer_never_matched_fails,
    a_receive_from_a_lost_peer_first_takes_what_has_arrived,
    a_stopped_peer_is_not_taken_for_dead,
    writes_and_sends_under_way_when_a_peer_is_killed_fail_with_peer_lost,
    a_send_to_a_peer_that_died_before_first_contact_holds_up_no_other,
});

/// With the other ops of a test, this stays under an engine's limit.
const BACKLOG: usize = 4000;

fn pool(member: &Member, len: usize) -> Pool {
    Pool::builder(len).domain(member.endpoint.domain().clone()).build().unwrap()
}

fn backlog(from: &Member, len: usize) -> Vec<Ticket<impl Debug + use<>>> {
    let pool = pool(from, len);
    let send =
        |_| from.sends.submit(from.endpoint.send(VICTIM, TAG, pool.take().unwrap())).unwrap();
    (0..BACKLOG).map(send).collect()
}

fn assert_served(from: &Member, to: &Member) {
    let version = Libfabric::version(&LibfabricOptions::new()).unwrap();
    let mut faults = ProviderBehaviour::of(from.endpoint.name(), version).faults();
    // With this fault a long message arrives, but its send completes only after all earlier ones.
    let completes_in_order = faults.any(|fault| fault.name() == "long-send-blocks");
    for len in [0, 4096, 64 << 10, 1 << 20] {
        let sent = from.send(to, TAG, pattern(len, 3));
        assert!(to.receive(from, TAG, len) == pattern(len, 3));
        if len <= 4096 || !completes_in_order {
            done(sent);
        }
    }
}

/// Each has succeeded or lost its peer, and the last has lost it.
#[track_caller]
fn assert_lost<O: Debug>(mut tickets: Vec<Ticket<O>>) {
    assert_eq!(cause(&failed(tickets.pop().unwrap())), TransportError::PeerLost);
    for mut ticket in tickets {
        if let Err(failure) = ticket.wait(PATIENCE).unwrap() {
            assert_eq!(cause(&failure), TransportError::PeerLost);
        }
    }
}

fn a_full_backlog_for_a_killed_peer_fails_and_the_others_are_served(fabric: Fabric) {
    let ([a, b], mut victim) = job_with_victim(fabric, Contact::Made);
    victim.stop();
    let tickets = backlog(&a, 64 << 10);
    victim.kill();
    assert_served(&a, &b);
    assert_lost(tickets);
    assert_eq!(a.refusal(a.endpoint.send(VICTIM, TAG, a.buffer("x"))), TransportError::PeerLost);
    assert_served(&a, &b);
}

fn a_full_backlog_for_a_stopped_peer_holds_up_no_other(fabric: Fabric) {
    for len in [8, 4096, 64 << 10] {
        let ([a, b], victim) = job_with_victim(fabric, Contact::Made);
        victim.stop();
        let last = backlog(&a, len).pop().unwrap();
        assert_served(&a, &b);
        // Sockets' buffers may have taken all the short ones. Others wait on our side.
        if len > 4096 {
            last.cancel();
            assert!(failed(last).op.is_some());
        }
    }
}

fn a_long_send_that_a_killed_peer_never_matched_fails(fabric: Fabric) {
    let ([a, _b], mut victim) = job_with_victim(fabric, Contact::Made);
    let send = a.endpoint.send(VICTIM, TAG, a.buffer(vec![0; 4 << 20]));
    let mut ticket = a.sends.submit(send).unwrap();
    assert_eq!(ticket.wait(Duration::from_millis(50)).unwrap_err(), WaitError::TimedOut);
    victim.kill();
    assert_lost(vec![ticket]);
}

fn a_receive_from_a_lost_peer_first_takes_what_has_arrived(fabric: Fabric) {
    let ([a, _b], mut victim) = job_with_victim(fabric, Contact::Made);
    let receive =
        |tag| a.receives.submit(a.endpoint.recv(VICTIM, tag, a.buffer([0; 100]))).unwrap();
    let posted_before = receive(Tag::new(1));
    victim.kill();
    assert_lost(vec![
        a.sends.submit(a.endpoint.send(VICTIM, TAG, a.buffer(vec![0; 1 << 20]))).unwrap(),
    ]);

    let [first, second, third] = [(); 3].map(|()| receive(LAST_WORDS));
    assert_eq!(done(first).buffer()[..], pattern(100, 1));
    assert_eq!(done(second).received(), 0);
    for failure in [failed(third), failed(posted_before)] {
        assert_eq!((cause(&failure), failure.op.is_some()), (TransportError::PeerLost, true));
    }
}

fn a_stopped_peer_is_not_taken_for_dead(fabric: Fabric) {
    let ([a, _b], victim) = job_with_victim(fabric, Contact::Made);
    victim.stop();
    let write = |options| {
        let write = a.endpoint.write(VICTIM, &victim.key, a.buffer(vec![1; EXPOSED_LEN]));
        a.sends.submit_with(write.pipelined(), options).unwrap()
    };
    let (patient, hasty) =
        (write(Options::new()), write(Options::new().timeout(Duration::from_secs(1))));
    // A NIC serves a stopped process.
    if let Err(failure) = { hasty }.wait(PATIENCE).unwrap() {
        assert!(matches!(failure.error, OpError::TimedOut), "{failure}");
    }
    victim.resume();
    done(patient);
    assert_eq!(
        done(a.sends.submit(a.endpoint.read(VICTIM, &victim.key, a.buffer([0]))).unwrap()).buffer()
            [0],
        1
    );
}

fn writes_and_sends_under_way_when_a_peer_is_killed_fail_with_peer_lost(fabric: Fabric) {
    let ([a, b], mut victim) = job_with_victim(fabric, Contact::Made);
    victim.stop();
    let (pool, key) = (pool(&a, 1 << 20), victim.key);
    let write = || {
        a.sends.submit(a.endpoint.write(VICTIM, &key, pool.take().unwrap()).pipelined()).unwrap()
    };
    let send = || a.sends.submit(a.endpoint.send(VICTIM, TAG, pool.take().unwrap())).unwrap();
    let (mut writes, sends): (Vec<_>, Vec<_>) = (0..32).map(|_| (write(), send())).unzip();
    assert_served(&a, &b);
    victim.kill();
    assert_lost(sends);
    writes.push(write());
    assert_lost(writes);
}

fn a_send_to_a_peer_that_died_before_first_contact_holds_up_no_other(fabric: Fabric) {
    let ([a, b], mut victim) = job_with_victim(fabric, Contact::NotYet);
    victim.stop();
    let send = a.endpoint.send(VICTIM, TAG, a.buffer("first"));
    let ticket =
        a.sends.submit_with(send, Options::new().timeout(Duration::from_secs(10))).unwrap();
    assert_served(&a, &b);
    assert!(!ticket.is_resolved());
    victim.kill();
    let failure = failed(ticket);
    assert!(failure.op.is_some());
    // A hardware provider says nothing of a peer that it has never reached.
    if matches!(fabric, Fabric::Provider("tcp;ofi_rxm" | "shm")) {
        assert_eq!(cause(&failure), TransportError::PeerLost);
    }
}
