//! The warm path leaves the heap alone, on every thread.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering};

use pinlane::progress::{Builder, Direction, Engine, Options, Step};

use crate::support::*;

static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);

struct Counting;

// SAFETY: the system allocator does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Ordering::Relaxed);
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

fn assert_warm_rounds_allocate_nothing(builder: Builder, rounds: usize) {
    let cold = ALLOCATIONS.load(Ordering::Relaxed);
    let engine = builder.build().unwrap();
    let lanes = [Direction::Send, Direction::Receive].map(|direction| engine.lane(direction));
    let counter = engine.counter();
    let round = |round: usize| {
        let (timed, mut polls) = (Options::new().timeout(LONG).group(1), 0);
        let parks_once = op(move |cx| {
            polls += 1;
            cx.wake(cx.token());
            if polls == 1 { Step::Parked } else { Step::Done }
        });
        lanes[0].submit_then(Carry(round), timed, drop).unwrap();
        drop(lanes[0].submit(Carry(round)).unwrap());
        let mut batch = engine.batch();
        let held = batch.push_with(&lanes[0], Carry(round), timed.hold(&counter, round)).unwrap();
        let parked = batch.push(&lanes[1], parks_once).unwrap();
        batch.commit().unwrap();
        counter.release(round);
        done(parked);
        assert_eq!(done(held).0, round);
    };
    round(1);
    let warm = ALLOCATIONS.load(Ordering::Relaxed);
    (2..rounds).for_each(round);
    assert_eq!(ALLOCATIONS.load(Ordering::Relaxed), warm);
    assert!(warm > cold, "the counter is not counting");
}

#[test]
fn warm_rounds_allocate_nothing_on_any_thread() {
    // In a process of its own, where no other test allocates.
    pinlane_test_support::isolated(
        |_| {},
        || {
            // The test harness allocates once more after it has started this thread.
            std::thread::sleep(SHORT * 20);
            assert_warm_rounds_allocate_nothing(Engine::builder().inline(), 100_000);
            assert_warm_rounds_allocate_nothing(Engine::builder(), 500);
            assert_warm_rounds_allocate_nothing(sleepy(), 5000);
        },
    );
}
