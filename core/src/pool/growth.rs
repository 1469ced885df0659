//! What a take does when the freelist is empty: unpack a magazine, grow, or give up.

use core::mem;

use super::arena::OutOfMemory;
use super::chunks::{Chunk, Indices};
use super::shared::{Node, NodePtr, Shared};
use super::{Entry, Index, Pool, Source, TakeError};
use crate::freelist::stack::Link;
use crate::sync::Ordering;

/// The right to add and remove chunks.
pub(super) struct GrowthLock<'pool, S: Source>(&'pool Shared<S>);

impl<'pool, S: Source> GrowthLock<'pool, S> {
    fn try_new(shared: &'pool Shared<S>) -> Option<Self> {
        // Ordering: Acquire; pairs with the Release store that drops the lock.
        shared.growing.compare_exchange(0, 1, Ordering::Acquire, Ordering::Relaxed).ok()?;
        Some(Self(shared))
    }
}

impl<S: Source> Drop for GrowthLock<'_, S> {
    fn drop(&mut self) {
        // Ordering: Release passes the chunks and arenas to the next holder; pairs with the
        // Acquire CAS in `try_new`.
        self.0.growing.store(0, Ordering::Release);
    }
}

/// A chunk that is not published yet. Dropping it undoes the items made so far, so an error or a
/// panic in the source leaves the pool as it was.
struct Grower<'pool, S: Source> {
    pool: &'pool Pool<S>,
    indices: Indices,
    /// How many of `indices` have an item.
    items: usize,
    chunk: Option<S::Chunk>,
    _lock: GrowthLock<'pool, S>,
}

impl<S: Source> Drop for Grower<'_, S> {
    fn drop(&mut self) {
        // SAFETY: `add` initialised these items and has told nobody of them.
        unsafe { self.pool.shared().retire(self.indices.iter().take(self.items)) };
    }
}

impl<'pool, S: Source> Grower<'pool, S> {
    fn new(pool: &'pool Pool<S>, lock: GrowthLock<'pool, S>) -> Self {
        Self { pool, indices: Indices::default(), items: 0, chunk: None, _lock: lock }
    }

    /// Adds a chunk of `count` entries, or what the cap allows, and keeps the first.
    fn add(mut self, count: usize) -> Result<Entry<S>, TakeError<S::Error>> {
        let shared = self.pool.shared();
        let before = shared.capacity.load(Ordering::Relaxed);
        let count = count.min(shared.config.max_entries - before as usize);
        if count == 0 {
            return Err(TakeError::AtCap);
        }
        let (capacity, made) = (before + count as u32, shared.made.load(Ordering::Relaxed));

        // First, because it is what refuses an absurd count without touching any memory.
        let chunk = self.chunk.insert(shared.source.chunk(count).map_err(TakeError::Source)?);
        // Vacant indices are used first, so a new one is below the new capacity.
        shared.nodes.reserve(capacity)?;
        // SAFETY: we hold the growth lock.
        unsafe {
            shared.depot.reserve(capacity)?;
            self.indices =
                shared.chunks.with_mut(|chunks| (*chunks).prepare_add(count as u32, made))?;
        }
        // SAFETY: reserved above, or by the growth that first made the node.
        let place = |index| unsafe { shared.nodes.place(index) };

        for (position, index) in self.indices.iter().enumerate() {
            let item = shared.source.item(chunk, position, Index(index));
            let item = item.map_err(TakeError::Source)?.into();
            if index < made {
                // SAFETY: a trim took the node off every list and retired its item. A stale pop may
                // still load the link, which this leaves alone.
                unsafe { (&raw mut (*place(index).as_ptr()).item).write(item) };
            } else {
                let node = Node { link: Link::new(0), index, pool: self.pool.shared, item };
                // SAFETY: it is beyond `made`, so no other thread looks here.
                unsafe { place(index).write(node) };
            }
            self.items += 1;
        }

        let (indices, value) = (mem::take(&mut self.indices), self.chunk.take());
        let value = value.expect("it was made above");
        // Ordering: Release publishes the new nodes; pairs with the Acquire load in `Pool::node`.
        shared.made.store(made.max(capacity), Ordering::Release);
        let kept = {
            let _refill = shared.refills.begin();
            shared.capacity.store(capacity, Ordering::Relaxed);
            let mut nodes = indices.iter().map(place);
            let kept = nodes.next().expect("the chunk is not empty");
            // SAFETY: we made these nodes, and `self.pool` is an owner.
            unsafe { shared.push_free(nodes.rev()) };
            kept
        };
        // SAFETY: we hold the growth lock.
        shared.chunks.with_mut(|chunks| unsafe { (*chunks).add(Chunk { indices, value }) });
        // SAFETY: we made this node and left it off the list.
        Ok(unsafe { Entry::new(kept) })
    }
}

impl<E> From<OutOfMemory> for TakeError<E> {
    fn from(_: OutOfMemory) -> Self {
        Self::OutOfMemory
    }
}

impl<S: Source> Pool<S> {
    /// Takes a free entry that is not on the freelist.
    #[cold]
    #[inline(never)]
    pub(super) fn take_from_depot_or_trim(&self) -> Option<Entry<S>> {
        let node = self.unpack_magazine().or_else(|| self.shared().pop_trim_list())?;
        // SAFETY: either call made the node ours.
        Some(unsafe { Entry::new(node) })
    }

    /// Takes one node of a full magazine, and puts the others on the freelist.
    fn unpack_magazine(&self) -> Option<NodePtr<S>> {
        let shared = self.shared();
        // Otherwise takers of an empty pool would keep each other from ever concluding so.
        if shared.depot.count(1) == 0 {
            return None;
        }
        let (mut kept, _refill) = (None, shared.refills.begin());
        shared.depot.withdraw(|nodes| {
            let mut nodes = nodes.iter().copied();
            kept = nodes.next_back();
            // SAFETY: the depot gave us these nodes, and `self` is an owner.
            unsafe { shared.push_free(nodes) };
        });
        kept
    }

    #[cold]
    #[inline(never)]
    pub(super) fn take_or_grow(&self) -> Result<Entry<S>, TakeError<S::Error>> {
        let shared = self.shared();
        let mut attempt = 0u32;
        loop {
            let ended = shared.refills.ended();
            if let Some(entry) = self.try_take() {
                return Ok(entry);
            }
            if self.capacity() == shared.config.max_entries {
                if shared.refills.none_since(ended) {
                    return Err(TakeError::AtCap);
                }
            } else if let Some(lock) = GrowthLock::try_new(shared)
                && shared.refills.none_since(ended)
            {
                return Grower::new(self, lock).add(shared.config.growth_step);
            }
            // Another thread is growing, trimming or unpacking a magazine, or has just done so.
            shared.source.wait(attempt).map_err(TakeError::Source)?;
            attempt = attempt.saturating_add(1);
        }
    }

    /// Adds one chunk of `count` entries, or as many as the cap allows. Blocking; allocates.
    ///
    /// Others go on taking and returning meanwhile.
    ///
    /// # Errors
    ///
    /// As for [`take`](Self::take). The pool is then as it was.
    pub fn grow(&self, count: usize) -> Result<(), TakeError<S::Error>> {
        if count == 0 {
            return Ok(());
        }
        Grower::new(self, self.lock_growth()?).add(count).map(drop)
    }

    /// Waits until no other thread is growing or trimming the pool.
    pub(super) fn lock_growth(&self) -> Result<GrowthLock<'_, S>, TakeError<S::Error>> {
        let mut attempt = 0u32;
        loop {
            if let Some(lock) = GrowthLock::try_new(self.shared()) {
                return Ok(lock);
            }
            self.source().wait(attempt).map_err(TakeError::Source)?;
            attempt = attempt.saturating_add(1);
        }
    }
}
