//! What holds even where the provider shows nothing of a peer's death, as on verbs.

use std::time::Duration;

use pinlane::buffer::Pool;
use pinlane::progress::{OpError, Options};
use pinlane::transport::TransportError;

use crate::job::{Fabric, PATIENCE, TAG, cause, done, pattern};
use crate::victim::{Contact, VICTIM, job_with_victim};

on_transports!([tcp] { transfers_to_a_killed_peer_end_by_their_deadlines_and_the_others_are_served });

fn transfers_to_a_killed_peer_end_by_their_deadlines_and_the_others_are_served(fabric: Fabric) {
    let ([a, b], mut victim) = job_with_victim(fabric, Contact::Made);
    let deadline = Options::new().timeout(Duration::from_secs(3));
    let submit = |len, count| -> Vec<_> {
        let pool = Pool::builder(len).domain(a.endpoint.domain().clone()).build().unwrap();
        let send = || a.endpoint.send(VICTIM, TAG, pool.take().unwrap());
        (0..count).map(|_| a.sends.submit_with(send(), deadline).unwrap()).collect()
    };
    victim.stop();
    let before = [submit(1 << 20, 4), submit(64 << 10, 1000)];
    victim.kill();
    let after = submit(1 << 20, 1);

    for len in [0, 4096, 64 << 10, 1 << 20] {
        let sent = a.send(&b, TAG, pattern(len, 3));
        assert!(b.receive(&a, TAG, len) == pattern(len, 3));
        done(sent);
    }
    let mut failures = 0;
    for mut ticket in before.into_iter().chain([after]).flatten() {
        if let Err(failure) = ticket.wait(PATIENCE).unwrap() {
            let timed_out = matches!(failure.error, OpError::TimedOut);
            assert!(timed_out || cause(&failure) == TransportError::PeerLost, "{failure}");
            failures += 1;
        }
    }
    // No send of 1 MiB finishes without its receive.
    assert!(failures >= 5, "{failures}");
}
