//! A two-way set-associative cache in front of the table, which finds most entries without a branch.
//!
//! A mispredicted branch costs more than a whole hit, and neither the level that has an address nor
//! the length of a probe can be predicted. So a lookup here reads one set for every level in use,
//! and chooses with conditional moves. The answer is only a hint: the node says whether it is right,
//! and the table has the entries that found their set full.

use alloc::boxed::Box;
use core::hint::select_unpredictable;
use core::{array, iter, ptr};

use super::level::{GOLDEN_RATIO, Level};
use super::node::Node;
use crate::sync::{AtomicPtr, AtomicUsize, Ordering};

/// Says that a node's entry has the bytes from `start` on, for the length of one of its cells.
struct Way<T> {
    start: AtomicUsize,
    /// Null while the way is free. A reader may pair it with another entry's `start`.
    node: AtomicPtr<Node<T>>,
}

/// A cell meets at most two entries of its level that do not overlap. A hint may be anything, so
/// under loom a second way would only multiply the interleavings.
const WAYS: usize = if cfg!(pinlane_loom) { 1 } else { 2 };

#[repr(align(32))]
struct Set<T>([Way<T>; WAYS]);

/// Any thread may call [`find`](Self::find). The rest is for the table's one writer.
pub(super) struct Hints<T>(Box<[Set<T>]>);

impl<T> Hints<T> {
    /// Room for about as many cells as `ways`.
    pub(super) fn new(ways: usize) -> Self {
        let way = || Way { start: AtomicUsize::new(0), node: AtomicPtr::new(ptr::null_mut()) };
        Self(
            iter::repeat_with(|| Set(array::from_fn(|_| way())))
                .take((ways / WAYS).max(1))
                .collect(),
        )
    }

    /// Fibonacci hashing, under which neighbouring cells never share a set.
    #[inline(always)]
    fn set(&self, level: Level, address: usize) -> &[Way<T>; WAYS] {
        let hash = (level.cell_of(address) as u64).wrapping_mul(GOLDEN_RATIO);
        let position = (u128::from(hash) * self.0.len() as u128) >> u64::BITS;
        // SAFETY: the hash is below 2^64, so the position is below the length, which `new` made at
        // least 1.
        unsafe { &self.0.get_unchecked(position as usize).0 }
    }

    /// A node whose entry probably has `address`, or null. Of several, it prefers the longest.
    #[inline(always)]
    pub(super) fn find(&self, levels: usize, address: usize) -> *mut Node<T> {
        let mut found = ptr::null_mut();
        for level in Level::each(levels) {
            for way in self.set(level, address) {
                let offset = address.wrapping_sub(way.start.load(Ordering::Relaxed));
                // Ordering: Acquire receives the node's fields; pairs with the Release in `add`.
                let node = way.node.load(Ordering::Acquire);
                found = select_unpredictable(offset < level.cell_size(), node, found);
            }
        }
        found
    }

    /// Lists `node` in the set of each of its cells, unless that is full or has it already.
    pub(super) fn add(&self, node: &Node<T>) {
        let (range, node) = (node.range(), ptr::from_ref(node).cast_mut());
        let level = Level::of(&range);
        for part in level.parts(&range) {
            // No entry is shorter than its cells, so these bytes are the entry's, and include `part`.
            let start = part.start.min(range.end - level.cell_size());
            let set = self.set(level, part.start);
            let has = |way: &&Way<T>, node| way.node.load(Ordering::Relaxed) == node;
            let is_this =
                |way: &Way<T>| has(&way, node) && way.start.load(Ordering::Relaxed) == start;
            if !set.iter().any(is_this)
                && let Some(way) = set.iter().find(|way| has(way, ptr::null_mut()))
            {
                way.start.store(start, Ordering::Relaxed);
                // Ordering: Release publishes the node's fields; pairs with the Acquire in `find`.
                way.node.store(node, Ordering::Release);
            }
        }
    }

    /// Undoes `add`, for a node whose range has not changed since.
    pub(super) fn remove(&self, node: &Node<T>) {
        let range = node.range();
        let level = Level::of(&range);
        for way in level.parts(&range).flat_map(|part| self.set(level, part.start)) {
            if ptr::eq(way.node.load(Ordering::Relaxed), node) {
                way.node.store(ptr::null_mut(), Ordering::Relaxed);
                // Or it would hide the next entry for these bytes.
                way.start.store(0, Ordering::Relaxed);
            }
        }
    }
}

#[cfg(all(test, not(pinlane_loom)))]
mod tests {
    use alloc::vec::Vec;

    use crate::ranges::{Rights, Stamp, Writer};

    /// The share of lookups, in percent, for which the hint is right, among 1,000 entries that have
    /// each been replaced once. `place` gives an entry's length, and the distance to the next.
    fn right_hints(place: impl Fn(usize) -> (usize, usize)) -> usize {
        let (mut writer, mut next) = (Writer::new(), 0x1234_5670);
        let ranges = (0..1000).map(place).map(|(len, stride)| {
            next += stride;
            next - stride..next - stride + len
        });
        let ranges: Vec<_> = ranges.collect();
        let insert = |writer: &mut Writer<()>, range| {
            writer.insert(range, Rights(0), Stamp(0)).publish((), false)
        };
        let mut holds: Vec<_> = ranges.iter().map(|it| insert(&mut writer, it.clone())).collect();
        for range in ranges.iter().rev() {
            holds.remove(holds.len() - 1);
            writer.collect(drop);
            holds.insert(0, insert(&mut writer, range.clone()));
        }
        let is_right = |address: &usize| {
            let hint = writer.index().0.table.hint(*address);
            hint.is_some_and(|node| node.range().contains(address))
        };
        let addresses =
            ranges.iter().flat_map(|it| [it.start, it.start + it.len() / 2, it.end - 1]);
        addresses.filter(is_right).count() / 30
    }

    #[test]
    fn most_hints_are_right_whatever_the_sizes_and_strides() {
        assert_eq!(right_hints(|_| (5000, 5000)), 100);
        for stride in (13..=21).map(|bits| 1 << bits) {
            let share = right_hints(|_| (5000, stride));
            assert!(share >= 75, "{share}% at a stride of {stride}");
        }
        let share = right_hints(|number| (100 << (number % 13), 120 << (number % 13)));
        assert!(share >= 85, "{share}% of mixed sizes");
    }
}
