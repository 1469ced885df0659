//! One thread's cache of a pool's free entries.

use std::fmt;
use std::marker::PhantomData;
use std::ptr::NonNull;

use super::source::{ChunkSource, CoreCache, Descriptor};
use super::{Entry, ReclaimError, TakeError, check_bulk};
use crate::buffer::{Exposure, Local};

/// The fast way to use a [`Pool`](super::Pool): a private stack of up to two magazines of entries.
///
/// A take that finds an entry here, and a return that finds room, use no atomic and are wait-free.
/// Otherwise a magazine moves from or to the pool, which is lock-free. Dropping the cache flushes
/// it. It keeps the pool open, and what it holds is [out of others' reach](super::Pool#exhaustion).
///
/// ```
/// use pinlane::buffer::Pool;
///
/// let pool = Pool::builder(256).initial(1024).build()?;
/// let mut cache = pool.cache();
/// let entry = cache.take()?;
/// cache.put(entry);
///
/// let mut batch = Vec::with_capacity(64);
/// cache.take_many(64, &mut batch)?;
/// cache.put_many(batch.drain(..));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// It can move to another thread, but two cannot use it at once:
///
/// ```compile_fail,E0499
/// fn share(cache: &mut pinlane::buffer::Cache) {
///     std::thread::scope(|scope| {
///         scope.spawn(|| cache.try_take());
///         scope.spawn(|| cache.try_take());
///     });
/// }
/// ```
pub struct Cache<E: Exposure = Local, S: Send + 'static = ()> {
    pub(super) core: CoreCache<S>,
    pub(super) exposure: PhantomData<E>,
}

impl<E: Exposure, S: Send + 'static> Cache<E, S> {
    /// Takes an entry. Lock-free, without allocating, while the pool has a free one; otherwise it
    /// blocks to grow the pool.
    ///
    /// # Errors
    ///
    /// Says why the pool could not grow.
    #[inline]
    pub fn take(&mut self) -> Result<Entry<E, S>, TakeError> {
        match self.try_take() {
            Some(entry) => Ok(entry),
            None => self.grow_and_take(),
        }
    }

    #[cold]
    #[inline(never)]
    fn grow_and_take(&self) -> Result<Entry<E, S>, TakeError> {
        if crate::deferred::poll_streams() {
            // That is where the released entries have gone, if the pool has such caches.
            super::flush_implicit_caches();
        }
        let pool = self.core.pool();
        ChunkSource::growing(pool, || pool.take()).map(Entry::taken)
    }

    /// Takes an entry if one is free, and never grows the pool. Lock-free; does not allocate.
    #[inline]
    #[must_use = "dropping the entry returns it"]
    pub fn try_take(&mut self) -> Option<Entry<E, S>> {
        self.core.try_take().map(Entry::taken)
    }

    /// Appends `count` entries to `out`, or none, with the guarantees of [`take`](Self::take).
    /// It also allocates if `out` lacks the room.
    ///
    /// # Errors
    ///
    /// Says why the pool could not grow far enough. What it did grow by stays in the pool.
    #[inline]
    pub fn take_many(&mut self, count: usize, out: &mut Vec<Entry<E, S>>) -> Result<(), TakeError> {
        check_bulk(self.core.pool(), count, out)?;
        let mut wanted = count - self.try_take_many(count, out);
        while wanted > 0 {
            match self.grow_and_take() {
                Ok(entry) => out.push(entry),
                Err(error) => {
                    self.put_many(out.drain(out.len() - (count - wanted)..));
                    return Err(error);
                }
            }
            wanted -= 1 + self.try_take_many(wanted - 1, out);
        }
        Ok(())
    }

    /// Appends up to `most` free entries to `out`, says how many, and never grows the pool.
    /// Lock-free; allocates only if `out` lacks the room.
    #[inline]
    pub fn try_take_many(&mut self, most: usize, out: &mut Vec<Entry<E, S>>) -> usize {
        self.core.try_take_many(most, out, Entry::taken)
    }

    /// Returns an entry; one of another pool goes back to that pool. Lock-free; does not allocate.
    #[inline]
    pub fn put(&mut self, entry: Entry<E, S>) {
        self.core.put(entry.returned());
    }

    /// Returns each of `entries`, as [`put`](Self::put) does.
    #[inline]
    pub fn put_many(&mut self, entries: impl IntoIterator<Item = Entry<E, S>>) {
        self.core.put_many(entries.into_iter().map(Entry::returned));
    }

    /// Gives every parked entry back to the pool. Lock-free; does not allocate.
    pub fn flush(&mut self) {
        self.core.flush();
    }

    /// How many free entries are parked here. Wait-free.
    #[inline]
    pub fn parked(&self) -> usize {
        self.core.parked()
    }

    /// How many more entries can be parked before a return has to visit the pool. Wait-free.
    #[inline]
    pub fn room(&self) -> usize {
        self.core.room()
    }

    /// [`Pool::from_raw`](super::Pool::from_raw), for the pool behind this cache, with no atomic update.
    ///
    /// # Errors
    ///
    /// As there.
    ///
    /// # Safety
    ///
    /// As there, and no other `from_raw` of that pointer races with this one.
    #[inline]
    pub unsafe fn from_raw(&self, raw: NonNull<S>) -> Result<Entry<E, S>, ReclaimError> {
        // SAFETY: the caller's promise is the one that `reclaim_lent` asks for.
        unsafe { self.core.pool().reclaim_lent(Descriptor::around(raw)) }.map(Entry::taken)
    }
}

impl<E: Exposure, S: Send + 'static> fmt::Debug for Cache<E, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let pool = &self.core.pool().source().name;
        f.debug_struct("Cache").field("pool", pool).field("parked", &self.parked()).finish()
    }
}
