//! Lock-free stacks of values that come and go one at a time: the staging allocator's size classes.
//!
//! A value is put in by the [`Writer`], and from then on is either in a bin or owned by an [`Item`],
//! whose drop pushes it back. Only the writer takes it out for good. Dropping the [`Bins`] closes
//! them: the values inside are dropped then, and each of the others with its item.
//!
//! This serves the `pinlane` crate, and is not a stable interface.

use alloc::boxed::Box;
use alloc::sync::Arc;
use core::cell::{Cell, UnsafeCell};
use core::fmt;
use core::marker::PhantomData;
use core::mem::{ManuallyDrop, MaybeUninit};
use core::ops::Deref;
use core::ptr::NonNull;

use crate::freelist::stack::{Link, MAX_INDEX_BITS, Nodes, Stack};
use crate::pool::arena::Arena;
use crate::sync::{AtomicUsize, Ordering};

/// The most values at one time.
pub const MAX_VALUES: u32 = (1 << MAX_INDEX_BITS) - 2;

/// A line to itself, since neighbours belong to different threads. It is shared only for `link`,
/// `index` and `weight`; the cells are for whoever owns it.
#[repr(align(64))]
struct Node<T> {
    link: Link,
    index: u32,
    weight: AtomicUsize,
    home: Cell<NonNull<Stack>>,
    /// Each value keeps the bins alive, so that taking it and returning it count nothing.
    contents: UnsafeCell<MaybeUninit<(T, Arc<Shared<T>>)>>,
}

type Table<T> = Arena<Node<T>>;

impl<T> Nodes for Table<T> {
    const INDEX_BITS: u32 = MAX_INDEX_BITS;

    #[inline]
    unsafe fn link(&self, index: u32) -> &Link {
        // SAFETY: the caller has seen the node made, and it lives as long as the arena.
        unsafe { &self.place(index).as_ref().link }
    }
}

struct Shared<T> {
    bins: Box<[Stack]>,
    nodes: Table<T>,
}

// SAFETY: the stacks give each node one owner at a time, so values only move between threads.
unsafe impl<T: Send> Send for Shared<T> {}
// SAFETY: as for `Send`.
unsafe impl<T: Send> Sync for Shared<T> {}

/// The right to pop, which any number of threads may share.
pub struct Bins<T>(Arc<Shared<T>>);

impl<T> Bins<T> {
    /// Makes `count` empty bins, which lie next to each other in memory, eight bytes apart.
    pub fn new(count: usize) -> (Self, Writer<T>) {
        let bins = (0..count).map(|_| Stack::new(Table::<T>::END)).collect();
        let shared = Arc::new(Shared { bins, nodes: Arena::new(MAX_VALUES) });
        (Self(Arc::clone(&shared)), Writer { shared, made: 0, vacant: Stack::new(Table::<T>::END) })
    }

    /// Takes the value that was last pushed on `bin`. Lock-free; does not allocate.
    #[inline]
    pub fn pop(&self, bin: usize) -> Option<Item<T>> {
        let index = self.0.bins.get(bin)?.pop(&self.0.nodes)?;
        // SAFETY: the pop acquired the node's initialisation, and made it ours.
        Some(unsafe { Item::new(self.0.nodes.place(index)) })
    }

    /// As [`pop`](Self::pop), and the value belongs to bin `home` from now on.
    pub fn steal(&self, bin: usize, home: usize) -> Option<Item<T>> {
        let home = self.0.bins.get(home)?;
        self.pop(bin).inspect(|item| item.node().home.set(home.into()))
    }
}

impl<T> Drop for Bins<T> {
    fn drop(&mut self) {
        let Shared { bins, nodes } = &*self.0;
        for bin in bins {
            let run = bin.close(nodes);
            let mut index = run.first;
            for _ in 0..run.len {
                // SAFETY: closing acquired these nodes and made them ours, and each has a value.
                unsafe {
                    let node = nodes.place(index);
                    index = node.as_ref().link.peek();
                    drop(empty(node));
                }
            }
        }
    }
}

/// Moves the contents out of a node.
///
/// # Safety
///
/// The caller owns the node, which has a value, and does not use that value again.
unsafe fn empty<T>(node: NonNull<Node<T>>) -> (T, Arc<Shared<T>>) {
    // SAFETY: the caller vouches for it. No reference to the node outlives this read, which matters
    // because dropping the `Arc` may free it.
    unsafe { (*node.as_ref().contents.get()).assume_init_read() }
}

/// The right to add and remove values. Its owner puts it behind a lock.
pub struct Writer<T> {
    shared: Arc<Shared<T>>,
    /// How many nodes are initialised. They are reused and never freed, since a pop that is about
    /// to lose its race may still read one.
    made: u32,
    vacant: Stack,
}

/// The same as [`Writer`].
#[deprecated = "use `Writer`"]
pub type Stock<T> = Writer<T>;

impl<T> Writer<T> {
    /// Adds a value that belongs to bin `home`. May allocate.
    ///
    /// # Errors
    ///
    /// Hands the value back if there is no such bin, no memory, or [`MAX_VALUES`] already.
    pub fn insert(&mut self, home: usize, value: T) -> Result<Item<T>, T> {
        let Some(home) = self.shared.bins.get(home).map(NonNull::from) else { return Err(value) };
        let Some(index) = self.vacant.pop(&self.shared.nodes).or_else(|| self.make_node()) else {
            return Err(value);
        };
        // SAFETY: this writer made the node, and it is vacant, so its cells are ours.
        unsafe {
            let node = self.shared.nodes.place(index);
            node.as_ref().home.set(home);
            (*node.as_ref().contents.get()).write((value, Arc::clone(&self.shared)));
            Ok(Item::new(node))
        }
    }

    fn make_node(&mut self) -> Option<u32> {
        let index = Some(self.made).filter(|&made| made < MAX_VALUES)?;
        self.shared.nodes.reserve(index + 1).ok()?;
        let node = Node {
            link: Link::new(Table::<T>::END),
            index,
            weight: AtomicUsize::new(0),
            home: Cell::new(NonNull::dangling()),
            contents: UnsafeCell::new(MaybeUninit::uninit()),
        };
        // SAFETY: the place was just reserved, and nobody else knows its index.
        unsafe { self.shared.nodes.place(index).write(node) };
        self.made += 1;
        Some(index)
    }

    /// Takes a value out for good. Does not allocate.
    pub fn remove(&mut self, item: Item<T>) -> T {
        let item = ManuallyDrop::new(item);
        item.set_weight(0);
        // SAFETY: the item owned the node, and is not dropped.
        let (value, shared) = unsafe { empty(item.node) };
        // A node of other bins stays vacant until they go.
        if Arc::ptr_eq(&shared, &self.shared) {
            let pushed = self.vacant.push::<Table<T>>(item.node().index, &item.node().link);
            debug_assert!(pushed.is_ok(), "the vacant nodes are never closed");
        }
        value
    }

    /// The most values that there have been at one time.
    pub fn high_water(&self) -> usize {
        self.made as usize
    }

    /// Sums the weights of all items, one node at a time: it is exact only while they stand still.
    pub fn total_weight(&self) -> usize {
        (0..self.made)
            // SAFETY: this writer made the node, and the weight is an atomic.
            .map(|index| unsafe { &self.shared.nodes.place(index).as_ref().weight })
            .fold(0, |sum, weight| sum.saturating_add(weight.load(Ordering::Relaxed)))
    }
}

/// The owner of one value. Dropping it pushes the value on its bin, which is lock-free.
pub struct Item<T> {
    node: NonNull<Node<T>>,
    value: PhantomData<T>,
}

// SAFETY: an item owns its value, as a `Box` does.
unsafe impl<T: Send> Send for Item<T> {}
// SAFETY: a shared item gives `&T` and an atomic, and `home` is only used by the item's owner.
unsafe impl<T: Sync> Sync for Item<T> {}

impl<T> Item<T> {
    /// # Safety
    ///
    /// The caller owns the node, which has a value and a home, and gives it up.
    #[inline]
    unsafe fn new(node: NonNull<Node<T>>) -> Self {
        Self { node, value: PhantomData }
    }

    #[inline]
    fn node(&self) -> &Node<T> {
        // SAFETY: the `Arc` beside our value keeps the node alive.
        unsafe { self.node.as_ref() }
    }

    /// What this item adds to [`Writer::total_weight`]. It starts at 0 with each owner.
    #[inline]
    pub fn weight(&self) -> usize {
        self.node().weight.load(Ordering::Relaxed)
    }

    /// Sets the [`weight`](Self::weight).
    #[inline]
    pub fn set_weight(&self, weight: usize) {
        self.node().weight.store(weight, Ordering::Relaxed);
    }
}

impl<T> Deref for Item<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: the node has a value, which is ours until we are dropped or removed.
        unsafe { &(*self.node().contents.get()).assume_init_ref().0 }
    }
}

impl<T> Drop for Item<T> {
    #[inline]
    fn drop(&mut self) {
        #[cold]
        #[inline(never)]
        unsafe fn discard<T>(node: NonNull<Node<T>>) {
            // SAFETY: the push was refused, so the node is still the caller's.
            drop(unsafe { empty(node) });
        }

        self.set_weight(0);
        let node = self.node.as_ptr();
        // SAFETY: our node keeps the bins alive until the push wins. From then on both may be
        // freed, so we borrow nothing but the two atomics, as `Arc` does with its count.
        unsafe {
            let home = (*node).home.get().as_ref();
            if home.push::<Table<T>>((*node).index, &(*node).link).is_err() {
                discard(self.node);
            }
        }
    }
}

impl<T> fmt::Debug for Bins<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Bins").field("count", &self.0.bins.len()).finish_non_exhaustive()
    }
}

impl<T> fmt::Debug for Writer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Writer").field("high_water", &self.made).finish_non_exhaustive()
    }
}

impl<T: fmt::Debug> fmt::Debug for Item<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Item").field(&**self).finish()
    }
}
