//! Read-only views of one buffer, which may overlap.

use std::ffi::c_void;
use std::fmt;
use std::ops::{Deref, RangeBounds};

use super::operand::{Extent, Operand};
use super::part::Part;
use super::range::within;
use super::{Buffer, RangeError, Readable, Region};
use crate::domain::{Access, Domain, KeyError, RemoteKey};
use crate::memory::MemoryError;

/// A read-only view of a buffer. Any number may overlap and feed sends and writes at once. The
/// buffer is dropped with its last view.
///
/// Only [`new`](Self::new) allocates. Making another view is wait-free.
///
/// ```
/// use pinlane::buffer::{Frozen, Local, Registered};
///
/// let whole = Frozen::new(Registered::<Local>::new(b"abcdef".to_vec().into(), &[])?);
/// let (left, right) = (whole.view(..4)?, whole.view(2..)?);
/// assert_eq!([&left[..], &right[..]], [b"abcd", b"cdef"]);
///
/// drop((left, right));
/// whole.into_inner().unwrap().fill(0);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// Nothing writes it: not a receive,
///
/// ```compile_fail,E0277
/// # use pinlane::{Rank, buffer::{Frozen, Registered}, transport::{Endpoint, Tag}};
/// fn receive(endpoint: &Endpoint, view: Frozen<Registered>) {
///     let _ = endpoint.recv(Rank::new(0), Tag::new(0), view);
/// }
/// ```
///
/// nor a read,
///
/// ```compile_fail,E0277
/// # use pinlane::{Rank, buffer::{Frozen, Registered}, domain::RemoteKey, transport::Endpoint};
/// fn read(endpoint: &Endpoint, key: &RemoteKey, view: Frozen<Registered>) {
///     let _ = endpoint.read(Rank::new(0), key, view);
/// }
/// ```
///
/// nor a get,
///
/// ```compile_fail,E0277
/// # use pinlane::{Rank, buffer::{Frozen, Registered}, window::Window};
/// fn get(window: &Window, view: Frozen<Registered>) {
///     let _ = window.get(Rank::new(0), 0, view);
/// }
/// ```
///
/// nor its holder:
///
/// ```compile_fail,E0594
/// # use pinlane::buffer::{Frozen, Registered};
/// fn clear(view: &mut Frozen<Registered>) {
///     view[0] = 0;
/// }
/// ```
pub struct Frozen<B>(Part<B>);

impl<B: Buffer> Frozen<B> {
    /// One view, of all of `buffer`.
    pub fn new(buffer: B) -> Self {
        Self(Part::new(buffer))
    }

    /// A view of `range` within this one.
    #[inline]
    pub fn view(&self, range: impl RangeBounds<usize>) -> Result<Self, RangeError> {
        Ok(Self(self.0.share(within(range, self.len())?)))
    }

    /// Gives back the whole buffer, or this view if another is left.
    pub fn into_inner(self) -> Result<B, Self> {
        self.0.into_whole().map_err(Self)
    }

    /// The length in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.0.range.len()
    }

    /// Whether there are no bytes.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.range.is_empty()
    }

    /// The first byte, which the host can dereference only in host memory.
    #[inline]
    pub fn address(&self) -> *const u8 {
        self.region().address().wrapping_add(self.0.range.start)
    }

    /// The region that the buffer is part of.
    #[inline]
    pub fn region(&self) -> &Region {
        self.0.region()
    }

    /// As [`Buffer::descriptor`].
    #[inline]
    pub fn descriptor(&self, domain: &dyn Domain) -> Option<*mut c_void> {
        Self::descriptor_of(self, domain)
    }

    /// The key with which peers read these bytes through `domain`. Wait-free; does not allocate.
    ///
    /// # Errors
    ///
    /// The buffer is not exposed for reading, or is not registered with `domain`.
    pub fn remote_key(&self, domain: &dyn Domain) -> Result<RemoteKey, KeyError> {
        self.region().remote_key(domain, self.0.range.clone())?.restrict(Access::REMOTE_READ)
    }

    /// As [`Buffer::copy_out`].
    pub fn copy_out(&self, offset: usize, target: &mut [u8]) -> Result<(), MemoryError> {
        <dyn Readable>::copy_out(self, offset, target)
    }
}

// SAFETY: the views keep the buffer, which nobody borrows meanwhile, and none of them writes.
unsafe impl<B: Buffer> Operand for Frozen<B> {
    #[inline]
    fn extent(&self) -> Extent<'_> {
        let (region, range) = (self.region(), self.0.range.clone());
        Extent { region, range, access: region.access() & Access::LOCAL_READ, is_read_only: true }
    }
}

impl<B: Buffer> Readable for Frozen<B> {}

impl<B: Deref<Target = [u8]>> Deref for Frozen<B> {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: until the last view has gone, neither the host nor a device writes these bytes.
        unsafe { &*self.0.private_bytes() }
    }
}

impl<B> Clone for Frozen<B> {
    #[inline]
    fn clone(&self) -> Self {
        Self(self.0.share(0..self.0.range.len()))
    }
}

impl<B> fmt::Debug for Frozen<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Frozen").field(&self.0).finish()
    }
}
