//! Bounds the entries that all of a pool's caches park together.
//!
//! A cache claims a share of the bound when it visits the pool, and parks no more than its share. So
//! its warm path counts nothing, and the bound holds however many caches go idle or are forgotten.
//!
//! Everything is Relaxed: the count guards no memory, and updates of one atomic are totally ordered.

use crate::sync::{AtomicUsize, CachePadded, Ordering};

/// A cache gets at most this fraction of what the others have left, so that many get something.
const SHARE_DIVISOR: usize = 3;

pub(super) struct Parking {
    claimed: CachePadded<AtomicUsize>,
    bound: usize,
}

impl Parking {
    pub(super) fn new(bound: usize) -> Self {
        Self { claimed: CachePadded::new(AtomicUsize::new(0)), bound }
    }

    /// How much of `wanted` a cache gets when the others have claimed `others`.
    pub(super) fn offer(&self, others: usize, wanted: usize) -> usize {
        wanted.min((self.bound - others).div_ceil(SHARE_DIVISOR))
    }

    /// Raises a share of `held` towards `wanted`, and returns the new share.
    pub(super) fn claim(&self, held: usize, wanted: usize) -> usize {
        let mut seen = self.claimed.load(Ordering::Relaxed);
        loop {
            let others = seen - held;
            let share = self.offer(others, wanted);
            if share <= held {
                return held;
            }
            let (total, any) = (others + share, Ordering::Relaxed);
            match self.claimed.compare_exchange_weak(seen, total, any, any) {
                Ok(_) => return share,
                Err(now) => seen = now,
            }
        }
    }

    pub(super) fn release(&self, share: usize) {
        self.claimed.fetch_sub(share, Ordering::Relaxed);
    }

    pub(super) fn claimed(&self) -> usize {
        self.claimed.load(Ordering::Relaxed)
    }
}
