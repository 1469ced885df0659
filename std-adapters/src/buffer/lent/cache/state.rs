//! The part of a registration cache that is behind its lock.

use pinlane_core::ranges::{Eviction, Writer};

use super::entry::{Entry, next_epoch};

/// What a [`RegistrationCache`](super::RegistrationCache) holds, and has done since it was built.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct RegistrationCacheStats {
    /// Requests that an entry served, perhaps after waiting for another thread to register it.
    pub hits: u64,
    /// Requests that went to the domains.
    pub misses: u64,
    /// Idle entries that were deregistered to make room, or on request.
    pub evictions: u64,
    /// Entries that were invalidated: by the application, the watcher or a buffer id.
    pub invalidations: u64,
    /// Entries that the [`Retention`](super::Retention) would have kept, had their memory been watchable, and had every
    /// domain [allowed it](crate::domain::DomainInfo::may_outlive).
    pub unwatchable: u64,
    /// Registrations that a domain failed to undo. Their memory must never be freed.
    pub leaks: u64,
    /// The entries that are registered now, or being registered.
    pub entries: usize,
    /// Those that are kept and have no view.
    pub idle_entries: usize,
    /// The sum of the entries' lengths.
    pub bytes: usize,
}

/// The index's writer and its counts, which misses and evictions use under the cache's lock.
pub(super) struct WriterState {
    pub(super) writer: Writer<Box<Entry>>,
    /// Its `misses`, `evictions`, `unwatchable` and `bytes`. The index knows the rest.
    pub(super) counts: RegistrationCacheStats,
    /// Threads that wait for a pending entry.
    pub(super) waiters: usize,
}

impl WriterState {
    pub(super) fn new(writer: Writer<Box<Entry>>) -> Self {
        Self { writer, counts: RegistrationCacheStats::default(), waiters: 0 }
    }

    pub(super) fn entries(&self) -> usize {
        self.writer.entries()
    }

    pub(super) fn stats(&self) -> RegistrationCacheStats {
        RegistrationCacheStats {
            hits: self.writer.hits(),
            invalidations: self.writer.index().invalidations(),
            entries: self.entries(),
            idle_entries: self.writer.idle(),
            ..self.counts
        }
    }

    pub(super) fn evict(&mut self) -> Eviction {
        let outcome = self.writer.evict(next_epoch());
        self.counts.evictions += u64::from(outcome == Eviction::Evicted);
        outcome
    }
}
