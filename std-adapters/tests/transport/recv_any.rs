//! Receives from anyone, and discarding messages.

use std::collections::BTreeMap;
use std::time::Duration;

use pinlane::Rank;
use pinlane::buffer::Registered;
use pinlane::domain::{Libfabric, LibfabricOptions};
use pinlane::progress::{Options, Ticket};
use pinlane::transport::embedded::Network;
use pinlane::transport::{SendOp, Tag, Tags, Transport, TransportError};

use crate::job::{
    Fabric, Member, PATIENCE, TAG, cause, done, failed, inline, pattern, shm, threaded,
};
use crate::open::{LENGTHS, message};

on_transports!({
    two_buffers_serve_every_client,
    it_works_in_a_fixed_job,
    it_takes_only_its_own_tags,
    a_truncated_message_still_names_its_source,
    receives_that_end_early_lose_no_message,
    a_late_reply_is_discarded,
});

fn two_buffers_serve_every_client(fabric: Fabric) {
    let [server, clients @ ..] = fabric.strangers::<4>();
    let (mut sends, mut expected) = (Vec::new(), BTreeMap::new());
    let ranks = clients.each_ref().map(|client| client.meet(&server));
    for ((client, (to_server, source)), seed) in clients.iter().zip(ranks).zip(0..) {
        for (tag, len) in (0..).zip(LENGTHS) {
            sends.push(client.send_to(to_server, Tag::new(tag), pattern(len, seed)));
            expected.insert((source, tag), pattern(len, seed));
        }
    }
    let mut posted = [(); 2].map(|()| server.post_any(Tags::ANY, 300_000));
    for turn in 0..expected.len() {
        let op = posted[turn % 2].wait(PATIENCE).unwrap().unwrap();
        let (source, tag, bytes) = message(&op);
        assert_eq!(expected.range(..(source, tag)).find(|(key, _)| key.0 == source), None);
        assert!(expected.remove(&(source, tag)) == Some(bytes), "{source}, {tag}");
        posted[turn % 2] = server.receives.submit(op).unwrap();
    }
    sends.into_iter().for_each(|send| drop(done(send)));
    posted.iter().for_each(|ticket| ticket.cancel());
    posted.into_iter().for_each(|ticket| assert_eq!(failed(ticket).op.unwrap().source(), None));
}

fn it_works_in_a_fixed_job(fabric: Fabric) {
    let [first, second, third] = fabric.job();
    let highest = first.endpoint.max_tag();
    let version = || Libfabric::version(&LibfabricOptions::new()).unwrap();
    let has_wildcards = fabric != shm() || version() >= (1, 19);
    if !has_wildcards {
        let refusal = first.refusal(first.endpoint.recv_any(TAG, first.buffer([0])));
        assert!(refusal.to_string().contains("Endpoint::open"), "{refusal}");
    }
    let lengths = LENGTHS.into_iter().filter(|_| has_wildcards);
    for (sender, len) in [&second, &third, &first].into_iter().cycle().zip(lengths) {
        let send = sender.send(&first, highest, pattern(len, 4));
        let received = message(&done(first.post_any(Tags::ANY, len)));
        assert!(received == (sender.rank(), highest.get(), pattern(len, 4)), "{len}");
        done(send);
    }
    first.endpoint.discard(second.rank(), TAG).unwrap();
    let sends = ["unwanted", "wanted"].map(|text| second.send(&first, TAG, text));
    assert_eq!(first.receive(&second, TAG, 64), b"wanted");
    sends.into_iter().for_each(|send| drop(done(send)));
}

fn it_takes_only_its_own_tags(fabric: Fabric) {
    let [server, client] = fabric.strangers();
    let (to, from) = client.meet(&server);
    let sends = [0x100, 0x207, 0x108].map(|tag| client.send_to(to, Tag::new(tag), [tag as u8]));
    let second_group = Tags::masked(Tag::new(0x2ff), 0xff);
    assert_eq!(message(&done(server.post_any(second_group, 1))), (from, 0x207, vec![7]));
    assert_eq!(message(&done(server.post_any(Tag::new(0x108), 1))), (from, 0x108, vec![8]));
    assert_eq!(server.receive_from(from, Tag::new(0x100), 1), [0]);
    sends.into_iter().for_each(|send| drop(done(send)));
}

fn a_truncated_message_still_names_its_source(fabric: Fabric) {
    let [server, client] = fabric.strangers();
    let (to, from) = client.meet(&server);
    for len in [40, 5000, 50_000, 300_000] {
        let send = client.send_to(to, TAG, pattern(len, 0));
        let failure = failed(server.post_any(Tags::ANY, 10));
        assert_eq!(cause(&failure), TransportError::Truncated { capacity: 10 });
        let op = failure.op.unwrap();
        assert_eq!((op.source(), op.tag(), op.received()), (Some(from), Some(TAG), 0));
        done(send);
    }
}

/// Receives of both kinds are stopped at random moments, and each message must be in one outcome.
fn receives_that_end_early_lose_no_message(fabric: Fabric) {
    const MESSAGES: usize = 120;
    let [server, client] = fabric.strangers();
    let (to, from) = client.meet(&server);
    let body = |number: usize| pattern(LENGTHS[number % LENGTHS.len()], number as u8);
    std::thread::scope(|scope| {
        scope.spawn(|| (0..MESSAGES).for_each(|it| drop(done(client.send_to(to, TAG, body(it))))));
        let (mut received, mut attempt) = (Vec::new(), 0);
        while received.len() < MESSAGES {
            attempt += 1;
            let options = Options::new().timeout(Duration::from_micros(attempt * 37 % 900));
            let room = server.buffer(vec![0; 300_000]);
            if attempt % 4 == 0 {
                let op = server.endpoint.recv(from, TAG, room);
                let mut ticket = server.receives.submit_with(op, options).unwrap();
                let op = match ticket.wait(PATIENCE).unwrap() {
                    Ok(op) => Some(op),
                    Err(failure) => failure.op.filter(|op| op.received() > 0),
                };
                received.extend(op.map(|op| op.buffer()[..op.received()].to_vec()));
            } else {
                let op = server.endpoint.recv_any(Tags::ANY, room);
                let mut ticket = server.receives.submit_with(op, options).unwrap();
                let op = ticket.wait(PATIENCE).unwrap().map_or_else(|failure| failure.op, Some);
                received.extend(op.filter(|op| op.source().is_some()).map(|op| message(&op).2));
            }
        }
        let mut sent: Vec<_> = (0..MESSAGES).map(body).collect();
        sent.sort();
        received.sort();
        assert!(sent == received);
    });
}

fn a_late_reply_is_discarded(fabric: Fabric) {
    let [server, client] = fabric.strangers();
    let (to_server, to_client) = client.meet(&server);
    for (len, has_arrived) in LENGTHS.into_iter().flat_map(|len| [(len, false), (len, true)]) {
        let early = has_arrived.then(|| server.send_to(to_client, TAG, pattern(len, 0)));
        server.flush(to_client);
        client.endpoint.discard(to_server, TAG).unwrap();
        let next = client.post(to_server, TAG, 64);
        done(early.unwrap_or_else(|| server.send_to(to_client, TAG, pattern(len, 0))));
        done(server.send_to(to_client, TAG, "next"));
        let next = done(next);
        assert_eq!(&next.buffer()[..next.received()], b"next", "{len}");
    }
}

/// The sender stops in the middle of a long message, which a receive from anyone has matched.
#[test]
fn a_sender_that_stops_or_dies_in_mid_message_holds_up_and_fails_no_other() {
    let network = Network::new();
    let [server, steady] = [(); 2].map(|()| Member::open(network.open().unwrap(), threaded()));
    let (to_server, source) = steady.meet(&server);
    for (is_killed, tag) in [(false, 1), (true, 2)] {
        let port = network.open().unwrap();
        let (faults, slow) = (port.faults(), Member::open(port, inline()));
        let (to, from) = slow.meet(&server);
        let send = slow.send_to(to, Tag::new(tag), pattern(1 << 20, 9));
        slow.flush(to);
        let mut held = server.post_any(Tags::ANY, 1 << 20);
        let free = server.post_any(Tags::ANY, 1 << 20);
        done(steady.send_to(to_server, TAG, "past"));
        assert_eq!(message(&done(free)), (source, TAG.get(), b"past".into()));
        if is_killed {
            faults.kill();
            failed(send);
            done(steady.send_to(to_server, TAG, "again"));
            assert_eq!(message(&done(held)), (source, TAG.get(), b"again".into()));
        } else {
            // The message that it was getting goes to a receive that is posted already.
            let heir = server.post_any(Tags::ANY, 1 << 20);
            held.cancel();
            assert!(held.wait(PATIENCE).unwrap().unwrap_err().op.is_none());
            done(send);
            assert!(message(&done(heir)) == (from, tag, pattern(1 << 20, 9)));
        }
        server.endpoint.remove_peer(from).unwrap();
    }
}

mod with_a_stopped_sender {
    use super::*;

    on_transports!([embedded, tcp] {
        a_receive_that_ends_early_holds_up_no_later_one,
        a_message_that_is_passed_on_leaves_the_other_receives_posted,
    });

    /// A sender whose engine is not driven, with a long message that the server has yet to fetch.
    fn stall(transport: Transport, server: &Member) -> (Member, Rank, Ticket<SendOp<Registered>>) {
        let slow = Member::open(transport, inline());
        let (to, from) = slow.meet(server);
        let send = slow.send_to(to, TAG, pattern(1 << 20, 9));
        slow.flush(to);
        (slow, from, send)
    }

    fn time_out(server: &Member) {
        let op = server.endpoint.recv_any(Tags::ANY, server.buffer(vec![0; 1 << 20]));
        let briefly = Options::new().timeout(Duration::from_millis(50));
        assert!(failed(server.receives.submit_with(op, briefly).unwrap()).op.is_none());
    }

    fn a_receive_that_ends_early_holds_up_no_later_one(fabric: Fabric) {
        let [server, steady, slow] = fabric.open();
        let [server, steady] = [server, steady].map(|it| Member::open(it, threaded()));
        let (to_server, source) = steady.meet(&server);
        let (_slow, from, send) = stall(slow, &server);
        time_out(&server);

        let later = server.post_any(Tags::ANY, 64);
        done(steady.send_to(to_server, TAG, "past"));
        assert_eq!(message(&done(later)), (source, TAG.get(), b"past".into()));
        done(send);
        let long = message(&done(server.post_any(Tags::ANY, 1 << 20)));
        assert!(long == (from, TAG.get(), pattern(1 << 20, 9)));
    }

    /// To pass it on, the endpoint recalls every receive from anyone, and one of them cannot come.
    fn a_message_that_is_passed_on_leaves_the_other_receives_posted(fabric: Fabric) {
        let [server, steady, first, second] = fabric.open();
        let [server, steady] = [server, steady].map(|it| Member::open(it, threaded()));
        let (to_server, source) = steady.meet(&server);
        let (_first, from, resumed) = stall(first, &server);
        time_out(&server);
        let (_second, _, stalled) = stall(second, &server);
        let [held, heir, older, younger] = [(); 4].map(|()| server.post_any(Tags::ANY, 1 << 20));
        server.flush(source);

        done(resumed);
        assert_eq!(done(heir).source(), Some(from));
        for (receive, text) in [(older, "one"), (younger, "two")] {
            done(steady.send_to(to_server, TAG, text));
            assert_eq!(message(&done(receive)), (source, TAG.get(), text.into()));
        }
        done(stalled);
        assert_eq!(done(held).received(), 1 << 20);
    }
}

#[test]
fn a_discard_takes_the_message_that_a_stopped_receive_was_getting() {
    let network = Network::new();
    let client = Member::open(network.open().unwrap(), threaded());
    let server = Member::open(network.open().unwrap(), inline());
    let (to_client, to_server) = server.meet(&client);
    let late = server.send_to(to_client, TAG, pattern(1 << 20, 0));
    server.flush(to_client);
    let reply = client.endpoint.recv(to_server, TAG, client.buffer(vec![0; 1 << 20]));
    let briefly = Options::new().timeout(Duration::from_millis(100));
    failed(client.receives.submit_with(reply, briefly).unwrap());
    client.endpoint.discard(to_server, TAG).unwrap();

    done(late);
    done(server.send_to(to_client, TAG, "next"));
    assert_eq!(client.receive_from(to_server, TAG, 64), b"next");
}
