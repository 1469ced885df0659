//! The registration cache.

mod builder;
mod entry;
mod miss;
mod userfaultfd;
mod watcher;

use std::ops::Range;
use std::sync::{Arc, Condvar, Mutex};
use std::{fmt, thread};

use crossbeam_utils::CachePadded;
use pinlane_core::ranges::{Hold, Index, Rights, Writer};
use pinlane_core::sync::{AtomicU64, Ordering};

pub use builder::{RegistrationCacheBuilder, Retention};
pub(super) use entry::Use;

use self::builder::Settings;
use self::entry::Entry;
use self::miss::Ledger;
use self::watcher::Watcher;
use super::view::Lender;
use super::{LendError, Loan, View, check};
use crate::domain::{Accelerator, Access};
use crate::fork::Origin;
use crate::memory::{MemoryKind, Span};

/// Registers the application's memory when it is first lent, and finds that again without a lock.
///
/// A span that lies inside an entry, and asks for no more rights, is a hit. A miss registers
/// exactly its span, once however many threads ask, and holds up no hit. Entries may overlap and are
/// never merged. Share the cache by reference, or in an `Arc`; its views may outlive it.
///
/// ```
/// use pinlane::buffer::{RegistrationCache, Retention};
/// use pinlane::domain::{Access, Host};
/// use pinlane::memory::Span;
///
/// let builder = RegistrationCache::builder().domain(Host::plain());
/// let cache = builder.retention(Retention::UntilInvalidated).max_bytes(1 << 30).build()?;
///
/// let mut tensor = vec![0u8; 1000];
/// let whole = Span::host(tensor.as_mut_ptr(), 1000);
/// let row = Span::host(whole.address().wrapping_add(100), 100);
/// for span in [whole, row] {
///     // SAFETY: the tensor is left alone until its views have gone and it has been invalidated.
///     let view = unsafe { cache.get(span, Access::LOCAL)? };
///     assert_eq!(view.address(), span.address());
/// }
/// assert_eq!((cache.stats().misses, cache.stats().hits), (1, 1));
///
/// cache.invalidate(whole)?;
/// drop(tensor);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct RegistrationCache {
    index: Index<Box<Entry>>,
    watcher: Option<&'static Watcher>,
    origin: Origin,
    settings: Settings,
    /// Apart, so that misses do not write the cache line that hits read.
    misses: Box<CachePadded<Misses>>,
}

struct Misses {
    /// No hit, release or invalidation takes this lock, and no domain is called under it.
    ledger: Mutex<Ledger>,
    /// Signalled when a pending entry has been published or given up.
    settled: Condvar,
    devices: Mutex<Vec<Arc<Accelerator>>>,
    /// The index's hits that a buffer id then refused.
    stale_hits: AtomicU64,
}

/// What a [`RegistrationCache`] holds, and has done since it was built.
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
    /// Entries that the [`Retention`] would have kept, had their memory been watchable.
    pub unwatchable: u64,
    /// The entries that are registered now, or being registered.
    pub entries: usize,
    /// Those that are kept and have no view.
    pub idle_entries: usize,
    /// The sum of the entries' lengths.
    pub bytes: usize,
}

impl RegistrationCache {
    /// Settings for a cache that has no domain and no limit, and keeps no idle entry.
    pub fn builder() -> RegistrationCacheBuilder {
        RegistrationCacheBuilder::default()
    }

    fn new(settings: Settings, watcher: Option<&'static Watcher>) -> Self {
        let writer = Writer::new();
        let index = writer.index().clone();
        watcher.inspect(|watcher| watcher.subscribe(index.clone()));
        let misses = Box::new(CachePadded::new(Misses {
            ledger: Mutex::new(Ledger::new(writer)),
            settled: Condvar::new(),
            devices: Mutex::default(),
            stale_hits: AtomicU64::new(0),
        }));
        Self { index, watcher, origin: Origin::current(), settings, misses }
    }

    /// A view of `span`, registered with every domain for `access`.
    ///
    /// A hit is lock-free and does not allocate. On device memory it asks the driver for the
    /// allocation's buffer id, and under [`Retention::Watched`] it makes one system call, and waits
    /// for any unmapping that is under way. A miss blocks. If a limit is reached, or a domain lacks
    /// resources, it evicts the idle entries that were used least recently and tries again.
    ///
    /// # Errors
    ///
    /// The span is empty, overflows or is not mapped as its kind says; there is no room; a domain
    /// refuses; or the caller is a forked child.
    ///
    /// # Safety
    ///
    /// As for [`Loan::new`], except for how long the memory stays:
    ///
    /// - An entry that one view made serves others. So the whole allocation that has `span` stays,
    ///   on the same pages, until every view of any part of it has gone.
    /// - Under [`Retention::UntilInvalidated`], host memory stays until it has been
    ///   [invalidated](Self::invalidate) too, or the cache has been dropped.
    /// - A peer that has a key can reach the memory for as long as the entry is kept.
    #[inline]
    pub unsafe fn get(&self, span: Span, access: Access) -> Result<View, LendError> {
        // A hit that needs no word from the kernel or a driver, in little enough code to inline.
        if span.kind() == MemoryKind::Host
            && self.watcher.is_none()
            && !self.origin.is_inherited()
            && let Some(range) = check::existing(span)
            && let Some(hold) = self.index.get(range.clone(), entry::rights(span, access))
        {
            return Ok(View::new(Lender::Cache(Use(hold)), range, access));
        }
        // SAFETY: the same contract.
        let hold = unsafe { self.find_or_register(span, access)? };
        Ok(View::new(Lender::Cache(Use(hold)), span.addresses(), access))
    }

    /// # Safety
    ///
    /// As for [`get`](Self::get).
    #[cold]
    unsafe fn find_or_register(
        &self,
        span: Span,
        access: Access,
    ) -> Result<Hold<Box<Entry>>, LendError> {
        let range = self.check(span)?;
        if let Some(watcher) = self.watcher
            && span.kind() == MemoryKind::Host
            && !watcher.catch_up()
        {
            // An event that may concern this span is still to come, so trust no entry for it.
            self.index.invalidate(range);
        }
        match self.hit(span, entry::rights(span, access)) {
            Some(hold) => Ok(hold),
            // SAFETY: the same contract.
            None => unsafe { self.miss(span, access) },
        }
    }

    /// As [`get`](Self::get), for a [`Loan`], which can tell when its views have gone and then drops
    /// `owner`. It allocates.
    ///
    /// # Safety
    ///
    /// As for [`get`](Self::get).
    pub unsafe fn lend(
        &self,
        span: Span,
        access: Access,
        owner: impl Send + Sync + 'static,
    ) -> Result<Loan, LendError> {
        // SAFETY: the same contract.
        Ok(Loan::cached(unsafe { self.get(span, access)? }, owner))
    }

    /// Ends hits on every entry that has a byte of `span`, of whatever kind, and counts them.
    ///
    /// Those that are idle have been deregistered when it returns, and each of the others is when
    /// its last view goes. It waits for no miss, and the memory need not be mapped.
    ///
    /// # Errors
    ///
    /// The span is empty or overflows, or the caller is a forked child.
    pub fn invalidate(&self, span: Span) -> Result<usize, LendError> {
        Ok(self.invalidate_range(self.check(span)?))
    }

    /// Deregisters every idle entry, and counts them. In a forked child it does nothing. Blocking.
    ///
    /// The watcher only ends hits. What it has invalidated is deregistered by the next miss,
    /// [`invalidate`](Self::invalidate) or call of this.
    pub fn evict_idle(&self) -> usize {
        if self.origin.is_inherited() {
            return 0;
        }
        let entries = self.ledger().entries();
        self.evict(entries).0
    }

    /// The counts, or zeros in a forked child. It looks at every entry, while misses wait.
    pub fn stats(&self) -> RegistrationCacheStats {
        if self.origin.is_inherited() {
            return RegistrationCacheStats::default();
        }
        if let Some(watcher) = self.watcher {
            watcher.catch_up();
        }
        let mut stats = self.ledger().stats();
        stats.hits = stats.hits.saturating_sub(self.misses.stale_hits.load(Ordering::Relaxed));
        stats
    }

    fn check(&self, span: Span) -> Result<Range<usize>, LendError> {
        if self.origin.is_inherited() {
            return Err(LendError::Forked);
        }
        check::addresses(span)
    }

    fn hit(&self, span: Span, rights: Rights) -> Option<Hold<Box<Entry>>> {
        let hold = self.index.get(span.addresses(), rights)?;
        if span.kind() == MemoryKind::Host || hold.is_current(span) {
            return Some(hold);
        }
        self.misses.stale_hits.fetch_add(1, Ordering::Relaxed);
        self.index.invalidate(span.addresses());
        None
    }

    fn invalidate_range(&self, range: Range<usize>) -> usize {
        let count = self.index.invalidate(range.clone());
        self.index.reap();
        // Another thread may be deregistering one, and our caller is about to free the memory.
        while self.index.is_retiring(range.clone()) {
            thread::yield_now();
            self.index.reap();
        }
        count
    }
}

impl Drop for RegistrationCache {
    fn drop(&mut self) {
        if self.origin.is_inherited() {
            // One of the parent's threads may have been changing the ledger.
            let fresh = Mutex::new(Ledger::new(Writer::new()));
            std::mem::forget(std::mem::replace(&mut self.misses.ledger, fresh));
            std::mem::forget(std::mem::take(&mut self.misses.devices));
            return;
        }
        self.watcher.inspect(|watcher| watcher.unsubscribe(&self.index));
        self.invalidate_range(0..usize::MAX);
    }
}

impl fmt::Debug for RegistrationCache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("RegistrationCache").field(&self.settings).finish()
    }
}
