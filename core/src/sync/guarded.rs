//! A 64-bit word for targets that have no such atomic, guarded by the program's critical section.
//!
//! portable-atomic has a feature of that name, but ignores it on any target with a CAS, Cortex-M4
//! and RV32IMAC included, and takes its global lock instead.

use core::cell::Cell;
use core::sync::atomic::Ordering;

use critical_section::Mutex;

/// Stands in for `core`'s. A critical section acquires and releases, so any ordering is met.
#[derive(Debug)]
pub struct AtomicU64(Mutex<Cell<u64>>);

impl AtomicU64 {
    /// As in `core`.
    pub const fn new(value: u64) -> Self {
        Self(Mutex::new(Cell::new(value)))
    }

    /// As in `core`.
    #[inline]
    pub fn load(&self, _: Ordering) -> u64 {
        critical_section::with(|section| self.0.borrow(section).get())
    }

    /// As in `core`.
    #[inline]
    pub fn swap(&self, value: u64, _: Ordering) -> u64 {
        critical_section::with(|section| self.0.borrow(section).replace(value))
    }

    /// As in `core`, though it never fails spuriously.
    #[inline]
    pub fn compare_exchange_weak(
        &self,
        old: u64,
        new: u64,
        _: Ordering,
        _: Ordering,
    ) -> Result<u64, u64> {
        critical_section::with(|section| {
            let word = self.0.borrow(section);
            if word.get() == old { Ok(word.replace(new)) } else { Err(word.get()) }
        })
    }
}

#[cfg(test)]
mod tests {
    extern crate std;

    use super::*;

    #[test]
    fn racing_updates_are_never_lost_or_torn() {
        const BOTH_HALVES: u64 = 1 << 32 | 1;
        let (word, any) = (AtomicU64::new(0), Ordering::Relaxed);
        let count = || {
            for _ in 0..10_000 {
                let mut old = word.load(any);
                while let Err(now) = word.compare_exchange_weak(old, old + BOTH_HALVES, any, any) {
                    old = now;
                }
            }
        };
        std::thread::scope(|scope| (0..4).for_each(|_| drop(scope.spawn(count))));
        assert_eq!(word.compare_exchange_weak(0, 1, any, any), Err(40_000 * BOTH_HALVES));
        assert_eq!((word.swap(7, any), word.load(any)), (40_000 * BOTH_HALVES, 7));
    }
}
