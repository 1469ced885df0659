//! The method itself: each check catches a structure that has the fault it looks for.

use pinlane_core::sync::{AtomicPtr, AtomicU32, Ordering::Relaxed};

use crate::inject::{failing_every_third_cas, pausing_at_every_step, without_retries};

#[test]
#[should_panic(expected = "waiting for the one that is stopped")]
fn a_spin_lock_is_caught() {
    let lock_and_unlock = |lock: &AtomicU32| {
        while lock.swap(1, Relaxed) == 1 {}
        lock.store(0, Relaxed);
    };
    pausing_at_every_step(AtomicU32::default, lock_and_unlock, lock_and_unlock, drop);
}

/// The well-known MPSC queue whose push swaps the tail and then links: it has no lock, and yet its
/// consumer must wait between those two steps.
#[test]
#[should_panic(expected = "waiting for the one that is stopped")]
fn a_half_finished_push_is_caught() {
    let node = || std::ptr::dangling_mut::<u8>();
    pausing_at_every_step(
        || [(); 2].map(|()| AtomicPtr::new(std::ptr::null_mut())),
        |[tail, link]| {
            tail.swap(node(), Relaxed);
            link.store(node(), Relaxed);
        },
        |[tail, link]| while tail.load(Relaxed) != link.load(Relaxed) {},
        drop,
    );
}

#[test]
#[should_panic(expected = "an increment was lost")]
fn a_weak_cas_that_is_trusted_to_succeed_is_caught() {
    let count = AtomicU32::new(0);
    failing_every_third_cas(|| {
        for _ in 0..3 {
            let old = count.load(Relaxed);
            _ = count.compare_exchange_weak(old, old + 1, Relaxed, Relaxed);
        }
    });
    assert!(count.load(Relaxed) == 3, "an increment was lost");
}

#[test]
#[should_panic(expected = "can retry")]
fn a_retry_loop_is_caught() {
    let flag = AtomicU32::new(0);
    without_retries(|| while flag.compare_exchange_weak(0, 1, Relaxed, Relaxed).is_err() {});
}
