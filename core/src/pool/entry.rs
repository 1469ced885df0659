//! The owner of one entry, and the ways to carry it through a pointer or an index.

use core::fmt;
use core::mem::{ManuallyDrop, offset_of};
use core::ops::{Deref, DerefMut};
use core::ptr::NonNull;

use super::shared::{Node, NodePtr, Shared};
use super::{Index, Pool, ReclaimError, Source};
use crate::sync::{AtomicU32, Ordering};

// An entry that is out has no use for its link, so the link says how it was given away. A stale
// walk stops at these as at any other mark.
const HELD: u32 = u32::MAX;
const DETACHED: u32 = u32::MAX - 1;
const LENT: u32 = u32::MAX - 2;

/// The owner of one item of a [`Pool`]: one word, with no reference count.
///
/// Dropping it returns the item, which is lock-free and does not allocate; the last entry of a
/// pool that has no handle left also tears the pool down. [`Cache::put`](super::Cache::put) is
/// faster. As with `Box`, the functions here are not methods, to leave the item's visible.
#[repr(transparent)]
pub struct Entry<S: Source> {
    node: NodePtr<S>,
}

// SAFETY: it owns an item, which is `Send`, and reaches a pool, which any thread may use or drop.
unsafe impl<S: Source> Send for Entry<S> {}
// SAFETY: a shared entry gives out the item by shared reference, and the source, which is `Sync`.
unsafe impl<S: Source> Sync for Entry<S> where S::Item: Sync {}

impl<S: Source> Entry<S> {
    /// # Safety
    ///
    /// The caller owns the node and gives it up.
    #[inline]
    pub(super) unsafe fn new(node: NodePtr<S>) -> Self {
        Self { node }
    }

    #[inline]
    pub(super) fn into_node(self) -> NodePtr<S> {
        ManuallyDrop::new(self).node
    }

    #[inline]
    pub(super) fn home(&self) -> NonNull<Shared<S>> {
        // SAFETY: an entry keeps its node alive, and this field never changes.
        unsafe { (*self.node.as_ptr()).pool }
    }

    #[inline]
    fn mark(&self) -> &AtomicU32 {
        // SAFETY: an entry keeps its node alive.
        unsafe { mark(self.node) }
    }

    /// The entry's index. Wait-free.
    #[inline]
    pub fn index(entry: &Self) -> Index {
        // SAFETY: an entry keeps its node alive, and this field never changes.
        Index(unsafe { (*entry.node.as_ptr()).index })
    }

    /// The source of the entry's pool. Wait-free.
    #[inline]
    pub fn source(entry: &Self) -> &S {
        // SAFETY: an entry keeps its pool alive.
        unsafe { &entry.home().as_ref().source }
    }

    /// A new handle to the entry's pool, unless it has closed. Lock-free; does not allocate.
    pub fn pool(entry: &Self) -> Option<Pool<S>> {
        let shared = entry.home();
        // SAFETY: an entry keeps its pool alive.
        let owners = unsafe { &shared.as_ref().owners };
        // Ordering: the count publishes nothing on the way up; the entry showed us the pool.
        let mut seen = owners.load(Ordering::Relaxed);
        while seen != 0 {
            let more = super::one_more_owner(seen);
            match owners.compare_exchange_weak(seen, more, Ordering::Relaxed, Ordering::Relaxed) {
                Ok(_) => return Some(Pool { shared }),
                Err(now) => seen = now,
            }
        }
        None
    }

    /// Gives up the entry for its item's address, which never changes. The pool stays alive until
    /// [`from_raw`](Self::from_raw) has made it an entry again. Wait-free.
    #[inline]
    #[must_use = "the entry leaks unless `from_raw` gets this pointer"]
    pub fn into_raw(entry: Self) -> NonNull<S::Item> {
        item(entry.into_node())
    }

    /// Undoes [`into_raw`](Self::into_raw). Wait-free.
    ///
    /// # Safety
    ///
    /// `item` is the address of an entry that went through `into_raw` before this call, and it
    /// has not been made an entry since.
    #[inline]
    pub unsafe fn from_raw(item: NonNull<S::Item>) -> Self {
        // SAFETY: the caller's pointer is to the item of a node, which it owns.
        unsafe { Self::new(node(item)) }
    }

    /// As [`into_raw`](Self::into_raw), for code that may hand the pointer back twice or to the
    /// wrong pool: [`Pool::reclaim_lent`] tells. Wait-free.
    #[inline]
    #[must_use = "the entry leaks unless `reclaim_lent` gets this pointer"]
    #[doc(hidden)]
    pub fn lend(entry: Self) -> NonNull<S::Item> {
        entry.mark().store(LENT, Ordering::Relaxed);
        Self::into_raw(entry)
    }

    /// Gives up the entry for its index, to put in a completion or a header. It stays out of the
    /// pool until [`Pool::reclaim`] gets that index. Wait-free.
    #[inline]
    #[must_use = "the entry leaks unless `reclaim` gets this index"]
    pub fn detach(entry: Self) -> Index {
        let index = Self::index(&entry);
        // SAFETY: the node is alive until the store, after which we touch nothing.
        let mark = unsafe { mark(entry.into_node()) };
        // Ordering: Release passes the item on; pairs with the Acquire CAS in `Pool::reclaim`.
        mark.store(DETACHED, Ordering::Release);
        index
    }
}

impl<S: Source> Pool<S> {
    fn node(&self, index: Index) -> Option<NodePtr<S>> {
        // Ordering: Acquire shows us the nodes below it; pairs with the Release store in
        // `Grower::add`.
        let made = self.shared().made.load(Ordering::Acquire);
        // SAFETY: that load acquired the growth that made the node.
        (index.0 < made).then(|| unsafe { self.shared().nodes.place(index.0) })
    }

    /// The address of the item at `index`, whoever owns it, if the pool has grown that far. It is
    /// valid for as long as the pool or any entry lives, but holds no item after a
    /// [`trim`](Self::trim) has released that entry. Wait-free; does not allocate.
    #[inline]
    #[doc(hidden)]
    pub fn item_ptr(&self, index: Index) -> Option<NonNull<S::Item>> {
        self.node(index).map(item)
    }

    /// Whether `entry` is one of this pool's. Wait-free.
    #[inline]
    pub fn owns(&self, entry: &Entry<S>) -> bool {
        entry.home() == self.shared
    }

    /// Undoes [`Entry::detach`]. Wait-free; does not allocate.
    ///
    /// # Errors
    ///
    /// An index that the pool lacks, or whose entry is not detached, changes nothing. Of several
    /// threads with the same index, one gets the entry.
    pub fn reclaim(&self, index: Index) -> Result<Entry<S>, ReclaimError> {
        let node = self.node(index).ok_or(ReclaimError::Foreign)?;
        // SAFETY: this handle keeps the node alive.
        let mark = unsafe { mark(node) };
        // Ordering: Acquire takes over the item; pairs with the Release store in `Entry::detach`.
        let won = mark.compare_exchange(DETACHED, HELD, Ordering::Acquire, Ordering::Relaxed);
        won.map_err(|_| ReclaimError::NotOut)?;
        // SAFETY: `detach` gave up the node, and only one CAS can replace its mark.
        Ok(unsafe { Entry::new(node) })
    }

    /// Undoes [`Entry::lend`], with plain loads and stores. Wait-free; does not allocate.
    ///
    /// # Errors
    ///
    /// An entry of another pool, or one that is not lent at the moment, changes nothing.
    ///
    /// # Safety
    ///
    /// `item` came from `lend` on a pool of this type that has not been torn down. Every other
    /// `lend` and `reclaim_lent` of that entry happens before this call or after it.
    #[inline]
    #[doc(hidden)]
    pub unsafe fn reclaim_lent(&self, item: NonNull<S::Item>) -> Result<Entry<S>, ReclaimError> {
        // SAFETY: the caller's pointer is to the item of a live node.
        let node = unsafe { self.own_node(item) }?;
        // SAFETY: this handle keeps the node alive.
        let mark = unsafe { mark(node) };
        if mark.load(Ordering::Relaxed) != LENT {
            return Err(ReclaimError::NotOut);
        }
        mark.store(HELD, Ordering::Relaxed);
        // SAFETY: `lend` gave up the node, and the caller rules out a racing reclaim.
        Ok(unsafe { Entry::new(node) })
    }

    /// As [`reclaim_lent`](Self::reclaim_lent), with a CAS: of several threads that come with the
    /// same pointer, one gets the entry.
    ///
    /// # Errors
    ///
    /// As there.
    ///
    /// # Safety
    ///
    /// As there, but calls of this function may race with each other.
    #[inline]
    pub unsafe fn contend_for_lent(
        &self,
        item: NonNull<S::Item>,
    ) -> Result<Entry<S>, ReclaimError> {
        // SAFETY: the caller's pointer is to the item of a live node.
        let node = unsafe { self.own_node(item) }?;
        // SAFETY: this handle keeps the node alive.
        let mark = unsafe { mark(node) };
        // Ordering: whatever brought the pointer to this thread brought the item too.
        let won = mark.compare_exchange(LENT, HELD, Ordering::Relaxed, Ordering::Relaxed);
        won.map_err(|_| ReclaimError::NotOut)?;
        // SAFETY: `lend` gave up the node, and only one CAS can replace its mark.
        Ok(unsafe { Entry::new(node) })
    }

    /// # Safety
    ///
    /// `item` is the item of a live node, of any pool of this type.
    #[inline]
    unsafe fn own_node(&self, item: NonNull<S::Item>) -> Result<NodePtr<S>, ReclaimError> {
        // SAFETY: the caller keeps the node alive, and its `pool` never changes.
        let (node, home) = unsafe { (node::<S>(item), (*node::<S>(item).as_ptr()).pool) };
        if home == self.shared { Ok(node) } else { Err(ReclaimError::Foreign) }
    }
}

/// # Safety
///
/// The node is alive for as long as the result is used.
#[inline]
unsafe fn mark<'node, S: Source>(node: NodePtr<S>) -> &'node AtomicU32 {
    // SAFETY: the caller keeps the node alive, and this leaves out the item.
    unsafe { &(*node.as_ptr()).link.0 }
}

#[inline]
fn item<S: Source>(node: NodePtr<S>) -> NonNull<S::Item> {
    // SAFETY: every `NodePtr` in this module points at a whole node, which holds this field.
    unsafe { node.byte_add(offset_of!(Node<S>, item)).cast() }
}

/// # Safety
///
/// `item` came from [`item`], and its node is alive.
#[inline]
unsafe fn node<S: Source>(item: NonNull<S::Item>) -> NodePtr<S> {
    // SAFETY: this undoes `item`, whose result keeps the provenance of the whole node.
    unsafe { item.byte_sub(offset_of!(Node<S>, item)).cast() }
}

impl<S: Source> Deref for Entry<S> {
    type Target = S::Item;

    #[inline]
    fn deref(&self) -> &S::Item {
        // SAFETY: the pool gave this node to us alone. Others may only load its link.
        unsafe { item(self.node).as_ref() }
    }
}

impl<S: Source> DerefMut for Entry<S> {
    #[inline]
    fn deref_mut(&mut self) -> &mut S::Item {
        // SAFETY: as in `deref`, and the one entry of this node is borrowed exclusively.
        unsafe { item(self.node).as_mut() }
    }
}

impl<S: Source> Drop for Entry<S> {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: we own the node, and this is our last use of it.
        unsafe { Shared::give_back(self.node) };
    }
}

impl<S: Source> fmt::Debug for Entry<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Entry").field("index", &Self::index(self)).finish_non_exhaustive()
    }
}
