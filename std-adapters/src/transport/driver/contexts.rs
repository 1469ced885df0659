//! The provider's scratch for each slot, which never moves.

use std::cell::{Cell, UnsafeCell};
use std::ptr::{self, NonNull};

use super::slots::SlotIndex;
use crate::transport::backend::ProviderContext;

/// Contexts are made this many at a time, and kept until the endpoint goes.
const CHUNK: usize = 256;

/// Dropping it leaks the contexts: see [`free`](Self::free).
#[derive(Default)]
pub(super) struct Contexts {
    /// Raw, because the provider writes to contexts while we are borrowed.
    chunks: Vec<NonNull<[ProviderContext]>>,
}

// SAFETY: the chunks are ours, as boxes would be, and the scratch in them is the provider's.
unsafe impl Send for Contexts {}

impl Contexts {
    /// Adds a chunk, and says how many contexts there are.
    pub(super) fn grow(&mut self) -> usize {
        let len = self.chunks.len() * CHUNK;
        let blank = |slot| ProviderContext {
            scratch: UnsafeCell::new([ptr::null_mut(); 8]),
            slot: slot as u32,
            capacity: Cell::new(0),
        };
        self.chunks.push(Box::leak((len..len + CHUNK).map(blank).collect()).into());
        len + CHUNK
    }

    #[inline]
    pub(super) fn of(&self, slot: SlotIndex) -> NonNull<ProviderContext> {
        // SAFETY: every chunk has `CHUNK` contexts.
        unsafe { self.chunks[slot.get() / CHUNK].cast().add(slot.get() % CHUNK) }
    }

    /// # Safety
    ///
    /// `context` came from [`of`](Self::of), and has not been freed.
    #[inline]
    pub(super) unsafe fn slot_of(context: NonNull<ProviderContext>) -> SlotIndex {
        // SAFETY: the caller vouches for the context, and nobody writes this field.
        SlotIndex::new(unsafe { (*context.as_ptr()).slot } as usize)
    }

    /// # Safety
    ///
    /// The provider holds none of the contexts.
    pub(super) unsafe fn free(&mut self) {
        for chunk in self.chunks.drain(..) {
            // SAFETY: `grow` leaked this box, and the caller vouches that it is out of use.
            drop(unsafe { Box::from_raw(chunk.as_ptr()) });
        }
    }
}
