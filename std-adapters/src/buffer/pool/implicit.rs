//! The caches behind plain `take` and `drop`: one for each thread and pool, made on first use.
//!
//! `OWNED` keeps a thread's caches, and the warm path reaches them through [`LOOKUP`].

use std::cell::{Cell, RefCell};
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ptr::{self, NonNull};

use pinlane_core::bitmap::{Heap, OwnedId};
use pinlane_core::pool::HandleCount;

use super::source::{ChunkSource, CoreCache, CoreEntry, CorePool};
use super::thread_table::{LOOKUP, PoolNumber, Slot, Table, Top};

/// What a pool keeps for its implicit caches.
pub(super) struct Implicit {
    /// After the last handle no cache is made, and each thread releases its own.
    pub(super) handles: HandleCount,
    pub(super) number: PoolNumber,
    _number_owner: Option<OwnedId<'static, Heap>>,
}

impl Implicit {
    /// For a pool with one handle, or `None` if it wants caches and there is no number for it.
    pub(super) fn new(wanted: bool) -> Option<Self> {
        let taken = if wanted { Some(PoolNumber::take()?) } else { None };
        let (number, _number_owner) = taken.unzip();
        let number = number.unwrap_or(PoolNumber::NONE);
        Some(Self { handles: HandleCount::new(wanted.into()), number, _number_owner })
    }

    #[inline]
    fn address(&self) -> *const () {
        ptr::from_ref(self).cast()
    }
}

thread_local! {
    static OWNED: RefCell<Caches> =
        const { RefCell::new(Caches { table: Table::new(), list: Vec::new() }) };
    /// Whether `OWNED` has been used. Its first use registers a destructor, which may allocate.
    static STARTED: Cell<bool> = const { Cell::new(false) };
}

struct Caches {
    /// Dropped first, so that hooks which run while the thread exits find no cache that has gone.
    table: Table,
    list: Vec<Owned>,
}

impl Caches {
    fn add(&mut self, owned: Owned) {
        let (number, cache) = (owned.pool().number, owned.cache.cast());
        self.list.push(owned);
        self.table.insert(number, cache);
    }

    /// Takes out the last cache before position `end` whose pool has no handle, with its position.
    fn remove_orphan(&mut self, end: usize) -> Option<(usize, Owned)> {
        let position = self.list.iter().take(end).rposition(|each| !each.pool().handles.any())?;
        let orphan = self.list.swap_remove(position);
        orphan.flush();
        self.table.remove(orphan.pool().number);
        Some((position, orphan))
    }
}

impl Drop for Caches {
    fn drop(&mut self) {
        self.list.iter().for_each(Owned::flush);
    }
}

/// Runs `work` on this thread's caches, unless it never had one or is exiting.
fn with_owned<R>(work: impl FnOnce(&mut Caches) -> Option<R>) -> Option<R> {
    STARTED.get().then(|| OWNED.try_with(|owned| work(&mut owned.borrow_mut())).ok()?)?
}

/// One of this thread's caches, with its type erased. It is a leaked box, since the table points
/// into it too.
struct Owned {
    pool: *const Implicit,
    cache: NonNull<dyn Send>,
    /// [`ThreadCache::flush`], for the pool's type.
    flush: unsafe fn(NonNull<Slot>),
}

impl Owned {
    fn pool(&self) -> &Implicit {
        // SAFETY: our cache keeps the pool alive.
        unsafe { &*self.pool }
    }

    /// Only for one that is in the table.
    fn flush(&self) {
        if let Some(slot) = LOOKUP.with(|lookup| lookup.slot(self.pool().number)) {
            // SAFETY: the slot has our cache, and no user's code has run since the lookup.
            unsafe { (self.flush)(slot) };
        }
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: `find_or_create` leaked this box, and no table has it any more.
        drop(unsafe { Box::from_raw(self.cache.as_ptr()) });
    }
}

/// A pointer to this thread's slot for one pool, which has a cache.
///
/// A user's code (a hook, a destructor, the global allocator) may use a pool too, and so move the
/// slots or release the cache. So this is valid only until any such code runs.
pub(super) struct ThreadCache<S: Send + 'static>(NonNull<Slot>, PhantomData<CoreCache<S>>);

impl<S: Send + 'static> ThreadCache<S> {
    /// The cache, if there is one.
    #[inline]
    pub(super) fn find(source: &ChunkSource<S>) -> Option<Self> {
        LOOKUP.with(|lookup| {
            let slot = lookup.slot(source.implicit.number)?;
            // SAFETY: the table has not changed since the lookup on the line above.
            unsafe { slot.as_ref() }.cache.get()?;
            lookup.note_use(source.implicit.address(), slot);
            Some(Self(slot, PhantomData))
        })
    }

    /// Takes a parked entry. `number` is the pool's, from its handle, so that the pool is not read.
    #[inline]
    pub(super) fn take_parked(source: &ChunkSource<S>, number: PoolNumber) -> Option<CoreEntry<S>> {
        // SAFETY: it has no destructor, so it lasts as long as this thread.
        let lookup = unsafe { &*LOOKUP.with(ptr::from_ref) };
        let found = lookup.slot(number)?;
        // SAFETY: no user's code runs here, so the slot stays valid. What it holds is of the
        // pool with this number, so of this `S`, and a top is what `put` got from `into_raw`.
        unsafe {
            let slot = found.as_ref();
            let entry = match slot.top.get().entry() {
                Some(top) => CoreEntry::from_raw(top.cast()),
                None => slot.cache.get()?.cast::<CoreCache<S>>().as_mut().take_parked()?,
            };
            slot.top.set(Top::OPEN);
            lookup.note_use(source.implicit.address(), found);
            Some(entry)
        }
    }

    /// The cache, made now if need be, unless the thread is exiting or the pool has no handle. A
    /// new one goes to `prepare` first, with the count of those that the thread has already.
    #[cold]
    #[inline(never)]
    pub(super) fn find_or_create(
        source: &ChunkSource<S>,
        pool: impl FnOnce() -> Option<CorePool<S>>,
        prepare: impl FnOnce(&mut CoreCache<S>, usize),
    ) -> Option<Self> {
        if !source.implicit.handles.any() {
            return None;
        }
        // Hooks may run in here and use this pool, so we look again afterwards.
        release_orphans();
        Self::find(source).or_else(|| {
            let mut cache = Box::new(pool()?.cache());
            prepare(&mut cache, with_owned(|owned| Some(owned.list.len())).unwrap_or(0));
            let pool = &raw const cache.pool().source().implicit;
            // SAFETY: `Owned::flush` passes this pool's slot straight from the lookup.
            let flush = |slot| unsafe { Self(slot, PhantomData).flush() };
            let mut created = Some(Owned { pool, cache: NonNull::from(Box::leak(cache)), flush });
            STARTED.set(true);
            crate::this_thread::on_idle(flush_implicit_caches);
            with_owned(|owned| created.take().map(|created| owned.add(created)))?;
            Self::find(source)
        })
    }

    /// # Safety
    ///
    /// No code of a user has run since `self` was made, or runs while the result is in use.
    #[inline]
    unsafe fn cache<'call>(self) -> &'call mut CoreCache<S> {
        // SAFETY: our slot has a cache. Only this thread reaches them, and the caller rules out that
        // it re-enters or changes the table.
        unsafe { self.0.as_ref().cache.get().unwrap_unchecked().cast().as_mut() }
    }

    /// Moves any top entry into the cache, which can then be used directly.
    ///
    /// # Safety
    ///
    /// As for `cache`.
    unsafe fn close_top<'call>(self) -> &'call mut CoreCache<S> {
        // SAFETY: the caller's promise, and a top is what `put` got from `into_raw`.
        unsafe {
            let (top, cache) = (self.0.as_ref().top.replace(Top::CLOSED), self.cache());
            if let Some(top) = top.entry() {
                cache.put(CoreEntry::from_raw(top.cast()));
            }
            cache
        }
    }

    /// Takes an entry without growing the pool.
    ///
    /// # Safety
    ///
    /// No code of a user has run since `self` was made.
    pub(super) unsafe fn try_take(self) -> Option<CoreEntry<S>> {
        // SAFETY: the caller's promise, and a take that does not grow the pool runs no hook.
        unsafe { self.close_top() }.try_take()
    }

    /// # Safety
    ///
    /// As for `try_take`.
    pub(super) unsafe fn flush(self) {
        // SAFETY: the caller's promise, and a flush runs no hook.
        unsafe { self.close_top() }.flush();
    }

    /// # Safety
    ///
    /// As for `try_take`, and the entry is of this cache's pool, so its return tears nothing down.
    #[inline(always)]
    unsafe fn put(self, entry: CoreEntry<S>) {
        // SAFETY: the caller's promise.
        unsafe {
            let top = &self.0.as_ref().top;
            match top.get() {
                Top::OPEN => top.set(Top::holding(CoreEntry::into_raw(entry).cast())),
                Top::CLOSED => self.cache().put(entry),
                _ => self.put_above_top(entry),
            }
        }
    }

    /// Apart, so that the other returns need no stack frame.
    ///
    /// # Safety
    ///
    /// As for `put`.
    #[cold]
    #[inline(never)]
    unsafe fn put_above_top(self, entry: CoreEntry<S>) {
        // SAFETY: the caller's promise.
        unsafe { self.close_top() }.put(entry);
    }
}

/// Has a thread's `nth` cache start `nth` entries in, after Bonwick's slab colouring (1994).
///
/// Chunks are page-aligned, so the first entries of all pools share one set of the processor's
/// cache, and a thread that used them in turn would miss it every time; see `pools/plain-100`.
pub(super) fn stagger_first_entry<S: Send + 'static>(cache: &mut CoreCache<S>, nth: usize) {
    /// Enough to cover a page with entries of one cache line.
    const COLOURS: usize = 64;
    let mut skipped = [const { None }; COLOURS];
    skipped[0] = cache.try_take();
    let count = nth % (cache.parked() + 1).min(COLOURS);
    skipped[1..=count].fill_with(|| cache.take_parked());
    cache.put_many(skipped.into_iter().flatten());
}

/// Returns an entry the way that dropping it should.
///
/// Out of line on purpose. Drop glue that is more than one call is not inlined on unwinding paths,
/// and then every take stores its entry on the stack just in case; see `pool/cross-thread`.
#[inline(never)]
pub(super) fn give_back<S: Send + 'static>(entry: CoreEntry<S>) {
    // Nothing here unwinds, and a landing pad would cost a stack frame.
    let entry = ManuallyDrop::new(entry);
    if !entry.extent.has_implicit_cache() {
        return give_to_pool(ManuallyDrop::into_inner(entry));
    }
    let slot = LOOKUP.with(|lookup| lookup.last(CoreEntry::source(&entry).implicit.address()));
    let entry = ManuallyDrop::into_inner(entry);
    match slot {
        // SAFETY: no user's code has run since the lookup. The same address is the same pool, since
        // the slot's cache keeps that alive.
        Some(slot) => unsafe { ThreadCache(slot, PhantomData).put(entry) },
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
    let create = || ThreadCache::find_or_create(source, || CoreEntry::pool(&entry), |_, _| ());
    if let Some(cache) = ThreadCache::find(source).or_else(create) {
        // SAFETY: no user's code has run since the lookup, and the cache is of the entry's pool.
        unsafe { cache.put(entry) };
    }
}

/// Drops this thread's caches of pools that have no handle left.
pub(super) fn release_orphans() {
    let mut end = usize::MAX;
    // Each is dropped outside the borrow, because it may tear its pool down and run hooks.
    while let Some((position, orphan)) = with_owned(|owned| owned.remove_orphan(end)) {
        end = position;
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
        owned.list.iter().for_each(Owned::flush);
        Some(())
    });
    release_orphans();
}
