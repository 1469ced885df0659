//! What pieces and frozen views have in common: a range of a buffer that they own together.

use std::fmt;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;

use super::{Buffer, Region};

pub(super) struct Part<B> {
    /// Never borrowed while it is shared, so it need not be `Sync`.
    whole: Arc<B>,
    region: NonNull<Region>,
    /// Within the region.
    pub(super) range: Range<usize>,
}

// SAFETY: the buffer is only moved out or dropped, by the last part, and a region is `Sync`.
unsafe impl<B: Send> Send for Part<B> {}
// SAFETY: as for `Send`.
unsafe impl<B: Send> Sync for Part<B> {}

impl<B> Part<B> {
    pub(super) fn new(buffer: B) -> Self
    where
        B: Buffer,
    {
        let whole = Arc::new(buffer);
        Self { region: B::region(&whole).into(), range: B::range(&whole), whole }
    }

    #[inline]
    pub(super) fn region(&self) -> &Region {
        // SAFETY: it was borrowed from the buffer, which stays in its `Arc` while a part is left.
        unsafe { self.region.as_ref() }
    }

    /// Another part, for `range` of this one, which the caller has checked.
    #[inline]
    pub(super) fn share(&self, range: Range<usize>) -> Self {
        let range = self.range.start + range.start..self.range.start + range.end;
        Self { whole: Arc::clone(&self.whole), region: self.region, range }
    }

    #[inline]
    pub(super) fn is_of_same_buffer(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.whole, &other.whole)
    }

    pub(super) fn into_whole(self) -> Result<B, Self> {
        Arc::try_unwrap(self.whole).map_err(|whole| Self { whole, ..self })
    }

    /// The bytes, which are initialised host memory that only the buffer's parts reach.
    ///
    /// # Panics
    ///
    /// If they are not: a user's buffer may deref to bytes other than its own.
    #[inline]
    pub(super) fn private_bytes(&self) -> *mut [u8] {
        let region = self.region();
        assert!(region.is_exclusive(), "device, shared and exposed memory give no slices");
        std::ptr::slice_from_raw_parts_mut(
            region.address().wrapping_add(self.range.start),
            self.range.len(),
        )
    }
}

impl<B> fmt::Debug for Part<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} of {:p}", self.range, self.region().address())
    }
}
