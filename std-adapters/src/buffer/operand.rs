//! What an op takes: a buffer, or a view that may overlap others.

use std::ffi::c_void;
use std::ops::Range;

use super::{Buffer, Region};
use crate::domain::{Access, Domain, Registration};
use crate::memory::{MemoryError, Span, check_range};

/// What a send or a write takes its bytes from: any [`Buffer`], a [`Frozen`](super::Frozen) view
/// or a [`View`](super::View) of lent memory.
///
/// Unlike buffers, these may overlap. To give a type of your own to an op, implement [`Buffer`].
///
/// ```
/// use pinlane::Rank;
/// use pinlane::buffer::Readable;
/// use pinlane::transport::{Endpoint, SendOp, Tag};
///
/// fn to_everyone<B: Readable + Clone>(endpoint: &Endpoint, bytes: &B) -> Vec<SendOp<B>> {
///     let send = |to| endpoint.send(Rank::new(to), Tag::new(0), bytes.clone());
///     (0..endpoint.ranks()).map(send).collect()
/// }
/// ```
#[diagnostic::on_unimplemented(
    note = "register the memory first: `Registered`, `Pool` and `Loan` do"
)]
pub trait Readable: Operand + Send + 'static {
    /// The address, length and kind of `operand`'s bytes, for generic code: `B::span_of(&bytes)`.
    /// These take no `self`, so that they clash with no method of a [`Buffer`].
    #[inline]
    fn span_of(operand: &Self) -> Span
    where
        Self: Sized,
    {
        let Extent { region, range, .. } = operand.extent();
        Span::new(region.address().wrapping_add(range.start), range.len(), region.kind())
    }

    /// As [`Buffer::descriptor`].
    #[inline]
    fn descriptor_of(operand: &Self, domain: &dyn Domain) -> Option<*mut c_void>
    where
        Self: Sized,
    {
        operand.extent().region.registration(domain).map(Registration::descriptor)
    }
}

/// What a receive or a read puts its bytes in: any [`Buffer`], or a [`View`](super::View) of lent
/// memory.
#[diagnostic::on_unimplemented(note = "a `Frozen` view only feeds sends and writes")]
pub trait Writable: Readable {}

impl<B: Buffer> Readable for B {}
impl<B: Buffer> Writable for B {}

/// Seals [`Readable`]. Its method is in no user's scope, so it clashes with none of [`Buffer`]'s.
///
/// # Safety
///
/// The bytes lie within the region, and stay the same, allocated and registered as a buffer's do.
/// While the value is borrowed, no `&mut [u8]` covers any. Unless they are read-only, no `&[u8]`
/// does while it is borrowed mutably, and they overlap others only if the region is not exclusive.
pub unsafe trait Operand {
    #[doc(hidden)]
    fn extent(&self) -> Extent<'_>;
}

/// An operand's bytes, and what may be done with them.
#[derive(Debug)]
pub struct Extent<'a> {
    pub(crate) region: &'a Region,
    pub(crate) range: Range<usize>,
    /// What a device may do: the region's rights, or fewer.
    pub(crate) access: Access,
    /// Whether even the host must not write them.
    pub(super) is_read_only: bool,
}

// SAFETY: `Buffer` promises all that.
unsafe impl<B: Buffer> Operand for B {
    #[inline]
    fn extent(&self) -> Extent<'_> {
        let region = self.region();
        Extent { region, range: self.range(), access: region.access(), is_read_only: false }
    }
}

impl dyn Readable {
    /// As [`Buffer::copy_in`].
    pub(crate) fn copy_in(&mut self, offset: usize, source: &[u8]) -> Result<(), MemoryError> {
        let Extent { region, range, is_read_only, .. } = self.extent();
        if is_read_only {
            return Err(MemoryError::Unsuitable("the view lacks the right `LOCAL_WRITE`"));
        }
        check_range(offset, source.len(), range.len())?;
        // SAFETY: the bytes are inside the operand, which is writable and borrowed exclusively.
        unsafe { region.copy_in(range.start + offset, source) }
    }

    /// As [`Buffer::copy_out`].
    pub(crate) fn copy_out(&self, offset: usize, target: &mut [u8]) -> Result<(), MemoryError> {
        let Extent { region, range, .. } = self.extent();
        check_range(offset, target.len(), range.len())?;
        // SAFETY: the bytes are inside the operand, which is borrowed.
        unsafe { region.copy_out(range.start + offset, target) }
    }
}
