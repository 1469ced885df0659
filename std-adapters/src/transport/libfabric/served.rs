//! Keeps the target of reads and writes awake on shm.
//!
//! There the target does the copying, but gets no completion for it, and has no descriptor to sleep
//! on. It would take itself for idle, and the peer would wait out a nap for every batch of posts.

use pinlane_libfabric_sys as sys;

use crate::domain::libfabric::EndpointObjects;

#[derive(Debug, Default)]
pub(super) struct Served {
    count: i64,
    has_grown: bool,
}

impl Served {
    /// Says whether a peer's read or write has been served since the last look. It is only for an
    /// engine that is about to sleep, so a busy one pays nothing.
    pub(super) fn look(&mut self, objects: &EndpointObjects) -> bool {
        let Some(counter) = &objects.served else { return false };
        let _turn = counter.caller().turn();
        // SAFETY: the counter is open, and it is our turn.
        let count = unsafe { sys::fi_cntr_read(counter.as_ptr()) };
        self.has_grown = std::mem::replace(&mut self.count, count) != count;
        self.has_grown
    }

    /// Whether the last look found anything, once. A poll reports that as progress.
    #[inline]
    pub(super) fn take_progress(&mut self) -> bool {
        std::mem::take(&mut self.has_grown)
    }
}
