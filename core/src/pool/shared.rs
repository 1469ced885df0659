//! What a pool's handles, caches and entries share, and how the last of them frees it.

use alloc::boxed::Box;
use core::ptr::NonNull;

use super::arena::Arena;
use super::chunks::Chunks;
use super::depot::Depot;
use super::parking::Parking;
use super::refills::Refills;
use super::{Config, MAX_MAGAZINE_SIZE, Source};
use crate::freelist::stack::{Link, MAX_INDEX_BITS, Nodes, Run, Stack};
use crate::sync::{
    AtomicIsize, AtomicU8, AtomicU32, AtomicUsize, CachePadded, Ordering, UnsafeCell,
};

/// An entry's descriptor. Taking and returning through a cache only reads the header, so it stays
/// in the caches of all cores.
#[repr(C)]
pub(super) struct Node<S: Source> {
    pub(super) link: Link,
    pub(super) index: u32,
    pub(super) pool: NonNull<Shared<S>>,
    // Not the shim's cell: an `Entry` lends out references, which outlive a closure.
    pub(super) item: core::cell::UnsafeCell<S::Item>,
}

pub(super) type NodePtr<S> = NonNull<Node<S>>;

impl<S: Source> Nodes for Arena<Node<S>> {
    const INDEX_BITS: u32 = MAX_INDEX_BITS;

    #[inline]
    unsafe fn link(&self, index: u32) -> &Link {
        // SAFETY: the caller has seen the node made, and it lives as long as the arena. The
        // reference covers the link alone, not the item that its owner may be writing.
        unsafe { &(*self.place(index).as_ptr()).link }
    }
}

/// ```text
///  Cache  <-- magazines -->  depot
///    ^                         | an uncached take unpacks one
///    | chains                  v
///    +---------------------> freelist <-- dropped entries, new chunks
/// ```
///
/// Fields drop in order: the chunks go before the source that made them.
pub(super) struct Shared<S: Source> {
    /// Free entries that are in no cache and no magazine.
    pub(super) freelist: CachePadded<Stack>,
    /// Free entries that a trim has counted. It is empty outside one.
    pub(super) trim_list: CachePadded<Stack>,
    pub(super) depot: Depot<NodePtr<S>>,
    pub(super) refills: CachePadded<Refills>,
    pub(super) parking: Option<Parking>,
    pub(super) nodes: Arena<Node<S>>,
    /// How many nodes are initialised, apart from the items of those that are in no chunk.
    pub(super) made: AtomicU32,
    /// How many nodes are in a chunk.
    pub(super) capacity: AtomicU32,
    pub(super) config: Config,
    /// The growth lock, which guards `chunks`.
    pub(super) growing: AtomicU8,
    pub(super) chunks: UnsafeCell<Chunks<S::Chunk>>,
    /// Pool handles, including the one in each cache. Only they pop, and only they use the depot.
    pub(super) owners: CachePadded<AtomicUsize>,
    /// Entries out at the close, less those back since. Negative while the closer is counting.
    missing: AtomicIsize,
    pub(super) source: S,
}

impl<S: Source> Shared<S> {
    /// An empty pool with one owner.
    pub(super) fn new(source: S, config: Config) -> NonNull<Self> {
        NonNull::from(Box::leak(Box::new(Self {
            freelist: CachePadded::new(Stack::new(Arena::<Node<S>>::END)),
            trim_list: CachePadded::new(Stack::new(Arena::<Node<S>>::END)),
            depot: Depot::new(config.magazine_size, config.max_entries as u32),
            refills: CachePadded::new(Refills::new()),
            parking: config.max_parked.map(Parking::new),
            nodes: Arena::new(config.max_entries as u32),
            made: AtomicU32::new(0),
            capacity: AtomicU32::new(0),
            config,
            growing: AtomicU8::new(0),
            chunks: UnsafeCell::new(Chunks::new()),
            owners: CachePadded::new(AtomicUsize::new(1)),
            missing: AtomicIsize::new(0),
            source,
        })))
    }

    #[inline]
    pub(super) fn pop_free(&self) -> Option<NodePtr<S>> {
        self.freelist.pop_with::<Arena<Node<S>>, _>(|index| {
            // SAFETY: `pop_with` has acquired the node's initialisation. The reference covers the
            // link alone, not the item that its owner may be writing.
            unsafe {
                let node = self.nodes.place(index);
                (node, &(*node.as_ptr()).link)
            }
        })
    }

    /// For a taker that found the freelist empty, which a trim may be emptying or filling again.
    pub(super) fn pop_trim_list(&self) -> Option<NodePtr<S>> {
        // SAFETY: the pop acquired the node's initialisation.
        let node = self.trim_list.pop(&self.nodes).map(|index| unsafe { self.nodes.place(index) });
        node.or_else(|| self.pop_free())
    }

    /// Gives up to `most` nodes of the freelist to `receive`, and says how many.
    pub(super) fn pop_free_run(&self, most: usize, mut receive: impl FnMut(NodePtr<S>)) -> usize {
        // A long walk would lose every race against single pops, so each attempt asks for half.
        let mut next = most.min(MAX_MAGAZINE_SIZE);
        let run = self.freelist.pop_run(&self.nodes, || {
            let most = next;
            next = next.div_ceil(2);
            most
        });
        let mut rest = Popped { pool: self, run };
        while let Run { first, len: 1.., .. } = rest.run {
            // SAFETY: the pop acquired the run and made it ours, so its links stand still.
            let (node, below) = unsafe { (self.nodes.place(first), self.nodes.link(first).peek()) };
            (rest.run.first, rest.run.len) = (below, rest.run.len - 1);
            receive(node);
        }
        run.len
    }

    /// Pushes `nodes` with one CAS, the last on top.
    ///
    /// # Safety
    ///
    /// The caller is an owner of this pool, and gives up these nodes of it.
    pub(super) unsafe fn push_free(&self, mut nodes: impl Iterator<Item = NodePtr<S>>) {
        // SAFETY: the caller's nodes are alive, and this leaves out the item.
        let header = |node: NodePtr<S>| unsafe { ((*node.as_ptr()).index, &(*node.as_ptr()).link) };
        let Some((mut top, bottom)) = nodes.next().map(header) else { return };
        for (index, link) in nodes.map(header) {
            link.chain_to(top);
            top = index;
        }
        let pushed = self.freelist.push::<Arena<Node<S>>>(top, bottom);
        debug_assert!(pushed.is_ok(), "the pool closed while it had an owner");
    }

    /// Returns one node to its pool, which may have closed.
    ///
    /// # Safety
    ///
    /// The caller owns the node and gives it up.
    #[inline]
    pub(super) unsafe fn give_back(node: NodePtr<S>) {
        // SAFETY: the caller gives up the node, and an attempt that fails leaves it ours.
        unsafe {
            if Self::try_give_back(node) != Some(true) {
                Self::give_back_slowly(node);
            }
        }
    }

    /// Says whether the pool was open; `None` is a lost race.
    ///
    /// # Safety
    ///
    /// The caller owns the node, and gives it up if the answer is `Some(true)`.
    #[inline]
    unsafe fn try_give_back(node: NodePtr<S>) -> Option<bool> {
        let node = node.as_ptr();
        // SAFETY: a node that is out keeps its pool alive. The pool may be freed as soon as the
        // push wins, so the push borrows nothing but two atomics, as `Arc` does with its count.
        unsafe {
            let (freelist, index): (&Stack, _) =
                (&(*(*node).pool.as_ptr()).freelist, (*node).index);
            freelist.try_push::<Arena<Node<S>>>(index, &(*node).link).map(|open| open.is_ok())
        }
    }

    /// # Safety
    ///
    /// As for `give_back`.
    #[cold]
    #[inline(never)]
    unsafe fn give_back_slowly(node: NodePtr<S>) {
        // SAFETY: the caller gives up the node. One that was refused still keeps its pool alive.
        unsafe {
            let pool = (*node.as_ptr()).pool;
            let freelist: &Stack = &(*pool.as_ptr()).freelist;
            if !freelist.retry::<Arena<Node<S>>, _>(|| Self::try_give_back(node)) {
                Self::settle(pool, -1);
            }
        }
    }

    /// Gives up one owner's share. The last closes the pool.
    ///
    /// # Safety
    ///
    /// The caller is an owner, and does not use `this` again.
    pub(super) unsafe fn release(this: NonNull<Self>) {
        /// Settles even if the source's report panics.
        struct Settle<S: Source>(NonNull<Shared<S>>, isize);

        impl<S: Source> Drop for Settle<S> {
            fn drop(&mut self) {
                // SAFETY: this is the closer's one addition, and its last use of the pool.
                unsafe { Shared::settle(self.0, self.1) };
            }
        }

        // SAFETY: our share keeps the pool alive until this subtraction.
        let owners: &AtomicUsize = unsafe { &(*this.as_ptr()).owners };
        // Ordering: Release passes this owner's growth and deposits to the last owner, and Acquire
        // makes us that one; pairs with itself.
        if owners.fetch_sub(1, Ordering::AcqRel) != 1 {
            return;
        }
        // SAFETY: `missing` cannot come back to zero before our addition.
        let pool = unsafe { this.as_ref() };
        let free = pool.freelist.close(&pool.nodes).len + pool.depot.count(usize::MAX);
        let missing = pool.capacity.load(Ordering::Relaxed) as usize - free;
        let _settle = Settle(this, missing as isize);
        pool.source.closed(missing);
    }

    /// Adds to the count of missing entries. Whoever brings it to zero frees the pool.
    ///
    /// # Safety
    ///
    /// The caller is the closer with the number missing, or a refused returner with −1.
    #[cold]
    #[inline(never)]
    unsafe fn settle(this: NonNull<Self>, change: isize) {
        // SAFETY: the count cannot reach zero without our part.
        let missing = unsafe { &(*this.as_ptr()).missing };
        // Ordering: Release passes our last use of the pool and its entries to whoever frees it,
        // and Acquire makes us that one; pairs with itself.
        if missing.fetch_add(change, Ordering::AcqRel) + change == 0 {
            // SAFETY: `new` leaked this box. There is no owner, and every entry is accounted for.
            drop(unsafe { Box::from_raw(this.as_ptr()) });
        }
    }

    /// Hands the items at `indices` back to the source.
    ///
    /// # Safety
    ///
    /// Those items are initialised, and nobody uses them again.
    pub(super) unsafe fn retire(&self, indices: impl Iterator<Item = u32>) {
        for index in indices {
            // SAFETY: the caller gives us the item. This leaves out the link, which others may load.
            let item = unsafe { (&raw const (*self.nodes.place(index).as_ptr()).item).read() };
            self.source.retire(super::Index(index), item.into_inner());
        }
    }
}

/// What is left of a run that an owner has popped. If the caller's code panics, it goes back.
struct Popped<'pool, S: Source> {
    pool: &'pool Shared<S>,
    run: Run,
}

impl<S: Source> Drop for Popped<'_, S> {
    #[inline]
    fn drop(&mut self) {
        if let Run { first, last, len: 1.. } = self.run {
            // SAFETY: the pop acquired the initialisation of every node of the run.
            let bottom = unsafe { self.pool.nodes.link(last) };
            let pushed = self.pool.freelist.push::<Arena<Node<S>>>(first, bottom);
            debug_assert!(pushed.is_ok(), "the pool closed while it had an owner");
        }
    }
}

impl<S: Source> Drop for Shared<S> {
    fn drop(&mut self) {
        // SAFETY: nobody else can reach the pool. Growth initialised the items of every chunk, and
        // all have come back.
        self.chunks.with(|chunks| unsafe {
            self.retire((*chunks).all().iter().flat_map(|chunk| chunk.indices.iter()));
        });
    }
}
