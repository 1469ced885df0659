//! Closing at awkward moments, on real providers. A crash or a hang on either side fails the test.

use std::sync::mpsc::Receiver;
use std::time::Duration;
use std::{fs, thread};

use pinlane::buffer::Local;
use pinlane::domain::{Libfabric, LibfabricOptions};
use pinlane::transport::TransportError;
use pinlane_test_support::{error_log, isolated};

use crate::job::{B, PATIENCE, TAG, cause, finish, start, zeroed};
use crate::peer::{LONG, Peer, Rendezvous, Side};

const TCP: &str = "tcp;ofi_rxm";

/// rxm would send this in segments, so we send it in fragments.
const SEGMENTED: usize = 100_000;

/// Our ops and the peer's, how many of each, and their length.
type Moment = (&'static [&'static str], &'static [&'static str], usize, usize);

const READING: Moment = (&["read"], &[], 1, LONG);
const RECEIVING: Moment = (&["recv"], &["send"], 1, LONG);
const TARGET_OF_A_WRITE: Moment = (&[], &["write"], 1, LONG);
const TARGET_OF_A_READ: Moment = (&[], &["read"], 1, LONG);
const LONG_SEND_UNMATCHED: Moment = (&["send"], &[], 1, LONG);
const LONG_SEND_BEING_READ: Moment = (&["send"], &["recv"], 1, LONG);
const SENDS_QUEUED: Moment = (&["send"], &[], 900, 12_000);
const EARLY_SEGMENTS: Moment = (&[], &["send"], 200, SEGMENTED);

const MOMENTS: [Moment; 12] = [
    READING,
    RECEIVING,
    TARGET_OF_A_WRITE,
    TARGET_OF_A_READ,
    SENDS_QUEUED,
    EARLY_SEGMENTS,
    (&["recv"], &["send"], 200, SEGMENTED),
    (&[], &["send"], 1, LONG),
    (&[], &["send"], 900, 12_000),
    (&["write"], &[], 1, LONG),
    LONG_SEND_UNMATCHED,
    LONG_SEND_BEING_READ,
];

#[derive(Clone, Copy, Debug)]
enum Ending {
    DropEndpoint,
    Shutdown,
    Abort,
}

const ENDINGS: [Ending; 3] = [Ending::DropEndpoint, Ending::Shutdown, Ending::Abort];

fn version() -> (u16, u16) {
    Libfabric::version(&LibfabricOptions::new()).unwrap()
}

/// Runs `test` in a process of its own, with a peer and the log of errors.
fn with_a_peer(test: impl FnOnce(Peer, &Receiver<String>)) {
    if !Peer::serve() {
        isolated(
            |_| {},
            || {
                let (subscriber, errors) = error_log();
                tracing::subscriber::set_global_default(subscriber).unwrap();
                test(Peer::start(), &errors);
            },
        );
    }
}

/// Runs `test` with one peer that uses our rendezvous, and one that uses the provider's.
fn with_each_rendezvous(test: impl Fn(Peer, &Receiver<String>)) {
    with_a_peer(|peer, errors| {
        test(peer, errors);
        let mut peer = Peer::start();
        peer.rendezvous = Rendezvous::Providers;
        test(peer, errors);
    });
}

/// Starts the transfers, and stops the peer part of the way through.
fn reach(peer: &mut Peer, side: &mut Side, (ours, theirs, count, len): Moment) {
    ours.iter().for_each(|kind| side.submit(kind, count, len));
    theirs.iter().for_each(|kind| _ = peer.order(&format!("{kind} {count} {len}")));
    for _ in 0..2 {
        side.engine.poll();
        peer.order("poll");
    }
}

/// Lets go of everything, the domain last. After a shutdown, it gives the count of leaked ops.
fn end(side: Side, ending: Ending) -> Option<usize> {
    let Side { engine, endpoint, target, .. } = side;
    let domain = endpoint.domain().clone();
    let mut leaked = None;
    match ending {
        Ending::DropEndpoint => {
            drop(endpoint);
            (0..10).for_each(|_| _ = engine.poll());
            engine.abort();
        }
        Ending::Shutdown => {
            leaked = Some(engine.shutdown(Duration::ZERO).map_or_else(|r| r.leaked, |()| 0));
            drop(endpoint);
        }
        Ending::Abort => {
            engine.abort();
            drop(endpoint);
        }
    }
    drop((target, domain));
    leaked
}

/// Has the peer meet what we left, and close. rxm looks at its connections every 10 ms.
fn let_the_peer_finish(peer: &mut Peer) {
    for _ in 0..15 {
        peer.order("poll");
        thread::sleep(Duration::from_millis(1));
    }
    peer.order("close");
}

fn sockets() -> usize {
    let links = fs::read_dir("/proc/self/fd").unwrap().map(|fd| fs::read_link(fd.unwrap().path()));
    links.flatten().filter(|link| link.to_string_lossy().starts_with("socket:")).count()
}

/// Returns once tcp has dropped the connection.
fn kill(peer: Peer, side: &Side) {
    let before = sockets();
    drop(peer);
    side.engine.wait_until(PATIENCE, || sockets() < before).unwrap();
}

/// At each moment, the endpoint either frees its sockets or says why not.
fn close_at_every_moment(provider: &str) {
    with_a_peer(|mut peer, errors| {
        // The library keeps a few descriptors from its first use on.
        end(peer.connect(provider), Ending::Abort);
        peer.order("close");
        for (moment, ending) in MOMENTS.into_iter().zip(ENDINGS.into_iter().cycle()) {
            println!("{moment:?} {ending:?}");
            let before = sockets();
            let mut side = peer.connect(provider);
            reach(&mut peer, &mut side, moment);
            end(side, ending);
            let logged: Vec<_> = errors.try_iter().collect();
            let reported = logged.iter().any(|line| line.contains("cannot close"));
            assert!(sockets() == before || reported, "{logged:?}");
            let_the_peer_finish(&mut peer);
        }
    });
}

#[test]
fn tcp_closes_or_reports_at_every_moment() {
    close_at_every_moment(TCP);
}

#[test]
fn tcp_named_alone_closes_or_reports_at_every_moment() {
    close_at_every_moment("tcp");
}

#[test]
fn shm_closes_or_reports_at_every_moment() {
    close_at_every_moment("shm");
}

#[test]
fn sockets_closes_or_reports_at_every_moment() {
    close_at_every_moment("sockets");
}

#[test]
fn a_part_received_read_or_receive_is_reported_where_closing_would_crash() {
    with_each_rendezvous(|mut peer, errors| {
        let is_read_stuck = version() < (1, 18);
        let is_receive_stuck = match peer.rendezvous {
            Rendezvous::Ours => is_read_stuck,
            Rendezvous::Providers => !((1, 18)..(1, 20)).contains(&version()),
        };
        let is_stuck = [is_read_stuck, is_receive_stuck];
        for (moment, is_stuck) in [READING, RECEIVING].into_iter().zip(is_stuck) {
            for ending in ENDINGS {
                let mut side = peer.connect(TCP);
                reach(&mut peer, &mut side, moment);
                let leaked = end(side, ending);
                assert!(leaked.is_none_or(|leaked| leaked == is_stuck.into()), "{moment:?}");
                let logged: Vec<_> = errors.try_iter().collect();
                let reported = logged.iter().any(|line| line.contains("may have partly arrived"));
                assert_eq!(reported, is_stuck, "{moment:?} {ending:?} {logged:?}");
                peer.order("close");
            }
        }
    });
}

#[test]
fn tcp_frees_its_sockets_whenever_that_is_safe() {
    const IDLE: Moment = (&[], &[], 0, 0);
    const UNMATCHED_RECEIVES: Moment = (&["recv"], &[], 10, SEGMENTED);
    const WHOLE_EARLY_MESSAGES: Moment = (&[], &["send"], 2, 20_000);
    with_a_peer(|mut peer, errors| {
        end(peer.connect(TCP), Ending::Abort);
        peer.order("close");
        let before = sockets();
        for moment in [
            IDLE,
            UNMATCHED_RECEIVES,
            WHOLE_EARLY_MESSAGES,
            TARGET_OF_A_WRITE,
            TARGET_OF_A_READ,
            SENDS_QUEUED,
            LONG_SEND_UNMATCHED,
            LONG_SEND_BEING_READ,
        ] {
            let mut side = peer.connect(TCP);
            reach(&mut peer, &mut side, moment);
            assert_eq!(end(side, Ending::Shutdown), Some(0), "{moment:?}");
            assert_eq!((sockets(), errors.try_recv().ok()), (before, None), "{moment:?}");
            peer.order("close");
        }
    });
}

#[test]
fn a_read_whose_peer_is_killed_half_way_fails_and_the_endpoint_closes() {
    with_a_peer(|mut peer, errors| {
        let mut side = peer.connect(TCP);
        reach(&mut peer, &mut side, READING);
        drop(peer);
        side.engine.drain(PATIENCE).unwrap();
        assert_eq!((end(side, Ending::Shutdown), errors.try_recv().ok()), (Some(0), None));
    });
}

#[test]
fn a_peer_survives_our_closing_before_it_has_answered_first_contact() {
    with_a_peer(|mut peer, _| {
        for provider in [TCP, "shm", "sockets"] {
            println!("{provider}");
            let mut side = peer.open(provider);
            side.submit("send", 1, 1);
            (0..3).for_each(|_| _ = side.engine.poll());
            end(side, Ending::Abort);
            let_the_peer_finish(&mut peer);
        }
    });
}

#[test]
fn a_peer_may_be_killed_in_the_middle_of_its_messages() {
    with_a_peer(|mut peer, errors| {
        let mut side = peer.connect(TCP);
        reach(&mut peer, &mut side, EARLY_SEGMENTS);
        kill(peer, &side);
        // Whole messages come first, and then the loss. Only a send finds it between two of them.
        side.submit("send", 1, LONG);
        let receive = || side.endpoint.recv(B, TAG, zeroed::<Local>(&side.endpoint, SEGMENTED));
        let outcomes = std::iter::repeat_with(|| finish(start(&side.engine, receive())));
        let failure = outcomes
            .inspect(|outcome| assert!(outcome.iter().all(|op| op.received() == SEGMENTED)))
            .find_map(Result::err);
        assert_eq!(*cause(&failure.unwrap()), TransportError::PeerLost);
        assert_eq!((end(side, Ending::Shutdown), errors.try_recv().ok()), (Some(0), None));
    });
}

#[test]
fn receiving_a_long_message_after_its_only_sender_was_killed_fails_cleanly() {
    with_each_rendezvous(|mut peer, _| {
        let mut side = peer.connect(TCP);
        reach(&mut peer, &mut side, (&[], &["send"], 1, LONG));
        side.engine.poll();
        kill(peer, &side);
        let room = zeroed::<Local>(&side.endpoint, LONG);
        let failure = finish(start(&side.engine, side.endpoint.recv(B, TAG, room))).unwrap_err();
        assert_eq!(*cause(&failure), TransportError::PeerLost);
        assert_eq!(end(side, Ending::Shutdown), Some(0));
    });
}

#[test]
fn a_long_message_of_a_killed_sender_fails_cleanly_while_a_send_tries_to_reconnect() {
    with_each_rendezvous(|mut peer, _| {
        let mut side = peer.connect(TCP);
        reach(&mut peer, &mut side, (&[], &["send"], 8, 200_000));
        side.engine.poll();
        kill(peer, &side);
        side.submit("send", 1, 1);
        for polls in 0..8 {
            (0..polls).for_each(|_| _ = side.engine.poll());
            let room = zeroed::<Local>(&side.endpoint, 200_000);
            finish(start(&side.engine, side.endpoint.recv(B, TAG, room))).unwrap_err();
        }
        end(side, Ending::Shutdown);
    });
}
