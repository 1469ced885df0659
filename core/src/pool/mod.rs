//! A pool that grows a chunk at a time, with per-thread caches.
//!
//! A [`Source`] says what the entries hold. A [`Pool`] hands them out as [`Entry`] handles, for one
//! CAS each way; a [`Cache`] does so with no atomic at all. Items are made once, never move, and
//! keep their contents from one owner to the next. Only growth and trimming allocate or wait, and
//! others take and return meanwhile. A pool dropped with entries out lives until the last is back.
//!
//! [`Pool::from_fn`] makes a pool of plain values in one line. A source of your own gives control
//! over chunks, failure and teardown:
//!
//! ```
//! use pinlane_core::pool::{Config, Entry, Index, Pool, Source, TakeError};
//!
//! struct Requests;
//!
//! impl Source for Requests {
//!     type Item = [u64; 4];
//!     type Chunk = ();
//!     type Error = std::convert::Infallible;
//!
//!     fn chunk(&self, _entries: usize) -> Result<(), Self::Error> {
//!         Ok(())
//!     }
//!
//!     fn item(&self, _: &mut (), _position: usize, _: Index) -> Result<[u64; 4], Self::Error> {
//!         Ok([0; 4])
//!     }
//! }
//!
//! let pool = Pool::new(Requests, Config::new(1, Some(2)))?;
//! let mut cache = pool.cache();
//! let (mut first, second) = (cache.take()?, pool.take()?);
//! first[0] = 7;
//! assert_eq!(Entry::index(&second), Index::new(1));
//! assert_eq!(pool.take().unwrap_err(), TakeError::AtCap);
//!
//! cache.put(first);
//! assert_eq!(cache.take()?[0], 7);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! # Exhaustion
//!
//! A take sees the free entries of the pool and of its own cache, never those parked in another
//! cache. So with `c` other caches, a pool can grow, or report its cap, while up to
//! `2 * magazine_size * c` entries are idle, or [`Config::max_parked`] if that is less.
//! [`Cache::flush`] gives them back.

pub(crate) mod arena;
mod cache;
mod chunks;
mod config;
mod depot;
mod entry;
mod factory;
mod growth;
mod handles;
mod owner;
mod parking;
mod refills;
mod shared;
mod source;
mod trim;

use alloc::vec::Vec;
use core::fmt;
use core::ptr::NonNull;

pub use self::cache::Cache;
pub use self::config::{
    Config, ConfigError, MAX_ENTRIES, MAX_MAGAZINE_SIZE, ReclaimError, TakeError,
};
pub use self::entry::Entry;
pub use self::factory::Factory;
#[doc(hidden)]
pub use self::handles::HandleCount;
#[doc(hidden)]
pub use self::owner::OwnerWord;
use self::shared::Shared;
pub use self::source::{Index, Source};
use crate::sync::Ordering;

/// A handle to a pool; see the [module](self) for an example. Clones share the pool.
pub struct Pool<S: Source> {
    shared: NonNull<Shared<S>>,
}

// SAFETY: handles share the source, which is `Send + Sync`. Items and chunks are `Send`, and are
// only ever reached by one thread at a time: their owner, the grower, or whoever tears down.
unsafe impl<S: Source> Send for Pool<S> {}
// SAFETY: a shared handle can do nothing that a clone of it cannot.
unsafe impl<S: Source> Sync for Pool<S> {}

impl<S: Source> Pool<S> {
    /// A pool with no entries yet; [`grow`](Self::grow) adds some ahead of need. Allocates.
    ///
    /// # Errors
    ///
    /// Names the field of `config` that is out of range.
    pub fn new(source: S, config: Config) -> Result<Self, ConfigError> {
        config.check()?;
        Ok(Self { shared: Shared::new(source, config) })
    }

    #[inline]
    fn shared(&self) -> &Shared<S> {
        // SAFETY: an owner keeps the pool alive.
        unsafe { self.shared.as_ref() }
    }

    /// An empty cache for one thread at a time. Wait-free; does not allocate.
    pub fn cache(&self) -> Cache<S> {
        Cache::new(self.clone())
    }

    /// Takes an entry without growing the pool. Lock-free; does not allocate.
    ///
    /// It never waits, so it can miss a magazine that another thread is unpacking at that moment,
    /// and what a [`trim`](Self::trim) is holding.
    #[inline]
    #[must_use = "dropping the entry returns it"]
    pub fn try_take(&self) -> Option<Entry<S>> {
        match self.shared().pop_free() {
            // SAFETY: the pop made the node ours.
            Some(node) => Some(unsafe { Entry::new(node) }),
            None => self.take_from_depot_or_trim(),
        }
    }

    /// Takes an entry. Lock-free, without allocating, while one is free. Otherwise it blocks: it
    /// grows the pool and keeps one of the new entries, or waits for the thread that is growing it.
    ///
    /// # Errors
    ///
    /// Says why the pool could not grow. The pool is then as it was, and a later take tries again.
    #[inline]
    pub fn take(&self) -> Result<Entry<S>, TakeError<S::Error>> {
        match self.try_take() {
            Some(entry) => Ok(entry),
            None => self.take_or_grow(),
        }
    }

    /// Appends up to `most` entries to `out`, each through `wrap`, without growing the pool, and
    /// says how many. Lock-free; allocates only if `out` lacks the room.
    pub fn try_take_many<T>(
        &self,
        most: usize,
        out: &mut Vec<T>,
        mut wrap: impl FnMut(Entry<S>) -> T,
    ) -> usize {
        let mut wanted = most;
        while wanted > 0 {
            // SAFETY: the pop made each node ours.
            let receive = |node| out.push(wrap(unsafe { Entry::new(node) }));
            match self.shared().pop_free_run(wanted, receive) {
                0 => {
                    let Some(entry) = self.take_from_depot_or_trim() else { break };
                    out.push(wrap(entry));
                    wanted -= 1;
                }
                count => wanted -= count,
            }
        }
        most - wanted
    }

    /// How many entries exist, free or not. Wait-free.
    #[inline]
    pub fn capacity(&self) -> usize {
        // Ordering: Acquire shows us the refill that changed it; pairs with the Release fence in
        // `Refills::begin`.
        self.shared().capacity.load(Ordering::Acquire) as usize
    }

    /// Counts the free entries outside caches by walking them, which is exact only while no other
    /// thread uses the pool. Wait-free; does not allocate.
    pub fn available(&self) -> usize {
        let (shared, capacity) = (self.shared(), self.capacity());
        let magazines = capacity.checked_div(shared.config.magazine_size).unwrap_or(0);
        let listed =
            [&shared.freelist, &shared.trim_list].map(|each| each.count(&shared.nodes, capacity));
        (listed[0] + listed[1] + shared.depot.count(magazines)).min(capacity)
    }

    /// The room that caches have claimed under [`Config::max_parked`], if that is set. They park at
    /// most this many entries, and exactly this many once each is full. Wait-free.
    pub fn parking_claimed(&self) -> Option<usize> {
        self.shared().parking.as_ref().map(parking::Parking::claimed)
    }

    /// The pool's limits. Wait-free.
    #[inline]
    pub fn config(&self) -> &Config {
        &self.shared().config
    }

    /// The pool's source. Wait-free.
    #[inline]
    pub fn source(&self) -> &S {
        &self.shared().source
    }
}

/// Panics before forgotten handles can wrap the count.
fn one_more_owner(owners: usize) -> usize {
    assert!(owners < isize::MAX as usize, "too many handles to one pool");
    owners + 1
}

impl<S: Source> Clone for Pool<S> {
    fn clone(&self) -> Self {
        let owners = &self.shared().owners;
        // Ordering: the count publishes nothing on the way up; `self` showed us the pool.
        let before = owners.fetch_add(1, Ordering::Relaxed);
        // Made first, so that the panic takes the addition back.
        let clone = Self { shared: self.shared };
        one_more_owner(before);
        clone
    }
}

impl<S: Source> Drop for Pool<S> {
    fn drop(&mut self) {
        // SAFETY: this handle is an owner, and is gone after this.
        unsafe { Shared::release(self.shared) };
    }
}

impl<S: Source> fmt::Debug for Pool<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut pool = f.debug_struct("Pool");
        pool.field("capacity", &self.capacity()).field("config", self.config()).finish()
    }
}
