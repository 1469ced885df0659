//! Finds this thread's implicit cache for a pool, with the same work however many it has.
//!
//! Each pool with implicit caches has a small number, and each thread an array indexed by it. A
//! cache keeps its pool alive, and a pool keeps its number, so a slot never outlives its meaning.

use std::cell::Cell;
use std::ptr::{self, NonNull};

use once_cell::race::OnceBox;
use pinlane_core::bitmap::{Heap, IdPool, OwnedId};

/// The most pools with implicit caches that can exist at once.
pub(super) const MAX_POOLS: usize = 1 << 18;

/// A pool's place in every thread's table.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct PoolNumber(u32);

impl PoolNumber {
    /// That of every pool without implicit caches. No table reaches it.
    pub(super) const NONE: Self = Self(u32::MAX);

    /// The lowest free number, which keeps the tables short, and the owner that frees it again.
    pub(super) fn take() -> Option<(Self, OwnedId<'static, Heap>)> {
        // It takes no lock, which a fork could leave held.
        static NUMBERS: OnceBox<IdPool<Heap>> = OnceBox::new();
        let make = || IdPool::new(MAX_POOLS).map(|numbers| Box::new(numbers.lowest_first()));
        let owner = NUMBERS.get_or_try_init(make).ok()?.take()?;
        Some((Self(owner.id().get()), owner))
    }
}

/// The entry that a cache was given last, which is kept in its slot. A thread that goes round many
/// pools then reads one dense array, and not two lines on a separate page for each cache.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Top(*mut ());

impl Top {
    /// Empty, and a return may put its entry here: a take has left room for one in the cache.
    pub(super) const OPEN: Self = Self(ptr::null_mut());
    /// Empty, and a return must go to the cache, which may be full.
    pub(super) const CLOSED: Self = Self(ptr::without_provenance_mut(1));

    #[inline]
    pub(super) fn holding(entry: NonNull<()>) -> Self {
        Self(entry.as_ptr())
    }

    #[inline]
    pub(super) fn entry(self) -> Option<NonNull<()>> {
        NonNull::new(self.0).filter(|_| self.0.addr() > Self::CLOSED.0.addr())
    }
}

/// Without a cache, its top is closed.
#[derive(Clone)]
pub(super) struct Slot {
    pub(super) top: Cell<Top>,
    pub(super) cache: Cell<Option<NonNull<()>>>,
}

const NO_SLOTS: *const [Slot] = ptr::slice_from_raw_parts(NonNull::dangling().as_ptr(), 0);
const NO_LAST: (*const (), NonNull<Slot>) = (ptr::null(), NonNull::dangling());

/// What the warm path needs of this thread's `Table`.
pub(super) struct Lookup {
    slots: Cell<*const [Slot]>,
    /// The address of the pool that was used last, and its slot, which has a cache. A return that
    /// went by the number would have to wait for the entry's loads to learn where to store.
    last: Cell<(*const (), NonNull<Slot>)>,
}

thread_local! {
    /// It has no destructor, so reaching it costs no check of whether it is alive.
    pub(super) static LOOKUP: Lookup =
        const { Lookup { slots: Cell::new(NO_SLOTS), last: Cell::new(NO_LAST) } };
}

impl Lookup {
    /// The slot for `number`, if the table is that long. It is valid until the table changes.
    #[inline]
    pub(super) fn slot(&self, number: PoolNumber) -> Option<NonNull<Slot>> {
        // SAFETY: this thread's `Table` calls `reset` whenever it moves or frees the slots.
        unsafe { &*self.slots.get() }.get(number.0 as usize).map(NonNull::from)
    }

    /// Notes the slot of the pool at this address, which has a cache, for [`last`](Self::last).
    #[inline]
    pub(super) fn note_use(&self, pool: *const (), slot: NonNull<Slot>) {
        self.last.set((pool, slot));
    }

    /// The slot of the pool at this address, if that was noted last. It is valid as above.
    #[inline]
    pub(super) fn last(&self, pool: *const ()) -> Option<NonNull<Slot>> {
        let (last, slot) = self.last.get();
        (last == pool).then_some(slot)
    }

    fn reset(slots: *const [Slot]) {
        LOOKUP.with(|lookup| {
            lookup.slots.set(slots);
            lookup.last.set(NO_LAST);
        });
    }
}

/// The owner of the slots. A thread has at most one.
pub(super) struct Table(Vec<Slot>);

impl Table {
    pub(super) const fn new() -> Self {
        Self(Vec::new())
    }

    pub(super) fn insert(&mut self, number: PoolNumber, cache: NonNull<()>) {
        let position = number.0 as usize;
        if position >= self.0.len() {
            // The global allocator may use a pool, so the old slots stay valid while it runs.
            let mut longer = Vec::with_capacity((position + 1).next_power_of_two());
            longer.extend_from_slice(&self.0);
            let empty = Slot { top: Cell::new(Top::CLOSED), cache: Cell::new(None) };
            longer.resize(longer.capacity(), empty);
            Lookup::reset(longer.as_slice());
            self.0 = longer;
        }
        self.0[position].cache.set(Some(cache));
    }

    /// Forgets a cache whose top is closed.
    pub(super) fn remove(&self, number: PoolNumber) {
        Lookup::reset(self.0.as_slice());
        self.0[number.0 as usize].cache.set(None);
    }
}

impl Drop for Table {
    fn drop(&mut self) {
        Lookup::reset(NO_SLOTS);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::buffer::Pool;

    #[test]
    fn a_pool_beyond_the_limit_is_refused_until_another_has_gone() {
        pinlane_test_support::isolated(
            |_| (),
            || {
                let build = || Pool::builder(8).implicit_cache(true).build();
                let first = build().unwrap();
                let rest: Vec<_> = std::iter::from_fn(PoolNumber::take).collect();
                assert_eq!(rest.len(), MAX_POOLS - 1);
                let error = build().unwrap_err();
                assert_eq!(error.field(), Some("implicit_cache"));
                assert!(error.to_string().contains("262144 pools"), "{error}");
                drop(first.take());
                drop(first);
                assert!(build().is_ok());
            },
        );
    }
}
