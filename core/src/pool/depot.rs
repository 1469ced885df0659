//! Where caches exchange whole magazines, after Bonwick and Adams (2001).

use alloc::vec::Vec;

use super::arena::{Arena, OutOfMemory};
use crate::freelist::stack::{Link, MAX_INDEX_BITS, Nodes, Stack};
use crate::sync::{AtomicU32, CachePadded, Ordering, UnsafeCell};

struct Magazine<T> {
    /// Apart from the vector, which is then never written, so that fetching the rounds from another
    /// core need not wait for the link.
    link: CachePadded<Link>,
    rounds: UnsafeCell<Vec<T>>,
}

impl<T> Nodes for Arena<Magazine<T>> {
    const INDEX_BITS: u32 = MAX_INDEX_BITS;

    unsafe fn link(&self, index: u32) -> &Link {
        // SAFETY: the caller has seen the magazine made, and it lives as long as the arena.
        unsafe { &self.place(index).as_ref().link }
    }
}

struct Shelves {
    full: Stack,
    empty: Stack,
}

/// Two stacks of magazines, full and empty. There are enough to hold every entry of the pool, made
/// as it grows, so that a return never allocates.
pub(super) struct Depot<T> {
    /// On one cache line, because every exchange writes both.
    shelves: CachePadded<Shelves>,
    magazines: Arena<Magazine<T>>,
    /// How many magazines exist. Written under the growth lock.
    made: AtomicU32,
    /// How many values fill a magazine. With 0 there are none.
    pub(super) magazine_size: usize,
}

impl<T: Copy> Depot<T> {
    pub(super) fn new(magazine_size: usize, max_entries: u32) -> Self {
        let bare = || Stack::new(Arena::<Magazine<T>>::END);
        Self {
            shelves: CachePadded::new(Shelves { full: bare(), empty: bare() }),
            magazines: Arena::new(max_entries.checked_div(magazine_size as u32).unwrap_or(0)),
            made: AtomicU32::new(0),
            magazine_size,
        }
    }

    /// Makes empty magazines until they can hold `entries`.
    ///
    /// # Safety
    ///
    /// The caller holds the growth lock.
    pub(super) unsafe fn reserve(&self, entries: u32) -> Result<(), OutOfMemory> {
        let needed = entries.checked_div(self.magazine_size as u32).unwrap_or(0);
        self.magazines.reserve(needed)?;
        for index in self.made.load(Ordering::Relaxed)..needed {
            let mut rounds = Vec::new();
            rounds.try_reserve_exact(self.magazine_size)?;
            let magazine =
                Magazine { link: CachePadded::new(Link::new(0)), rounds: UnsafeCell::new(rounds) };
            // SAFETY: the place was reserved above, and nobody knows of it before the push.
            let magazine = unsafe {
                let place = self.magazines.place(index);
                place.write(magazine);
                place.as_ref()
            };
            self.made.store(index + 1, Ordering::Relaxed);
            Self::shelve(&self.shelves.empty, index, magazine);
        }
        Ok(())
    }

    fn shelve(stack: &Stack, index: u32, magazine: &Magazine<T>) {
        let pushed = stack.push::<Arena<Magazine<T>>>(index, &magazine.link);
        debug_assert!(pushed.is_ok(), "the depot is never closed");
    }

    /// Moves a magazine from one stack to the other, unless there is none.
    fn exchange(&self, from: &Stack, to: &Stack, work: impl FnOnce(&mut Vec<T>)) -> bool {
        let Some(index) = from.pop(&self.magazines) else { return false };
        // SAFETY: `reserve` made the magazine before its first push, which our pop acquired.
        let magazine = unsafe { self.magazines.place(index).as_ref() };
        // SAFETY: our pop made it ours until the push below. Others may only load its link.
        magazine.rounds.with_mut(|rounds| work(unsafe { &mut *rounds }));
        Self::shelve(to, index, magazine);
        true
    }

    /// Stores one magazine's worth of values, unless no magazine is empty.
    pub(super) fn deposit(&self, values: &[T]) -> bool {
        debug_assert_eq!(values.len(), self.magazine_size);
        self.exchange(&self.shelves.empty, &self.shelves.full, |rounds| {
            if rounds.is_empty() {
                rounds.extend_from_slice(values);
            } else {
                rounds.copy_from_slice(values);
            }
        })
    }

    /// Gives one magazine's worth of values to `receive`, unless no magazine is full.
    pub(super) fn withdraw(&self, receive: impl FnOnce(&[T])) -> bool {
        self.exchange(&self.shelves.full, &self.shelves.empty, |rounds| receive(rounds))
    }

    /// How many values are in the first `most` full magazines. Exact while nobody withdraws.
    pub(super) fn count(&self, most: usize) -> usize {
        self.shelves.full.count(&self.magazines, most) * self.magazine_size
    }
}

impl<T> Drop for Depot<T> {
    fn drop(&mut self) {
        for index in 0..self.made.load(Ordering::Relaxed) {
            // SAFETY: `reserve` made this many magazines, and nobody else can reach the depot.
            unsafe { self.magazines.place(index).drop_in_place() };
        }
    }
}
