//! `footprint/`: bytes of bookkeeping for each entry, slot, op or peer, on top of what it holds.

use std::hint::black_box;
use std::sync::OnceLock;
use std::thread;

use dashmap::DashMap;
use pinlane::progress::{Direction, Engine};
use pinlane_core::bitmap::Bitmap;

use super::pool;
use super::progress::Empty;
use super::table::{Peer, our_table};
use crate::harness::{OURS, Suite};
use crate::workloads::entries::{ENTRIES, ENTRY_BYTES};

pub(super) fn run(suite: &mut Suite<'_>) {
    suite.sizes("footprint/pool-entry", || {
        let (entries, mut mapped) = (10 * ENTRIES, 0);
        let heap = heap_bytes(|| {
            let pool = pool::registered(entries).build().expect("a valid pool");
            mapped = pool.stats().reserved_bytes;
            pool
        });
        vec![(OURS, (heap + mapped as f64) / entries as f64 - ENTRY_BYTES as f64)]
    });
    suite.sizes("footprint/bitmap-slot", || {
        const SLOTS: usize = 1_000_000;
        vec![(OURS, heap_bytes(|| Bitmap::new(SLOTS).expect("a valid size")) / SLOTS as f64)]
    });
    suite.sizes("footprint/op", || {
        const OPS: usize = 10_240;
        let heap = heap_bytes(|| {
            let engine = Engine::builder().inline().max_in_flight(OPS).build().expect("an engine");
            let lane = engine.lane(Direction::Send);
            let submit = |word| assert!(lane.submit(Empty(word)).is_ok());
            // Dropping its ticket leaves an op queued.
            (0..OPS as u64).for_each(submit);
            engine
        });
        vec![(OURS, heap / OPS as f64)]
    });
    suite.sizes("footprint/peer-4096-of-4096", || peers(4096, 4096));
    suite.sizes("footprint/peer-100-of-1000000", || peers(1_000_000, 100));
}

/// Per peer that is set up, with those spread evenly over the ranks, which is our worst case.
fn peers(ranks: u32, known: u32) -> Vec<(&'static str, f64)> {
    let known_ranks = || (0..ranks).step_by((ranks / known) as usize);
    let array = || {
        let table: Box<[_]> = (0..ranks).map(|_| OnceLock::new()).collect();
        known_ranks().for_each(|rank| _ = table[rank as usize].set(Peer::new(rank)));
        table
    };
    let map = || known_ranks().map(|rank| (rank, Peer::new(rank))).collect::<DashMap<_, _>>();
    let overhead = |bytes: f64| bytes / f64::from(known) - size_of::<Peer>() as f64;
    vec![
        (OURS, overhead(heap_bytes(|| our_table(ranks, known_ranks())))),
        ("OnceLock", overhead(heap_bytes(array))),
        ("dashmap", overhead(heap_bytes(map))),
    ]
}

/// How much more of the heap is in use while the result of `build` lives, headers included. It
/// asks the C library, because a counting allocator would slow the peers that allocate.
fn heap_bytes<T: Send>(build: impl FnOnce() -> T + Send) -> f64 {
    let in_use = || {
        // SAFETY: the call has no precondition.
        let heap = unsafe { libc::mallinfo() };
        heap.uordblks.wrapping_add(heap.hblkhd)
    };
    // Blocks in a thread's malloc cache count as in use, so it builds on a thread that then ends.
    // The first thread is there to make the arena that the second reuses.
    on_new_thread(|| black_box(Box::new(0)));
    let before = in_use();
    let _built = black_box(on_new_thread(build));
    in_use().wrapping_sub(before).into()
}

fn on_new_thread<T: Send>(run: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| scope.spawn(run).join().expect("set-up does not fail"))
}
