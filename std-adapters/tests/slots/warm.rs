//! The warm paths leave the heap alone.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use pinlane::buffer::{SharedBuffers, Staging};
use pinlane::progress::Direction;

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

struct Counting;

// SAFETY: the system allocator does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: our caller upholds the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: our caller upholds the same contract.
        unsafe { System.dealloc(block, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn assert_only_the_first_round_allocates(round: impl Fn()) {
    let cold = ALLOCATIONS.get();
    round();
    let warm = ALLOCATIONS.get();
    (0..10_000).for_each(|_| round());
    assert!(warm > cold, "the counter is not counting");
    assert_eq!(ALLOCATIONS.get(), warm);
}

#[test]
fn warm_staging_blocks_allocate_nothing_and_cut_nothing() {
    let staging = Staging::builder().build().unwrap();
    assert_only_the_first_round_allocates(|| {
        let shapes = [(64, 1), (5000, 4096), (1 << 20, 64)];
        drop(shapes.map(|(len, align)| staging.take_aligned(len, align).unwrap()));
    });
    assert_eq!(staging.stats().blocks_cut, 3);
}

#[test]
fn warm_slot_runs_allocate_nothing_even_when_refused() {
    let shared = SharedBuffers::builder().slots(4).slot_size(64).build().unwrap();
    assert_only_the_first_round_allocates(|| {
        let runs = [64, 128, 128].map(|len| shared.take(0, Direction::Send, len));
        assert_eq!(runs.map(|run| run.is_ok()), [true, true, false]);
    });
}
