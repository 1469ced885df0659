//! The embedded device's access to memory.

use crate::memory::{Span, racy};
use crate::transport::backend::{Local, Request};

/// Host bytes that the device has been given.
pub(super) struct Bytes {
    /// The whole registered range, which decides how racing copies divide it.
    whole: Span,
    offset: usize,
    len: usize,
    /// Whether nobody else can be copying, so that `memcpy` will do.
    exclusive: bool,
}

impl Bytes {
    /// # Safety
    ///
    /// The request is being posted, and the result is dropped before its completion is reported.
    pub(super) unsafe fn posted(request: &Request<'_>) -> Self {
        let Local { bytes, whole, is_exclusive, .. } = *request.local;
        let offset = bytes.address().addr() - whole.address().addr();
        Self { whole, offset, len: bytes.len(), exclusive: is_exclusive }
    }

    /// The `len` bytes at `address`, if `whole` holds them.
    ///
    /// # Safety
    ///
    /// `whole` is host memory that stays registered for remote access while the result lives.
    pub(super) unsafe fn exposed(whole: Span, address: u64, len: usize) -> Option<Self> {
        let offset = usize::try_from(address).ok()?.checked_sub(whole.address().addr())?;
        (offset.checked_add(len)? <= whole.len()).then_some(Self {
            whole,
            offset,
            len,
            exclusive: false,
        })
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    fn locate(&self, offset: usize, len: usize) -> usize {
        assert!(offset <= self.len && len <= self.len - offset, "a packet outside its transfer");
        self.offset + offset
    }

    pub(super) fn read(&self, offset: usize, target: &mut [u8]) {
        let offset = self.locate(offset, target.len());
        // SAFETY: the range is inside the bytes that the constructor's caller gave us. Where others
        // may reach them too, all of them copy through `racy` with this span.
        unsafe {
            if self.exclusive {
                let source = self.whole.address().add(offset);
                source.copy_to_nonoverlapping(target.as_mut_ptr(), target.len());
            } else {
                racy::load(self.whole, offset, target);
            }
        }
    }

    pub(super) fn write(&mut self, offset: usize, source: &[u8]) {
        let offset = self.locate(offset, source.len());
        // SAFETY: as in `read`.
        unsafe {
            if self.exclusive {
                let target = self.whole.address().add(offset);
                target.copy_from_nonoverlapping(source.as_ptr(), source.len());
            } else {
                racy::store(self.whole, offset, source);
            }
        }
    }
}
