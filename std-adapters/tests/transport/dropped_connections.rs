//! A peer that refuses a key drops its connection, and lives on.

use std::thread;
use std::time::Duration;

use pinlane::domain::RemoteKey;
use pinlane::progress::Options;
use pinlane::transport::{Tag, TransportError};

use crate::job::{Fabric, PATIENCE, TAG, cause, done, failed, never_reconnects, pattern};

on_transports!([tcp] { messages_around_a_refused_key_arrive_whole_or_fail_and_the_peer_is_not_lost });

fn messages_around_a_refused_key_arrive_whole_or_fail_and_the_peer_is_not_lost(fabric: Fabric) {
    /// From libfabric 1.20 on, this goes in fragments.
    const LEN: usize = 100_000;
    let [a, b] = fabric.job();
    let untouched = b.receives.submit(b.endpoint.recv(a.rank(), Tag::new(1), b.buffer([0; 4])));
    // It names more than the peer has.
    let (_memory, key) = b.expose(vec![0; 8]);
    let info = b.endpoint.domain().info();
    let key = RemoteKey::new(info, key.token(), key.base(), 1 << 20, key.access());
    if never_reconnects(fabric) {
        let read = || a.endpoint.read(b.rank(), key.as_ref().unwrap(), a.buffer(vec![0; 1 << 20]));
        failed(a.sends.submit(read()).unwrap());
        // Later transfers end too, with no deadline of their own.
        assert_eq!(cause(&failed(a.send(&b, TAG, pattern(LEN, 1)))), TransportError::PeerLost);
        return;
    }
    thread::scope(|scope| {
        scope.spawn(|| {
            loop {
                let receive = b.endpoint.recv(a.rank(), TAG, b.buffer(vec![0; LEN]));
                match b.receives.submit(receive).unwrap().wait(PATIENCE).unwrap() {
                    Ok(op) if op.received() == 0 => break,
                    Ok(op) => assert!(op.buffer()[..op.received()] == pattern(LEN, 1)),
                    Err(_) => {}
                }
            }
        });
        // A long send whose announcement was lost waits for ever.
        let options = Options::new().timeout(Duration::from_secs(2));
        let send = |_| {
            let send = a.endpoint.send(b.rank(), TAG, a.buffer(pattern(LEN, 1)));
            a.sends.submit_with(send, options).unwrap()
        };
        done(a.send(&b, TAG, pattern(LEN, 1)));
        let read = a.endpoint.read(b.rank(), &key.unwrap(), a.buffer(vec![0; 1 << 20]));
        let read = a.sends.submit(read.pipelined()).unwrap();
        let sent: Vec<_> = (0..200).map(send).collect();
        assert_ne!(cause(&failed(read)), TransportError::PeerLost);
        sent.into_iter().for_each(|mut ticket| drop(ticket.wait(PATIENCE).unwrap()));
        done(a.send(&b, TAG, []));
    });
    done(a.send(&b, Tag::new(1), "live"));
    assert_eq!(&done(untouched.unwrap()).buffer()[..], b"live");
}
