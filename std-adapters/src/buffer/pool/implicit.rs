//! The caches behind plain `take` and `drop`: one for each thread and pool, made on first use.
//!
//! `OWNED` keeps a thread's caches, and `LAST` points at the one that it used last. `LAST` has no
//! destructor, so reaching it costs no check of whether it is alive. A table indexed by the pool
//! measured twice as slow: the address of the cache then waits for the entry's loads.

use std::cell::{Cell, RefCell};
use std::mem::ManuallyDrop;
use std::ptr::{self, NonNull};

use pinlane_core::sync::{AtomicU8, AtomicUsize, Ordering};

use super::source::{ChunkSource, CoreCache, CoreEntry, CorePool};

/// On for as long as a pool has the option and a handle. Its address names the pool.
///
/// All of it is Relaxed: a stale value only parks an entry in a cache that is yet to be released.
pub(super) struct Switch {
    on: AtomicU8,
    handles: AtomicUsize,
}

impl Switch {
    /// For a pool with one handle.
    pub(super) fn new(on: bool) -> Self {
        Self { on: AtomicU8::new(on.into()), handles: AtomicUsize::new(1) }
    }

    #[inline]
    pub(super) fn is_on(&self) -> bool {
        self.on.load(Ordering::Relaxed) != 0
    }

    pub(super) fn add_handle(&self) {
        self.handles.fetch_add(1, Ordering::Relaxed);
    }

    /// After the last handle, entries bypass the caches, and each thread releases its own.
    pub(super) fn drop_handle(&self) {
        if self.handles.fetch_sub(1, Ordering::Relaxed) == 1 && self.is_on() {
            self.on.store(0, Ordering::Relaxed);
            release_orphans();
        }
    }
}

thread_local! {
    /// A pool and its cache, which keeps that address from naming any other pool.
    static LAST: Cell<(*const Switch, NonNull<()>)> = const { Cell::new(NO_CACHE) };
    static OWNED: RefCell<Vec<Owned>> = const { RefCell::new(Vec::new()) };
    /// Whether `OWNED` has been used. Its first use registers a destructor, which may allocate.
    static STARTED: Cell<bool> = const { Cell::new(false) };
}

const NO_CACHE: (*const Switch, NonNull<()>) = (ptr::null(), NonNull::dangling());

/// Runs `work` on this thread's caches, unless it never had one or is exiting.
fn with_owned<R>(work: impl FnOnce(&mut Vec<Owned>) -> Option<R>) -> Option<R> {
    STARTED.get().then(|| OWNED.try_with(|owned| work(&mut owned.borrow_mut())).ok()?)?
}

trait Flush {
    fn flush(&mut self);
}

impl<S: Send + 'static> Flush for CoreCache<S> {
    fn flush(&mut self) {
        CoreCache::flush(self);
    }
}

/// A leaked box, since `LAST` points into it too.
struct Owned {
    pool: *const Switch,
    cache: NonNull<dyn Flush>,
}

impl Owned {
    fn is_orphan(&self) -> bool {
        // SAFETY: our cache keeps the pool, and so its switch, alive.
        !unsafe { &*self.pool }.is_on()
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        LAST.set(NO_CACHE);
        // SAFETY: `adopt` leaked this box, and the only other pointer to it has just been cleared.
        drop(unsafe { Box::from_raw(self.cache.as_ptr()) });
    }
}

#[cold]
#[inline(never)]
fn search(pool: *const Switch) -> Option<NonNull<()>> {
    let cache =
        with_owned(|owned| Some(owned.iter().find(|each| each.pool == pool)?.cache.cast()))?;
    LAST.set((pool, cache));
    Some(cache)
}

/// This thread's cache for one pool. Users' code can reach or release the cache, so whoever has
/// one of these runs none until done with it.
pub(super) struct ThreadCache<S: Send + 'static>(NonNull<CoreCache<S>>);

impl<S: Send + 'static> ThreadCache<S> {
    /// The cache, if it was the last to be used. The same address is the same pool, and the same `S`.
    #[inline]
    fn last(source: &ChunkSource<S>) -> Option<Self> {
        let (pool, cache) = LAST.get();
        ptr::eq(pool, &source.implicit).then(|| Self(cache.cast()))
    }

    /// The cache, if there is one.
    #[inline]
    pub(super) fn find(source: &ChunkSource<S>) -> Option<Self> {
        Self::last(source).or_else(|| search(&source.implicit).map(|cache| Self(cache.cast())))
    }

    /// The cache, made now if need be, unless the thread is exiting or the switch is off.
    #[cold]
    #[inline(never)]
    pub(super) fn adopt(
        source: &ChunkSource<S>,
        pool: impl FnOnce() -> Option<CorePool<S>>,
    ) -> Option<Self> {
        if !source.implicit.is_on() {
            return None;
        }
        if Self::find(source).is_none() {
            // Hooks may run in here and use this pool, so we look again afterwards.
            release_orphans();
        }
        Self::find(source).or_else(|| {
            let cache = Box::new(pool()?.cache());
            let pool = &raw const cache.pool().source().implicit;
            let mut adopted = Some(Owned { pool, cache: NonNull::from(Box::leak(cache)) });
            STARTED.set(true);
            crate::this_thread::on_idle(flush_implicit_caches);
            with_owned(|owned| adopted.take().map(|adopted| owned.push(adopted)))?;
            Self::find(source)
        })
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
///
/// Out of line on purpose. Drop glue that is more than one call is not inlined on unwinding paths,
/// and then every take stores its entry on the stack just in case; see `pool/cross-thread`.
#[inline(never)]
pub(super) fn give_back<S: Send + 'static>(entry: CoreEntry<S>) {
    // Nothing here unwinds, and a landing pad would cost a stack frame.
    let entry = ManuallyDrop::new(entry);
    if !CoreEntry::source(&entry).implicit.is_on() {
        return give_to_pool(ManuallyDrop::into_inner(entry));
    }
    let cache = ThreadCache::last(CoreEntry::source(&entry));
    let entry = ManuallyDrop::into_inner(entry);
    match cache {
        // SAFETY: the cache is of the entry's pool, so the return tears nothing down.
        Some(cache) => unsafe { cache.with(|cache| cache.put(entry)) },
        None => find_and_give_back(entry),
    }
}

/// Apart, because reaching a thread-local saves registers, which this CAS would have to wait for;
/// see `freelist/1-thread`.
#[inline(never)]
fn give_to_pool<S: Send + 'static>(entry: CoreEntry<S>) {
    drop(entry);
}

#[cold]
#[inline(never)]
fn find_and_give_back<S: Send + 'static>(entry: CoreEntry<S>) {
    let source = CoreEntry::source(&entry);
    let adopt = || ThreadCache::adopt(source, || CoreEntry::pool(&entry));
    if let Some(cache) = ThreadCache::find(source).or_else(adopt) {
        // SAFETY: the cache is of the entry's pool, so the return tears nothing down.
        unsafe { cache.with(|cache| cache.put(entry)) };
    }
}

/// Drops this thread's caches of pools that have no handle left.
fn release_orphans() {
    let take_one = |owned: &mut Vec<Owned>| {
        owned.iter().position(Owned::is_orphan).map(|position| owned.swap_remove(position))
    };
    // Each is dropped outside the borrow, because it may tear its pool down and run hooks.
    while let Some(orphan) = with_owned(take_one) {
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
    with_owned(|owned| {
        // SAFETY: users' code never runs while a `ThreadCache` is in use, so none is.
        owned.iter_mut().for_each(|each| unsafe { each.cache.as_mut() }.flush());
        Some(())
    });
    release_orphans();
}
