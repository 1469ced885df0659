//! The caches behind plain `take` and `drop`: one for each thread and pool, made on first use.
//!
//! `OWNED` keeps a thread's caches. `HOT` is a small table in front of it with no destructor, so
//! that reaching it costs no check of whether it is alive.

use std::cell::{Cell, RefCell};
use std::ptr::{self, NonNull};

use pinlane_core::sync::{AtomicU8, AtomicUsize, Ordering};

use super::source::{ChunkSource, CoreCache, CoreEntry, CorePool};

const WAYS: usize = 16;
const OFF: u8 = u8::MAX;

/// A pool's row in `HOT`, for as long as it has the option and a handle.
///
/// All of it is Relaxed: a stale value only sends an entry to a cache that is about to be released.
pub(super) struct Way {
    row: AtomicU8,
    handles: AtomicUsize,
}

impl Way {
    /// For a pool with one handle.
    pub(super) fn new(on: bool) -> Self {
        static NEXT: AtomicUsize = AtomicUsize::new(0);
        let row = if on { (NEXT.fetch_add(1, Ordering::Relaxed) % WAYS) as u8 } else { OFF };
        Self { row: AtomicU8::new(row), handles: AtomicUsize::new(1) }
    }

    #[inline]
    pub(super) fn row(&self) -> Option<Row> {
        let row = usize::from(self.row.load(Ordering::Relaxed));
        (row < WAYS).then_some(Row(row))
    }

    pub(super) fn add_handle(&self) {
        self.handles.fetch_add(1, Ordering::Relaxed);
    }

    /// After the last handle, entries bypass the caches, and each thread releases its own.
    pub(super) fn drop_handle(&self) {
        if self.handles.fetch_sub(1, Ordering::Relaxed) == 1
            && self.row.swap(OFF, Ordering::Relaxed) != OFF
        {
            release_orphans();
        }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Row(usize);

/// A cache and its pool's `Way`, whose address names the pool for as long as the cache holds it.
#[derive(Clone, Copy)]
struct Hot {
    pool: *const Way,
    cache: NonNull<()>,
}

const COLD: Hot = Hot { pool: ptr::null(), cache: NonNull::dangling() };

thread_local! {
    static HOT: [Cell<Hot>; WAYS] = const { [const { Cell::new(COLD) }; WAYS] };
    static OWNED: RefCell<Vec<Owned>> = const { RefCell::new(Vec::new()) };
    /// Whether `OWNED` has been used. Its first use registers a destructor, which may allocate.
    static STARTED: Cell<bool> = const { Cell::new(false) };
}

trait Flush {
    fn flush(&mut self);
}

impl<S: Send + 'static> Flush for CoreCache<S> {
    fn flush(&mut self) {
        CoreCache::flush(self);
    }
}

/// A leaked box, since `HOT` points into it too.
struct Owned {
    pool: *const Way,
    row: Row,
    cache: NonNull<dyn Flush>,
}

impl Owned {
    fn is_orphan(&self) -> bool {
        // SAFETY: our cache keeps the pool, and so its `Way`, alive.
        unsafe { &*self.pool }.row().is_none()
    }

    fn make_hot(&self) {
        HOT.with(|hot| hot[self.row.0].set(Hot { pool: self.pool, cache: self.cache.cast() }));
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        HOT.with(|hot| hot[self.row.0].set(COLD));
        // SAFETY: `adopt` leaked this box, and the only other pointer to it has just been cleared.
        drop(unsafe { Box::from_raw(self.cache.as_ptr()) });
    }
}

/// This thread's cache for one pool. Users' code can reach or release the cache, so whoever has
/// one of these runs none until done with it.
pub(super) struct ThreadCache<S: Send + 'static>(NonNull<CoreCache<S>>);

impl<S: Send + 'static> ThreadCache<S> {
    /// The cache, if it was the last to be used in its row.
    #[inline]
    pub(super) fn hot(source: &ChunkSource<S>, row: Row) -> Option<Self> {
        let hot = HOT.with(|hot| hot[row.0].get());
        // The same address is the same pool, and so the same `S`.
        ptr::eq(hot.pool, &source.way).then(|| Self(hot.cache.cast()))
    }

    /// The cache, if there is one.
    #[cold]
    #[inline(never)]
    pub(super) fn existing(source: &ChunkSource<S>) -> Option<Self> {
        let row = source.way.row()?;
        if STARTED.get() {
            let _ = OWNED.try_with(|owned| {
                let owned = owned.borrow();
                owned.iter().find(|each| ptr::eq(each.pool, &source.way)).map(Owned::make_hot)
            });
        }
        Self::hot(source, row)
    }

    /// The cache, made now if need be, unless the thread is exiting or the option is off.
    #[cold]
    #[inline(never)]
    pub(super) fn adopt(
        source: &ChunkSource<S>,
        pool: impl FnOnce() -> Option<CorePool<S>>,
    ) -> Option<Self> {
        let row = source.way.row()?;
        // A pool's hooks may run in here, and use this pool, so look again afterwards.
        if let Some(cache) = Self::existing(source).or_else(|| {
            release_orphans();
            Self::existing(source)
        }) {
            return Some(cache);
        }
        STARTED.set(true);
        let _ = OWNED.try_with(|owned| {
            let cache: Box<CoreCache<S>> = Box::new(pool()?.cache());
            let pool = &raw const cache.pool().source().way;
            let adopted = Owned { pool, row, cache: NonNull::from(Box::leak(cache)) };
            adopted.make_hot();
            owned.borrow_mut().push(adopted);
            Some(())
        });
        Self::hot(source, row)
    }

    /// # Safety
    ///
    /// No code of a user has run since `self` was made, and `work` runs none.
    #[inline]
    pub(super) unsafe fn with<R>(mut self, work: impl FnOnce(&mut CoreCache<S>) -> R) -> R {
        // SAFETY: only this thread reaches the cache, and the caller rules out that it re-enters.
        work(unsafe { self.0.as_mut() })
    }
}

/// Returns an entry the way that dropping it should.
#[inline]
pub(super) fn give_back<S: Send + 'static>(entry: CoreEntry<S>) {
    let source = CoreEntry::source(&entry);
    let Some(row) = source.way.row() else { return drop(entry) };
    match ThreadCache::hot(source, row) {
        // SAFETY: the cache is of the entry's pool, so the return tears nothing down.
        Some(cache) => unsafe { cache.with(|cache| cache.put(entry)) },
        None => adopt_and_give_back(entry),
    }
}

#[cold]
#[inline(never)]
fn adopt_and_give_back<S: Send + 'static>(entry: CoreEntry<S>) {
    if let Some(cache) = ThreadCache::adopt(CoreEntry::source(&entry), || CoreEntry::pool(&entry)) {
        // SAFETY: the cache is of the entry's pool, so the return tears nothing down.
        unsafe { cache.with(|cache| cache.put(entry)) };
    }
}

/// Drops this thread's caches of pools that have no handle left.
fn release_orphans() {
    let take_one = |owned: &RefCell<Vec<Owned>>| {
        let mut owned = owned.borrow_mut();
        owned.iter().position(Owned::is_orphan).map(|position| owned.swap_remove(position))
    };
    // Each is dropped outside the borrow, because it may tear its pool down and run hooks.
    while STARTED.get()
        && let Ok(Some(orphan)) = OWNED.try_with(take_one)
    {
        drop(orphan);
    }
}

/// Gives back every entry in the calling thread's [implicit caches], and lets go of the pools that
/// only those caches kept alive. Call it before a thread goes idle for long.
///
/// Lock-free and free of allocation, unless it is what tears a pool down.
///
/// [implicit caches]: super::PoolBuilder::implicit_cache
pub fn flush_implicit_caches() {
    if STARTED.get() {
        let _ = OWNED.try_with(|owned| {
            for each in owned.borrow_mut().iter_mut() {
                // SAFETY: users' code never runs while a `ThreadCache` is in use, so none is.
                unsafe { each.cache.as_mut() }.flush();
            }
        });
    }
    release_orphans();
}
