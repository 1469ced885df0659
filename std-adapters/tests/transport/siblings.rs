//! Several endpoints on one domain.

use std::sync::Arc;

use pinlane::buffer::Pool;

use crate::job::{Fabric, Member, TAG, check_double, contents, done, pattern, threaded};

on_transports!([embedded, tcp, shm, sockets, verbs, efa] { one_pool_and_one_key_serve_both });

fn one_pool_and_one_key_serve_both(fabric: Fabric) {
    let [first, peer] = fabric.open();
    let pool = Pool::builder(5000).domain(first.domain().clone()).build().unwrap();
    let second = first.sibling().unwrap();
    let [first, second, peer] = [first, second, peer].map(|it| Member::open(it, threaded()));
    let third = Member::open(second.endpoint.sibling_transport().unwrap(), threaded());
    assert!(Arc::ptr_eq(first.endpoint.domain(), third.endpoint.domain()));
    let (memory, key) = first.expose(vec![0; 5000]);

    // Each closes before the next is used.
    for (member, seed) in [first, second, third].into_iter().zip(1..) {
        let (to_peer, to_member) = member.meet(&peer);
        let mut entry = pool.take().unwrap();
        entry.copy_from_slice(&pattern(5000, seed));
        let send = member.sends.submit(member.endpoint.send(to_peer, TAG, entry)).unwrap();
        assert_eq!(peer.receive_from(to_member, TAG, 5000), pattern(5000, seed));
        done(send);
        let write = peer.endpoint.write(to_member, &key, peer.buffer(pattern(5000, seed)));
        done(peer.sends.submit(write).unwrap());
        peer.flush(to_member);
        assert_eq!(contents(&memory), pattern(5000, seed));
        peer.endpoint.remove_peer(to_member).unwrap();
    }
}

#[test]
fn a_domain_that_binds_regions_to_its_endpoint_says_so() {
    let [transport] = crate::job::cxi().open();
    let error = transport.sibling().unwrap_err().to_string();
    assert!(error.contains("FI_MR_ENDPOINT"), "{error}");
    drop(transport);
    check_double("");
}
