use std::fmt;
use std::marker::PhantomData;
use std::ops::Range;
use std::sync::Arc;

use pinlane_core::bitmap::{Bitmap, Heap, SlotIndex};

use crate::buffer::views::views;
use crate::buffer::{Buffer, Exposure, Local, Region};

/// What a run needs of its pool. Aligned so that channels on different threads share no line.
#[derive(Debug)]
#[repr(align(128))]
pub(super) struct SlotPool {
    pub(super) map: Bitmap<Heap>,
    pub(super) region: Arc<Region>,
}

/// Keeps a pool alive for the run that starts at one slot. Each slot has its own, so the only
/// count that a take bumps is one that it has just come to own.
pub(super) struct Anchor {
    pub(super) pool: Arc<SlotPool>,
    pub(super) slot: usize,
    /// Where the slot starts in the region.
    pub(super) offset: usize,
}

/// Adjacent slots of [`SharedBuffers`](super::SharedBuffers), as one [`Buffer`] of the length that
/// was asked for. Dropping it frees them, which is lock-free unless it is the region's last user.
///
/// A run in memory that peers can write gives no slice:
///
/// ```compile_fail,E0608
/// # use pinlane::buffer::{Exposed, SlotRun};
/// fn first_byte(run: &SlotRun<Exposed>) -> u8 {
///     run[0]
/// }
/// ```
pub struct SlotRun<E: Exposure = Local> {
    anchor: Arc<Anchor>,
    slots: usize,
    len: usize,
    exposure: PhantomData<E>,
}

impl<E: Exposure> SlotRun<E> {
    /// # Safety
    ///
    /// The caller took `slots` slots at the anchor by index, and gives them up. They hold `len`
    /// bytes, of a region that was registered for `E`.
    #[inline]
    pub(super) unsafe fn new(anchor: &Arc<Anchor>, slots: usize, len: usize) -> Self {
        Self { anchor: Arc::clone(anchor), slots, len, exposure: PhantomData }
    }

    /// Which slots of its pool the run has. Wait-free.
    #[inline]
    pub fn slots(&self) -> Range<usize> {
        self.anchor.slot..self.anchor.slot + self.slots
    }
}

// SAFETY: the pool's private map gave these slots to us alone, and only our drop frees them. The
// anchor keeps the region alive, and bytes are lent only through borrows of the run.
unsafe impl<E: Exposure> Buffer for SlotRun<E> {
    #[inline]
    fn region(&self) -> &Region {
        &self.anchor.pool.region
    }

    #[inline]
    fn range(&self) -> Range<usize> {
        self.anchor.offset..self.anchor.offset + self.len
    }
}

views!(SlotRun);

impl<E: Exposure> Drop for SlotRun<E> {
    #[inline]
    fn drop(&mut self) {
        let freed = self.anchor.pool.map.free(SlotIndex::new(self.anchor.slot), self.slots);
        debug_assert_eq!(freed, Ok(()));
    }
}

impl<E: Exposure> fmt::Debug for SlotRun<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SlotRun").field("slots", &self.slots()).field("len", &self.len).finish()
    }
}
