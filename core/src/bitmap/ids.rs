use core::{fmt, mem};

use super::word::Owner;
use super::{Bitmap, FreeError, Inline, SlotIndex, Storage};
#[cfg(feature = "alloc")]
use super::{CapacityError, Heap};
use crate::sync::{AtomicUsize, Backoff, Ordering};

/// An id of an [`IdPool`], from 0 up to its capacity. It owns nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Id(u32);

impl Id {
    /// Names the id with this number.
    #[inline]
    pub const fn new(id: u32) -> Self {
        Self(id)
    }

    /// The id as a number.
    #[inline]
    pub const fn get(self) -> u32 {
        self.0
    }

    #[inline]
    fn slot(self) -> usize {
        self.0 as usize
    }
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A lock-free pool of the ids `0..capacity`, for keys, tags and handles.
///
/// It is exact: a take fails only when as many ids as the pool has are held, counting one for each
/// take or free that has not returned yet. A paused thread hides no id but its own.
///
/// # Example
///
/// ```
/// use pinlane_core::bitmap::{FreeError, IdPool, Inline, words_for};
///
/// static KEYS: IdPool<Inline<{ words_for(2) }>> = IdPool::inline::<2>();
///
/// let scoped = KEYS.take().unwrap();
/// let stored = KEYS.take_id().unwrap();
/// assert_ne!(scoped.id(), stored);
/// assert!(KEYS.take().is_none());
///
/// KEYS.free(stored)?;
/// assert!(matches!(KEYS.free(stored), Err(FreeError::AlreadyFree { .. })));
/// # Ok::<(), FreeError>(())
/// ```
pub struct IdPool<S> {
    /// Never above the number of free slots that no take has reserved. It is Relaxed throughout:
    /// it only says that a search will succeed, and the map orders one owner after another.
    available: AtomicUsize,
    lowest_first: bool,
    map: Bitmap<S>,
}

impl<const WORDS: usize> IdPool<Inline<WORDS>> {
    const_unless_loom! {
        /// A pool of `CAPACITY` ids that needs no allocator. Storage that is too small does not
        /// compile.
        pub const fn inline<const CAPACITY: usize>() -> Self {
            let available = AtomicUsize::new(CAPACITY);
            Self { available, lowest_first: false, map: Bitmap::inline::<CAPACITY>() }
        }
    }
}

#[cfg(feature = "alloc")]
impl IdPool<Heap> {
    /// A pool of `capacity` ids on the heap. This is the only call that allocates.
    ///
    /// # Errors
    ///
    /// The capacity is above [`MAX_SLOTS`](super::MAX_SLOTS), or memory ran out.
    pub fn new(capacity: usize) -> Result<Self, CapacityError> {
        let available = AtomicUsize::new(capacity);
        Ok(Self { available, lowest_first: false, map: Bitmap::new(capacity)? })
    }
}

impl<S: Storage> IdPool<S> {
    /// Has each take give the lowest free id, as `open` does with descriptors. Without this, a take
    /// looks where the last one ended, which is faster. A take can pass over an id that is freed
    /// meanwhile, and reads one word for every 2,048 ids below its own (512 on 32-bit targets).
    ///
    /// ```
    /// use pinlane_core::bitmap::{Id, IdPool, Inline, words_for};
    ///
    /// static TAGS: IdPool<Inline<{ words_for(100) }>> = IdPool::inline::<100>().lowest_first();
    ///
    /// while TAGS.take_id().is_some() {}
    /// TAGS.free(Id::new(99))?;
    /// TAGS.free(Id::new(7))?;
    /// assert_eq!(TAGS.take_id(), Some(Id::new(7)));
    /// # Ok::<(), pinlane_core::bitmap::FreeError>(())
    /// ```
    #[must_use]
    pub const fn lowest_first(mut self) -> Self {
        self.lowest_first = true;
        self
    }

    /// The number of ids, free or taken. Wait-free.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.map.capacity()
    }

    /// The number of free ids, which other threads may change at once. Wait-free.
    #[inline]
    pub fn available(&self) -> usize {
        self.available.load(Ordering::Relaxed)
    }

    /// Takes an id, or `None` if all are held. Lock-free; does not allocate.
    #[inline]
    #[must_use = "dropping the handle frees the id"]
    pub fn take(&self) -> Option<OwnedId<'_, S>> {
        Some(OwnedId { pool: self, id: self.take_for(Owner::Handle)? })
    }

    /// Takes an id that has no handle, to be given back with [`free`](Self::free), or `None` if all
    /// are held. Lock-free; does not allocate.
    #[inline]
    #[must_use = "the id stays taken until it is freed"]
    pub fn take_id(&self) -> Option<Id> {
        self.take_for(Owner::Index)
    }

    /// Frees an id from [`take_id`](Self::take_id) or [`OwnedId::into_id`]. Lock-free; does not
    /// allocate.
    ///
    /// # Errors
    ///
    /// The id is out of range, already free, or owned by a handle. Nothing has changed.
    #[inline]
    pub fn free(&self, id: Id) -> Result<(), FreeError> {
        self.map.free(SlotIndex::new(id.slot()), 1)?;
        self.announce_free(id);
        Ok(())
    }

    #[inline]
    fn announce_free(&self, id: Id) {
        if self.lowest_first {
            self.map.words().unmark_exactly(id.slot());
        }
        self.available.fetch_add(1, Ordering::Relaxed);
    }

    #[inline]
    fn take_for(&self, owner: Owner) -> Option<Id> {
        self.reserve()?;
        let found = match self.lowest_first {
            true => self.map.words().take_lowest(owner),
            false => self.map.take_one(owner),
        };
        let slot = found.unwrap_or_else(|| self.find_reserved(owner));
        // `MAX_SLOTS` fits in 32 bits.
        Some(Id(slot as u32))
    }

    /// A CAS, because a subtraction that had to be undone would hide an id in the meantime.
    #[inline]
    fn reserve(&self) -> Option<()> {
        let mut backoff = Backoff::new();
        let mut seen = self.available();
        while let Err(now) = self.available.compare_exchange_weak(
            seen,
            seen.checked_sub(1)?,
            Ordering::Relaxed,
            Ordering::Relaxed,
        ) {
            seen = now;
            backoff.spin();
        }
        Some(())
    }

    /// A slot is free for us at every moment, so a sweep fails only if other threads freed one
    /// behind it and took one ahead of it: they made progress.
    #[cold]
    fn find_reserved(&self, owner: Owner) -> usize {
        loop {
            if let Some(slot) = self.map.words().sweep(owner) {
                return slot;
            }
        }
    }
}

impl<S: Storage> fmt::Debug for IdPool<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("IdPool")
            .field("capacity", &self.capacity())
            .field("available", &self.available())
            .finish()
    }
}

/// Owns one id of an [`IdPool`]. Dropping it frees the id, and is wait-free.
#[must_use = "dropping the handle frees the id"]
pub struct OwnedId<'a, S: Storage> {
    pool: &'a IdPool<S>,
    id: Id,
}

impl<S: Storage> OwnedId<'_, S> {
    /// The id.
    #[inline]
    pub fn id(&self) -> Id {
        self.id
    }

    /// Gives up the handle and keeps the id, until [`IdPool::free`]. Wait-free.
    #[inline]
    #[must_use = "the id stays taken until it is freed"]
    pub fn into_id(self) -> Id {
        let owned = mem::ManuallyDrop::new(self);
        owned.pool.map.words().detach(owned.id.slot(), 1);
        owned.id
    }
}

impl<S: Storage> Drop for OwnedId<'_, S> {
    #[inline]
    fn drop(&mut self) {
        self.pool.map.words().free_owned(self.id.slot(), 1);
        self.pool.announce_free(self.id);
    }
}

impl<S: Storage> fmt::Debug for OwnedId<'_, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("OwnedId").field(&self.id.0).finish()
    }
}
