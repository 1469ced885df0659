//! Tells a take whether the pool was really empty, as a seqlock tells a reader to retry.
//!
//! A refill here is the freelist's, not a cache's. It moves free entries onto the freelist, from a
//! magazine, a new chunk or a trim. On their way
//! they are on no list, so a take that overlaps a refill must not conclude that there are none.

use crate::sync::{AtomicUsize, Ordering, fence};

/// Counts the refills that have begun and ended.
pub(super) struct Refills {
    begun: AtomicUsize,
    ended: AtomicUsize,
}

impl Refills {
    pub(super) fn new() -> Self {
        Self { begun: AtomicUsize::new(0), ended: AtomicUsize::new(0) }
    }

    pub(super) fn begin(&self) -> Refill<'_> {
        self.begun.fetch_add(1, Ordering::Relaxed);
        // Ordering: Release shows `begun` to a search that sees a stack that the refill emptied, or
        // the capacity that it set; pairs with the Acquire loads of those.
        fence(Ordering::Release);
        Refill(self)
    }

    /// To be read before a search.
    pub(super) fn ended(&self) -> usize {
        // Ordering: Acquire; pairs with the Release addition that drops a `Refill`.
        self.ended.load(Ordering::Acquire)
    }

    /// Whether no refill overlapped the search.
    pub(super) fn none_since(&self, ended: usize) -> bool {
        self.begun.load(Ordering::Relaxed) == ended
    }
}

/// One refill, which ends when this is dropped.
pub(super) struct Refill<'pool>(&'pool Refills);

impl Drop for Refill<'_> {
    fn drop(&mut self) {
        // Ordering: Release shows the entries on the freelist to a search that counts this refill
        // as over; pairs with the Acquire load in `ended`.
        self.0.ended.fetch_add(1, Ordering::Release);
    }
}
