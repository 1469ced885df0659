//! Making a registration cache.

use std::sync::Arc;

use super::RegistrationCache;
use super::settings::{Retention, Settings};
use super::watcher::Watcher;
use crate::buffer::BuildError;
use crate::domain::Domain;

/// Each watched range can split a mapping in three, and a process may have 65,530 by default.
const MAX_WATCHED_ENTRIES: usize = 16_384;

/// Settings for a [`RegistrationCache`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct RegistrationCacheBuilder {
    domains: Vec<Arc<dyn Domain>>,
    retention: Retention,
    max_entries: Option<usize>,
    max_bytes: Option<usize>,
}

impl RegistrationCache {
    /// Settings for a cache that has no domain and no limit, and keeps no idle entry.
    pub fn builder() -> RegistrationCacheBuilder {
        RegistrationCacheBuilder::default()
    }
}

impl RegistrationCacheBuilder {
    /// Registers every entry with `domain` too. Domains are asked in this order.
    pub fn domain(mut self, domain: Arc<dyn Domain>) -> Self {
        self.domains.push(domain);
        self
    }

    /// Whether idle entries stay. By default they do not.
    pub fn retention(mut self, retention: Retention) -> Self {
        self.retention = retention;
        self
    }

    /// The most entries, idle or in use. By default there is no limit, except 16,384 for
    /// [`Retention::Watched`], where each can cost the process two of its `vm.max_map_count`.
    pub fn max_entries(mut self, entries: usize) -> Self {
        self.max_entries = Some(entries);
        self
    }

    /// The most that the entries' lengths may add up to. By default there is no limit.
    pub fn max_bytes(mut self, bytes: usize) -> Self {
        self.max_bytes = Some(bytes);
        self
    }

    /// Makes an empty cache. Blocking.
    ///
    /// # Errors
    ///
    /// A limit is 0, or the kernel refuses the watcher.
    pub fn build(self) -> Result<RegistrationCache, BuildError> {
        let Self { domains, retention, max_entries, max_bytes } = self;
        for (field, limit) in [("max_entries", max_entries), ("max_bytes", max_bytes)] {
            if limit == Some(0) {
                return Err(BuildError::invalid(field, "it is 0, so nothing would fit"));
            }
        }
        let watcher = (retention == Retention::Watched).then(Watcher::of_this_process).transpose();
        let watcher = watcher.map_err(|problem| BuildError::invalid("retention", problem))?;
        let max_entries =
            max_entries.unwrap_or(watcher.map_or(usize::MAX, |_| MAX_WATCHED_ENTRIES));
        let max_bytes = max_bytes.unwrap_or(usize::MAX);
        Ok(RegistrationCache::new(Settings { domains, retention, max_entries, max_bytes }, watcher))
    }
}
