//! Telling a call from inside a domain or a memory source, which must not wait for its own caller.

use std::ops::Deref;
use std::sync::{Mutex, MutexGuard, TryLockError};

use pinlane_core::sync::{AtomicUsize, Ordering};

use crate::lock::lock;

/// A number that no other living thread has, and never 0.
pub(super) fn this_thread() -> usize {
    thread_local!(static MARKER: u8 = const { 0 });
    MARKER.with(|marker| std::ptr::from_ref(marker).addr())
}

/// A lock that is held across users' code, and so refuses its own holder instead of deadlocking.
///
/// It gives no mutable access, so a panic in that code poisons nothing.
#[derive(Debug)]
pub(super) struct CalloutLock<T> {
    mutex: Mutex<T>,
    /// The thread that has the mutex, or 0. A thread only ever compares it with itself.
    holder: AtomicUsize,
}

pub(super) struct CalloutGuard<'lock, T> {
    value: MutexGuard<'lock, T>,
    holder: &'lock AtomicUsize,
}

impl<T> CalloutLock<T> {
    pub(super) fn new(value: T) -> Self {
        Self { mutex: Mutex::new(value), holder: AtomicUsize::new(0) }
    }

    /// Waits for the lock, unless the calling thread is the one that has it.
    pub(super) fn lock(&self) -> Option<CalloutGuard<'_, T>> {
        (self.holder.load(Ordering::Relaxed) != this_thread())
            .then(|| self.sign_in(lock(&self.mutex)))
    }

    /// Takes the lock if no thread has it.
    pub(super) fn try_lock(&self) -> Option<CalloutGuard<'_, T>> {
        match self.mutex.try_lock() {
            Ok(value) => Some(self.sign_in(value)),
            Err(TryLockError::Poisoned(value)) => Some(self.sign_in(value.into_inner())),
            Err(TryLockError::WouldBlock) => None,
        }
    }

    fn sign_in<'lock>(&'lock self, value: MutexGuard<'lock, T>) -> CalloutGuard<'lock, T> {
        self.holder.store(this_thread(), Ordering::Relaxed);
        CalloutGuard { value, holder: &self.holder }
    }
}

impl<T> Deref for CalloutGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> Drop for CalloutGuard<'_, T> {
    fn drop(&mut self) {
        // The mutex is released after this, so the next holder's mark is never wiped.
        self.holder.store(0, Ordering::Relaxed);
    }
}
