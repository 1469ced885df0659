//! The one abstraction that ops take.

use std::ffi::c_void;
use std::fmt;
use std::ops::{Deref, DerefMut, Range, RangeBounds};

use super::range::within;
use super::{RangeError, Region};
use crate::domain::{Domain, Registration};
use crate::memory::{MemoryError, check_range};

/// The owner of a range of a [`Region`]: a pool entry, a slot run, a staging block, the caller's
/// own [`Registered`](super::Registered) memory, or a [`Slice`] or a [`Piece`](super::Piece) of
/// any of them.
///
/// A buffer moves into an op, so safe code cannot touch it while a device does. The provided
/// methods allocate nothing, and only copies to and from a device block.
///
/// ```
/// use pinlane::buffer::{Buffer, Pool, Staging};
/// use pinlane::memory::MemoryError;
///
/// fn stamp(buffer: &mut impl Buffer, sequence: u32) -> Result<(), MemoryError> {
///     buffer.copy_in(0, &sequence.to_le_bytes())
/// }
///
/// let pool = Pool::builder(64).build()?;
/// let mut entry = pool.take()?;
/// stamp(&mut entry, 7)?;
/// assert_eq!(entry[0], 7);
/// assert!(stamp(&mut Staging::builder().build()?.take(3)?, 7).is_err());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// # Safety
///
/// - `range` lies within `region`, and no other buffer covers any of it.
/// - Both describe the same bytes for as long as nobody borrows the value mutably, moves included.
/// - Those bytes stay allocated and registered until the value is dropped, and for good if it is
///   forgotten.
/// - The value lets safe code write them only through `&mut self`, and read them only through a
///   borrow of itself.
/// - A provided method that is overridden gives the answer, or has the effect, of the default.
pub unsafe trait Buffer: Send + 'static {
    /// The region that the buffer is part of.
    fn region(&self) -> &Region;

    /// Which bytes of the region it owns.
    fn range(&self) -> Range<usize>;

    /// The length in bytes.
    #[inline]
    fn len(&self) -> usize {
        self.range().len()
    }

    /// Whether there are no bytes.
    #[inline]
    fn is_empty(&self) -> bool {
        self.range().is_empty()
    }

    /// How far into its region the buffer starts.
    #[inline]
    fn offset(&self) -> usize {
        self.range().start
    }

    /// The first byte, which the host can dereference only in host memory.
    #[inline]
    fn address(&self) -> *mut u8 {
        self.region().address().wrapping_add(self.offset())
    }

    /// What `domain`'s operations need with the address, if the buffer is registered there.
    #[inline]
    fn descriptor(&self, domain: &dyn Domain) -> Option<*mut c_void> {
        self.region().registration(domain).map(Registration::descriptor)
    }

    /// Copies `source` in, `offset` bytes into the buffer.
    fn copy_in(&mut self, offset: usize, source: &[u8]) -> Result<(), MemoryError> {
        check_range(offset, source.len(), self.len())?;
        // SAFETY: the bytes are inside our own range, and we are borrowed exclusively.
        unsafe { self.region().copy_in(self.offset() + offset, source) }
    }

    /// Fills `target` from `offset` bytes into the buffer. In exposed memory, a peer that writes
    /// at the same time may leave a mix of old and new bytes.
    fn copy_out(&self, offset: usize, target: &mut [u8]) -> Result<(), MemoryError> {
        check_range(offset, target.len(), self.len())?;
        // SAFETY: the bytes are inside our own range, and we are borrowed.
        unsafe { self.region().copy_out(self.offset() + offset, target) }
    }

    /// Narrows the buffer to `range`, for an op that should use only that part.
    #[inline]
    fn slice(self, range: impl RangeBounds<usize>) -> Result<Slice<Self>, SliceError<Self>>
    where
        Self: Sized,
    {
        match within(range, self.len()) {
            Ok(range) => Ok(Slice { buffer: self, range }),
            Err(RangeError { range, size }) => Err(SliceError { buffer: self, range, size }),
        }
    }
}

/// A buffer of which ops use only a part. It still owns the whole.
///
/// ```
/// use pinlane::buffer::{Buffer, Local, Registered};
///
/// let whole = Registered::<Local>::new(b"header, body".to_vec().into(), &[])?;
/// let body = whole.slice(8..)?;
/// assert_eq!(&body[..], b"body");
/// assert_eq!(body.get_ref().len(), 12);
/// assert_eq!(body.into_inner().len(), 12);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct Slice<B> {
    buffer: B,
    /// Within `buffer`, not within its region.
    range: Range<usize>,
}

impl<B> Slice<B> {
    /// The whole buffer.
    #[inline]
    pub fn get_ref(&self) -> &B {
        &self.buffer
    }

    /// Gives back the whole buffer.
    #[inline]
    pub fn into_inner(self) -> B {
        self.buffer
    }
}

// SAFETY: the range is clamped to the inner buffer's, which upholds the rest.
unsafe impl<B: Buffer> Buffer for Slice<B> {
    #[inline]
    fn region(&self) -> &Region {
        self.buffer.region()
    }

    #[inline]
    fn range(&self) -> Range<usize> {
        // `deref_mut` lends the inner buffer to safe code, which may have shortened it.
        let whole = self.buffer.range();
        let clamp = |offset: usize| whole.start + offset.min(whole.len());
        clamp(self.range.start)..clamp(self.range.end)
    }
}

impl<B: Deref<Target = [u8]>> Deref for Slice<B> {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.buffer[self.range.clone()]
    }
}

impl<B: DerefMut<Target = [u8]>> DerefMut for Slice<B> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.buffer[self.range.clone()]
    }
}

/// A range that is not inside the buffer, which is handed back.
#[derive(thiserror::Error)]
#[error("the range {range:?} is not within a buffer of {size} bytes")]
pub struct SliceError<B> {
    buffer: B,
    range: Range<usize>,
    size: usize,
}

impl<B> SliceError<B> {
    /// Gives back the buffer.
    pub fn into_buffer(self) -> B {
        self.buffer
    }
}

impl<B> fmt::Debug for SliceError<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { range, size, .. } = self;
        f.debug_struct("SliceError").field("range", range).field("size", size).finish()
    }
}
