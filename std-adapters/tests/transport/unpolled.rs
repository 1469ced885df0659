//! Closing an endpoint while a peer is sending to it.

use pinlane::buffer::Pool;
use pinlane_test_support::isolated;

use crate::job::{Fabric, TAG, done};

on_transports!([tcp] { closing_under_a_stream_of_early_messages_touches_no_freed_memory });

fn closing_under_a_stream_of_early_messages_touches_no_freed_memory(fabric: Fabric) {
    let round = || {
        let [a, b] = fabric.job();
        let pool = Pool::builder(4).domain(a.endpoint.domain().clone()).build().unwrap();
        let greeting = a.send(&b, TAG, "hello");
        assert_eq!(b.receive(&a, TAG, 8), b"hello");
        done(greeting);
        for _ in 0..2000 {
            drop(a.sends.submit(a.endpoint.send(b.rank(), TAG, pool.take().unwrap())).unwrap());
        }
        drop(b);
        a.engine.abort();
    };
    // glibc then overwrites what is freed, so that using it crashes.
    isolated(|command| _ = command.env("MALLOC_PERTURB_", "165"), || (0..3).for_each(|_| round()));
}
