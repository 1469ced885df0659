//! The failures that the embedded transport injects.

use std::time::Duration;

use pinlane::buffer::{Local, Registered};
use pinlane::progress::{Direction, OpError, Refusal, WaitError};
use pinlane::transport::TransportError;

use crate::job::{Fabric, PATIENCE, TAG, cause, done, failed, faulty_pair, inline, join};

#[test]
fn a_refused_post_is_retried_and_keeps_its_place() {
    let ([a, b], [faults, _]) = faulty_pair();
    faults.refuse_posts(50);
    let sent = [a.send(&b, TAG, "first"), a.send(&b, TAG, "second")];
    assert_eq!([b.receive(&a, TAG, 8), b.receive(&a, TAG, 8)], [&b"first"[..], b"second"]);
    drop(sent.map(done));
}

#[test]
fn a_failed_transfer_fails_its_lane_and_no_other() {
    let ([a, b], [faults, _]) = faulty_pair();
    let lane = a.engine.lane(Direction::Send);
    let send = || lane.submit(a.endpoint.send(b.rank(), TAG, a.buffer("lost"))).unwrap();
    faults.fail_transfers(1);
    assert_eq!(cause(&failed(send())), TransportError::Injected);
    assert!(matches!(failed(send()).error, OpError::LaneFailed(_)));
    done(a.send(&b, TAG, "kept"));
    assert_eq!(b.receive(&a, TAG, 8), b"kept");
}

#[test]
fn a_fatal_error_resolves_everything_and_refuses_new_work() {
    let ([a, b], [faults, _]) = faulty_pair();
    let receive = || a.endpoint.recv(b.rank(), TAG, a.buffer([0; 8]));
    let tickets = [(); 3].map(|()| a.receives.submit(receive()).unwrap());
    faults.fail_fatally();
    for failure in tickets.map(failed) {
        assert!(matches!(failure.error, OpError::Fatal(_)) && failure.op.is_some(), "{failure}");
        assert_eq!(cause(&failure), TransportError::Injected);
    }
    let refusal = a.receives.submit(receive()).unwrap_err().reason;
    assert!(matches!(refusal, Refusal::Stopped(OpError::Fatal(_))));
}

#[test]
fn a_paused_port_answers_only_once_it_resumes() {
    let ([a, b], [_, faults]) = faulty_pair();
    faults.pause();
    let mut sent = a.send(&b, TAG, "wait");
    assert_eq!(sent.wait(Duration::from_millis(50)).unwrap_err(), WaitError::TimedOut);
    faults.resume();
    done(sent);
}

#[test]
fn a_killed_port_fails_what_was_waiting_for_it_and_what_comes_later() {
    let ([a, b], [_, faults]) = faulty_pair();
    let offered = a.send(&b, TAG, vec![0; 100_000]);
    done(a.send(&b, TAG, "behind the offer"));
    faults.kill();
    assert_eq!(cause(&failed(offered)), TransportError::PeerLost);
    assert_eq!(cause(&failed(a.send(&b, TAG, "later"))), TransportError::PeerLost);
}

#[test]
fn a_sender_that_closes_in_mid_message_fails_the_receive_at_every_stage() {
    for rounds in 0..4 {
        let [a, b] = join(Fabric::Embedded.open(), [inline(), inline()]);
        let _sent = a.send(&b, TAG, vec![0; 1 << 20]);
        a.engine.poll();
        let received =
            b.receives.submit(b.endpoint.recv(a.rank(), TAG, b.buffer(vec![0; 1 << 20])));
        for round in 0..rounds {
            [&b, &a][round % 2].engine.poll();
        }
        drop(a);
        assert_eq!(cause(&failed(received.unwrap())), TransportError::PeerLost, "{rounds} rounds");
    }
}

#[test]
fn an_early_message_outlives_its_sender() {
    let [a, b] = Fabric::Embedded.job();
    done(a.send(&b, TAG, "last words"));
    let (from, room) = (a.rank(), b.buffer([0; 10]));
    a.engine.drain(PATIENCE).unwrap();
    drop(a);
    let received = done(b.receives.submit(b.endpoint.recv(from, TAG, room)).unwrap());
    assert_eq!(&received.buffer()[..], b"last words");
}

#[test]
fn corruption_flips_one_bit_of_one_transfer() {
    let ([a, b], [faults, _]) = faulty_pair();
    faults.corrupt_transfers(1);
    drop([a.send(&b, TAG, [0; 2]), a.send(&b, TAG, [0; 2])].map(done));
    assert_eq!([b.receive(&a, TAG, 2), b.receive(&a, TAG, 2)], [[0, 1], [0, 0]]);
}

#[test]
fn registration_and_deregistration_fail_on_request() {
    let ([a, _b], [faults, _]) = faulty_pair();
    let register = || Registered::<Local>::new(vec![0].into(), &[a.endpoint.domain().clone()]);
    faults.fail_registrations(1);
    assert!(register().unwrap_err().to_string().contains("injected"));
    faults.fail_deregistrations(1);
    assert!(register().unwrap().into_memory().is_err());
    assert!(register().unwrap().into_memory().is_ok());
}
