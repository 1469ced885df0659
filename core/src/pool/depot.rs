//! Where caches exchange whole magazines, after Bonwick and Adams (2001).

use alloc::vec::Vec;

use super::arena::{Arena, OutOfMemory};
use crate::freelist::stack::{Link, MAX_INDEX_BITS, Nodes, Stack};
use crate::sync::{AtomicU32, CachePadded, Ordering, UnsafeCell};

struct Magazine<T> {
    /// Apart from the vector, which is then never written, so that fetching the values from another
    /// core need not wait for the link.
    link: CachePadded<Link>,
    contents: UnsafeCell<Vec<T>>,
}

impl<T> Nodes for Arena<Magazine<T>> {
    const INDEX_BITS: u32 = MAX_INDEX_BITS;

    unsafe fn link(&self, index: u32) -> &Link {
        // SAFETY: the caller has seen the magazine made, and it lives as long as the arena.
        unsafe { &self.place(index).as_ref().link }
    }
}

struct Stacks {
    full: Stack,
    empty: Stack,
}

/// Two stacks of magazines, full and empty. There are enough to hold every entry of the pool, made
/// as it grows, so that a return never allocates.
pub(super) struct Depot<T> {
    /// On one cache line, because every exchange writes both.
    stacks: CachePadded<Stacks>,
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
            stacks: CachePadded::new(Stacks { full: bare(), empty: bare() }),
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
            let mut contents = Vec::new();
            contents.try_reserve_exact(self.magazine_size)?;
            let magazine = Magazine {
                link: CachePadded::new(Link::new(0)),
                contents: UnsafeCell::new(contents),
            };
            // SAFETY: the place was reserved above, and nobody knows of it before the push.
            let magazine = unsafe {
                let place = self.magazines.place(index);
                place.write(magazine);
                place.as_ref()
            };
            self.made.store(index + 1, Ordering::Relaxed);
            Self::push(&self.stacks.empty, index, magazine);
        }
        Ok(())
    }

    fn push(stack: &Stack, index: u32, magazine: &Magazine<T>) {
        let pushed = stack.push::<Arena<Magazine<T>>>(index, &magazine.link);
        debug_assert!(pushed.is_ok(), "the depot is never closed");
    }

    /// Moves a magazine from one stack to the other, unless there is none.
    fn exchange(&self, from: &Stack, to: &Stack, work: impl FnOnce(&mut Vec<T>)) -> bool {
        let Some(index) = from.pop(&self.magazines) else { return false };
        // SAFETY: `reserve` made the magazine before its first push, which our pop acquired.
        let magazine = unsafe { self.magazines.place(index).as_ref() };
        // SAFETY: our pop made it ours until the push below. Others may only load its link.
        magazine.contents.with_mut(|contents| work(unsafe { &mut *contents }));
        Self::push(to, index, magazine);
        true
    }

    /// Stores one magazine's worth of values, unless no magazine is empty.
    pub(super) fn deposit(&self, values: &[T]) -> bool {
        debug_assert_eq!(values.len(), self.magazine_size);
        self.exchange(&self.stacks.empty, &self.stacks.full, |contents| {
            if contents.is_empty() {
                contents.extend_from_slice(values);
            } else {
                contents.copy_from_slice(values);
            }
        })
    }

    /// Gives one magazine's worth of values to `receive`, unless no magazine is full.
    pub(super) fn withdraw(&self, receive: impl FnOnce(&[T])) -> bool {
        self.exchange(&self.stacks.full, &self.stacks.empty, |contents| receive(contents))
    }

    /// How many values are in the first `most` full magazines. Exact while nobody withdraws.
    pub(super) fn count(&self, most: usize) -> usize {
        self.stacks.full.count(&self.magazines, most) * self.magazine_size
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
