//! Size classes, and which bin holds the free blocks of each.
//!
//! Classes are multiples of 64 bytes, four to each doubling: 64, 128 ... 512, 640, 768, 896, 1024,
//! 1280 ... Each thread uses one shard, a row of bins, so threads seldom write the same line.

use std::cell::Cell;

use pinlane_core::sync::{AtomicUsize, Ordering};

/// Every offset and size in a segment is a multiple of this, so no two blocks share a cache line.
pub(super) const GRANULE: usize = 64;
/// The size of the largest class.
pub(super) const LARGEST: usize = 4 << 20;
/// The most alignment that a class can offer.
pub(super) const MAX_ALIGN: usize = 4096;

/// Log2 of the classes in each doubling.
const STEPS: u32 = 2;
const CLASSES: usize = Class::holding(LARGEST).0 + 1;
const SHARDS: usize = 16;
/// Unused bins keep each row two cache lines from the next.
const ROW: usize = CLASSES + 16;

/// The bin of the blocks that have no class. They wait there to be merged.
pub(super) const UNCLASSED_BIN: usize = SHARDS * ROW;
pub(super) const BINS: usize = UNCLASSED_BIN + 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Class(usize);

impl Class {
    /// The smallest class that suits, if any does. `align` is a power of two.
    #[inline]
    pub(super) fn of(len: usize, align: usize) -> Option<Self> {
        // A multiple of `align` falls in a class whose size is one too.
        let last_byte = len.saturating_sub(1) | (align - 1);
        (last_byte < LARGEST && align <= MAX_ALIGN).then(|| Self::holding(last_byte + 1))
    }

    #[inline]
    const fn holding(size: usize) -> Self {
        let granules = (size - 1) / GRANULE;
        let shift = (granules | 1 << STEPS).ilog2() - STEPS;
        Self(((shift as usize) << STEPS) + (granules >> shift))
    }

    pub(super) fn largest_first() -> impl Iterator<Item = Self> {
        (0..CLASSES).rev().map(Self)
    }

    /// This class and the next, if the next is aligned well enough to stand in for it.
    pub(super) fn and_stand_in(self, align: usize) -> impl Iterator<Item = Self> {
        (self.0..CLASSES).take(2).map(Self).filter(move |class| class.align() >= align)
    }

    pub(super) fn size(self) -> usize {
        let shift = (self.0 >> STEPS).saturating_sub(1);
        ((self.0 - (shift << STEPS) + 1) << shift) * GRANULE
    }

    /// What every block of the class is aligned to.
    pub(super) fn align(self) -> usize {
        MAX_ALIGN.min(1 << self.size().trailing_zeros())
    }

    /// The class's bin in the calling thread's shard.
    #[inline]
    pub(super) fn own_bin(self) -> usize {
        own_row() + self.0
    }

    /// The class's bin in every shard.
    pub(super) fn bins(self) -> impl Iterator<Item = usize> {
        (0..SHARDS).map(move |shard| shard * ROW + self.0)
    }
}

/// Threads get rows in turn. The value has no destructor, so it can be read while a thread exits.
#[inline]
fn own_row() -> usize {
    const UNSET: usize = usize::MAX;
    thread_local!(static OWN_ROW: Cell<usize> = const { Cell::new(UNSET) });

    #[cold]
    fn assign() -> usize {
        static THREADS: AtomicUsize = AtomicUsize::new(0);
        let row = THREADS.fetch_add(1, Ordering::Relaxed) % SHARDS * ROW;
        OWN_ROW.set(row);
        row
    }

    match OWN_ROW.get() {
        UNSET => assign(),
        row => row,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_request_gets_the_smallest_class_that_suits() {
        let classes: Vec<_> = (0..CLASSES).map(Class).collect();
        assert_eq!((classes[0].size(), classes[CLASSES - 1].size()), (GRANULE, LARGEST));
        let edges =
            classes.iter().flat_map(|class| [-1, 0, 1].map(|by| class.size() as isize + by));
        for len in edges.map(|len| len as usize).chain([0, 1, usize::MAX]) {
            for align in (0..usize::BITS).map(|bits| 1 << bits) {
                let suits = |class: &&Class| class.size() >= len && class.align() >= align;
                let smallest = classes.iter().find(suits).copied();
                assert_eq!(Class::of(len, align), smallest, "{len} bytes aligned to {align}");
            }
        }
    }
}
