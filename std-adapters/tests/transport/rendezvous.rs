//! Long messages on `tcp;ofi_rxm`, which go by our own rendezvous.

use std::time::Duration;

use pinlane::Rank;
use pinlane::buffer::Pool;
use pinlane::domain::{Libfabric, LibfabricOptions};
use pinlane::progress::{Ticket, WaitError};
use pinlane::transport::{PeerEvent, Tag, Tags, TransportError};
use pinlane_test_support::{as_first_release, isolated};

use crate::job::{
    Fabric, Member, PATIENCE, TAG, cause, done, failed, inline, join, pattern, threaded,
};
use crate::visitor::{Visitor, if_visitor};

const TCP_RXM: Fabric = Fabric::Provider("tcp;ofi_rxm");

/// No version of rxm sends this much without a rendezvous.
const LONG: usize = (128 << 10) + 1;

/// Drives an inline engine, so that it posts what it has been given.
fn stays_pending<O>(ticket: &mut Ticket<O>) {
    assert_eq!(ticket.wait(Duration::from_millis(50)).err(), Some(WaitError::TimedOut));
}

/// Connects two ranks that have inline engines.
fn greet(from: &Member, to: &Member) {
    let hello = Tag::new(1);
    let _sent = from.send(to, hello, "hello");
    let receive = to.endpoint.recv(from.rank(), hello, to.buffer([0; 8]));
    let mut received = to.receives.submit(receive).unwrap();
    while received.wait(Duration::from_millis(1)).is_err() {
        let _ = from.engine.wait_until(Duration::from_millis(1), || false);
    }
}

/// rxm handles 32 completions in a poll, and then any connection's end. With its own rendezvous, the
/// next of them reads through the endpoint that it has just freed.
#[test]
fn a_sender_that_goes_right_behind_its_long_messages_crashes_no_receiver() {
    const MESSAGES: usize = 200;
    let body = || {
        let [sender, receiver, silent] = join(TCP_RXM.open(), [(); 3].map(|()| inline()));
        greet(&sender, &receiver);
        // While a connection is being made, rxm looks at connection events in every poll.
        let _unanswered = receiver.send(&silent, TAG, "anyone there?");
        let receive = |_| {
            let buffer = receiver.buffer(vec![0; LONG]);
            receiver.receives.submit(receiver.endpoint.recv(sender.rank(), TAG, buffer)).unwrap()
        };
        let mut receives: Vec<_> = (0..MESSAGES).map(receive).collect();
        stays_pending(&mut receives[0]);

        let mut sends: Vec<_> =
            (0..MESSAGES).map(|_| sender.send(&receiver, TAG, vec![1; LONG])).collect();
        stays_pending(&mut sends[0]);
        drop(sender);

        for receive in receives {
            assert_eq!(cause(&failed(receive)), TransportError::PeerLost);
        }
    };
    // glibc then overwrites what is freed, so that using it crashes.
    isolated(|command| _ = command.env("MALLOC_PERTURB_", "165"), body);
}

#[test]
fn ranks_whose_long_sends_fill_their_queues_still_fetch_each_others() {
    const QUEUE: usize = 16;
    let body = || {
        let [a, b] = TCP_RXM.job();
        let pairs = [(&a, &b), (&b, &a)];
        let seeds = 0..3 * QUEUE as u8;
        let sends = pairs.map(|(from, to)| {
            seeds.clone().map(|seed| from.send(to, TAG, pattern(LONG, seed))).collect::<Vec<_>>()
        });
        for (from, to) in pairs {
            for seed in seeds.clone() {
                assert!(to.receive(from, TAG, LONG) == pattern(LONG, seed));
            }
        }
        sends.into_iter().flatten().for_each(|send| drop(done(send)));
    };
    isolated(|command| _ = command.env("FI_OFI_RXM_TX_SIZE", QUEUE.to_string()), body);
}

/// The receive from anyone is older than the one that discards the peer's messages, so it matches.
#[test]
fn a_removed_peers_long_send_ends_if_a_receive_from_anyone_matches_it() {
    let [server, sender] = TCP_RXM.open();
    let (server, sender) = (Member::open(server, threaded()), Member::open(sender, inline()));
    let to = sender.endpoint.add_peer(server.endpoint.address()).unwrap();
    sender.flush(to);
    let from = server.newcomer();
    let mut any = server.post_any(Tags::ANY, LONG);
    stays_pending(&mut any);

    // The sender is not polled, so it does not know.
    let pool = sender.pool_of_one(LONG);
    let send = sender.endpoint.send(to, TAG, pool.take().unwrap());
    server.endpoint.remove_peer(from).unwrap();
    stays_pending(&mut any);
    drop(sender.sends.submit(send).unwrap());

    sender.engine.wait_until(PATIENCE, || pool.take().is_ok()).unwrap();
    stays_pending(&mut any);
}

/// The keys of our rendezvous come from the domain's id, so using it here would fail the receives.
#[test]
fn a_peer_with_the_first_releases_address_gets_the_providers_rendezvous() {
    let [a, b] = TCP_RXM.open();
    let seen_by_a = [a.address(), as_first_release(&b.address())];
    let seen_by_b = [as_first_release(&a.address()), b.address()];
    let a = Member::new(a, threaded(), Rank::new(0), &seen_by_a);
    let b = Member::new(b, threaded(), Rank::new(1), &seen_by_b);
    let sent = a.send(&b, TAG, pattern(LONG, 1));
    assert!(b.receive(&a, TAG, LONG) == pattern(LONG, 1));
    done(sent);
}

/// A server gets back the buffers and the queue entries of the replies that its clients never took.
#[test]
fn clients_that_die_with_long_sends_unreceived_use_up_nothing() {
    const QUEUE: usize = 16;
    if_visitor(|host| {
        let [me] = TCP_RXM.strangers();
        me.endpoint.add_peer(&host.hear()).unwrap();
        host.hear();
    });
    let body = || {
        let [server] = TCP_RXM.strangers();
        let builder = Pool::builder(LONG).max_entries(QUEUE / 2);
        let pool = builder.domain(server.endpoint.domain().clone()).build().unwrap();
        for is_removed_first in [false, true, false] {
            let mut visitor = Visitor::start(&[]);
            visitor.tell(server.endpoint.address());
            let client = server.newcomer();
            let send = |_| server.endpoint.send(client, TAG, pool.take().unwrap());
            let submit = |send| server.sends.submit(send).unwrap();
            let mut sends: Vec<_> = (0..QUEUE / 2).map(send).map(submit).collect();
            stays_pending(sends.last_mut().unwrap());
            if is_removed_first {
                visitor.stop();
                server.endpoint.remove_peer(client).unwrap();
                sends.into_iter().for_each(|send| assert!(failed(send).op.is_none()));
                drop(visitor);
            } else {
                drop(visitor);
                for send in sends {
                    assert_eq!(cause(&failed(send)), TransportError::PeerLost);
                }
                assert_eq!(server.event(), PeerEvent::Left(client));
                server.endpoint.remove_peer(client).unwrap();
            }
            server.engine.wait_until(PATIENCE, || pool.stats().available == QUEUE / 2).unwrap();
        }
        let [last] = TCP_RXM.strangers();
        let (to, from) = server.meet(&last);
        let sent = server.send_to(to, TAG, pattern(LONG, 1));
        assert!(last.receive_from(from, TAG, LONG) == pattern(LONG, 1));
        done(sent);
    };
    isolated(|command| _ = command.env("FI_OFI_RXM_TX_SIZE", QUEUE.to_string()), body);
}

/// More than the sockets can hold, so a read of it stalls unless both sides are polled.
const HUGE: usize = 64 << 20;

#[test]
fn a_rank_that_is_killed_as_it_reads_a_long_message_leaves_the_sender_its_buffer() {
    if_visitor(|host| {
        let [transport] = TCP_RXM.open();
        host.tell(&transport.address());
        let addresses = [host.hear(), transport.address()];
        let me = Member::new(transport, inline(), Rank::new(1), &addresses);
        me.receive_from(Rank::new(0), Tag::new(1), 8);
        host.tell(b"connected");
        host.hear();
        stays_pending(&mut me.post(Rank::new(0), TAG, HUGE));
        host.tell(b"reading");
        host.hear();
    });
    let ([transport], mut visitor) = (TCP_RXM.open(), Visitor::start(&[]));
    let addresses = [transport.address(), visitor.hear()];
    visitor.tell(&addresses[0]);
    let (me, peer) = (Member::new(transport, inline(), Rank::new(0), &addresses), Rank::new(1));
    done(me.send_to(peer, Tag::new(1), "hello"));
    visitor.hear();
    let pool = me.pool_of_one(HUGE);
    let mut sent = me.sends.submit(me.endpoint.send(peer, TAG, pool.take().unwrap())).unwrap();
    stays_pending(&mut sent);
    visitor.tell(b"read it");
    visitor.hear();
    stays_pending(&mut sent);

    drop(visitor);
    assert_eq!(cause(&failed(sent)), TransportError::PeerLost);
    me.engine.wait_until(PATIENCE, || pool.take().is_ok()).unwrap();
}

/// Before 1.18 its endpoint cannot close over the read, so the connection stays, with the rest of the bytes to go.
#[test]
fn a_peer_that_says_it_has_closed_keeps_a_buffer_for_as_long_as_it_may_be_read() {
    let body = || {
        let [sender, receiver] = TCP_RXM.open().map(|transport| Member::open(transport, inline()));
        let to = sender.endpoint.add_peer(receiver.endpoint.address()).unwrap();
        let flushed = sender.sends.submit(sender.endpoint.flush(to)).unwrap();
        let both_polled = || (receiver.engine.poll(), flushed.is_resolved()).1;
        sender.engine.wait_until(PATIENCE, both_polled).unwrap();
        let (from, pool) = (receiver.newcomer(), sender.pool_of_one(HUGE));
        let send = sender.endpoint.send(to, TAG, pool.take().unwrap());
        let mut sent = sender.sends.submit(send).unwrap();
        stays_pending(&mut sent);
        stays_pending(&mut receiver.post(from, TAG, HUGE));
        stays_pending(&mut sent);

        let stays_open = receiver.engine.shutdown(Duration::ZERO).unwrap_err().leaked > 0;
        let version = Libfabric::version(&LibfabricOptions::new()).unwrap();
        assert_eq!(stays_open, version < (1, 18), "{version:?}");
        assert_eq!(cause(&failed(sent)), TransportError::PeerLost);
        let patience = if stays_open { Duration::from_millis(200) } else { PATIENCE };
        let is_back = sender.engine.wait_until(patience, || pool.take().is_ok()).is_ok();
        assert_eq!(is_back, !stays_open);
    };
    isolated(|_| {}, body);
}
