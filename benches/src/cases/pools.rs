//! `pools/`: plain `take` and `drop` with implicit caches, on many pools in turn.

use std::hint::black_box;

use pinlane::buffer::Pool;

use super::pool::{Mimalloc, registered};
use crate::harness::{Case, OURS, Suite};
use crate::workloads::entries::{ENTRIES, Singles};

pub(super) fn run(suite: &mut Suite<'_>) {
    for pools in [1, 100, 1000] {
        suite.case(&format!("pools/plain-{pools}"), |case| {
            in_turn(case, OURS, pools, || -> Pool {
                registered(ENTRIES).implicit_cache(true).build().expect("a valid pool")
            });
            in_turn(case, "mimalloc", pools, || Mimalloc);
        });
    }
}

/// Takes, writes and returns an entry of each of `pools` pools, over and over.
fn in_turn<P: Singles + 'static>(
    case: &mut Case<'_>,
    name: &'static str,
    pools: usize,
    make: fn() -> P,
) {
    case.enter(name, |contender| {
        contender.thread(move |worker| {
            let mut pools: Vec<_> = (0..pools).map(|_| make()).collect();
            worker.attempt(move |count| {
                let rounds = count.div_ceil(pools.len() as u64);
                for word in 0..rounds {
                    for pool in &mut pools {
                        let mut entry = pool.take(word);
                        black_box(&mut entry);
                        pool.put(entry);
                    }
                }
                rounds * pools.len() as u64
            });
        });
    });
}
