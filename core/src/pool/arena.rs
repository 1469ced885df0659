//! An array that grows without moving, so that readers need no lock.

use alloc::alloc::{Layout, alloc, dealloc};
use alloc::collections::TryReserveError;
use core::iter;
use core::ops::Range;
use core::ptr::{self, NonNull};

use crate::freelist::stack::MAX_INDEX_BITS;
use crate::sync::{AtomicPtr, AtomicU32, CachePadded, Ordering};

/// The heap refused an allocation, or its size overflowed.
#[derive(Debug)]
pub(crate) struct OutOfMemory;

impl From<TryReserveError> for OutOfMemory {
    fn from(_: TryReserveError) -> Self {
        Self
    }
}

/// Room for up to `limit` values. Which places are initialised is the owner's business, and so is
/// dropping them.
///
/// The first reservation, rounded up to a power of two, is one plain array, because finding a
/// segment is a fifth of an uncached take. After it, segment `n` holds the indices from 2<sup>n</sup>.
///
/// The atomics are Relaxed: whatever tells a reader an index also publishes its array or segment.
pub(crate) struct Arena<T> {
    array: AtomicPtr<T>,
    /// Written once. It is 0 until then, and then a power of two.
    array_len: AtomicU32,
    limit: u32,
    segments: [AtomicPtr<T>; MAX_INDEX_BITS as usize],
}

impl<T> Arena<T> {
    pub(crate) fn new(limit: u32) -> Self {
        let null = || AtomicPtr::new(ptr::null_mut());
        let segments = core::array::from_fn(|_| null());
        Self { array: null(), array_len: AtomicU32::new(0), limit, segments }
    }

    /// Whole cache lines, so that no neighbour on the heap makes them bounce.
    fn layout(&self, indices: Range<u32>) -> Option<Layout> {
        let layout = Layout::array::<T>((indices.end.min(self.limit) - indices.start) as usize);
        Some(layout.ok()?.align_to(align_of::<CachePadded<u8>>()).ok()?.pad_to_align())
    }

    /// The array and then each segment, with its indices.
    fn parts(&self, array_len: u32) -> impl Iterator<Item = (&AtomicPtr<T>, Range<u32>)> {
        let segments = self.segments.iter().zip(0..).map(|(base, n)| (base, 1 << n..2 << n));
        iter::once((&self.array, 0..array_len)).chain(segments.skip(array_len.ilog2() as usize))
    }

    /// Makes room for the indices below `len`. One thread at a time may call it.
    pub(crate) fn reserve(&self, len: u32) -> Result<(), OutOfMemory> {
        const { assert!(size_of::<T>() > 0) };
        assert!(len <= self.limit);
        let array_len = match self.array_len.load(Ordering::Relaxed) {
            0 => len.next_power_of_two(),
            chosen => chosen,
        };
        for (base, indices) in self.parts(array_len).take_while(|part| part.1.start < len) {
            if base.load(Ordering::Relaxed).is_null() {
                let is_array = indices.start == 0;
                let layout = self.layout(indices).ok_or(OutOfMemory)?;
                // SAFETY: the part starts below `limit`, so it holds a value, which has a size.
                let memory = NonNull::new(unsafe { alloc(layout) }).ok_or(OutOfMemory)?;
                base.store(memory.as_ptr().cast(), Ordering::Relaxed);
                if is_array {
                    self.array_len.store(array_len, Ordering::Relaxed);
                }
            }
        }
        Ok(())
    }

    /// The place of `index`.
    ///
    /// # Safety
    ///
    /// A `reserve` that covers `index` happens before this call.
    #[inline]
    pub(crate) unsafe fn place(&self, index: u32) -> NonNull<T> {
        let (base, offset) = if index < self.array_len.load(Ordering::Relaxed) {
            (self.array.load(Ordering::Relaxed), index)
        } else {
            let segment = (index | 1).ilog2();
            // SAFETY: `reserve` reached this segment.
            let base = unsafe { self.segments.get_unchecked(segment as usize) };
            (base.load(Ordering::Relaxed), index ^ 1 << segment)
        };
        debug_assert!(!base.is_null(), "index {index} was published before its memory");
        // SAFETY: `reserve` allocated the part, with room for each of its indices below `limit`.
        unsafe { NonNull::new_unchecked(base).add(offset as usize) }
    }
}

impl<T> Drop for Arena<T> {
    fn drop(&mut self) {
        for (base, indices) in self.parts(self.array_len.load(Ordering::Relaxed).max(1)) {
            let base = base.load(Ordering::Relaxed);
            if !base.is_null()
                && let Some(layout) = self.layout(indices)
            {
                // SAFETY: `reserve` allocated it with this layout, and no reader outlives us.
                unsafe { dealloc(base.cast(), layout) };
            }
        }
    }
}
