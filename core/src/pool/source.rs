//! What supplies a pool's entries, and how they are numbered.

use core::fmt;

/// An entry's number, which never changes. A pool gives a new entry the lowest number that no other
/// has, so only a [`trim`](super::Pool::trim) leaves gaps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[repr(transparent)]
pub struct Index(pub(super) u32);

impl Index {
    /// The index with this number, as read from a completion or a header.
    #[inline]
    pub const fn new(number: u32) -> Self {
        Self(number)
    }

    /// The number.
    #[inline]
    pub const fn get(self) -> u32 {
        self.0
    }
}

impl fmt::Display for Index {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// Makes and unmakes what a [`Pool`](super::Pool) holds. One thread at a time grows or trims a pool.
///
/// If making a chunk or any of its items fails or panics, the items made so far are retired, the
/// chunk is dropped, and the pool is as it was. A trim or a teardown retires the items, and then
/// drops their chunks. The source goes last.
pub trait Source: Send + Sync {
    /// What an entry holds.
    type Item: Send;
    /// What the entries of one growth have in common, such as their memory.
    type Chunk: Send;
    /// Why a growth failed.
    type Error;

    /// Makes a chunk for this many entries.
    ///
    /// # Errors
    ///
    /// Reach the taker as [`TakeError::Source`](super::TakeError::Source), as do those of the other methods.
    fn chunk(&self, entries: usize) -> Result<Self::Chunk, Self::Error>;

    /// Makes the item at `position` in `chunk`, whose index in the pool is `index`.
    ///
    /// # Errors
    ///
    /// Undo the whole growth.
    fn item(
        &self,
        chunk: &mut Self::Chunk,
        position: usize,
        index: Index,
    ) -> Result<Self::Item, Self::Error>;

    /// Unmakes an item. If this panics, the items not yet retired are leaked.
    fn retire(&self, index: Index, item: Self::Item) {
        let _ = (index, item);
    }

    /// Passes time while another thread grows or trims the pool; `attempt` counts from 0. The default
    /// spins, so yield or sleep here wherever there is a scheduler.
    ///
    /// # Errors
    ///
    /// End the wait. A source whose own methods may take from the pool must do so, or it would
    /// wait for itself.
    fn wait(&self, attempt: u32) -> Result<(), Self::Error> {
        let _ = attempt;
        crate::sync::spin_loop();
        Ok(())
    }

    /// The last handle has gone, with `missing` entries out. Teardown follows when they are back.
    fn closed(&self, missing: usize) {
        let _ = missing;
    }
}
