//! Tells a pool's handles from the caches that threads keep behind them.

use crate::sync::{AtomicUsize, Ordering};

/// Counts the handles that users hold, for a pool whose threads keep a [`Cache`](super::Cache) each
/// out of sight. Those caches keep the pool open too, so their threads ask this whether to go on.
///
/// It never rises from 0. All of it is Relaxed, since it guards no memory: a thread that reads a
/// stale count parks an entry in a cache, which keeps the pool alive and returns it when dropped.
#[derive(Debug)]
pub struct HandleCount(AtomicUsize);

impl HandleCount {
    /// A count of `handles`. With 0, threads never keep a cache.
    pub fn new(handles: usize) -> Self {
        Self(AtomicUsize::new(handles))
    }

    /// Whether a handle is left. Only `false` is final. Wait-free.
    #[inline]
    pub fn any(&self) -> bool {
        self.0.load(Ordering::Relaxed) != 0
    }

    /// Counts a copy of a handle that is counted. The pool's own count of owners, which is at least
    /// this one, stops an overflow. Wait-free.
    pub fn add(&self) {
        self.0.fetch_add(1, Ordering::Relaxed);
    }

    /// Takes a counted handle off, and says whether it was the last. Wait-free.
    pub fn remove(&self) -> bool {
        self.0.fetch_sub(1, Ordering::Relaxed) == 1
    }
}
