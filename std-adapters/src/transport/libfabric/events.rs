//! An endpoint's event queue, for errors that belong to none of our transfers, such as a peer's use
//! of a stale key.

use std::sync::Arc;

use pinlane_libfabric_sys as sys;

use crate::domain::libfabric::Object;

/// Reading takes a lock in the provider, and nothing waits for these errors.
const POLLS_PER_READ: u32 = 256;

/// A peer can make errors as fast as we read them.
const MOST_AT_ONCE: usize = 1024;

#[derive(Debug)]
pub(super) struct Events {
    queue: Arc<Object<sys::fid_eq>>,
    polls: u32,
}

impl Events {
    pub(super) fn new(queue: Arc<Object<sys::fid_eq>>) -> Self {
        Self { queue, polls: 0 }
    }

    /// Counts a poll, and now and then logs the errors that have come.
    #[inline]
    pub(super) fn poll(&mut self) {
        self.polls = (self.polls + 1) % POLLS_PER_READ;
        if self.polls == 0 {
            self.drain();
        }
    }

    #[cold]
    fn drain(&self) {
        let caller = self.queue.caller();
        for _ in 0..MOST_AT_ONCE {
            let mut entry = sys::fi_eq_err_entry::default();
            let read = {
                let _turn = caller.turn();
                // SAFETY: the queue is open, and the entry is zeroed, with room for later releases.
                unsafe { sys::fi_eq_readerr(self.queue.as_ptr(), &mut entry, 0) }
            };
            if read <= 0 {
                return;
            }
            let (error, device_code) = (caller.error("fi_eq_readerr", entry.err), entry.prov_errno);
            tracing::warn!(%error, device_code, "an error that belongs to no transfer of ours");
        }
    }
}
