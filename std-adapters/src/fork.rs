//! Tells a forked child's copy of an object from the original.
//!
//! The child has copies of its parent's descriptors and locks but none of its threads, and shares
//! its sockets, shared memory and device queues. So what owns those notes where it was made, and in
//! any other process refuses to work and frees nothing.

use std::sync::Once;

use pinlane_core::sync::{AtomicU32, Ordering};

/// How many forks lie between the first process and this one. It changes only in a new child, which
/// has one thread, so every access is Relaxed.
static FORKS: AtomicU32 = AtomicU32::new(0);

/// The process in which an object was made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Origin(u32);

impl Origin {
    /// This process.
    pub(crate) fn current() -> Self {
        extern "C" fn count_fork() {
            FORKS.fetch_add(1, Ordering::Relaxed);
        }
        static HANDLER: Once = Once::new();
        HANDLER.call_once(|| {
            // SAFETY: the handler is async-signal-safe, and the C library forgets it if the library
            // that holds this code is unloaded.
            let code = unsafe { libc::pthread_atfork(None, None, Some(count_fork)) };
            assert_eq!(code, 0, "no memory for a fork handler");
        });
        Self(FORKS.load(Ordering::Relaxed))
    }

    /// Whether the caller is a forked descendant of that process. One load; no system call.
    #[inline]
    pub(crate) fn is_inherited(self) -> bool {
        self.0 != FORKS.load(Ordering::Relaxed)
    }
}
