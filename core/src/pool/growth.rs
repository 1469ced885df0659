//! What a take does when the loose list is empty: unpack a magazine, grow, or give up.

use core::mem;
use core::ops::Range;

use super::arena::OutOfMemory;
use super::shared::{Node, NodePtr, Shared};
use super::{Entry, Index, Pool, Source, TakeError};
use crate::freelist::stack::Link;
use crate::sync::{AtomicUsize, Ordering, fence};

/// Counts the moves of free entries onto the loose list, from a magazine or a new chunk. A search
/// that overlaps one can miss them, so it must not conclude that the pool is empty.
pub(super) struct Transits {
    begun: AtomicUsize,
    ended: AtomicUsize,
}

impl Transits {
    pub(super) fn new() -> Self {
        Self { begun: AtomicUsize::new(0), ended: AtomicUsize::new(0) }
    }

    fn during<R>(&self, work: impl FnOnce() -> R) -> R {
        self.begun.fetch_add(1, Ordering::Relaxed);
        // Ordering: Release shows `begun` to a search that sees the depot that `work` emptied;
        // pairs with the Acquire load of the depot's head.
        fence(Ordering::Release);
        let result = work();
        // Ordering: Release shows the entries on the loose list to a search that counts this move
        // as over; pairs with the Acquire load in `ended`.
        self.ended.fetch_add(1, Ordering::Release);
        result
    }

    /// To be read before a search.
    fn ended(&self) -> usize {
        // Ordering: Acquire; pairs with the Release addition in `during`.
        self.ended.load(Ordering::Acquire)
    }

    /// Whether no move overlapped the search.
    fn none_since(&self, ended: usize) -> bool {
        self.begun.load(Ordering::Relaxed) == ended
    }
}

/// The right to grow, and the nodes made with it that are not published yet. Dropping it undoes
/// them, so an error or a panic in the source leaves the pool as it was.
struct Grower<'pool, S: Source> {
    pool: &'pool Pool<S>,
    unpublished: Range<u32>,
    chunk: Option<S::Chunk>,
    _lock: Lock<'pool, S>,
}

struct Lock<'pool, S: Source>(&'pool Shared<S>);

impl<S: Source> Drop for Lock<'_, S> {
    fn drop(&mut self) {
        // Ordering: Release passes the chunks and arenas to the next grower; pairs with the
        // Acquire CAS in `Grower::try_new`.
        self.0.growing.store(0, Ordering::Release);
    }
}

impl<S: Source> Drop for Grower<'_, S> {
    fn drop(&mut self) {
        // SAFETY: `add` initialised these nodes and has told nobody of them.
        unsafe { self.pool.shared().retire(self.unpublished.clone()) };
    }
}

impl<'pool, S: Source> Grower<'pool, S> {
    fn try_new(pool: &'pool Pool<S>) -> Option<Self> {
        let shared = pool.shared();
        // Ordering: Acquire; pairs with the Release store that drops the `Lock`.
        shared.growing.compare_exchange(0, 1, Ordering::Acquire, Ordering::Relaxed).ok()?;
        Some(Self { pool, unpublished: 0..0, chunk: None, _lock: Lock(shared) })
    }

    /// Adds a chunk of `count` entries, or what the cap allows, and keeps the first.
    fn add(mut self, count: usize) -> Result<Entry<S>, TakeError<S::Error>> {
        let shared = self.pool.shared();
        let start = shared.capacity.load(Ordering::Relaxed);
        let count = count.min(shared.config.max_entries - start as usize);
        if count == 0 {
            return Err(TakeError::AtCap);
        }
        let end = start + count as u32;

        // First, because it is what refuses an absurd count without touching any memory.
        let chunk = self.chunk.insert(shared.source.chunk(count).map_err(TakeError::Source)?);
        shared.nodes.reserve(end)?;
        // SAFETY: we hold the growth lock.
        unsafe { shared.depot.reserve(end) }?;
        // SAFETY: we hold the growth lock.
        let room = shared.chunks.with_mut(|chunks| unsafe { (*chunks).try_reserve(1) });
        room.map_err(|_| OutOfMemory)?;

        self.unpublished = start..start;
        for (position, index) in (start..end).enumerate() {
            let item = shared.source.item(chunk, position, Index(index));
            let item = item.map_err(TakeError::Source)?.into();
            let node = Node { link: Link::new(0), index, pool: self.pool.shared, item };
            // SAFETY: reserved above, and beyond `capacity`, so no other thread looks here.
            unsafe { shared.nodes.place(index).write(node) };
            self.unpublished.end = index + 1;
        }

        // SAFETY: we hold the growth lock.
        shared.chunks.with_mut(|chunks| unsafe { (*chunks).extend(self.chunk.take()) });
        let indices = mem::take(&mut self.unpublished);
        // SAFETY: reserved above.
        let place = |index| unsafe { shared.nodes.place(index) };
        shared.transits.during(|| {
            // The fence in `during` publishes the nodes to the Acquire load in `Pool::capacity`.
            shared.capacity.store(end, Ordering::Relaxed);
            // SAFETY: we made these nodes, and `self.pool` is an owner.
            unsafe { shared.push_loose(indices.skip(1).rev().map(place)) };
        });
        // SAFETY: we made this node and left it off the list.
        Ok(unsafe { Entry::new(place(start)) })
    }
}

impl<E> From<OutOfMemory> for TakeError<E> {
    fn from(_: OutOfMemory) -> Self {
        Self::OutOfMemory
    }
}

impl<S: Source> Pool<S> {
    /// Takes one entry of a full magazine, and leaves the others loose.
    #[cold]
    #[inline(never)]
    pub(super) fn unpack_magazine(&self) -> Option<Entry<S>> {
        let shared = self.shared();
        // Otherwise takers of an empty pool would keep each other from ever concluding so.
        if shared.depot.count(1) == 0 {
            return None;
        }
        let mut kept: Option<NodePtr<S>> = None;
        shared.transits.during(|| {
            shared.depot.withdraw(|nodes| {
                let mut nodes = nodes.iter().copied();
                kept = nodes.next_back();
                // SAFETY: the depot gave us these nodes, and `self` is an owner.
                unsafe { shared.push_loose(nodes) };
            })
        });
        // SAFETY: the depot gave us this node, and we left it off the list.
        kept.map(|node| unsafe { Entry::new(node) })
    }

    #[cold]
    #[inline(never)]
    pub(super) fn take_or_grow(&self) -> Result<Entry<S>, TakeError<S::Error>> {
        let shared = self.shared();
        let mut attempt = 0u32;
        loop {
            let ended = shared.transits.ended();
            if let Some(entry) = self.try_take() {
                return Ok(entry);
            }
            if self.capacity() == shared.config.max_entries {
                if shared.transits.none_since(ended) {
                    return Err(TakeError::AtCap);
                }
            } else if let Some(grower) = Grower::try_new(self)
                && shared.transits.none_since(ended)
            {
                return grower.add(shared.config.growth_step);
            }
            // Another thread is growing the pool or unpacking a magazine, or has just done so.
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
        let mut attempt = 0u32;
        loop {
            if let Some(grower) = Grower::try_new(self) {
                return grower.add(count).map(drop);
            }
            self.source().wait(attempt).map_err(TakeError::Source)?;
            attempt = attempt.saturating_add(1);
        }
    }
}
