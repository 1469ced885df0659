//! An array that grows without moving, so that readers need no lock.

use alloc::alloc::{Layout, alloc, dealloc};
use core::ptr::{self, NonNull};

use crate::freelist::stack::MAX_INDEX_BITS;
use crate::sync::{AtomicPtr, CachePadded, Ordering};

/// The heap refused an allocation, or its size overflowed.
#[derive(Debug)]
pub(crate) struct OutOfMemory;

/// Room for up to `limit` values. Segments hold 2, 2, 4, 8 and so on, so that a power of two fills
/// them exactly. Which places are initialised is the owner's business, and so is dropping them.
///
/// The pointers are Relaxed: whatever tells a reader an index also publishes its segment.
pub(crate) struct Arena<T> {
    segments: [AtomicPtr<T>; MAX_INDEX_BITS as usize],
    limit: u32,
}

#[inline]
fn segment_of(index: u32) -> usize {
    (index | 1).ilog2() as usize
}

#[inline]
fn first_index_of(segment: usize) -> usize {
    (1 << segment) & !1
}

impl<T> Arena<T> {
    pub(crate) fn new(limit: u32) -> Self {
        Self { segments: core::array::from_fn(|_| AtomicPtr::new(ptr::null_mut())), limit }
    }

    /// Whole cache lines, so that no neighbour on the heap makes them bounce.
    fn layout(&self, segment: usize) -> Option<Layout> {
        let end = first_index_of(segment + 1).min(self.limit as usize);
        let layout = Layout::array::<T>(end - first_index_of(segment)).ok()?;
        Some(layout.align_to(align_of::<CachePadded<u8>>()).ok()?.pad_to_align())
    }

    /// Makes room for the indices below `len`. One thread at a time may call it.
    pub(crate) fn reserve(&self, len: u32) -> Result<(), OutOfMemory> {
        const { assert!(size_of::<T>() > 0) };
        assert!(len <= self.limit);
        let needed = len.checked_sub(1).map_or(0, |last| segment_of(last) + 1);
        for (segment, base) in self.segments[..needed].iter().enumerate() {
            if base.load(Ordering::Relaxed).is_null() {
                let layout = self.layout(segment).ok_or(OutOfMemory)?;
                // SAFETY: the segment starts below `limit`, so it holds a value, which has a size.
                let memory = NonNull::new(unsafe { alloc(layout) }).ok_or(OutOfMemory)?;
                base.store(memory.as_ptr().cast(), Ordering::Relaxed);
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
        let segment = segment_of(index);
        // SAFETY: `reserve` indexed `segments` at least this far.
        let base = unsafe { self.segments.get_unchecked(segment) }.load(Ordering::Relaxed);
        debug_assert!(!base.is_null(), "index {index} was published before its segment");
        // SAFETY: `reserve` allocated the segment, with room for each of its indices below `limit`.
        unsafe { NonNull::new_unchecked(base).add(index as usize - first_index_of(segment)) }
    }
}

impl<T> Drop for Arena<T> {
    fn drop(&mut self) {
        for (segment, base) in self.segments.iter().enumerate() {
            let base = base.load(Ordering::Relaxed);
            if !base.is_null()
                && let Some(layout) = self.layout(segment)
            {
                // SAFETY: `reserve` allocated it with this layout, and no reader outlives us.
                unsafe { dealloc(base.cast(), layout) };
            }
        }
    }
}
