//! A hash table from cells of the address space to the entries that touch them.
//!
//! An entry's level is the largest power of four that is no longer than its range. That level cuts
//! the address space into cells of its size, and the entry is listed under each of the at most five
//! that it touches. So a lookup probes one cell for each level in use, however many entries there
//! are, and meets at most two there that do not overlap.
//!
//! The table uses linear probing, with one writer. Removal shifts later slots back, copying each
//! before it overwrites it, so that every entry is somewhere at every step. A reader can still be
//! overtaken by a shift; the version tells it so, and it probes again.

use alloc::boxed::Box;
use core::hint::select_unpredictable;
use core::ops::Range;
use core::{iter, ptr};

use super::node::Node;
use crate::sync::{AtomicPtr, AtomicU64, AtomicUsize, Ordering};

const FIRST_CAPACITY: usize = 4;
/// There are this many slots for each that is used, or more, so that most probes end at once.
const SPARSENESS: usize = 3;
/// How many slots [`Table::guess`] compares at once. A guess may be anything, so under loom more
/// than one would only multiply the interleavings.
const WINDOW: usize = if cfg!(pinlane_loom) { 1 } else { 4 };

/// The base-2 logarithm of a cell's size. It is even.
#[derive(Clone, Copy)]
struct Level(u32);

impl Level {
    #[inline]
    fn of(range: &Range<usize>) -> Self {
        Self((range.len() | 1).ilog2() & !1)
    }

    /// The levels whose bits are set in `mask`, largest first.
    #[inline]
    fn each(mut mask: usize) -> impl Iterator<Item = Self> {
        iter::from_fn(move || {
            let level = mask.checked_ilog2()?;
            mask ^= 1 << level;
            Some(Self(level))
        })
    }

    /// The key for the bytes from `first` to `last` of one cell.
    #[inline]
    fn key(self, first: usize, last: usize) -> Key {
        const GOLDEN_RATIO: u64 = 0x9E37_79B9_7F4A_7C15;
        // Two rounds, because one multiplication clusters some strides.
        let once = ((first >> self.0) as u64 ^ u64::from(self.0) << 58).wrapping_mul(GOLDEN_RATIO);
        let hash = (once ^ once >> 32).wrapping_mul(GOLDEN_RATIO);
        // In a cell of under 256 bytes the rotation brings in bits that are the same throughout.
        let part = |address: usize| u64::from(address.rotate_right(self.0.wrapping_sub(8)) as u8);
        Key(hash & !0xFFFF | 1 << 16 | part(first) << 8 | (part(last) - part(first)))
    }

    /// A key for each cell that `range` touches, which is not empty.
    fn keys(self, range: &Range<usize>) -> impl Iterator<Item = Key> + use<> {
        let (first, last, within_cell) = (range.start, range.end - 1, (1 << self.0) - 1);
        let cells = (first >> self.0..=last >> self.0).map(move |cell| cell << self.0);
        cells.map(move |cell| self.key(first.max(cell), last.min(cell | within_cell)))
    }
}

/// ```text
/// | the cell's hash: 47 | 1 | first: 8 | further: 8 |
/// ```
///
/// The high bits choose the first slot to probe. The last two say which 256ths of the cell it is
/// for, and keep a lookup off the cache line of the other entry there, which another thread may be using.
#[derive(Clone, Copy, PartialEq)]
struct Key(u64);

impl Key {
    /// Whether it is for the place where `other` starts. One comparison covers the hash too.
    #[inline]
    fn has_start_of(self, other: Self) -> bool {
        (other.0 >> 8).wrapping_sub(self.0 >> 8) <= self.0 & 0xFF
    }

    /// Whether the two may be for the same bytes.
    fn meets(self, other: Self) -> bool {
        self.has_start_of(other) || other.has_start_of(self)
    }
}

const EMPTY: Key = Key(0);

struct Slot<T> {
    key: AtomicU64,
    /// Never null once the slot has had a key. A reader may pair it with another entry's key.
    node: AtomicPtr<Node<T>>,
}

impl<T> Slot<T> {
    #[inline]
    fn key(&self) -> Key {
        // Ordering: Acquire receives the node, and the version that preceded this write; pairs
        // with the Release in `set`.
        Key(self.key.load(Ordering::Acquire))
    }

    #[inline]
    fn node(&self) -> *mut Node<T> {
        // Ordering: as in `key`, for a node that was written after the key was read.
        self.node.load(Ordering::Acquire)
    }

    fn set(&self, key: Key, node: *mut Node<T>) {
        // Ordering: Release publishes the node's fields and the version; pairs with `node`.
        self.node.store(node, Ordering::Release);
        // Ordering: Release publishes the node and the version; pairs with `key`.
        self.key.store(key.0, Ordering::Release);
    }
}

struct Slots<T> {
    slots: Box<[Slot<T>]>,
    /// What leaves as many bits of a key as number a slot.
    shift: u32,
    /// The array that this replaced, which a reader may still be probing.
    smaller: *mut Self,
}

impl<T> Slots<T> {
    fn new(capacity: usize, smaller: *mut Self) -> Box<Self> {
        let slot = || Slot { key: AtomicU64::new(EMPTY.0), node: AtomicPtr::new(ptr::null_mut()) };
        let slots = iter::repeat_with(slot).take(capacity).collect();
        Box::new(Self { slots, shift: u64::BITS - capacity.ilog2(), smaller })
    }

    #[inline]
    fn home(&self, key: Key) -> usize {
        (key.0 >> self.shift) as usize
    }

    #[inline]
    fn at(&self, position: usize) -> &Slot<T> {
        // SAFETY: the length is a power of two, so the mask leaves a position within it.
        unsafe { self.slots.get_unchecked(position & (self.slots.len() - 1)) }
    }

    fn add(&self, key: Key, node: *mut Node<T>) {
        let mut position = self.home(key);
        while self.at(position).key() != EMPTY {
            position += 1;
        }
        self.at(position).set(key, node);
    }
}

pub(super) struct Table<T> {
    slots: AtomicPtr<Slots<T>>,
    /// A bit for each level that has entries. It changes only for entries that a racing lookup may
    /// miss anyway.
    levels: AtomicUsize,
    /// Rises before a slot that is in use is overwritten.
    version: AtomicUsize,
}

/// The writer's counts, and its proof that it is the one.
#[derive(Default)]
pub(super) struct Usage {
    slots: usize,
    entries_by_level: [usize; usize::BITS as usize / 2],
}

impl<T> Table<T> {
    pub(super) fn new() -> Self {
        let slots = AtomicPtr::new(Box::into_raw(Slots::new(FIRST_CAPACITY, ptr::null_mut())));
        Self { slots, levels: AtomicUsize::new(0), version: AtomicUsize::new(0) }
    }

    #[inline]
    fn slots(&self) -> &Slots<T> {
        // Ordering: Acquire receives the array; pairs with the Release in `grow`.
        // SAFETY: no array is freed before the table.
        unsafe { &*self.slots.load(Ordering::Acquire) }
    }

    /// Offers `accept` the entries of one cell, and maybe others, until it gives an answer.
    #[inline]
    fn probe<R>(&self, key: Key, accept: &mut impl FnMut(&Node<T>) -> Option<R>) -> Option<R> {
        loop {
            // Ordering: Acquire receives the copies made so far; pairs with the Release in `remove`.
            let version = self.version.load(Ordering::Acquire);
            let slots = self.slots();
            let mut position = slots.home(key);
            loop {
                let slot = slots.at(position);
                let found = slot.key();
                if found == EMPTY {
                    break;
                }
                if found.meets(key)
                    // SAFETY: the slot has had a key, and `insert`'s nodes outlive the table.
                    && let Some(answer) = accept(unsafe { &*slot.node() })
                {
                    return Some(answer);
                }
                position = position.wrapping_add(1);
            }
            // Ordering: if we saw a slot overwritten, its Acquire makes us see the version too.
            if self.version.load(Ordering::Relaxed) == version {
                return None;
            }
        }
    }

    /// An entry that probably has `address`. It may give a wrong one, or miss the right.
    ///
    /// Which slot has a key cannot be predicted, and a wrong branch costs more than a whole hit. So
    /// this compares the first few slots without one.
    #[inline(always)]
    pub(super) fn guess(&self, address: usize) -> Option<&Node<T>> {
        let slots = self.slots();
        Level::each(self.levels.load(Ordering::Relaxed)).find_map(|level| {
            let key = level.key(address, address);
            let home = slots.home(key);
            let mut found = usize::MAX;
            for position in (0..WINDOW).rev().map(|step| home + step) {
                found = select_unpredictable(
                    slots.at(position).key().has_start_of(key),
                    position,
                    found,
                );
            }
            // SAFETY: the slot has had a key, and `insert`'s nodes outlive the table.
            (found != usize::MAX).then(|| unsafe { &*slots.at(found).node() })
        })
    }

    /// Offers `accept` at least the entries that have all of `range`, until it gives an answer.
    #[inline(never)]
    pub(super) fn find_covering<R>(
        &self,
        range: &Range<usize>,
        mut accept: impl FnMut(&Node<T>) -> Option<R>,
    ) -> Option<R> {
        let long_enough = usize::MAX << Level::of(range).0;
        Level::each(self.levels.load(Ordering::Relaxed) & long_enough)
            .find_map(|level| self.probe(level.key(range.start, range.start), &mut accept))
    }

    /// Visits at least the entries that overlap `range`, which is not empty. It declines, and
    /// returns `false`, if the range has more cells than the table can have entries.
    pub(super) fn visit_cells(
        &self,
        range: &Range<usize>,
        visit: &mut impl FnMut(&Node<T>),
    ) -> bool {
        // Ordering: Acquire tells `is_retiring` that the values of an emptied level have gone; pairs
        // with the Release in `remove`.
        let levels = self.levels.load(Ordering::Acquire);
        let cells = Level::each(levels).map(|level| ((range.len() - 1) >> level.0) + 1);
        if cells.fold(0, usize::saturating_add) > self.slots().slots.len() / SPARSENESS {
            return false;
        }
        for level in Level::each(levels) {
            for key in level.keys(range) {
                self.probe::<()>(key, &mut |node| {
                    visit(node);
                    None
                });
            }
        }
        true
    }

    /// # Safety
    ///
    /// `node` outlives the table.
    pub(super) unsafe fn insert(&self, usage: &mut Usage, node: &Node<T>) {
        let range = node.range();
        let level = Level::of(&range);
        for key in level.keys(&range) {
            usage.slots += 1;
            if usage.slots * SPARSENESS > self.slots().slots.len() {
                self.grow();
            }
            self.slots().add(key, ptr::from_ref(node).cast_mut());
        }
        usage.entries_by_level[level.0 as usize / 2] += 1;
        self.levels.fetch_or(1 << level.0, Ordering::Relaxed);
    }

    fn grow(&self) {
        let old = &self.slots().slots;
        let new = Slots::new(2 * old.len(), self.slots.load(Ordering::Relaxed));
        for slot in old.iter().filter(|slot| slot.key() != EMPTY) {
            new.add(slot.key(), slot.node());
        }
        // Ordering: Release publishes the array; pairs with the Acquire in `slots`.
        self.slots.store(Box::into_raw(new), Ordering::Release);
    }

    /// Undoes `insert`, for a node whose range has not changed since.
    pub(super) fn remove(&self, usage: &mut Usage, node: &Node<T>) {
        let (range, slots) = (node.range(), self.slots());
        let level = Level::of(&range);
        let overwrite = |position, key, node| {
            // Ordering: Release publishes the copy of what is overwritten next; pairs with the
            // Acquire in `probe`.
            self.version.fetch_add(1, Ordering::Release);
            slots.at(position).set(key, node);
        };
        for key in level.keys(&range) {
            let mut hole = slots.home(key);
            while slots.at(hole).key() != key || !ptr::eq(slots.at(hole).node(), node) {
                hole += 1;
            }
            for later in (hole + 1..).take_while(|&later| slots.at(later).key() != EMPTY) {
                let (key, node) = (slots.at(later).key(), slots.at(later).node());
                let from_home = later.wrapping_sub(slots.home(key)) % slots.slots.len();
                if later - hole <= from_home {
                    overwrite(hole, key, node);
                    hole = later;
                }
            }
            overwrite(hole, EMPTY, slots.at(hole).node());
            usage.slots -= 1;
        }
        let entries = &mut usage.entries_by_level[level.0 as usize / 2];
        *entries -= 1;
        if *entries == 0 {
            // Ordering: Release passes on that the value has gone; pairs with `visit_cells`.
            self.levels.fetch_and(!(1 << level.0), Ordering::Release);
        }
    }
}

impl<T> Drop for Table<T> {
    fn drop(&mut self) {
        let mut next = self.slots.load(Ordering::Relaxed);
        while !next.is_null() {
            // SAFETY: each array came from a box, and is in this chain once.
            next = unsafe { Box::from_raw(next) }.smaller;
        }
    }
}
