//! The keys that we request, where the provider does not choose them.

use std::ops::Range;

use pinlane_core::bitmap::{CapacityError, Heap, Id, IdPool};
use pinlane_core::sync::{AtomicUsize, Ordering};

/// The most registrations at once.
const MAX_IDS: u64 = 1 << 18;

/// Deals out a range of keys.
///
/// An id makes a key unique among live registrations. The rest of the range counts rounds, so that
/// a reused id makes a new key, and a peer's stale key fails instead of reaching other memory.
#[derive(Debug)]
pub(super) struct Keys {
    first: u64,
    rounds: u64,
    ids: IdPool<Heap>,
    issued: AtomicUsize,
}

impl Keys {
    /// Every key of `key_size` bytes, from 1 to 8, that means nothing special.
    pub(super) fn all_of_size(key_size: usize) -> Range<u64> {
        // cxi keeps 0 to 99 for a scarce kind of region, and all ones is `FI_KEY_NOTAVAIL`.
        100..u64::MAX >> (u64::BITS as usize - 8 * key_size)
    }

    /// `range` is not empty.
    pub(super) fn new(range: Range<u64>) -> Result<Self, CapacityError> {
        let count = range.end - range.start;
        let ids = count.min(MAX_IDS);
        Ok(Self {
            first: range.start,
            rounds: count / ids,
            ids: IdPool::new(ids as usize)?,
            // So that a process which restarts on the same port refuses its predecessor's keys.
            issued: AtomicUsize::new(crate::wire::unique_id() as usize),
        })
    }

    pub(super) fn capacity(&self) -> usize {
        self.ids.capacity()
    }

    /// A key that no live registration of ours has, and the id to free when it is done with.
    pub(super) fn take(&self) -> Option<(u64, Id)> {
        let id = self.ids.take_id()?;
        let round = self.issued.fetch_add(1, Ordering::Relaxed) as u64 % self.rounds;
        Some((self.first + round * self.capacity() as u64 + u64::from(id.get()), id))
    }

    pub(super) fn free(&self, id: Id) {
        let freed = self.ids.free(id);
        debug_assert!(freed.is_ok(), "each id from `take` is freed once");
    }
}
