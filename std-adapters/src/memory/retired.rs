//! Memory that has been deregistered, but that a peer's transfer may still reach.

use std::sync::Arc;

use pinlane_core::sync::{AtomicUsize, Ordering};

use super::owned::CallerBytes;
use super::pages::HUGE_PAGE;
use super::{HostMemory, HugePages, Memory, MemoryError, MemorySource, PageKind, page_size};

static RETIRED_BYTES: AtomicUsize = AtomicUsize::new(0);

/// The bytes of freed memory that this process's domains keep, because a key to it was given out
/// and a peer's transfer may still arrive. They go when those domains close. Wait-free.
pub fn retired_bytes() -> usize {
    RETIRED_BYTES.load(Ordering::Relaxed)
}

/// Counts one range in [`retired_bytes`], however many domains keep it.
#[derive(Debug)]
struct Counted(usize);

impl Drop for Counted {
    fn drop(&mut self) {
        RETIRED_BYTES.fetch_sub(self.0, Ordering::Relaxed);
    }
}

/// Keeps deregistered memory allocated until it is dropped. It gives no access to the bytes.
///
/// See [`Domain::retire`](crate::domain::Domain::retire).
#[derive(Debug)]
pub struct Retired {
    memory: Arc<Memory>,
    counted: Arc<Counted>,
}

impl Retired {
    pub(crate) fn new(memory: &Arc<Memory>) -> Self {
        let len = memory.span().len();
        RETIRED_BYTES.fetch_add(len, Ordering::Relaxed);
        Self { memory: Arc::clone(memory), counted: Arc::new(Counted(len)) }
    }

    /// The same memory, for one more domain to keep.
    pub(crate) fn share(&self) -> Self {
        Self { memory: Arc::clone(&self.memory), counted: Arc::clone(&self.counted) }
    }
}

impl Memory {
    /// The same bytes elsewhere: in a vector if these are in one, and otherwise in our own pages.
    pub(crate) fn duplicate(&self) -> Result<Self, MemoryError> {
        const NO_SLICE: MemoryError = MemoryError::Unsuitable("it is device or shared memory");
        if !self.is_private_host() {
            return Err(NO_SLICE);
        }
        let len = self.len;
        let align = 1 << (self.address().addr() | HUGE_PAGE).trailing_zeros();
        let mut copy = if self.is_backed_by::<CallerBytes>() {
            let mut bytes = Vec::new();
            bytes.try_reserve_exact(len).map_err(|_| MemoryError::OutOfMemory { len })?;
            bytes.resize(len, 0);
            bytes.into()
        } else if self.pages == PageKind::Normal {
            HostMemory.allocate(len, align)?
        } else {
            HugePages.allocate(len, align)?
        };
        self.copy_out(0, copy.as_mut_slice().ok_or(NO_SLICE)?)?;
        Ok(copy)
    }

    /// Gives the whole pages back to the kernel, and keeps their addresses. It leaves foreign and
    /// shared memory alone, whose contents may matter to others.
    ///
    /// # Safety
    ///
    /// No reference to the bytes exists, and nothing relies on their contents any more.
    pub(crate) unsafe fn discard_pages(&self) {
        let (start, page) = (self.address(), page_size());
        let skipped = start.addr().wrapping_neg() % page;
        let len = self.span.len().saturating_sub(skipped) / page * page;
        if self.has_own_backing && self.is_private_host() && len > 0 {
            // If the kernel refuses, as it does under `mlockall`, the pages just stay.
            // SAFETY: these pages lie within the span, and the caller has given up their contents.
            unsafe { libc::madvise(start.add(skipped).cast(), len, libc::MADV_DONTNEED) };
        }
    }
}
