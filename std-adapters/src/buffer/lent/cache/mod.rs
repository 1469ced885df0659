//! The registration cache.

mod builder;
mod entry;
mod miss;
mod settings;
mod state;
mod userfaultfd;
mod watched;
mod watcher;

use std::ops::Range;
use std::sync::{Arc, Condvar, Mutex};
use std::{fmt, thread};

use crossbeam_utils::CachePadded;
use pinlane_core::ranges::{Hold, Index, Rights, Writer};
use pinlane_core::sync::{AtomicU64, Ordering};

pub use builder::RegistrationCacheBuilder;
pub(super) use entry::HeldEntry;
pub use settings::Retention;
pub use state::RegistrationCacheStats;

use self::entry::Entry;
use self::settings::Settings;
use self::state::WriterState;
use self::watcher::Watcher;
use super::leaks::Leaks;
use super::view::{Lender, Source};
use super::{LendError, Loan, LoanError, View, check};
use crate::domain::{Accelerator, Access, Dmabuf};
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
    /// On its own cache line, so that misses do not write the cache line that hits read.
    misses: Box<CachePadded<Misses>>,
}

struct Misses {
    /// No hit, release or invalidation takes this lock, and no domain is called under it.
    state: Mutex<WriterState>,
    /// Signalled when a pending entry has been published or given up.
    settled: Condvar,
    devices: Mutex<Vec<Arc<Accelerator>>>,
    /// Hits in the index whose device memory turned out to have another buffer id.
    stale_hits: AtomicU64,
    leaks: Arc<Leaks>,
}

/// What [`RegistrationCache::invalidate`] did.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Invalidation {
    /// The entries whose hits this call ended.
    pub entries: usize,
    /// Whether some of the span is still registered for a view or a miss, even in an entry that was
    /// invalidated earlier. If not, the cache has let go of all of it.
    pub is_in_use: bool,
}

impl RegistrationCache {
    fn new(settings: Settings, watcher: Option<&'static Watcher>) -> Self {
        let writer = Writer::new();
        let index = writer.index().clone();
        watcher.inspect(|watcher| watcher.subscribe(index.clone()));
        let misses = Box::new(CachePadded::new(Misses {
            state: Mutex::new(WriterState::new(writer)),
            settled: Condvar::new(),
            devices: Mutex::default(),
            stale_hits: AtomicU64::new(0),
            leaks: Leaks::new(),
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
    /// - Memory that a domain [fails to deregister](LendError::Leaked) stays for good.
    #[inline]
    pub unsafe fn get(&self, span: Span, access: Access) -> Result<View, LendError> {
        // The common hit, which asks neither the kernel nor a driver, is short enough to inline.
        if span.kind() == MemoryKind::Host
            && self.watcher.is_none()
            && !self.origin.is_inherited()
            && let Some(range) = check::existing(span)
            && let Some(hold) = self.index.get(range.clone(), entry::rights(span, access))
        {
            return Ok(View::new(Lender::Cache(HeldEntry(hold)), range, access));
        }
        // SAFETY: the same contract.
        let hold = unsafe { self.find_or_register(span, None, access)? };
        Ok(View::new(Lender::Cache(HeldEntry(hold)), span.addresses(), access))
    }

    /// # Safety
    ///
    /// As for [`lend_with_dmabuf`](Self::lend_with_dmabuf).
    #[cold]
    unsafe fn find_or_register(
        &self,
        span: Span,
        dmabuf: Option<Dmabuf<'_>>,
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
            None => unsafe { self.miss(span, dmabuf, access) },
        }
    }

    /// As [`get`](Self::get), for a [`Loan`], which can tell when its views have gone and then drops
    /// `owner`, unless deregistering has failed by then. It allocates.
    ///
    /// # Safety
    ///
    /// As for [`get`](Self::get). The entry may outlast `owner`, which relieves the caller of none
    /// of that: under [`Retention::UntilInvalidated`], an owner that frees host memory must
    /// [invalidate](Self::invalidate) it first.
    pub unsafe fn lend<O: Send + Sync + 'static>(
        &self,
        span: Span,
        access: Access,
        owner: O,
    ) -> Result<Loan, LoanError<O>> {
        // SAFETY: the same contract.
        let get = || unsafe { self.get(span, access) }.map(Source::Cached);
        Loan::of(span, access, owner, &self.misses.leaks, get)
    }

    /// As [`lend`](Self::lend), but a miss registers as [`Loan::with_dmabuf`] does. A hit does not
    /// look at the descriptor.
    ///
    /// # Safety
    ///
    /// As for `lend`, and `dmabuf` names the very bytes of `span`.
    pub unsafe fn lend_with_dmabuf<O: Send + Sync + 'static>(
        &self,
        span: Span,
        dmabuf: Dmabuf<'_>,
        access: Access,
        owner: O,
    ) -> Result<Loan, LoanError<O>> {
        Loan::of(span, access, owner, &self.misses.leaks, || {
            // SAFETY: the same contract.
            let hold = unsafe { self.find_or_register(span, Some(dmabuf), access)? };
            Ok(Source::Cached(View::new(Lender::Cache(HeldEntry(hold)), span.addresses(), access)))
        })
    }

    /// Ends hits on every entry that has a byte of `span`, of whatever kind.
    ///
    /// Those that are idle have been deregistered when it returns, and each of the others is when
    /// its last view goes. It waits for no miss, and the memory need not be mapped. If no entry has
    /// a byte of `span` it calls no domain, so a hook in `free` may call it.
    ///
    /// # Errors
    ///
    /// The span is empty or overflows, or the caller is a forked child. [`LendError::Leaked`] says
    /// that hits have ended, but that a domain has failed to deregister some of it, now or earlier.
    pub fn invalidate(&self, span: Span) -> Result<Invalidation, LendError> {
        let range = self.check(span)?;
        let mut invalidation = self.invalidate_range(range.clone());
        invalidation.is_in_use |= self.misses.leaks.settle(&range);
        if self.misses.leaks.overlap(&range) {
            return Err(LendError::Leaked(span));
        }
        Ok(invalidation)
    }

    /// Deregisters every idle entry, and counts them. In a forked child it does nothing. Blocking.
    ///
    /// The watcher only ends hits. What it has invalidated is deregistered by the next miss,
    /// call of this, or [`invalidate`](Self::invalidate) of that range.
    pub fn evict_idle(&self) -> usize {
        if self.origin.is_inherited() {
            return 0;
        }
        // What has just been unmapped counts as invalidated, and not as evicted.
        if let Some(watcher) = self.watcher {
            watcher.catch_up();
        }
        // A view that a stream has finished with keeps no entry in use.
        crate::deferred::poll_streams();
        let entries = self.lock_state().entries();
        let evicted = self.evict(entries).0;
        // An entry whose last view went on a progress thread is not counted, but is still pinned.
        crate::deferred::run();
        evicted
    }

    /// Whether some memory is still pinned for an entry that went on a progress thread, which leaves
    /// that [to another](crate::gpu::reclaim). Never in a forked child. Wait-free.
    pub fn has_deferred_unpins(&self) -> bool {
        !self.origin.is_inherited() && self.misses.leaks.has_deferred()
    }

    /// The counts, or zeros in a forked child. It looks at every entry, while misses wait.
    pub fn stats(&self) -> RegistrationCacheStats {
        if self.origin.is_inherited() {
            return RegistrationCacheStats::default();
        }
        if let Some(watcher) = self.watcher {
            watcher.catch_up();
        }
        let mut stats = self.lock_state().stats();
        stats.hits = stats.hits.saturating_sub(self.misses.stale_hits.load(Ordering::Relaxed));
        stats.leaks = self.misses.leaks.count() as u64;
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

    fn invalidate_range(&self, range: Range<usize>) -> Invalidation {
        let entries = self.index.invalidate(range.clone());
        // Ask before the wait below, so that an entry whose last view goes meanwhile is either
        // reported as in use or waited for.
        let is_in_use = self.index.is_held(range.clone());
        // Deregister only if this range has an entry: the caller may be a hook in a `free` that a
        // domain called under its own lock.
        while self.index.is_retiring(range.clone()) {
            self.index.reap();
            // Another thread may be deregistering one, and our caller is about to free the memory.
            if self.index.is_retiring(range.clone()) {
                thread::yield_now();
            }
        }
        Invalidation { entries, is_in_use }
    }
}

impl Drop for RegistrationCache {
    fn drop(&mut self) {
        if self.origin.is_inherited() {
            // One of the parent's threads may have been changing the state.
            let fresh = Mutex::new(WriterState::new(Writer::new()));
            std::mem::forget(std::mem::replace(&mut self.misses.state, fresh));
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
