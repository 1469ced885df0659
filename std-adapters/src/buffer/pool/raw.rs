//! What the C library needs of a pool, to keep entries as bare pointers. It is no part of the API.

use std::mem::ManuallyDrop;
use std::ptr::NonNull;

use super::source::Descriptor;
use super::{Cache, Entry, EntryIndex, Pool};
use crate::buffer::Exposure;

impl<E: Exposure, S: Send + 'static> Pool<E, S> {
    /// What [`Entry::into_raw`] gives for the entry at `index`, whoever has it, or `None` if the pool
    /// has never grown that far. After a trim, the bytes there stay as they were. Wait-free.
    #[doc(hidden)]
    pub fn raw_at_index(&self, index: EntryIndex) -> Option<NonNull<S>> {
        // SAFETY: this handle keeps the descriptor's memory.
        self.core.item_ptr(index).map(|descriptor| unsafe { Descriptor::state_of(descriptor) })
    }

    /// The same for the entry that has `address`, if the pool
    /// [indexes them](super::PoolBuilder::index_addresses). Lock-free.
    #[doc(hidden)]
    pub fn raw_at_address(&self, address: usize) -> Option<NonNull<S>> {
        self.raw_at_index(self.core.source().addresses.as_ref()?.find(address)?)
    }
}

impl<E: Exposure, S: Send + 'static> Cache<E, S> {
    /// As [`room`](Self::room), but only what the cache has claimed already. Wait-free.
    #[inline]
    #[doc(hidden)]
    pub fn claimed_room(&self) -> usize {
        self.core.claimed_room()
    }
}

impl<E: Exposure, S: Send + 'static> Entry<E, S> {
    /// Undoes [`into_raw`](Self::into_raw), for a caller that makes its own checks. Wait-free.
    ///
    /// # Safety
    ///
    /// `raw` came from `into_raw` on an entry of this type, and has not been made an entry since.
    /// No `from_raw` of the entry's own pool is ever given it, as that would take it to be out.
    #[inline]
    #[doc(hidden)]
    pub unsafe fn from_raw_unchecked(raw: NonNull<S>) -> Self {
        // SAFETY: the caller owns the entry, so what is borrowed here is ours to keep.
        ManuallyDrop::into_inner(unsafe { Self::borrow_raw(raw) })
    }
}
