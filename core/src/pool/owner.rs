//! One word that says which pool an entry is of, and whether it is out.

use super::ReclaimError;
use crate::sync::{AtomicUsize, Ordering};

/// Checks the returns of an entry that is held by code in another language, which may read and write
/// this word too. It is the pool's tag while the entry is out, and one more while it is not. A tag
/// is an even number, other than 0, that no other pool has.
///
/// Everything is Relaxed: whatever brings an entry to a thread brings its contents too.
#[derive(Debug)]
#[repr(transparent)]
pub struct OwnerWord(AtomicUsize);

impl OwnerWord {
    /// For an entry that is not out. With the tag 0, it is of no pool.
    pub fn new(tag: usize) -> Self {
        Self(AtomicUsize::new(tag + 1))
    }

    /// Whether the entry is that pool's, and is out. Wait-free.
    #[inline(always)]
    pub fn is_out(&self, tag: usize) -> bool {
        self.0.load(Ordering::Relaxed) == tag
    }

    /// Says that an entry which the caller alone has is out. Wait-free.
    #[inline(always)]
    pub fn mark_out(&self, tag: usize) {
        self.0.store(tag, Ordering::Relaxed);
    }

    /// Makes an entry that is out the caller's alone, with a plain load and store. Wait-free.
    ///
    /// # Errors
    ///
    /// An entry of another pool, or one that is not out, stays as it is.
    #[inline(always)]
    pub fn mark_back(&self, tag: usize) -> Result<(), ReclaimError> {
        let found = self.0.load(Ordering::Relaxed);
        if found != tag {
            return Err(refusal(found, tag));
        }
        self.0.store(tag + 1, Ordering::Relaxed);
        Ok(())
    }

    /// As [`mark_back`](Self::mark_back), with a CAS: of several threads that race, one succeeds.
    ///
    /// # Errors
    ///
    /// As there.
    #[inline(always)]
    pub fn contend_to_mark_back(&self, tag: usize) -> Result<(), ReclaimError> {
        let outcome = self.0.compare_exchange(tag, tag + 1, Ordering::Relaxed, Ordering::Relaxed);
        outcome.map(drop).map_err(|found| refusal(found, tag))
    }
}

#[inline(always)]
fn refusal(found: usize, tag: usize) -> ReclaimError {
    if found == tag + 1 { ReclaimError::NotOut } else { ReclaimError::Foreign }
}
