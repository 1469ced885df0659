//! The owner of a range of bytes, whatever allocated them.

use std::any::Any;
use std::ptr::NonNull;
use std::{fmt, mem};

use super::{MemoryError, MemoryKind, PageKind, SharedName, Span, check_range, racy};
use crate::fork::Origin;

/// What keeps foreign memory alive, and copies for the host where it is not host memory.
/// Dropping it releases the memory, so a forked child never does. See [`Memory::from_raw`].
pub trait Backing: Any + Send + Sync {
    /// Copies `source` to the device, and returns once it is there. Not called for host memory.
    ///
    /// # Safety
    ///
    /// `source.len()` bytes at `target` lie within the memory that this backs.
    unsafe fn copy_in(&self, target: *mut u8, source: &[u8]) -> Result<(), MemoryError> {
        let _ = (target, source);
        Err(NO_COPIES)
    }

    /// Fills `target` from the device. Not called for host memory.
    ///
    /// # Safety
    ///
    /// `target.len()` bytes at `source` lie within the memory that this backs.
    unsafe fn copy_out(&self, source: *const u8, target: &mut [u8]) -> Result<(), MemoryError> {
        let _ = (source, target);
        Err(NO_COPIES)
    }
}

const NO_COPIES: MemoryError = MemoryError::Unsuitable("its backing cannot copy for the host");

/// For memory that outlives its [`Memory`] without anyone's help.
impl Backing for () {}

pub(super) struct CallerBytes(Vec<u8>);

impl Backing for CallerBytes {}

/// Initialised bytes with one owner.
///
/// ```
/// use pinlane::memory::Memory;
///
/// let mut memory = Memory::host(100)?;
/// memory.copy_in(96, b"tail")?;
/// assert_eq!(&memory.as_mut_slice().unwrap()[95..], b"\0tail");
/// assert!(memory.copy_in(97, b"tail").is_err());
/// # Ok::<(), pinlane::memory::MemoryError>(())
/// ```
pub struct Memory {
    /// All that is owned, which for our own mappings is whole pages.
    pub(super) span: Span,
    /// The part of `span` that was asked for.
    pub(super) len: usize,
    pub(super) pages: PageKind,
    pub(super) shared: Option<SharedName>,
    pub(super) backing: Box<dyn Backing>,
    /// The backing is pinlane's own, and so does nothing but release addresses.
    pub(super) has_own_backing: bool,
    origin: Origin,
}

impl Memory {
    /// Takes ownership of `len` bytes that something else allocated.
    ///
    /// # Safety
    ///
    /// - The bytes are of this `kind`, initialised, writable, and stay so until `backing` is
    ///   dropped, on whichever thread. `len` is at most `isize::MAX`.
    /// - Until then, nothing touches them except through the result.
    /// - The copies of `backing` touch only the bytes that they are given, from any thread.
    pub unsafe fn from_raw(
        start: NonNull<u8>,
        len: usize,
        kind: MemoryKind,
        backing: impl Backing,
    ) -> Self {
        let span = Span::new(start.as_ptr(), len, kind);
        let (backing, origin) = (Box::new(backing), Origin::current());
        Self {
            span,
            len,
            pages: PageKind::Normal,
            shared: None,
            backing,
            has_own_backing: false,
            origin,
        }
    }

    /// Describes bytes that the application goes on using. `backing` copies for the host, if they
    /// are a device's.
    ///
    /// # Safety
    ///
    /// The span is not null, and stays allocated while it is used. Nobody takes a slice of the
    /// result, or copies host memory through it.
    pub(crate) unsafe fn lent(span: Span, backing: Box<dyn Backing>) -> Self {
        let (len, pages, origin) = (span.len(), PageKind::Normal, Origin::current());
        Self { span, len, pages, shared: None, backing, has_own_backing: false, origin }
    }

    /// The first `len` bytes of `span`, in ordinary private pages, which one of this module's own
    /// backings releases.
    ///
    /// # Safety
    ///
    /// As for [`from_raw`](Self::from_raw), for all of `span`.
    pub(super) unsafe fn with_own_backing(span: Span, len: usize, backing: impl Backing) -> Self {
        let (backing, pages, origin) = (Box::new(backing), PageKind::Normal, Origin::current());
        Self { span, len, pages, shared: None, backing, has_own_backing: true, origin }
    }

    /// Gives back the vector that this was made from, or itself if there was none.
    pub fn into_vec(mut self) -> Result<Vec<u8>, Self> {
        match (&mut *self.backing as &mut dyn Any).downcast_mut::<CallerBytes>() {
            Some(CallerBytes(bytes)) => Ok(mem::take(bytes)),
            None => Err(self),
        }
    }

    /// The length in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no bytes.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The first byte, which the host can dereference only in host memory.
    #[inline]
    pub fn address(&self) -> *mut u8 {
        self.span.address()
    }

    /// Where the bytes live.
    #[inline]
    pub fn kind(&self) -> MemoryKind {
        self.span.kind()
    }

    /// Which pages were obtained: this is how to tell that huge pages fell back.
    pub fn page_kind(&self) -> PageKind {
        self.pages
    }

    /// The range to register: the bytes, and the rest of their last page where that is owned too.
    #[inline]
    pub fn span(&self) -> Span {
        self.span
    }

    /// The bytes, if they are host memory that no other process shares.
    pub fn as_mut_slice(&mut self) -> Option<&mut [u8]> {
        // SAFETY: every constructor gives `len` initialised bytes, only we reach private host
        // memory, and `&mut self` keeps our own copies out.
        self.is_private_host()
            .then(|| unsafe { std::slice::from_raw_parts_mut(self.address(), self.len) })
    }

    /// Copies `source` in at `offset`. Copies that race may mix their bytes, and nothing worse.
    ///
    /// Lock-free for host memory; blocking for a device's. Allocates nothing.
    pub fn copy_in(&self, offset: usize, source: &[u8]) -> Result<(), MemoryError> {
        check_range(offset, source.len(), self.len)?;
        self.check_origin()?;
        if self.kind() == MemoryKind::Host {
            // SAFETY: the range was checked, and `&self` rules out a slice over these bytes.
            unsafe { racy::store(self.span, offset, source) };
        } else if !source.is_empty() {
            // SAFETY: the range was checked.
            unsafe { self.backing.copy_in(self.address().wrapping_add(offset), source)? };
        }
        Ok(())
    }

    /// Fills `target` from `offset`, with the guarantees of [`copy_in`](Self::copy_in).
    pub fn copy_out(&self, offset: usize, target: &mut [u8]) -> Result<(), MemoryError> {
        check_range(offset, target.len(), self.len)?;
        self.check_origin()?;
        if self.kind() == MemoryKind::Host {
            // SAFETY: the range was checked, and `&self` rules out a slice over these bytes.
            unsafe { racy::load(self.span, offset, target) };
        } else if !target.is_empty() {
            // SAFETY: the range was checked.
            unsafe { self.backing.copy_out(self.address().wrapping_add(offset), target)? };
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn is_private_host(&self) -> bool {
        self.kind() == MemoryKind::Host && self.shared.is_none()
    }

    /// A forked child has a copy of private host memory. Any other is still its parent's.
    #[inline]
    pub(crate) fn check_origin(&self) -> Result<(), MemoryError> {
        match self.origin.is_inherited() && !self.is_private_host() {
            true => Err(MemoryError::Forked),
            false => Ok(()),
        }
    }

    pub(super) fn is_backed_by<B: Any>(&self) -> bool {
        (&*self.backing as &dyn Any).is::<B>()
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        // A backing of the caller's might free a device's memory, or unlink a file, that the parent uses.
        if self.origin.is_inherited() && !self.has_own_backing {
            mem::forget(mem::replace(&mut self.backing, Box::new(())));
        }
    }
}

/// The vector's bytes share pages with the heap, which some NICs handle badly across `fork`, and
/// which accelerators pin whole. Prefer [`Memory::host`].
impl From<Vec<u8>> for Memory {
    fn from(mut bytes: Vec<u8>) -> Self {
        let span = Span::host(bytes.as_mut_ptr(), bytes.len());
        // SAFETY: the vector's bytes are initialised and do not move with it, and it is ours now.
        unsafe { Self::with_own_backing(span, span.len(), CallerBytes(bytes)) }
    }
}

impl fmt::Debug for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Memory")
            .field("start", &self.address())
            .field("len", &self.len)
            .field("kind", &self.kind())
            .finish_non_exhaustive()
    }
}
