//! Frees a replaced region list once no thread can be reading it, with crossbeam-epoch.

use std::ptr::NonNull;

use pinlane_core::rcu::Reclaim;

/// This thread is pinned to the current epoch.
pub(crate) struct Pinned(crossbeam_epoch::Guard);

// SAFETY: crossbeam-epoch runs what is deferred only once every thread that was pinned has unpinned.
unsafe impl Reclaim for Pinned {
    #[inline]
    fn enter() -> Self {
        Self(crossbeam_epoch::pin())
    }

    unsafe fn retire<T: Send + 'static>(&self, value: NonNull<T>) {
        // SAFETY: the caller gives up this box, which no later reader finds, and `T` may be dropped
        // on any thread at any time.
        unsafe { self.0.defer_unchecked(move || drop(Box::from_raw(value.as_ptr()))) };
    }
}
