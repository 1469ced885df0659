//! `bitmap/`: take a slot and free one, while 90% of them are held.

use std::cell::{Cell, RefCell};
use std::hint::black_box;
use std::num::NonZeroUsize;

use arena_alligator::FixedArena;
use pinlane_core::bitmap::Bitmap;

use crate::harness::{Case, Contender, OURS, Suite, Worker, cpus};

#[derive(Clone, Copy)]
struct Shape {
    slots: usize,
    threads: usize,
    /// Whether to free a random held slot, which scatters the free ones, or the one just taken.
    churn: bool,
}

pub(super) fn run(suite: &mut Suite<'_>) {
    let usual = Shape { slots: 128, threads: 1, churn: false };
    for slots in [128, 1 << 16] {
        suite.case(&format!("bitmap/{slots}-slots"), |case| enter(case, Shape { slots, ..usual }));
    }
    for threads in cpus::thread_counts() {
        let shape = Shape { slots: 1 << 16, threads, ..usual };
        suite.case(&format!("bitmap/{threads}-threads"), |case| enter(case, shape));
    }
    for (series, churn) in [("slots", false), ("scattered-slots", true)] {
        for slots in [128, 1280, 12_800, 1_000_000] {
            let shape = Shape { slots, churn, ..usual };
            suite.case(&format!("growth/{series}-{slots}"), |case| enter(case, shape));
        }
    }
}

fn enter(case: &mut Case<'_>, shape: Shape) {
    case.enter(OURS, |contender| {
        let map = Bitmap::new(shape.slots).expect("a valid size");
        contender.threads(shape.threads, move |worker| {
            take_and_free(worker, shape, || map.take().expect("a free slot"));
        });
    });
    case.enter("arena-alligator", |contender| {
        let [slots, bytes] = [shape.slots, 8].map(|n| NonZeroUsize::new(n).expect("not zero"));
        let arena = FixedArena::with_slot_capacity(slots, bytes).build().expect("a valid size");
        contender.threads(shape.threads, move |worker| {
            take_and_free(worker, shape, || arena.allocate().expect("a free slot"));
        });
    });
    if shape.threads == 1 {
        case.enter("int-scan", |contender| int_scan(contender, shape));
    }
}

/// Dropping what `take` returns frees the slot.
fn take_and_free<S>(worker: Worker, shape: Shape, take: impl Fn() -> S) {
    let mut held: Vec<_> = (0..shape.slots * 9 / 10 / shape.threads).map(|_| take()).collect();
    if !shape.churn {
        return worker.repeat(|count| {
            for _ in 0..count {
                black_box(&mut take());
            }
        });
    }
    // Shuffled once and then freed in turn, so that reaching a handle misses no cache. Each slot
    // stays taken for a whole turn, and its neighbours are freed at unrelated times.
    fastrand::Rng::with_seed(1).shuffle(&mut held);
    let mut next = 0;
    worker.repeat(|count| {
        for _ in 0..count {
            held[next] = take();
            next = if next + 1 == held.len() { 0 } else { next + 1 };
        }
    });
}

/// An array of flags, searched from the start, with no lock.
fn int_scan(contender: &mut Contender, shape: Shape) {
    struct Slot<'a>(&'a Cell<i32>);

    impl Drop for Slot<'_> {
        fn drop(&mut self) {
            self.0.set(0);
        }
    }

    contender.thread(move |worker| {
        let used = vec![Cell::new(0); shape.slots];
        // The first takes only fill the array, and searching for each would take seconds.
        let unsearched = RefCell::new(used[..shape.slots * 9 / 10].iter());
        take_and_free(worker, shape, || {
            let known = unsearched.borrow_mut().next();
            let flag = known.or_else(|| used.iter().find(|flag| flag.get() == 0));
            let flag = flag.expect("a free slot");
            flag.set(1);
            Slot(flag)
        });
    });
}
