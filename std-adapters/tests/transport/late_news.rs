//! What an open endpoint learns of late: a peer's restart, or a removed peer's message.

use std::net::TcpListener;
use std::time::Duration;

use pinlane::progress::Options;
use pinlane::transport::{PeerEvent, Tags, TransportError};

use crate::job::{Member, PATIENCE, TAG, cause, done, failed, inline, pattern, tcp, threaded};
use crate::open::message;
use crate::visitor::{Visitor, if_visitor};

/// The client's engine is inline, so it never finds the port closed.
#[test]
fn a_server_that_restarts_on_its_port_unseen_fails_the_receives_that_wait_for_it() {
    if_visitor(|host| {
        let [me] = tcp().strangers();
        host.tell(me.endpoint.address());
        host.hear();
    });
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port().to_string();
    let range = [("FI_TCP_PORT_LOW_RANGE", port.clone()), ("FI_TCP_PORT_HIGH_RANGE", port)];
    let [transport] = tcp().open();
    let client = Member::open(transport, inline());
    let mut first = Visitor::start(&range);
    let server = client.endpoint.add_peer(&first.hear()).unwrap();
    assert_eq!(client.newcomer(), server);
    let reply = client.post(server, TAG, 8);

    drop(first);
    let mut second = Visitor::start(&range);
    second.hear();
    assert_eq!(cause(&failed(reply)), TransportError::PeerLost);
    assert_eq!(client.event(), PeerEvent::Left(server));
}

/// The sender is not polled after its removal, so the server goes on waiting for its `Bye`.
#[test]
fn a_message_that_was_arriving_when_its_sender_was_removed_reaches_nobody() {
    const LEN: usize = 140_000;
    let [server, sender, other] = tcp().open();
    let [server, sender] = [server, sender].map(|transport| Member::open(transport, inline()));
    let other = Member::open(other, threaded());
    let (source, to_server) = server.meet(&other);
    let drive = |member: &Member| _ = member.engine.wait_until(Duration::from_millis(50), || false);

    let to = sender.endpoint.add_peer(server.endpoint.address()).unwrap();
    let _send = sender.send_to(to, TAG, pattern(LEN, 0));
    let flush = sender.sends.submit(sender.endpoint.flush(to)).unwrap();
    let is_flushed = || {
        _ = sender.engine.poll();
        flush.is_resolved()
    };
    server.engine.wait_until(PATIENCE, is_flushed).unwrap();
    let from = server.newcomer();
    [&sender, &server].into_iter().for_each(drive);

    let receive = server.endpoint.recv(from, TAG, server.buffer(vec![0; LEN]));
    let receive = server.receives.submit_with(receive, Options::new().return_retained()).unwrap();
    drive(&server);
    receive.cancel();
    [&server, &sender].into_iter().for_each(drive);
    server.endpoint.remove_peer(from).unwrap();
    let any = server.post_any(Tags::ANY, LEN);
    drive(&server);

    done(other.send_to(to_server, TAG, "next"));
    let (sender, _, bytes) = message(&done(any));
    assert_eq!((sender, bytes.len()), (source, 4));
}
