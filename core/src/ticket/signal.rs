//! News for an engine that is not an op.

use crate::sync::{AtomicU8, AtomicUsize, Ordering};

/// Turns any number of requests for attention into one trip through a queue.
///
/// A thread writes its news and [raises](Signal::raise) the signal. If it was the one to raise it,
/// it owns the signal's [link](crate::queue::Link) and queues it. The consumer unlinks the signal,
/// [lowers](Signal::lower) it, and then reads the news, that of the other threads included.
///
/// ```
/// let signal = pinlane_core::ticket::Signal::new();
/// assert!(signal.raise());
/// assert!(!signal.raise());
/// signal.lower();
/// assert!(signal.raise());
/// ```
#[derive(Debug, Default)]
pub struct Signal {
    raised: AtomicU8,
}

impl Signal {
    const_unless_loom! {
        /// A lowered signal.
        pub const fn new() -> Self {
            Self { raised: AtomicU8::new(0) }
        }
    }

    /// Returns whether it was lowered, so that the caller must queue it. Wait-free.
    #[inline]
    #[must_use = "the signal is never seen unless whoever raised it queues it"]
    pub fn raise(&self) -> bool {
        // Ordering: Release publishes the news, and Acquire receives the link; both pair with
        // `lower`.
        self.raised.swap(1, Ordering::AcqRel) == 0
    }

    /// Lets it be raised again. Read the news afterwards, not before. Wait-free.
    #[inline]
    pub fn lower(&self) {
        // Ordering: Acquire receives the news of those who found it raised, and Release gives up
        // the link; both pair with `raise`.
        self.raised.swap(0, Ordering::AcqRel);
    }
}

/// A count that only rises, and releases the ops that are held for it.
///
/// ```
/// let counter = pinlane_core::ticket::Counter::new();
/// assert!(counter.raise_to(3));
/// assert!(!counter.raise_to(2));
/// assert_eq!(counter.get(), 3);
/// ```
#[derive(Debug, Default)]
pub struct Counter {
    count: AtomicUsize,
}

impl Counter {
    const_unless_loom! {
        /// A counter at 0.
        pub const fn new() -> Self {
            Self { count: AtomicUsize::new(0) }
        }
    }

    /// Raises it to `count`, and returns whether it was lower. Lock-free.
    #[inline]
    pub fn raise_to(&self, count: usize) -> bool {
        // Ordering: Release publishes what the held ops waited for; pairs with `get`.
        self.count.fetch_max(count, Ordering::Release) < count
    }

    /// The count. The caller sees all that was written before it was raised this far. Wait-free.
    #[inline]
    pub fn get(&self) -> usize {
        // Ordering: Acquire pairs with `raise_to`.
        self.count.load(Ordering::Acquire)
    }
}
