//! The pool of registered buffers: the core pool, with a region for each chunk.

mod addresses;
mod builder;
mod cache;
mod chunk;
mod entry;
mod error;
mod geometry;
mod implicit;
mod poison;
mod raw;
mod source;
mod stats;
mod thread_table;

use std::fmt;
use std::marker::PhantomData;
use std::ptr::NonNull;

pub use pinlane_core::pool::{Index as EntryIndex, ReclaimError};
use pinlane_core::sync::Ordering;

pub use self::builder::PoolBuilder;
pub use self::cache::Cache;
pub use self::chunk::EntryView;
pub use self::entry::Entry;
pub use self::error::TakeError;
use self::implicit::ThreadCache;
pub use self::implicit::flush_implicit_caches;
use self::source::{ChunkSource, CoreEntry, CorePool, Descriptor};
pub use self::stats::{LeakReport, PoolStats};
use self::thread_table::PoolNumber;
use super::{Exposure, Local, Region};
use crate::deferred;

/// Buffers of one size, cut from page-aligned chunks that are each registered once.
///
/// `E` says who else may touch the bytes, and `S` is a [state](PoolBuilder::state) kept with each
/// entry. Clones share the pool. Taking and returning are lock-free, and cost one CAS each here or
/// none through a [`Cache`]. Only growth and trimming allocate or block, and others take and return
/// meanwhile. A pool dropped with entries out lives until the last comes back.
///
/// ```
/// use pinlane::buffer::{Pool, TakeError};
///
/// let pool = Pool::builder(4096).name("bounce").max_entries(2).build()?;
/// let (mut first, _second) = (pool.take()?, pool.take()?);
/// first.fill(7);
/// assert!(matches!(pool.take(), Err(TakeError::AtCap { cap: 2, .. })));
///
/// drop(first);
/// assert_eq!(pool.take()?[0], 7);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// # Exhaustion
///
/// A take sees the free entries of the pool and of its own cache, never those parked in another.
/// Each cache parks up to two [magazines](PoolBuilder::magazine_size), so a pool can grow or be at
/// its cap while those are idle. By default all caches together park at most half of the cap, and
/// [`TakeError::AtCap`] says how many. Flush a cache that goes idle, to leave its room to others.
///
/// # After a fork
///
/// A child can take the entries that were free, whose host bytes are its own copy. It cannot grow
/// the pool, and trimming or dropping it there releases nothing and runs no hook.
pub struct Pool<E: Exposure = Local, S: Send + 'static = ()> {
    core: CorePool<S>,
    /// A copy of the pool's, so that a take from an implicit cache need not read the pool.
    number: PoolNumber,
    exposure: PhantomData<E>,
}

static_assertions::assert_impl_all!(Pool<Local, std::cell::Cell<u8>>: Send, Sync);

impl Pool {
    /// Starts the settings of a pool whose entries have this many bytes.
    pub fn builder(entry_size: usize) -> PoolBuilder {
        PoolBuilder::new(entry_size)
    }
}

impl<E: Exposure, S: Send + 'static> Pool<E, S> {
    /// An empty cache, for one thread at a time. Wait-free; does not allocate.
    pub fn cache(&self) -> Cache<E, S> {
        Cache { core: self.core.cache(), exposure: PhantomData }
    }

    /// Takes an entry. Lock-free, without allocating, while one is free. Otherwise it blocks: it
    /// grows the pool and keeps one of the new entries, or waits for the thread that is growing it.
    ///
    /// # Errors
    ///
    /// Says why the pool could not grow.
    #[inline(always)]
    pub fn take(&self) -> Result<Entry<E, S>, TakeError> {
        let entry = if self.has_implicit_caches() {
            ThreadCache::take_parked(self.core.source(), self.number)
        } else {
            self.core.try_take()
        };
        match entry {
            Some(entry) => Ok(Entry::taken(entry)),
            None => self.take_slowly(),
        }
    }

    /// Tries this thread's cache, which is made now if need be, then the pool, and then grows it.
    #[cold]
    #[inline(never)]
    fn take_slowly(&self) -> Result<Entry<E, S>, TakeError> {
        let pool = || Some(self.core.clone());
        let create =
            || ThreadCache::find_or_create(self.core.source(), pool, implicit::stagger_first_entry);
        // SAFETY: no user's code has run since the lookup, so the cache is still there.
        match self.thread_cache().or_else(create).and_then(|cache| unsafe { cache.try_take() }) {
            Some(entry) => Ok(Entry::taken(entry)),
            // Entries that GPU streams have finished with come back before the pool grows.
            None => match deferred::poll_streams().then(|| self.try_take()).flatten() {
                Some(released) => Ok(released),
                None => ChunkSource::growing(&self.core, || self.core.take()).map(Entry::taken),
            },
        }
    }

    #[inline]
    fn has_implicit_caches(&self) -> bool {
        self.number != PoolNumber::NONE
    }

    /// This thread's implicit cache, if it has one already.
    fn thread_cache(&self) -> Option<ThreadCache<S>> {
        ThreadCache::find(self.core.source())
    }

    /// Takes an entry if one is free, for callers with deadlines: it never grows the pool, waits or
    /// allocates. Lock-free.
    ///
    /// Since it does not wait, it can miss a magazine that another thread is unpacking just then,
    /// and what a [`trim`](Self::trim) is holding.
    #[inline]
    #[must_use = "dropping the entry returns it"]
    pub fn try_take(&self) -> Option<Entry<E, S>> {
        let entry = if self.has_implicit_caches() {
            ThreadCache::take_parked(self.core.source(), self.number)
                .or_else(|| self.try_take_slowly())
        } else {
            self.core.try_take()
        };
        entry.map(Entry::taken)
    }

    /// Takes from the pool, through this thread's implicit cache if it has one already.
    #[cold]
    #[inline(never)]
    fn try_take_slowly(&self) -> Option<CoreEntry<S>> {
        match self.thread_cache() {
            // SAFETY: no user's code has run since the lookup, so the cache is still there.
            Some(cache) => unsafe { cache.try_take() },
            None => self.core.try_take(),
        }
    }

    /// Appends `count` entries to `out`, or none, with the guarantees of [`take`](Self::take).
    /// It also allocates if `out` lacks the room.
    ///
    /// # Errors
    ///
    /// Says why the pool could not grow far enough. What it did grow by stays in the pool.
    pub fn take_many(&self, count: usize, out: &mut Vec<Entry<E, S>>) -> Result<(), TakeError> {
        check_bulk(&self.core, count, out)?;
        let start = out.len();
        let mut wanted = count - self.try_take_many(count, out);
        while wanted > 0 {
            let entry = self.take().inspect_err(|_| self.put_many(out.drain(start..)))?;
            out.push(entry);
            wanted -= 1 + self.try_take_many(wanted - 1, out);
        }
        Ok(())
    }

    /// Appends up to `most` free entries to `out`, says how many, and never grows the pool.
    /// Lock-free; allocates only if `out` lacks the room.
    pub fn try_take_many(&self, most: usize, out: &mut Vec<Entry<E, S>>) -> usize {
        if self.thread_cache().is_none() {
            return self.core.try_take_many(most, out, Entry::taken);
        }
        // One at a time: `out` may call the global allocator, which is a user's code.
        let start = out.len();
        out.extend(std::iter::from_fn(|| self.try_take()).take(most));
        out.len() - start
    }

    /// Returns `entries` a magazine at a time, past any implicit cache. One of another pool goes
    /// back to that pool. Lock-free; does not allocate.
    pub fn put_many(&self, entries: impl IntoIterator<Item = Entry<E, S>>) {
        self.cache().put_many(entries);
    }

    /// Adds one chunk of `count` entries ahead of need, or as many as the cap allows. Blocking;
    /// allocates.
    ///
    /// # Errors
    ///
    /// Says why the pool could not grow.
    pub fn grow(&self, count: usize) -> Result<(), TakeError> {
        let count = self.core.source().geometry.fill(count);
        ChunkSource::growing(&self.core, || self.core.grow(count))
    }

    /// Deregisters and releases every chunk whose entries are all free, after running their fini
    /// hooks, and returns those bytes. The pool can grow again. Blocking; allocates.
    ///
    /// An entry that is parked in a cache keeps its chunk, except that the calling thread's implicit
    /// cache is flushed first. The caller's own [`memory`](PoolBuilder::memory) stays. So does a chunk
    /// that peers may have a key to, if a domain would have to [keep](super::retired_bytes) it.
    ///
    /// Others go on taking and returning, and a take that finds no entry waits for the trim to end.
    /// From inside this pool's growth or trim, and in a forked child, it releases nothing.
    ///
    /// ```
    /// let pool = pinlane::buffer::Pool::builder(1 << 20).growth_step(1).build()?;
    /// let (_kept, burst) = (pool.take()?, [pool.take()?, pool.take()?]);
    /// drop(burst);
    /// assert!(pool.trim() >= 2 << 20);
    /// assert_eq!(pool.capacity(), 1);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn trim(&self) -> usize {
        self.trim_if(Region::would_go_back)
    }

    /// As [`trim`](Self::trim), but chunks that peers have had keys to go as well, and no domain
    /// keeps anything. Call it before dropping an exposed pool, to have all its memory back at once.
    ///
    /// # Safety
    ///
    /// For each entry that is free at any moment of the call, no peer is reading or writing it, and
    /// none will use a key to it, or to its chunk, that has been given out by then. A transfer that
    /// timed out or was cancelled may still be under way.
    pub unsafe fn trim_unchecked(&self) -> usize {
        self.trim_if(|region| {
            // SAFETY: every entry of this chunk is free, so the caller vouches for all its keys.
            unsafe { region.forget_keys() };
            true
        })
    }

    fn trim_if(&self, may_release: impl FnMut(&Region) -> bool) -> usize {
        deferred::poll_streams();
        if let Some(cache) = self.thread_cache() {
            // SAFETY: no user's code has run since the lookup, so the cache is still there.
            unsafe { cache.flush() };
        }
        ChunkSource::trim(&self.core, may_release)
    }

    /// Undoes [`Entry::detach`]. Wait-free; does not allocate.
    ///
    /// # Errors
    ///
    /// An index that the pool lacks, or whose entry is not detached, changes nothing. So one that a
    /// peer sent twice gives the entry once.
    pub fn reclaim(&self, index: EntryIndex) -> Result<Entry<E, S>, ReclaimError> {
        self.core.reclaim(index).map(Entry::taken)
    }

    /// Undoes [`Entry::into_raw`]. Wait-free; does not allocate.
    ///
    /// # Errors
    ///
    /// An entry of another pool, or one that has come back already, changes nothing. Of several
    /// threads with the same pointer, one gets the entry. A stale pointer goes unnoticed once its
    /// entry has been through `into_raw` again.
    ///
    /// # Safety
    ///
    /// `raw` came from `into_raw` on an entry with the state `S`, whose pool has not been torn down.
    /// Every other use of that pointer, and `into_raw` of that entry, is ordered with this call,
    /// apart from other calls of this function.
    #[inline]
    pub unsafe fn from_raw(&self, raw: NonNull<S>) -> Result<Entry<E, S>, ReclaimError> {
        // SAFETY: the caller's promise is the one that `contend_for_lent` asks for.
        unsafe { self.core.contend_for_lent(Descriptor::around(raw)) }.map(Entry::taken)
    }

    /// The pool's name. Wait-free.
    pub fn name(&self) -> &str {
        &self.core.source().name
    }

    /// The bytes in each entry. Wait-free.
    pub fn entry_size(&self) -> usize {
        self.core.source().geometry.entry_size
    }

    /// How many entries exist, free or not. Wait-free.
    pub fn capacity(&self) -> usize {
        self.core.capacity()
    }

    /// The pool's counts. Wait-free, in time that grows with the free entries; does not allocate.
    pub fn stats(&self) -> PoolStats {
        let counters = &self.core.source().counters;
        PoolStats {
            available: self.core.available(),
            capacity: self.capacity(),
            chunks: counters.chunks.load(Ordering::Relaxed),
            reserved_bytes: counters.bytes.load(Ordering::Relaxed),
            huge_page_fallbacks: counters.huge_page_fallbacks.load(Ordering::Relaxed),
            failed_growths: counters.failed_growths.load(Ordering::Relaxed),
            refused_at_cap: counters.refused_at_cap.load(Ordering::Relaxed),
        }
    }
}

/// Refuses at once a bulk take that can never be met, and makes room for any other.
#[inline]
fn check_bulk<S: Send + 'static, T>(
    pool: &CorePool<S>,
    count: usize,
    out: &mut Vec<T>,
) -> Result<(), TakeError> {
    if count > pool.config().max_entries {
        return Err(ChunkSource::at_cap(pool));
    }
    out.try_reserve(count).map_err(|_| pool.source().out_of_memory())
}

impl<E: Exposure, S: Send + 'static> Clone for Pool<E, S> {
    fn clone(&self) -> Self {
        let core = self.core.clone();
        if self.has_implicit_caches() {
            core.source().implicit.handles.add();
        }
        Self { core, number: self.number, exposure: PhantomData }
    }
}

impl<E: Exposure, S: Send + 'static> Drop for Pool<E, S> {
    fn drop(&mut self) {
        if self.core.source().origin.is_inherited() {
            // Never torn down: a thread that the child lacks may have left it half grown.
            std::mem::forget(self.core.clone());
        }
        if self.has_implicit_caches() && self.core.source().implicit.handles.remove() {
            implicit::release_orphans();
        }
    }
}

impl<E: Exposure, S: Send + 'static> fmt::Debug for Pool<E, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool")
            .field("name", &self.name())
            .field("entry_size", &self.entry_size())
            .field("capacity", &self.capacity())
            .finish_non_exhaustive()
    }
}
