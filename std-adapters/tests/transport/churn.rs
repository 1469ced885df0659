//! Joins and leaves without end take no more memory or descriptors.

use std::fs;
use std::time::Duration;

use pinlane::transport::{PeerEvent, Tag};
use pinlane_test_support::isolated;

use crate::job::{
    Fabric, Member, PATIENCE, TAG, cause, done, embedded, failed, inline, shm, tcp, threaded,
};
use crate::job::{check_double, cxi, verbs};
use crate::visitor::{Visitor, if_visitor};

on_transports!([tcp, shm] { ten_thousand_joins_and_leaves });

#[derive(Debug)]
struct Usage {
    heap: usize,
    descriptors: usize,
    shm_mappings: usize,
}

impl Usage {
    /// The provider's allocations count too.
    fn now() -> Self {
        // SAFETY: it only reads the allocator's counters.
        let heap = unsafe { libc::mallinfo2() };
        Self {
            heap: heap.uordblks + heap.hblkhd,
            descriptors: fs::read_dir("/proc/self/fd").unwrap().count(),
            shm_mappings: fs::read_to_string("/proc/self/maps")
                .unwrap()
                .matches("/dev/shm")
                .count(),
        }
    }

    /// Waits until the last peers have been forgotten. `allowance` is in bytes.
    #[track_caller]
    fn assert_flat_since(&self, allowance: usize, member: &Member) {
        let is_flat = || {
            let now = Self::now();
            now.heap <= self.heap + allowance
                && now.descriptors <= self.descriptors + 2
                && now.shm_mappings <= self.shm_mappings + 2
        };
        let waited = member.engine.wait_until(PATIENCE / 8, is_flat);
        assert!(waited.is_ok(), "from {self:?} to {:?}", Self::now());
    }
}

/// One whole stay, which leaves a message unreceived on each side.
fn visit(client: &Member, server: &Member) {
    let (to_server, to_client) = client.meet(server);
    let unwanted = Tag::new(1);
    let sends = [
        client.send_to(to_server, unwanted, "never received"),
        server.send_to(to_client, unwanted, "nor this"),
        client.send_to(to_server, TAG, "request"),
    ];
    assert_eq!(done(server.post_any(TAG, 8)).source(), Some(to_client));
    sends.into_iter().for_each(|send| drop(done(send)));
    client.endpoint.remove_peer(to_server).unwrap();
    assert_eq!(server.event(), PeerEvent::Left(to_client));
    server.endpoint.remove_peer(to_client).unwrap();
}

/// Two endpoints on one inline engine, so that no step waits for the scheduler.
fn pair(fabric: Fabric) -> [Member; 2] {
    let [first, second] = fabric.open();
    let server = Member::open(first, inline());
    [server.beside(second), server]
}

fn ten_thousand_joins_and_leaves(fabric: Fabric) {
    isolated(
        |_| {},
        || {
            let [client, server] = pair(fabric);
            (0..500).for_each(|_| visit(&client, &server));
            let warm = Usage::now();
            (0..10_000).for_each(|_| visit(&client, &server));
            warm.assert_flat_since(64 << 10, &server);
        },
    );
}

/// tcp would keep the fragments that no receive asks for, each in a buffer of 16 KiB.
#[test]
fn removing_a_peer_leaves_no_fragment_of_its_messages() {
    let body = || {
        let [client, server] = pair(tcp());
        let interrupt = |round| {
            let (to_server, to_client) = client.meet(&server);
            let send = client.send_to(to_server, TAG, vec![0; 128 << 10]);
            client.flush(to_server);
            let _receive = (round % 2 == 0).then(|| server.post(to_client, TAG, 128 << 10));
            server.engine.poll();
            server.endpoint.remove_peer(to_client).unwrap();
            assert_eq!(client.event(), PeerEvent::Left(to_server));
            client.endpoint.remove_peer(to_server).unwrap();
            drop(send);
        };
        (0..20).for_each(interrupt);
        let warm = Usage::now();
        (0..400).for_each(interrupt);
        warm.assert_flat_since(64 << 10, &server);
    };
    isolated(|_| {}, body);
}

#[test]
fn ten_thousand_embedded_clients_each_with_an_endpoint_of_its_own() {
    isolated(
        |_| {},
        || {
            let [_, server] = pair(embedded());
            let fresh =
                || visit(&server.beside(server.endpoint.sibling_transport().unwrap()), &server);
            (0..500).for_each(|_| fresh());
            let warm = Usage::now();
            (0..10_000).for_each(|_| fresh());
            warm.assert_flat_since(64 << 10, &server);
        },
    );
}

/// The double's address vector has 64 entries, and it checks each removal.
#[test]
fn hardware_serves_more_endpoints_in_turn_than_it_can_at_once() {
    for fabric in [verbs(), cxi()] {
        let [_, server] = pair(fabric);
        for _ in 0..150 {
            let [transport] = fabric.open();
            let client = server.beside(transport);
            visit(&client, &server);
            (0..10).for_each(|_| _ = server.engine.poll());
        }
    }
    check_double("");
}

#[test]
fn shm_serves_more_endpoints_in_turn_than_it_can_at_once() {
    endpoints_of_another_process_come_and_go(shm(), 300, 256 << 10);
}

#[test]
fn tcp_closes_the_connections_of_clients_that_have_gone() {
    // A connection has 2 MiB of buffers, which come 17 MiB at a time if a few happen to overlap.
    endpoints_of_another_process_come_and_go(tcp(), 32, 20 << 20);
}

/// At first the two sides take turns at adding. Every third client closes without leaving first.
fn endpoints_of_another_process_come_and_go(fabric: Fabric, count: usize, allowance: usize) {
    let is_invited = |number| number < 200 && number % 2 == 1;
    if_visitor(|host| {
        let ([first], server) = (fabric.open(), host.hear());
        for number in 0..count {
            let me = Member::open(first.sibling().unwrap(), inline());
            if !is_invited(number) {
                me.endpoint.add_peer(&server).unwrap();
            } else {
                host.tell(me.endpoint.address());
            }
            let peer = me.newcomer();
            done(me.send_to(peer, TAG, me.receive_from(peer, TAG, 8)));
            me.flush(peer);
            if number % 3 > 0 {
                me.endpoint.remove_peer(peer).unwrap();
                let _ = me.engine.wait_until(Duration::from_micros(200), || false);
            }
        }
    });
    isolated(
        |_| {},
        || {
            let [transport] = fabric.open();
            let server = Member::open(transport, threaded());
            let (mut visitor, mut warm) = (Visitor::start(&[]), None);
            visitor.tell(server.endpoint.address());
            let mut next = None;
            for number in 0..count {
                if is_invited(number) {
                    server.endpoint.add_peer(&visitor.hear()).unwrap();
                }
                let peer = next.take().unwrap_or_else(|| server.newcomer());
                done(server.send_to(peer, TAG, number.to_le_bytes()));
                assert_eq!(server.receive_from(peer, TAG, 8), number.to_le_bytes());
                // The next client may come before this one is known to have gone.
                while let PeerEvent::Joined(early) = server.event() {
                    next = Some(early);
                }
                server.endpoint.remove_peer(peer).unwrap();
                warm = warm.or_else(|| (number == count / 4).then(Usage::now));
            }
            visitor.finish();
            warm.unwrap().assert_flat_since(allowance, &server);
            if fabric == shm() {
                let [late] = fabric.strangers();
                let peer = server.endpoint.add_peer(late.endpoint.address()).unwrap();
                let refusal = cause(&failed(server.send_to(peer, TAG, "x"))).to_string();
                assert!(refusal.contains("240 peers"), "{refusal}");
            }
        },
    );
}
