//! Owned pages: host, huge, shared and device memory.
//!
//! A [`Memory`] owns initialised bytes. Pools and allocators get theirs from a [`MemorySource`].

mod coverage;
mod error;
mod kind;
mod owned;
mod pages;
pub(crate) mod racy;
pub(crate) mod retired;
mod shared;
mod shared_name;
mod system_v;

use std::sync::Arc;

pub use error::MemoryError;
pub use kind::{DeviceId, MemoryKind, PageKind, Span, Vendor};
pub use owned::{Backing, Memory};
pub use pages::{HostMemory, HugePages, page_size};
pub use retired::Retired;
pub use shared_name::SharedName;

pub(crate) use coverage::Coverage;

/// Where a pool or an allocator gets its memory.
///
/// Callers check the length, alignment and kind of what they get, so a wrong answer is an error.
///
/// ```
/// use pinlane::buffer::{Pool, TakeError};
/// use pinlane::memory::{HostMemory, Memory, MemoryError, MemorySource};
///
/// /// Host memory, in pieces of up to 1 MiB.
/// struct Modest;
///
/// impl MemorySource for Modest {
///     fn allocate(&self, len: usize, align: usize) -> Result<Memory, MemoryError> {
///         if len > 1 << 20 {
///             return Err(MemoryError::OutOfMemory { len });
///         }
///         HostMemory.allocate(len, align)
///     }
/// }
///
/// let pool = Pool::builder(4096).memory_source(Modest).build()?;
/// pool.grow(16)?;
/// assert!(matches!(pool.grow(1024), Err(TakeError::OutOfMemory { .. })));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub trait MemorySource: Send + Sync + 'static {
    /// Allocates at least `len` initialised bytes, aligned to `align`, a power of two. Blocking.
    fn allocate(&self, len: usize, align: usize) -> Result<Memory, MemoryError>;
}

impl<S: MemorySource + ?Sized> MemorySource for Arc<S> {
    fn allocate(&self, len: usize, align: usize) -> Result<Memory, MemoryError> {
        S::allocate(self, len, align)
    }
}

/// Allocates from a source that safe code wrote, and so checks what it gives.
pub(crate) fn allocate_checked(
    source: &dyn MemorySource,
    len: usize,
    align: usize,
) -> Result<Memory, MemoryError> {
    let memory = source.allocate(len, align)?;
    if memory.len() < len {
        return Err(MemoryError::Unsuitable("the source gave fewer bytes than were asked for"));
    }
    if !memory.address().addr().is_multiple_of(align) {
        return Err(MemoryError::Unsuitable("the source gave misaligned memory"));
    }
    Ok(memory)
}

/// Checks that `len` bytes at `offset` lie within `size` bytes.
#[inline]
pub(crate) fn check_range(offset: usize, len: usize, size: usize) -> Result<(), MemoryError> {
    match offset.checked_add(len) {
        Some(end) if end <= size => Ok(()),
        _ => Err(MemoryError::OutOfRange { offset, len, size }),
    }
}
