//! Peers that come and go, all in the test's process.

use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use pinlane::Rank;
use pinlane::domain::{Libfabric, LibfabricOptions};
use pinlane::progress::Options;
use pinlane::transport::embedded::Network;
use pinlane::transport::{Endpoint, PeerEvent, Tag, Tags, Transport, TransportError};
use pinlane_test_support::listener;

use crate::job::{
    Fabric, Member, PATIENCE, TAG, cause, contents, done, failed, inline, pattern, tcp, threaded,
};
use crate::open::{LENGTHS, message};

on_transports!({
    one_side_adds_and_the_other_answers,
    a_newcomer_reads_and_writes_at_once,
    two_that_add_each_other_at_once_share_one_membership,
    an_endpoint_is_rank_0_to_itself,
    removing_a_peer_ends_its_ops_and_no_others,
    what_was_sent_before_a_removal_can_still_be_received,
    a_later_membership_gets_nothing_of_an_earlier_one,
    a_removed_peers_long_early_messages_are_discarded,
    a_flushed_message_outlives_its_sender,
    a_peer_that_closes_fails_the_receives_that_wait_for_it,
    an_address_whose_endpoint_has_closed_fails_its_ops,
    a_peer_that_answers_too_late_has_left_and_can_be_added_again,
    threads_add_and_remove_while_messages_flow,
});

fn one_side_adds_and_the_other_answers(fabric: Fabric) {
    let [server, client] = fabric.strangers();
    assert!(server.endpoint.address().len() <= Endpoint::MAX_ADDRESS_LEN);
    assert_eq!(server.endpoint.peers(), []);
    let to_server = client.endpoint.add_peer(server.endpoint.address()).unwrap();
    let sends = LENGTHS.map(|len| client.send_to(to_server, TAG, pattern(len, 1)));

    let to_client = server.newcomer();
    assert_eq!(server.endpoint.peer_address(to_client).unwrap(), client.endpoint.address());
    assert!(server.endpoint.reaches(to_client) && server.endpoint.peers() == [to_client]);
    for len in LENGTHS {
        assert!(server.receive_from(to_client, TAG, len) == pattern(len, 1), "{len}");
        let reply = server.send_to(to_client, TAG, pattern(len, 2));
        assert!(client.receive_from(to_server, TAG, len) == pattern(len, 2), "{len}");
        done(reply);
    }
    sends.into_iter().for_each(|send| drop(done(send)));
    assert_eq!(client.event(), PeerEvent::Joined(to_server));
    assert_eq!(client.endpoint.add_peer(server.endpoint.address()), Ok(to_server));
    assert_eq!(server.endpoint.add_peer(client.endpoint.address()), Ok(to_client));
}

fn a_newcomer_reads_and_writes_at_once(fabric: Fabric) {
    let [owner, other, newcomer] = fabric.strangers();
    let (memory, key) = owner.expose(vec![0; 100_000]);
    let peer = newcomer.endpoint.add_peer(owner.endpoint.address()).unwrap();
    let write = newcomer.endpoint.write(peer, &key, newcomer.buffer(pattern(100_000, 3)));
    done(newcomer.sends.submit(write).unwrap());
    let read = newcomer.endpoint.read(peer, &key, newcomer.buffer(vec![0; 100_000]));
    assert!(contents(done(newcomer.sends.submit(read).unwrap()).buffer()) == pattern(100_000, 3));
    assert!(contents(&memory) == pattern(100_000, 3));

    assert_eq!(newcomer.newcomer(), peer);
    let (wrong, _) = newcomer.meet(&other);
    let write = newcomer.endpoint.write(wrong, &key, newcomer.buffer([1]));
    assert_eq!(newcomer.refusal(write), TransportError::WrongKey(wrong));
}

fn two_that_add_each_other_at_once_share_one_membership(fabric: Fabric) {
    let [a, b] = fabric.strangers();
    for round in 0..20 {
        let to_b = a.endpoint.add_peer(b.endpoint.address()).unwrap();
        let to_a = b.endpoint.add_peer(a.endpoint.address()).unwrap();
        let sends = [a.send_to(to_b, TAG, [round]), b.send_to(to_a, TAG, [round])];
        assert_eq!([a.receive_from(to_b, TAG, 1), b.receive_from(to_a, TAG, 1)], [[round]; 2]);
        sends.into_iter().for_each(|send| drop(done(send)));
        assert_eq!((a.endpoint.peers(), b.endpoint.peers()), (vec![to_b], vec![to_a]));
        a.endpoint.remove_peer(to_b).unwrap();
        assert_eq!([b.event(), b.event()], [PeerEvent::Joined(to_a), PeerEvent::Left(to_a)]);
        b.endpoint.remove_peer(to_a).unwrap();
    }
}

fn an_endpoint_is_rank_0_to_itself(fabric: Fabric) {
    let [only] = fabric.strangers();
    let own = only.endpoint.add_peer(only.endpoint.address()).unwrap();
    assert_eq!((own, only.rank(), only.endpoint.ranks()), (Rank::new(0), own, 1));
    let send = only.send_to(own, TAG, "me");
    assert_eq!(message(&done(only.post_any(Tags::ANY, 8))), (own, TAG.get(), b"me".into()));
    done(send);
    only.flush(own);
    assert_eq!(only.endpoint.remove_peer(own), Err(TransportError::NoSuchPeer(own)));
}

fn removing_a_peer_ends_its_ops_and_no_others(fabric: Fabric) {
    let [hub, leaver, stayer] = fabric.strangers();
    let ((gone, _), (kept, to_hub)) = (hub.meet(&leaver), hub.meet(&stayer));
    let receives = [(); 3].map(|()| hub.post(gone, TAG, 8));
    let (other, any) = (hub.post(kept, TAG, 8), hub.post_any(Tag::new(1), 8));
    hub.flush(kept);

    thread::scope(|scope| scope.spawn(|| hub.endpoint.remove_peer(gone)).join()).unwrap().unwrap();
    let removed = TransportError::NoSuchPeer(gone);
    assert_eq!(hub.refusal(hub.endpoint.send(gone, TAG, hub.buffer("x"))), removed);
    assert_eq!(hub.refusal(hub.endpoint.flush(gone)), removed);
    assert_eq!(hub.endpoint.remove_peer(gone), Err(removed.clone()));
    assert_eq!(hub.endpoint.discard(gone, TAG), Err(removed.clone()));
    for failure in receives.map(failed) {
        assert_eq!((cause(&failure), failure.op.is_some()), (removed.clone(), true));
    }
    assert!(!hub.endpoint.reaches(gone) && hub.endpoint.peers() == [kept]);

    done(stayer.send_to(to_hub, TAG, "a"));
    done(stayer.send_to(to_hub, Tag::new(1), "b"));
    assert_eq!((done(other).received(), done(any).source()), (1, Some(kept)));
}

fn what_was_sent_before_a_removal_can_still_be_received(fabric: Fabric) {
    let [sender, receiver] = fabric.strangers();
    let (to, from) = sender.meet(&receiver);
    for number in 0..10 {
        done(sender.send_to(to, TAG, pattern(100, number)));
    }
    sender.endpoint.remove_peer(to).unwrap();

    assert_eq!(receiver.event(), PeerEvent::Left(from));
    for number in 0..10 {
        assert_eq!(receiver.receive_from(from, TAG, 100), pattern(100, number));
    }
    assert_eq!(cause(&failed(receiver.post(from, TAG, 100))), TransportError::PeerLost);
    assert_eq!(cause(&failed(receiver.send_to(from, TAG, "x"))), TransportError::PeerLost);
}

fn a_later_membership_gets_nothing_of_an_earlier_one(fabric: Fabric) {
    let [a, b] = fabric.strangers();
    let mut ranks = Vec::new();
    for round in 0..5 {
        let (to_b, to_a) = a.meet(&b);
        ranks.push(to_b);
        let sends = [a.send_to(to_b, TAG, [round]), b.send_to(to_a, TAG, [round])];
        assert_eq!(a.receive_from(to_b, TAG, 8), [round]);
        assert_eq!(message(&done(b.post_any(Tags::ANY, 8))), (to_a, TAG.get(), vec![round]));
        sends.into_iter().for_each(|send| drop(done(send)));
        done(a.send_to(to_b, TAG, "stale"));
        done(b.send_to(to_a, TAG, "stale"));
        a.endpoint.remove_peer(to_b).unwrap();
        assert_eq!(b.event(), PeerEvent::Left(to_a));
        b.endpoint.remove_peer(to_a).unwrap();
    }
    assert!(ranks.is_sorted_by(|earlier, later| earlier < later), "{ranks:?}");
}

/// A long send ends only once something has taken its message.
fn a_removed_peers_long_early_messages_are_discarded(fabric: Fabric) {
    let [sender, receiver] = fabric.strangers();
    let (to, from) = sender.meet(&receiver);
    let pool = sender.pool_of_one(300_000);
    let send = sender.sends.submit(sender.endpoint.send(to, TAG, pool.take().unwrap())).unwrap();
    sender.flush(to);
    receiver.endpoint.remove_peer(from).unwrap();
    drop(send);
    sender.engine.wait_until(PATIENCE, || pool.take().is_ok()).unwrap();
    assert_eq!(sender.event(), PeerEvent::Left(to));
}

fn a_flushed_message_outlives_its_sender(fabric: Fabric) {
    let [sender, receiver] = fabric.strangers();
    let to = sender.endpoint.add_peer(receiver.endpoint.address()).unwrap();
    for number in 0..50 {
        done(sender.send_to(to, TAG, [number]));
    }
    sender.flush(to);
    drop(sender);
    let from = receiver.newcomer();
    assert_eq!(receiver.event(), PeerEvent::Left(from));
    for number in 0..50 {
        assert_eq!(message(&done(receiver.post_any(TAG, 8))), (from, TAG.get(), vec![number]));
    }
}

fn a_peer_that_closes_fails_the_receives_that_wait_for_it(fabric: Fabric) {
    let [stayer, leaver] = fabric.strangers();
    let (peer, _) = stayer.meet(&leaver);
    let receive = stayer.post(peer, TAG, 8);
    drop(leaver);
    assert_eq!(cause(&failed(receive)), TransportError::PeerLost);
    assert_eq!(stayer.event(), PeerEvent::Left(peer));
    assert_eq!(stayer.refusal(stayer.endpoint.flush(peer)), TransportError::PeerLost);
}

fn an_address_whose_endpoint_has_closed_fails_its_ops(fabric: Fabric) {
    let [stayer, leaver] = fabric.strangers();
    let address = leaver.endpoint.address().to_vec();
    drop(leaver);
    let peer = stayer.endpoint.add_peer(&address).unwrap();
    assert_eq!(cause(&failed(stayer.send_to(peer, TAG, "x"))), TransportError::PeerLost);
    assert_eq!(stayer.event(), PeerEvent::Left(peer));
}

fn a_peer_that_answers_too_late_has_left_and_can_be_added_again(fabric: Fabric) {
    let [adder, slow] = fabric.open();
    let (adder, slow) = (Member::open(adder, threaded()), Member::open(slow, inline()));
    let address = slow.endpoint.address();
    let peer = adder.endpoint.add_peer_within(address, Duration::from_millis(10)).unwrap();
    assert_eq!(cause(&failed(adder.send_to(peer, TAG, "lost"))), TransportError::PeerLost);
    assert_eq!(adder.event(), PeerEvent::Left(peer));
    adder.endpoint.remove_peer(peer).unwrap();

    let again = adder.endpoint.add_peer_within(address, PATIENCE).unwrap();
    let _sent = adder.send_to(again, TAG, "found");
    assert_eq!(message(&done(slow.post_any(TAG, 8))).2, b"found");
}

/// On verbs and on tcp without rxm, that takes a `Bye` and its answer.
#[test]
fn a_peer_that_closes_says_so_and_is_not_taken_for_lost() {
    let has_plain_tcp = Libfabric::version(&LibfabricOptions::new()).unwrap() >= (1, 18);
    for fabric in [tcp()].into_iter().chain(has_plain_tcp.then_some(Fabric::Provider("tcp"))) {
        let [stayer, leaver] = fabric.open();
        let (stayer, leaver) = (Member::open(stayer, inline()), Member::open(leaver, threaded()));
        let (peer, _) = stayer.meet(&leaver);
        stayer.flush(peer);
        drop(leaver);
        let (warn, warnings) = mpsc::channel();
        let log = listener(
            |event| *event.level() == tracing::Level::WARN,
            move |event| warn.send(format!("{event:?}")).unwrap(),
        );
        assert_eq!(
            tracing::subscriber::with_default(log, || stayer.event()),
            PeerEvent::Left(peer)
        );
        assert_eq!(warnings.try_recv().ok(), None);
    }
}

fn threads_add_and_remove_while_messages_flow(fabric: Fabric) {
    let [hub, steady, first, second] = fabric.strangers();
    let (to_hub, to_steady) = steady.meet(&hub);
    thread::scope(|scope| {
        for address in [first.endpoint.address(), second.endpoint.address()] {
            scope.spawn(|| {
                for round in 0..10 {
                    let peer = hub.endpoint.add_peer(address).unwrap();
                    if round % 2 == 0 {
                        hub.flush(peer);
                    }
                    hub.endpoint.remove_peer(peer).unwrap();
                }
            });
        }
        for number in 0..100 {
            let send = steady.send_to(to_hub, TAG, [number]);
            assert_eq!(hub.receive_from(to_steady, TAG, 1), [number]);
            done(send);
        }
    });
    assert_eq!(hub.endpoint.peers(), [to_steady]);
}

#[test]
fn removing_a_stopped_peer_gives_back_the_buffers_that_it_retained() {
    let network = Network::new();
    let ports = [(); 2].map(|()| network.open().unwrap());
    let faults = ports[1].faults();
    let [writer, target] = ports.map(|port| Member::open(port, threaded()));
    let ((peer, from), (_memory, key)) = (writer.meet(&target), target.expose(vec![0; 1 << 20]));
    faults.pause();

    let pools = [(); 2].map(|()| writer.pool_of_one(1 << 20));
    let briefly = || Options::new().timeout(Duration::from_millis(20));
    let write = writer.endpoint.write(peer, &key, pools[0].take().unwrap());
    assert!(failed(writer.sends.submit_with(write, briefly()).unwrap()).op.is_none());
    let send = writer.endpoint.send(peer, TAG, pools[1].take().unwrap());
    assert!(failed(writer.sends.submit_with(send, briefly()).unwrap()).op.is_none());
    writer.endpoint.remove_peer(peer).unwrap();
    writer.engine.wait_until(PATIENCE, || pools.iter().all(|pool| pool.take().is_ok())).unwrap();

    let receive = target.post(from, TAG, 1 << 20);
    faults.resume();
    assert_eq!(cause(&failed(receive)), TransportError::PeerLost);
}

#[test]
fn a_greeting_that_fails_or_is_damaged_is_repeated_and_harms_no_other_peer() {
    let network = Network::new();
    let ports = [(); 4].map(|()| network.open().unwrap());
    let faults = ports.each_ref().map(|port| port.faults());
    let [server, steady, damaged, failing] = ports.map(|port| Member::open(port, threaded()));
    let (to_server, to_steady) = steady.meet(&server);

    faults[2].corrupt_transfers(1);
    damaged.meet(&server);
    faults[3].fail_transfers(3);
    failing.meet(&server);
    assert_eq!(server.endpoint.peers().len(), 3);
    done(steady.send_to(to_server, TAG, "still here"));
    assert_eq!(server.receive_from(to_steady, TAG, 64), b"still here");
}

#[test]
fn the_refused_greeting_of_a_removed_peer_does_not_end_its_next_membership() {
    let network = Network::new();
    let port = network.open().unwrap();
    let (faults, server) = (port.faults(), Member::open(network.open().unwrap(), threaded()));
    let client = Member::open(port, inline());
    faults.refuse_posts(u32::MAX);
    let first = client.endpoint.add_peer(server.endpoint.address()).unwrap();
    // By then it is tried again only now and then, so the next greeting overtakes it.
    client.engine.wait_until(Duration::from_millis(200), || false).unwrap_err();
    client.endpoint.remove_peer(first).unwrap();
    faults.refuse_posts(0);
    let (second, source) = client.meet(&server);
    client.engine.wait_until(Duration::from_millis(50), || false).unwrap_err();
    client.flush(second);
    assert_eq!(server.endpoint.peers(), [source]);
}

#[test]
fn a_damaged_or_foreign_address_is_refused_with_its_fault() {
    let [open, other] = Fabric::Embedded.strangers();
    let refusal = |address: &[u8]| open.endpoint.add_peer(address).unwrap_err().to_string();
    let good = other.endpoint.address();
    assert!(refusal(&good[..good.len() - 1]).contains("corrupt or truncated"));
    assert!(refusal(&[good, &[0]].concat()).contains("corrupt or truncated"));
    assert!(refusal(b"").contains("truncated") && refusal(&[7; 40]).contains("not an endpoint's"));
    assert!(refusal(&[&good[..4], &[3], &good[5..]].concat()).contains("format version"));
    let [foreign] = Fabric::Embedded.strangers();
    assert!(refusal(foreign.endpoint.address()).contains("another transport"));
    let fixed: Transport = open.endpoint.sibling_transport().unwrap();
    assert!(refusal(&fixed.address()).contains("fixed job"));
    assert_eq!(open.endpoint.peers(), []);

    let addresses = [fixed.address(), good.to_vec()];
    let error = Endpoint::with_addresses(&open.engine, fixed, Rank::new(0), &addresses);
    assert!(error.unwrap_err().to_string().contains("open endpoint"));
}

#[test]
fn a_fixed_job_says_that_its_peers_do_not_come_and_go() {
    let [first, second] = Fabric::Embedded.job();
    assert_eq!(first.endpoint.add_peer(second.endpoint.address()), Err(TransportError::FixedJob));
    assert_eq!(first.endpoint.remove_peer(second.rank()), Err(TransportError::FixedJob));
    assert_eq!(first.refusal(first.endpoint.peer_event()), TransportError::FixedJob);
    assert_eq!(first.refusal(first.endpoint.flush(second.rank())), TransportError::FixedJob);
}

#[test]
fn waiting_for_an_event_can_time_out_and_ends_when_the_endpoint_closes() {
    let [server, client] = Fabric::Embedded.strangers();
    let briefly = Options::new().timeout(Duration::from_millis(5));
    let timed_out =
        failed(server.receives.submit_with(server.endpoint.peer_event(), briefly).unwrap());
    assert_eq!(timed_out.op.unwrap().event(), None);
    client.meet(&server);

    let waiting = server.receives.submit(server.endpoint.peer_event()).unwrap();
    drop(server.endpoint);
    assert_eq!(cause(&failed(waiting)), TransportError::Closed);
}

#[test]
fn too_few_tag_bits_are_a_clear_error() {
    let [transport] = Fabric::Double("one-byte-keys").open();
    let error = Endpoint::open(&threaded(), transport).unwrap_err().to_string();
    assert!(error.contains("33 tag bits"), "{error}");
    crate::job::check_double("");
}
