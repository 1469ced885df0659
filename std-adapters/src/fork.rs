//! Tells a forked child's copy of an object from the original.
//!
//! The child has copies of its parent's descriptors and locks but none of its threads, and shares
//! its sockets, shared memory and device queues. So what owns those notes where it was made, and in
//! any other process refuses to work and frees nothing.

use std::sync::{Mutex, MutexGuard, TryLockError};

use once_cell::race::{OnceBool, OnceBox};
use pinlane_core::sync::{AtomicU32, Ordering};

use crate::lock::lock;

/// How many forks lie between the first process and this one. It changes only in a new child, which
/// has one thread, so every access is Relaxed.
static FORKS: AtomicU32 = AtomicU32::new(0);

/// How an error goes on, after naming what it is about.
pub(crate) const INHERITED: &str = "was inherited across a fork and belongs to the parent";

/// The process in which an object was made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Origin(u32);

impl Origin {
    /// This process.
    pub(crate) fn current() -> Self {
        extern "C" fn count_fork() {
            FORKS.fetch_add(1, Ordering::Relaxed);
        }
        // A fork in the middle of a `Once` would hang the child. Threads that race here install
        // the handler twice, and a fork that counts double is still a fork.
        static HANDLER: OnceBool = OnceBool::new();
        HANDLER.get_or_init(|| {
            // SAFETY: the handler is async-signal-safe, and the C library forgets it if the library
            // that holds this code is unloaded.
            let code = unsafe { libc::pthread_atfork(None, None, Some(count_fork)) };
            assert_eq!(code, 0, "no memory for a fork handler");
            true
        });
        Self(FORKS.load(Ordering::Relaxed))
    }

    /// Whether the caller is a forked descendant of that process. One load; no system call.
    #[inline]
    pub(crate) fn is_inherited(self) -> bool {
        self.0 != FORKS.load(Ordering::Relaxed)
    }
}

/// A mutex for a `static`, which starts afresh in a forked child. The parent's may be held by a
/// thread that the child lacks, and describes what the child does not own.
pub(crate) struct PerProcess<T>(OnceBox<Generation<T>>);

struct Generation<T> {
    origin: Origin,
    value: Mutex<T>,
    next: PerProcess<T>,
}

impl<T: Default> PerProcess<T> {
    pub(crate) const fn new() -> Self {
        Self(OnceBox::new())
    }

    /// Locks this process's value, whether or not a holder has panicked.
    pub(crate) fn lock(&self) -> MutexGuard<'_, T> {
        lock(self.mutex())
    }

    /// As [`lock`](Self::lock), unless some thread has it. It never waits.
    pub(crate) fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        match self.mutex().try_lock() {
            Ok(value) => Some(value),
            Err(TryLockError::Poisoned(value)) => Some(value.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        }
    }

    fn mutex(&self) -> &Mutex<T> {
        let generation = self.0.get_or_init(|| {
            let (origin, value, next) = (Origin::current(), Mutex::default(), Self::new());
            Box::new(Generation { origin, value, next })
        });
        if generation.origin.is_inherited() { generation.next.mutex() } else { &generation.value }
    }
}
