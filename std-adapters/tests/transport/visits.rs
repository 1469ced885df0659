//! Peers in other processes that die, stop, lag and restart.

use std::net::TcpListener;
use std::thread;
use std::time::Duration;

use pinlane::Rank;
use pinlane::progress::Options;
use pinlane::transport::{PeerEvent, Tag, Tags, TransportError};

use crate::job::{Fabric, Member, TAG, cause, contents, done, failed, inline, pattern, tcp};
use crate::open::{LENGTHS, message};
use crate::visitor::{Host, Visitor, if_visitor};

on_transports!([tcp, shm] {
    a_killed_peer_fails_the_receives_that_wait_for_it_and_can_join_again,
    a_stopped_peer_stays_a_peer_and_holds_up_no_other,
    a_peer_that_was_removed_while_stopped_reaches_nobody,
    a_flushed_message_outlives_its_senders_process,
    a_client_that_goes_before_the_server_has_looked_harms_nobody,
});

const GO_ON: &[u8] = b"go on";

/// The engine is inline, so a visitor that waits for the test holds none of a provider's locks.
fn join(fabric: Fabric, host: &mut Host) -> (Member, Rank) {
    let [transport] = fabric.open();
    let me = Member::open(transport, inline());
    let server = me.endpoint.add_peer(&host.hear()).unwrap();
    assert_eq!(me.newcomer(), server);
    (me, server)
}

fn invite(server: &Member, variables: &[(&str, String)]) -> (Visitor, Rank) {
    let mut visitor = Visitor::start(variables);
    visitor.tell(server.endpoint.address());
    (visitor, server.newcomer())
}

fn a_killed_peer_fails_the_receives_that_wait_for_it_and_can_join_again(fabric: Fabric) {
    if_visitor(|host| {
        let (me, server) = join(fabric, host);
        for len in LENGTHS {
            let request = me.receive_from(server, TAG, len);
            done(me.send_to(server, TAG, request));
        }
        me.flush(server);
        host.tell(GO_ON);
        host.hear();
    });
    let [server] = fabric.strangers();
    let any = server.post_any(Tag::new(1), 8);
    for life in 0..2 {
        let (mut visitor, peer) = invite(&server, &[]);
        for len in LENGTHS {
            done(server.send_to(peer, TAG, pattern(len, life)));
            assert!(server.receive_from(peer, TAG, len) == pattern(len, life), "{len}");
        }
        visitor.hear();
        done(server.send_to(peer, TAG, "for this life alone"));
        let receive = server.post(peer, TAG, 8);
        drop(visitor);
        assert_eq!(cause(&failed(receive)), TransportError::PeerLost);
        assert_eq!(server.event(), PeerEvent::Left(peer));
        server.endpoint.remove_peer(peer).unwrap();
    }
    assert!(!any.is_resolved());
}

fn a_stopped_peer_stays_a_peer_and_holds_up_no_other(fabric: Fabric) {
    if_visitor(|host| {
        let (me, server) = join(fabric, host);
        host.tell(GO_ON);
        host.hear();
        done(me.send_to(server, TAG, me.receive_from(server, TAG, 64)));
        me.flush(server);
    });
    let [server, other] = fabric.strangers();
    let (mut visitor, peer) = invite(&server, &[]);
    visitor.hear();
    visitor.stop();
    let (send, reply) = (server.send_to(peer, TAG, "late"), server.post(peer, TAG, 64));
    let flush = server.sends.submit(server.endpoint.flush(peer)).unwrap();

    let (to_server, source) = other.meet(&server);
    done(other.send_to(to_server, TAG, "past"));
    assert_eq!(message(&done(server.post_any(Tags::ANY, 64))), (source, TAG.get(), b"past".into()));
    // Long enough for it to be looked for, and asked again.
    thread::sleep(Duration::from_millis(1300));
    assert!(!flush.is_resolved() && !reply.is_resolved());

    visitor.resume();
    visitor.tell(GO_ON);
    assert_eq!(&done(reply).buffer()[..4], b"late");
    drop((done(send), done(flush)));
    visitor.finish();
}

fn a_peer_that_was_removed_while_stopped_reaches_nobody(fabric: Fabric) {
    if_visitor(|host| {
        let (me, server) = join(fabric, host);
        host.tell(GO_ON);
        host.hear();
        // These are on their way before it looks at what has come.
        let sends = LENGTHS.map(|len| me.send_to(server, TAG, pattern(len, 0)));
        assert_eq!(me.event(), PeerEvent::Left(server));
        drop(sends);
        let again = me.endpoint.add_peer(&me.endpoint.peer_address(server).unwrap()).unwrap();
        done(me.send_to(again, TAG, "again"));
        me.flush(again);
    });
    let [server] = fabric.strangers();
    let (mut visitor, peer) = invite(&server, &[]);
    visitor.hear();
    visitor.stop();
    let any = server.post_any(Tags::ANY, 300_000);
    server.endpoint.remove_peer(peer).unwrap();
    visitor.resume();
    visitor.tell(GO_ON);
    let again = server.newcomer();
    assert_ne!(again, peer);
    assert_eq!(message(&done(any)), (again, TAG.get(), b"again".into()));
    visitor.finish();
}

fn a_flushed_message_outlives_its_senders_process(fabric: Fabric) {
    if_visitor(|host| {
        let (me, server) = join(fabric, host);
        (0..100).for_each(|number| drop(done(me.send_to(server, TAG, pattern(3000, number)))));
        me.flush(server);
        std::mem::forget(me);
    });
    let [server] = fabric.strangers();
    let (visitor, peer) = invite(&server, &[]);
    visitor.finish();
    assert_eq!(server.event(), PeerEvent::Left(peer));
    for number in 0..100 {
        assert_eq!(server.receive_from(peer, TAG, 3000), pattern(3000, number));
    }
}

fn a_client_that_goes_before_the_server_has_looked_harms_nobody(fabric: Fabric) {
    if_visitor(|host| {
        let [transport] = fabric.open();
        let me = Member::open(transport, inline());
        let server = me.endpoint.add_peer(&host.hear()).unwrap();
        let briefly = Options::new().timeout(Duration::from_millis(20));
        failed(me.sends.submit_with(me.endpoint.flush(server), briefly).unwrap());
        drop(me);
        host.tell(GO_ON);
        host.hear();
    });
    let [transport, other] = fabric.open();
    let (server, other) =
        (Member::open(transport, inline()), Member::open(other, crate::job::threaded()));
    let mut visitor = Visitor::start(&[]);
    visitor.tell(server.endpoint.address());
    visitor.hear();

    let peer = server.endpoint.add_peer(other.endpoint.address()).unwrap();
    server.flush(peer);
    assert_eq!(server.endpoint.peers(), [peer]);
}

/// The settings that have a visitor listen on one free port, the same each time. Each test has a
/// `range` of its own, below the ports that the kernel deals out.
fn one_port(range: u16) -> [(&'static str, String); 2] {
    let mut ports = 20_000 + 5000 * range + (std::process::id() % 4000) as u16..;
    let port = ports.find(|&port| TcpListener::bind(("127.0.0.1", port)).is_ok()).unwrap();
    ["FI_TCP_PORT_LOW_RANGE", "FI_TCP_PORT_HIGH_RANGE"].map(|name| (name, port.to_string()))
}

/// Asked for them, it would refuse the key and drop the connection, with its own messages.
#[test]
fn a_peer_that_restarts_on_its_port_is_not_asked_for_its_predecessors_long_messages() {
    const LONG: usize = 1 << 20;
    let fabric = tcp();
    if_visitor(|host| {
        let [me] = fabric.strangers();
        let server = me.endpoint.add_peer(&host.hear()).unwrap();
        assert_eq!(me.newcomer(), server);
        let _unreceived = me.send_to(server, TAG, vec![0; LONG]);
        me.flush(server);
        host.tell(b"sent");
        host.hear();
    });
    let ([server], port) = (fabric.strangers(), one_port(1));
    let visit = || {
        let mut visitor = Visitor::start(&port);
        visitor.tell(server.endpoint.address());
        visitor.hear();
        visitor
    };
    drop(visit());
    let (old, successor) = (server.newcomer(), visit());
    assert!([server.event(), server.event()].contains(&PeerEvent::Left(old)));
    // A read would now stay pending, and keep the buffer.
    successor.stop();
    let failure = failed(server.post(old, TAG, LONG));
    assert_eq!(cause(&failure), TransportError::PeerLost);
    assert!(failure.op.is_some());
}

/// The successor listens on the same port, so the provider cannot tell the two apart.
#[test]
fn a_peer_that_restarts_on_its_port_gets_nothing_that_was_meant_for_its_predecessor() {
    let fabric = tcp();
    if_visitor(|host| {
        let [me] = fabric.strangers();
        let (memory, key) = me.expose(vec![0; 64]);
        host.tell(me.endpoint.address());
        host.tell(me.endpoint.domain().pack_key(&key).as_ref());
        let any = me.post_any(Tags::ANY, 64);
        let server = me.endpoint.add_peer(&host.hear()).unwrap();
        host.tell(&[message(&done(any)).2, contents(&memory)].concat());
        me.flush(server);
    });
    let range = one_port(0);
    let [server, late] = fabric.strangers();
    let mut first = Visitor::start(&range);
    let (old_address, old_key) = (first.hear(), first.hear());
    first.tell(server.endpoint.address());
    let old = server.newcomer();
    drop(first);

    let mut second = Visitor::start(&range);
    let (new_address, _) = (second.hear(), second.hear());
    let providers = |address: &[u8]| address[28..address.len() - 4].to_vec();
    assert!(providers(&old_address) == providers(&new_address) && old_address != new_address);
    // These may complete or fail, depending on when the server finds out.
    let _ = server.send_to(old, TAG, "for the first").wait(crate::job::PATIENCE).unwrap();
    let key = server.endpoint.domain().unpack_key(&old_key).unwrap();
    failed(server.sends.submit(server.endpoint.write(old, &key, server.buffer([1; 64]))).unwrap());
    let stale = late.endpoint.add_peer(&old_address).unwrap();
    assert_eq!(cause(&failed(late.send_to(stale, TAG, "stale"))), TransportError::PeerLost);

    second.tell(server.endpoint.address());
    let events = [server.event(), server.event()];
    let new = server.endpoint.add_peer(&new_address).unwrap();
    assert!(events.contains(&PeerEvent::Left(old)) && events.contains(&PeerEvent::Joined(new)));
    done(server.send_to(new, TAG, "new"));
    assert_eq!(second.hear(), [&b"new"[..], &[0; 64]].concat());
    second.finish();
}
