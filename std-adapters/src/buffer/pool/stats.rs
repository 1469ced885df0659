//! What a pool says about itself.

use std::fmt;
use std::sync::Arc;

use pinlane_core::sync::{AtomicUsize, Ordering};

use crate::buffer::Region;
use crate::memory::PageKind;

/// A pool's counts at one moment. Taking and returning do nothing to keep them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PoolStats {
    /// The entries that exist.
    pub capacity: usize,
    /// The free entries outside caches. It is exact only while no other thread uses the pool.
    pub available: usize,
    /// The chunks, each registered once with each domain.
    pub chunks: usize,
    /// The bytes in those chunks.
    pub reserved_bytes: usize,
    /// The chunks that were to be in huge pages and got ordinary ones.
    pub huge_page_fallbacks: usize,
    /// The times that growing failed, other than at the cap.
    pub failed_growths: usize,
    /// The times that the answer was [`TakeError::AtCap`](super::TakeError::AtCap).
    pub refused_at_cap: usize,
}

/// Written only where a pool grows, fails to, or is trimmed.
#[derive(Default)]
pub(super) struct Counters {
    pub(super) chunks: AtomicUsize,
    pub(super) bytes: AtomicUsize,
    pub(super) huge_page_fallbacks: AtomicUsize,
    pub(super) failed_growths: AtomicUsize,
    pub(super) refused_at_cap: AtomicUsize,
}

impl Counters {
    /// Adds a chunk, or subtracts it, as `change` does.
    pub(super) fn count(&self, chunk: &Region, change: fn(&AtomicUsize, usize, Ordering) -> usize) {
        let fell_back = chunk.page_kind() == PageKind::HugeFallback;
        change(&self.chunks, 1, Ordering::Relaxed);
        change(&self.bytes, chunk.memory().span().len(), Ordering::Relaxed);
        change(&self.huge_page_fallbacks, fell_back.into(), Ordering::Relaxed);
    }
}

/// A pool lost its last handle and cache while entries were out.
///
/// Its memory stays mapped and registered until they are all back, which for a leak is never.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LeakReport {
    /// The pool's name.
    pub pool: Arc<str>,
    /// The entries that were out.
    pub missing: usize,
    /// The bytes that they keep alive: those of the whole pool.
    pub bytes: usize,
}

impl fmt::Display for LeakReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { pool, missing, bytes } = self;
        write!(f, "pool {pool:?} was dropped with {missing} entries out, holding {bytes} bytes")
    }
}
