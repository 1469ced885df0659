//! A hash table from cells of the address space to the entries that touch them.
//!
//! The table uses linear probing, with one writer. Removal shifts later slots back, copying each
//! before it overwrites it, so that every entry is somewhere at every step. A reader can still be
//! overtaken by a shift; the version tells it so, and it probes again.

use alloc::boxed::Box;
use core::ops::Range;
use core::{iter, ptr};

use super::hints::Hints;
use super::level::{GOLDEN_RATIO, Level};
use super::node::Node;
use crate::sync::{AtomicPtr, AtomicU64, AtomicUsize, Ordering};

const FIRST_CAPACITY: usize = 4;
/// There are this many slots for each that is used, or more, so that most probes end at once.
const SPARSENESS: usize = 3;

/// ```text
/// | the cell's hash: 47 | 1 | first: 8 | further: 8 |
/// ```
///
/// The high bits choose the first slot to probe. The last two fields say which 256ths of the cell
/// the entry has. They keep a lookup off the node of the cell's other entry, whose cache line another
/// thread may be using.
#[derive(Clone, Copy, PartialEq)]
struct Key(u64);

impl Key {
    /// The key for the bytes from `first` to `last` of one cell.
    #[inline]
    fn new(level: Level, first: usize, last: usize) -> Self {
        // Two rounds, because one multiplication clusters some strides.
        let cell = level.cell_of(first) as u64 ^ u64::from(level.0) << 58;
        let once = cell.wrapping_mul(GOLDEN_RATIO);
        let hash = (once ^ once >> 32).wrapping_mul(GOLDEN_RATIO);
        // In a cell of under 256 bytes the rotation brings in bits that are the same throughout.
        let part = |address: usize| u64::from(address.rotate_right(level.0.wrapping_sub(8)) as u8);
        Self(hash & !0xFFFF | 1 << 16 | part(first) << 8 | (part(last) - part(first)))
    }

    /// A key for each cell that `range` touches, which is not empty.
    fn each(level: Level, range: &Range<usize>) -> impl Iterator<Item = Self> + use<> {
        level.parts(range).map(move |part| Self::new(level, part.start, part.end - 1))
    }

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
    hints: Hints<T>,
    /// What leaves as many bits of a key as number a slot.
    shift: u32,
    /// The array that this replaced, which a reader may still be probing.
    smaller: *mut Self,
}

impl<T> Slots<T> {
    fn new(capacity: usize, smaller: *mut Self) -> Box<Self> {
        let slot = || Slot { key: AtomicU64::new(EMPTY.0), node: AtomicPtr::new(ptr::null_mut()) };
        let slots = iter::repeat_with(slot).take(capacity).collect();
        let (hints, shift) = (Hints::new(capacity), u64::BITS - capacity.ilog2());
        Box::new(Self { slots, hints, shift, smaller })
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
    #[inline(always)]
    pub(super) fn hint(&self, address: usize) -> Option<&Node<T>> {
        let node = self.slots().hints.find(self.levels.load(Ordering::Relaxed), address);
        // SAFETY: it is null or one of `insert`'s nodes, which outlive the table.
        unsafe { node.as_ref() }
    }

    /// Offers `accept` at least the entries that have all of `range`, until it gives an answer.
    #[inline]
    pub(super) fn find_covering<R>(
        &self,
        range: &Range<usize>,
        mut accept: impl FnMut(&Node<T>) -> Option<R>,
    ) -> Option<R> {
        let long_enough = usize::MAX << Level::of(range).0;
        Level::each(self.levels.load(Ordering::Relaxed) & long_enough)
            .find_map(|level| self.probe(Key::new(level, range.start, range.start), &mut accept))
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
            for key in Key::each(level, range) {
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
        for key in Key::each(level, &range) {
            usage.slots += 1;
            if usage.slots * SPARSENESS > self.slots().slots.len() {
                self.grow();
            }
            self.slots().add(key, ptr::from_ref(node).cast_mut());
        }
        self.slots().hints.add(node);
        usage.entries_by_level[level.0 as usize / 2] += 1;
        self.levels.fetch_or(level.cell_size(), Ordering::Relaxed);
    }

    fn grow(&self) {
        let old = &self.slots().slots;
        let new = Slots::new(2 * old.len(), self.slots.load(Ordering::Relaxed));
        for slot in old.iter().filter(|slot| slot.key() != EMPTY) {
            new.add(slot.key(), slot.node());
            // SAFETY: the slot has a key, and `insert`'s nodes outlive the table.
            new.hints.add(unsafe { &*slot.node() });
        }
        // Ordering: Release publishes the array; pairs with the Acquire in `slots`.
        self.slots.store(Box::into_raw(new), Ordering::Release);
    }

    /// Undoes `insert`, for a node whose range has not changed since.
    pub(super) fn remove(&self, usage: &mut Usage, node: &Node<T>) {
        let (range, slots) = (node.range(), self.slots());
        let level = Level::of(&range);
        slots.hints.remove(node);
        let overwrite = |position, key, node| {
            // Ordering: Release publishes the copy of what is overwritten next; pairs with the
            // Acquire in `probe`.
            self.version.fetch_add(1, Ordering::Release);
            slots.at(position).set(key, node);
        };
        for key in Key::each(level, &range) {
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
            self.levels.fetch_and(!level.cell_size(), Ordering::Release);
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
