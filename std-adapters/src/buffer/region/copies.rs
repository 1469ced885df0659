//! Copying to and from a region, in a way that suits whoever else may touch it.

use super::{Region, Tenure};
use crate::memory::{MemoryError, MemoryKind, Span, check_range, racy};

impl Region {
    /// Whether the owner of a part is the only one who can touch it, so that `memcpy` will do.
    pub(crate) fn is_exclusive(&self) -> bool {
        self.memory.is_private_host() && !self.is_exposed() && self.tenure == Tenure::Owned
    }

    /// What a racing copy of `bytes` may touch: the whole words around them, unless those may be
    /// in the application's use.
    #[inline]
    pub(crate) fn reach_of(&self, bytes: Span) -> Span {
        if self.tenure == Tenure::Owned { self.memory.span() } else { bytes }
    }

    /// The bytes of a copy, if they are host memory that the application has lent.
    fn lent_host_bytes(&self, offset: usize, len: usize) -> Result<Option<Span>, MemoryError> {
        check_range(offset, len, self.len())?;
        let is_lent_host = self.tenure != Tenure::Owned && self.kind() == MemoryKind::Host;
        Ok(is_lent_host.then(|| Span::new(self.address().wrapping_add(offset), len, self.kind())))
    }

    /// Copies `source` in at `offset`.
    ///
    /// # Safety
    ///
    /// The caller has the buffer that owns those bytes, exclusively, or a view that may write them.
    pub(crate) unsafe fn copy_in(&self, offset: usize, source: &[u8]) -> Result<(), MemoryError> {
        if !self.is_exclusive() {
            return match self.lent_host_bytes(offset, source.len())? {
                // SAFETY: the lender keeps away from these bytes, and so do other views that could conflict.
                Some(bytes) => unsafe {
                    racy::store(bytes, 0, source);
                    Ok(())
                },
                None => self.memory.copy_in(offset, source),
            };
        }
        check_range(offset, source.len(), self.len())?;
        // SAFETY: the range is inside private host memory, and is the caller's alone.
        unsafe {
            self.address().add(offset).copy_from_nonoverlapping(source.as_ptr(), source.len())
        };
        Ok(())
    }

    /// Fills `target` from `offset`.
    ///
    /// # Safety
    ///
    /// The caller has a buffer or a view with those bytes, at least by shared reference.
    pub(crate) unsafe fn copy_out(
        &self,
        offset: usize,
        target: &mut [u8],
    ) -> Result<(), MemoryError> {
        if !self.is_exclusive() {
            return match self.lent_host_bytes(offset, target.len())? {
                // SAFETY: the lender does not write these bytes, and so do other views that could conflict.
                Some(bytes) => unsafe {
                    racy::load(bytes, 0, target);
                    Ok(())
                },
                None => self.memory.copy_out(offset, target),
            };
        }
        check_range(offset, target.len(), self.len())?;
        // SAFETY: the range is inside private host memory, and the caller's hold keeps writers out.
        unsafe {
            self.address().add(offset).copy_to_nonoverlapping(target.as_mut_ptr(), target.len())
        };
        Ok(())
    }
}
