//! Invalidations that have left their source and not yet reached the index.

use crate::sync::{AtomicUsize, Ordering};

/// Covers the gap between taking events from a queue, such as the kernel's, and applying them.
///
/// The thread that applies them [opens](Self::open) the backlog before it takes any, and
/// [closes](Self::close) it afterwards. A reader that finds the queue empty, and then finds the
/// backlog [clear](Self::is_clear), sees every earlier event applied. The queue must order its own
/// accesses.
///
/// It serves any work that is counted from `open` to `close`: whoever finds it clear sees what all
/// the closed work did.
#[derive(Debug, Default)]
pub struct Backlog(AtomicUsize);

impl Backlog {
    /// Call this before taking events. Wait-free.
    pub fn open(&self) {
        // Ordering: Relaxed, because the event queue's own ordering shows this to any reader that
        // finds the queue emptied.
        self.0.fetch_add(1, Ordering::Relaxed);
    }

    /// Call this once they have been applied. Wait-free.
    pub fn close(&self) {
        // Ordering: Release publishes the invalidations; pairs with the Acquire in `is_clear`.
        self.0.fetch_sub(1, Ordering::Release);
    }

    /// Whether every event that has been taken has been applied. Wait-free.
    #[inline]
    pub fn is_clear(&self) -> bool {
        // Ordering: Acquire receives the invalidations; pairs with the Release in `close`.
        self.0.load(Ordering::Acquire) == 0
    }
}
