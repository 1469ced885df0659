use core::{fmt, mem, ops::Range};

use super::search::{HINTS, Words};
use super::storage::{slot_words, zeroed};
use super::word::{self, Owner};
#[cfg(feature = "alloc")]
use super::{CapacityError, Heap};
use super::{FreeError, Inline, Storage, TakeError};
use crate::sync::AtomicUsize;

/// The position of a slot in a [`Bitmap`]. It owns nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SlotIndex(usize);

impl SlotIndex {
    /// Names the slot at `index`, counting from 0.
    #[inline]
    pub const fn new(index: usize) -> Self {
        Self(index)
    }

    /// The position as a number.
    #[inline]
    pub const fn get(self) -> usize {
        self.0
    }
}

impl fmt::Display for SlotIndex {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A lock-free allocator of slots, singly or in runs that are aligned to their power-of-two length.
///
/// What one owner did with a slot happens before the next owner takes it.
///
/// # Cost
///
/// A search resumes where the last one ended and skips words known to be full, so taking a slot
/// costs the same in a map of any size. A search for a run also reads the partly used words on its
/// way, and a search that fails reads the whole map.
///
/// # When "full" can be wrong
///
/// A search can miss a slot that another thread frees behind it; an [`IdPool`](super::IdPool)
/// cannot. A run longer than a word (32 slots, or 16 on 32-bit targets) is taken a word at a time
/// and given back if another thread gets in the way, so under contention it, and the takes that
/// race with it, may fail spuriously. With no concurrent call the answer is exact.
///
/// # Example
///
/// ```
/// use pinlane_core::bitmap::{Bitmap, Inline, TakeError, words_for};
///
/// static SLOTS: Bitmap<Inline<{ words_for(6) }>> = Bitmap::inline::<6>();
///
/// let four = SLOTS.take_run(4)?;
/// assert_eq!(four.slots(), 0..4);
/// assert_eq!(SLOTS.take_run(4).unwrap_err(), TakeError::Full);
/// drop(four);
/// assert!(SLOTS.take_run(4).is_ok());
/// # Ok::<(), TakeError>(())
/// ```
pub struct Bitmap<S> {
    capacity: usize,
    hints: [AtomicUsize; HINTS],
    storage: S,
}

impl<const WORDS: usize> Bitmap<Inline<WORDS>> {
    const_unless_loom! {
        /// A map of `CAPACITY` free slots that needs no allocator.
        ///
        /// Storage that is too small does not compile:
        ///
        /// ```compile_fail,E0080
        /// # use pinlane_core::bitmap::{Bitmap, Inline, words_for};
        /// static SLOTS: Bitmap<Inline<{ words_for(64) }>> = Bitmap::inline::<1000>();
        /// ```
        pub const fn inline<const CAPACITY: usize>() -> Self {
            Self { capacity: CAPACITY, hints: zeroed(), storage: Inline::new::<CAPACITY>() }
        }
    }
}

#[cfg(feature = "alloc")]
impl Bitmap<Heap> {
    /// A map of `capacity` free slots on the heap. This is the only call that allocates.
    ///
    /// # Errors
    ///
    /// The capacity is above [`MAX_SLOTS`](super::MAX_SLOTS), or memory ran out.
    pub fn new(capacity: usize) -> Result<Self, CapacityError> {
        Ok(Self { capacity, hints: zeroed(), storage: Heap::new(capacity)? })
    }
}

impl<S: Storage> Bitmap<S> {
    /// The number of slots, free or taken. Wait-free.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// Takes one slot, or `None` if the map is full. Lock-free; does not allocate.
    #[inline]
    #[must_use = "dropping the run frees it"]
    pub fn take(&self) -> Option<Run<'_, S>> {
        Some(Run { map: self, start: self.take_one(Owner::Handle)?, len: 1 })
    }

    /// Takes `len` adjacent slots that start at a multiple of `len`. Lock-free; does not allocate.
    ///
    /// # Errors
    ///
    /// No such run is free, or `len` is not a power of two or is above the capacity.
    #[inline]
    pub fn take_run(&self, len: usize) -> Result<Run<'_, S>, TakeError> {
        Ok(Run { map: self, start: self.take_any(len, Owner::Handle)?, len })
    }

    /// Takes a run that has no handle, to be given back with [`free`](Self::free). Lock-free; does
    /// not allocate.
    ///
    /// # Errors
    ///
    /// As for [`take_run`](Self::take_run).
    #[inline]
    pub fn take_index(&self, len: usize) -> Result<SlotIndex, TakeError> {
        self.take_any(len, Owner::Index).map(SlotIndex)
    }

    /// Frees a run from [`take_index`](Self::take_index) or [`Run::into_index`]. Lock-free; does
    /// not allocate.
    ///
    /// A second free that comes after the same run was taken by index again cannot be told from
    /// the new owner's. A [`Run`] rules that out.
    ///
    /// # Errors
    ///
    /// No such run of exactly `len` slots starts at `index`. Nothing has changed.
    #[inline]
    pub fn free(&self, index: SlotIndex, len: usize) -> Result<(), FreeError> {
        if index.0 >= self.capacity {
            return Err(FreeError::OutOfRange { index: index.0, capacity: self.capacity });
        }
        self.words().free_checked(index.0, len)
    }

    #[inline]
    pub(super) fn words(&self) -> Words<'_> {
        let (slots, summary) = self.storage.words().split_at(slot_words(self.capacity));
        Words { slots, summary, hints: &self.hints }
    }

    #[inline]
    pub(super) fn take_one(&self, owner: Owner) -> Option<usize> {
        self.words().take_at_hint(0, owner).or_else(|| self.search_one(owner))
    }

    #[inline(never)]
    fn search_one(&self, owner: Owner) -> Option<usize> {
        self.words().search(0, owner)
    }

    #[inline]
    fn take_any(&self, len: usize, owner: Owner) -> Result<usize, TakeError> {
        if !len.is_power_of_two() {
            return Err(TakeError::NotPowerOfTwo { len });
        }
        if len > self.capacity {
            return Err(TakeError::TooLong { len, capacity: self.capacity });
        }
        let (words, order) = (self.words(), len.trailing_zeros());
        let start = match order {
            0 => self.take_one(owner),
            1..=word::ORDER => {
                words.take_at_hint(order, owner).or_else(|| words.search(order, owner))
            }
            _ => words.take_long(order, owner),
        };
        start.ok_or(TakeError::Full)
    }
}

impl<S> fmt::Debug for Bitmap<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Bitmap").field("capacity", &self.capacity).finish_non_exhaustive()
    }
}

/// Owns one or more adjacent slots of a [`Bitmap`]. Dropping it frees them, and is wait-free.
///
/// Nothing else can free them, not even [`Bitmap::free`], so unsafe code may rely on two live runs
/// of one map never overlapping. Freeing twice does not compile:
///
/// ```compile_fail,E0382
/// # use pinlane_core::bitmap::{Bitmap, Inline, words_for};
/// static SLOTS: Bitmap<Inline<{ words_for(8) }>> = Bitmap::inline::<8>();
/// let run = SLOTS.take().unwrap();
/// drop(run);
/// drop(run);
/// ```
#[must_use = "dropping the run frees it"]
pub struct Run<'a, S: Storage> {
    map: &'a Bitmap<S>,
    start: usize,
    len: usize,
}

impl<S: Storage> Run<'_, S> {
    /// The first slot.
    #[inline]
    pub fn index(&self) -> SlotIndex {
        SlotIndex(self.start)
    }

    /// The positions of all its slots.
    #[inline]
    pub fn slots(&self) -> Range<usize> {
        self.start..self.start + self.len
    }

    /// Gives up the handle and keeps the slots, until [`Bitmap::free`]. Wait-free.
    #[inline]
    #[must_use = "only this index can free the run"]
    pub fn into_index(self) -> SlotIndex {
        let run = mem::ManuallyDrop::new(self);
        run.map.words().detach(run.start, run.len);
        run.index()
    }
}

impl<S: Storage> Drop for Run<'_, S> {
    #[inline]
    fn drop(&mut self) {
        self.map.words().free_owned(self.start, self.len);
    }
}

impl<S: Storage> fmt::Debug for Run<'_, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Run").field(&self.slots()).finish()
    }
}
