//! A pool's limits, and its errors.

use crate::freelist::stack::MAX_INDEX_BITS;

/// The most entries that a pool can have.
pub const MAX_ENTRIES: usize = (1 << MAX_INDEX_BITS) - 2;

/// The most entries that move between a cache and its pool at once: 256, or 8 under loom, whose
/// threads have too little stack for a few full-size caches.
pub const MAX_MAGAZINE_SIZE: usize = if cfg!(pinlane_loom) { 8 } else { 256 };

/// How far and how fast a [`Pool`](super::Pool) grows, and how much its caches hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Config {
    /// The entries that a take adds to an empty pool, as one chunk; at least 1.
    pub growth_step: usize,
    /// The exact cap, from 1 to [`MAX_ENTRIES`]. The last chunk is cut to fit.
    pub max_entries: usize,
    /// The entries that move between a cache and the pool at once, up to [`MAX_MAGAZINE_SIZE`].
    /// A cache holds at most twice as many. With 0, caches pass everything through.
    pub magazine_size: usize,
    /// The most entries that all caches may park together, which they claim in shares as they need
    /// room. With `None`, the default, each has room for two magazines and nothing is counted.
    pub max_parked: Option<usize>,
}

impl Config {
    /// Magazines are as large as they can be while a full cache holds at most an eighth of the cap.
    pub fn new(growth_step: usize, max_entries: Option<usize>) -> Self {
        let max_entries = max_entries.unwrap_or(MAX_ENTRIES);
        let magazine_size = (max_entries / 16).min(MAX_MAGAZINE_SIZE);
        Self { growth_step, max_entries, magazine_size, max_parked: None }
    }

    pub(super) fn check(&self) -> Result<(), ConfigError> {
        let limits = [
            ("growth_step", self.growth_step, 1, MAX_ENTRIES),
            ("max_entries", self.max_entries, 1, MAX_ENTRIES),
            ("magazine_size", self.magazine_size, 0, MAX_MAGAZINE_SIZE),
        ];
        limits.into_iter().try_for_each(|(field, value, min, max)| {
            (min..=max).contains(&value).then_some(()).ok_or(ConfigError { field, value, min, max })
        })
    }
}

/// A field of a [`Config`] is out of range.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{field} is {value}, but must be from {min} to {max}")]
#[non_exhaustive]
pub struct ConfigError {
    /// The field's name.
    pub field: &'static str,
    /// What it was set to.
    pub value: usize,
    /// The least it may be.
    pub min: usize,
    /// The most it may be.
    pub max: usize,
}

/// Why an empty pool could not grow.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum TakeError<E> {
    /// The pool is at its cap, and every entry is out or in some cache.
    #[error("the pool is at its cap")]
    AtCap,
    /// The heap has no room for the new entries' descriptors.
    #[error("out of memory for the pool's descriptors")]
    OutOfMemory,
    /// The [`Source`](super::Source) refused.
    #[error(transparent)]
    Source(E),
}

/// Why an index or a pointer did not become an entry again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ReclaimError {
    /// It is not an entry of this pool.
    #[error("the entry is not one of this pool's")]
    Foreign,
    /// It was never given away in this form, or has come back already.
    #[error("the entry has come back already, or was never given away")]
    NotOut,
}
