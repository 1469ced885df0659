//! Messages for an engine that are not ops.

#![allow(deprecated)]

#[cfg(all(feature = "alloc", target_has_atomic = "64"))]
pub use self::set::Signals;
use crate::sync::{AtomicU8, AtomicU32, AtomicUsize, Ordering, fence};

#[cfg(all(feature = "alloc", target_has_atomic = "64"))]
mod set {
    use alloc::collections::TryReserveError;
    use alloc::vec::Vec;

    use crate::queue::{Ring, Wake};
    use crate::sync::{AtomicU64, Ordering};

    /// Numbered requests for attention, as a two-level bitmap beside a [`Ring`].
    ///
    /// Any number of sends of one number are taken once, with all that their senders wrote before.
    #[derive(Debug)]
    pub struct Signals {
        words: Vec<AtomicU64>,
        /// A bit for each word that may not be 0.
        summary: Vec<AtomicU64>,
    }

    impl Signals {
        /// For the numbers below `count`.
        ///
        /// # Errors
        /// If there is no memory.
        pub fn new(count: usize) -> Result<Self, TryReserveError> {
            let level = |bits: usize| crate::try_vec(bits.div_ceil(64), || AtomicU64::new(0));
            Ok(Self { words: level(count)?, summary: level(count.div_ceil(64))? })
        }

        /// Sets `number`, and nudges the consumer of `ring`. Lock-free; does not allocate.
        pub fn send(&self, number: usize, ring: &Ring) -> Wake {
            // Ordering: Release publishes the sender's writes to a take that another sender's
            // summary bit brings to this word; pairs with the swap in `take_ones`.
            self.words[number / 64].fetch_or(1 << (number % 64), Ordering::Release);
            // Ordering: Release shows the word to whoever clears this bit; pairs likewise.
            self.summary[number / 4096].fetch_or(1 << (number / 64 % 64), Ordering::Release);
            ring.nudge()
        }

        /// For the consumer, after a nudge: clears each number that is set, and visits it. Wait-free.
        pub fn take(&self, mut visit: impl FnMut(usize)) {
            for (group, words) in self.summary.iter().enumerate() {
                for word in take_ones(group, words) {
                    take_ones(word, &self.words[word]).for_each(&mut visit);
                }
            }
        }
    }

    /// Clears `bits`, and gives the numbers of those that were set, counting 64 for each word before.
    fn take_ones(word: usize, bits: &AtomicU64) -> impl Iterator<Item = usize> {
        // Ordering: Acquire receives what was written before a bit was set; pairs with `send`.
        let bits =
            if bits.load(Ordering::Relaxed) == 0 { 0 } else { bits.swap(0, Ordering::Acquire) };
        let rest = |&bits: &u64| Some(bits & bits.wrapping_sub(1));
        let left = core::iter::successors(Some(bits), rest).take_while(|&bits| bits != 0);
        left.map(move |bits| word * 64 + bits.trailing_zeros() as usize)
    }
}

/// Turns any number of requests for attention into one trip through an intrusive queue.
///
/// Whoever [raises](Signal::raise) it queues its [link](crate::queue::Link). The consumer unlinks
/// it, [lowers](Signal::lower) it, and then reads what every requester wrote.
#[deprecated = "use `Signals`"]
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
        // Ordering: Release publishes the message, and Acquire receives the link; both pair with
        // `lower`.
        self.raised.swap(1, Ordering::AcqRel) == 0
    }

    /// Lets it be raised again. Read the message afterwards, not before. Wait-free.
    #[inline]
    pub fn lower(&self) {
        // Ordering: Acquire receives the message of those who found it raised, and Release gives up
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
    /// One more than the number to signal when the count rises, or 0.
    watcher: AtomicU32,
}

impl Counter {
    const_unless_loom! {
        /// A counter at 0.
        pub const fn new() -> Self {
            Self { count: AtomicUsize::new(0), watcher: AtomicU32::new(0) }
        }
    }

    /// Raises it to `count`, and returns whether it was lower. Lock-free.
    #[inline]
    pub fn raise_to(&self, count: usize) -> bool {
        // Ordering: Release publishes what the held ops waited for; pairs with `get`.
        self.count.fetch_max(count, Ordering::Release) < count
    }

    /// For the engine: says which number to signal when the count rises, and then returns the count.
    pub fn watch(&self, number: Option<u32>) -> usize {
        self.watcher.store(number.map_or(0, |number| number + 1), Ordering::Relaxed);
        // Ordering: either we see a rise, or its raiser sees the number; pairs with `watcher`.
        fence(Ordering::SeqCst);
        self.get()
    }

    /// After [`raise_to`](Self::raise_to): the number to signal, if any. Wait-free.
    pub fn watcher(&self) -> Option<u32> {
        // Ordering: pairs with the fence in `watch`.
        fence(Ordering::SeqCst);
        self.watcher.load(Ordering::Relaxed).checked_sub(1)
    }

    /// The count. The caller sees all that was written before it was raised this far. Wait-free.
    #[inline]
    pub fn get(&self) -> usize {
        // Ordering: Acquire pairs with `raise_to`.
        self.count.load(Ordering::Acquire)
    }
}
