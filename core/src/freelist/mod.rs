//! A lock-free list of free nodes, in storage of your own: an intrusive Treiber stack.
//!
//! A [`Freelist`] holds a fixed number of values of any type, and can be a `static`. Popping gives
//! a [`Slot`], or a [`Chain`] of them, which owns its values; dropping it pushes them back. Nothing
//! here allocates or waits, and an empty list answers at once.
//!
//! ```
//! use pinlane_core::freelist::{Freelist, Node};
//!
//! struct Packet([u8; 64]);
//! static PACKETS: Freelist<Packet, 8> = Freelist::new([const { Node::new(Packet([0; 64])) }; 8]);
//!
//! let mut packet = PACKETS.pop().unwrap();
//! packet.0[0] = 1;
//! let rest = PACKETS.pop_all();
//! assert_eq!(rest.len(), 7);
//! assert!(PACKETS.pop().is_none());
//!
//! drop(rest); // one CAS pushes all seven
//! assert!(PACKETS.pop().is_some());
//! ```
//!
//! To pass slots through a [`Queue`](crate::queue::Queue), keep each value in a [`Linked`].
//!
//! # The ABA tag
//!
//! The head is one 64-bit word: the index of the top node, and in all the remaining bits a tag that
//! every removal bumps. A pop could be fooled only if its thread stopped between two instructions
//! while others made an exact multiple of 2<sup>tag bits</sup> removals, and the same node were then
//! on top. At one removal every 5 ns, the tag wraps after:
//!
//! | Nodes | Tag bits | Wrap time |
//! |---|---|---|
//! | 1,000 | 54 | 2.8 years |
//! | 1,000,000 | 44 | 24 hours |
//! | 268 million, or any growable pool | 36 | 5.7 minutes |

mod chain;
pub(crate) mod stack;

use core::fmt;
use core::marker::PhantomData;
use core::mem::ManuallyDrop;
use core::ops::{Deref, DerefMut};
use core::ptr::{self, NonNull};

pub use self::chain::Chain;
use self::stack::{Link, MAX_INDEX_BITS, Nodes, Run, Stack};
use crate::queue::{self, Handle, Linked};
use crate::sync::CachePadded;

/// A value with the link that puts it on a [`Freelist`].
pub struct Node<T> {
    link: Link,
    // Not the shim's cell: a `Slot` lends out references, which outlive a closure.
    value: core::cell::UnsafeCell<T>,
}

impl<T> Node<T> {
    const_unless_loom! {
        /// Wraps `value`.
        pub const fn new(value: T) -> Self {
            Self { link: Link::new(0), value: core::cell::UnsafeCell::new(value) }
        }
    }
}

impl<T> fmt::Debug for Node<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Node").finish_non_exhaustive()
    }
}

/// `N` values that any thread may pop and push back; see the [module](self) for an example.
///
/// A value keeps its contents from one owner to the next, and is dropped with the list. Since it
/// changes threads, a shared list needs values that are `Send`:
///
/// ```compile_fail,E0277
/// use pinlane_core::freelist::{Freelist, Node};
///
/// let list = Freelist::new([Node::new(std::rc::Rc::new(0))]);
/// std::thread::scope(|scope| drop(scope.spawn(|| drop(list.pop()))));
/// ```
pub struct Freelist<T, const N: usize> {
    stack: CachePadded<Stack>,
    nodes: [Node<T>; N],
}

// SAFETY: a shared list only moves values between threads; the stack gives each one owner at a time.
unsafe impl<T: Send, const N: usize> Sync for Freelist<T, N> {}

impl<T, const N: usize> Nodes for Freelist<T, N> {
    const INDEX_BITS: u32 = {
        assert!(N <= (1 << MAX_INDEX_BITS) - 2, "a freelist holds at most 2^28 - 2 nodes");
        (N + 1).ilog2() + 1
    };
    /// No index field is this, since a freelist is never closed.
    const CLOSED: u32 = u32::MAX;
    /// A new list's last node leads here.
    const LIMIT: u32 = N as u32;

    #[inline(always)]
    fn encode(below: u32) -> u32 {
        below + 1
    }

    /// A link that has never been written is 0, and leads to the next node of the array. So a new
    /// list is all zeros, apart from its values.
    #[inline(always)]
    fn decode(index: u32, stored: u32) -> u32 {
        stored.checked_sub(1).unwrap_or(index + 1)
    }

    #[inline]
    unsafe fn link(&self, index: u32) -> &Link {
        &self.nodes[index as usize].link
    }
}

impl<T, const N: usize> Freelist<T, N> {
    const_unless_loom! {
        /// A list on which all of `nodes` are free, the first on top.
        ///
        /// If the values are all zeros then so is the list, and a `static` one takes no room in the
        /// program's image. More than 2<sup>28</sup> − 2 nodes do not compile.
        pub const fn new(nodes: [Node<T>; N]) -> Self {
            // A new node's link already leads to the next node: see `decode`.
            Self { stack: CachePadded::new(Stack::new(0)), nodes }
        }
    }

    /// Narrows the tag to `bits`, at least 1, so that a test can wrap it.
    #[cfg(pinlane_faults)]
    #[must_use]
    pub fn with_tag_bits(mut self, bits: u32) -> Self {
        self.stack.tag_bits = bits.clamp(1, u64::BITS);
        self
    }

    /// Takes the node that was pushed last, if there is one. Lock-free; does not allocate.
    #[inline]
    #[must_use = "dropping the slot pushes it back"]
    pub fn pop(&self) -> Option<Slot<'_, T, N>> {
        self.stack.pop(self).map(|index| Slot::new(self, index))
    }

    /// Takes `most` nodes with one CAS, or all if there are fewer. Lock-free; does not allocate.
    #[must_use = "dropping the chain pushes it back"]
    pub fn pop_chain(&self, most: usize) -> Chain<'_, T, N> {
        Chain::new(self, self.stack.pop_run(self, || most.min(N)))
    }

    /// Takes every free node with one CAS. Lock-free; does not allocate.
    #[must_use = "dropping the chain pushes it back"]
    pub fn pop_all(&self) -> Chain<'_, T, N> {
        Chain::new(self, self.stack.pop_all(self))
    }

    /// An empty chain, to gather slots in and push them with one CAS. Wait-free; does not allocate.
    pub fn chain(&self) -> Chain<'_, T, N> {
        Chain::new(self, Run::default())
    }

    /// Counts the free nodes by walking them, which is exact only while no other thread uses the
    /// list. Wait-free; does not allocate.
    pub fn available(&self) -> usize {
        self.stack.count(self, N)
    }

    #[inline]
    fn push(&self, first: u32, last: u32) {
        let pushed = self.stack.push::<Self>(first, &self.nodes[last as usize].link);
        debug_assert!(pushed.is_ok(), "a freelist is never closed");
    }
}

impl<T, const N: usize> fmt::Debug for Freelist<T, N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Freelist").field("nodes", &N).finish_non_exhaustive()
    }
}

/// The owner of one value of a [`Freelist`]. Dropping it pushes the value back, which is lock-free.
///
/// It cannot outlive its list:
///
/// ```compile_fail,E0505
/// use pinlane_core::freelist::{Freelist, Node};
///
/// let list = Freelist::new([Node::new(0)]);
/// let slot = list.pop();
/// drop(list);
/// ```
#[doc(alias = "push")]
pub struct Slot<'list, T, const N: usize> {
    list: &'list Freelist<T, N>,
    index: u32,
    // Sharing a slot shares the value, which sharing the list does not.
    value: PhantomData<&'list mut T>,
}

impl<'list, T, const N: usize> Slot<'list, T, N> {
    #[inline]
    fn new(list: &'list Freelist<T, N>, index: u32) -> Self {
        Self { list, index, value: PhantomData }
    }

    /// The node's position in the array that the list was made from. Wait-free.
    #[inline]
    pub fn index(slot: &Self) -> usize {
        slot.index as usize
    }
}

impl<T, const N: usize> Deref for Slot<'_, T, N> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: a pop unlinked this node for us, and only our drop links it again. A popper that
        // lost the race may still load the link, which is a separate field.
        unsafe { &*self.list.nodes[self.index as usize].value.get() }
    }
}

impl<T, const N: usize> DerefMut for Slot<'_, T, N> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: as in `deref`, and the one slot of this node is borrowed exclusively.
        unsafe { &mut *self.list.nodes[self.index as usize].value.get() }
    }
}

impl<T, const N: usize> Drop for Slot<'_, T, N> {
    #[inline]
    fn drop(&mut self) {
        self.list.push(self.index, self.index);
    }
}

// SAFETY: the slot is not dropped, so its node stays off the list and has no other handle. The borrow
// of the list keeps the node in place.
unsafe impl<T: Send, const N: usize> Handle for Slot<'_, Linked<T>, N> {
    #[inline]
    fn into_link(self) -> NonNull<queue::Link> {
        let Self { list, index, .. } = *ManuallyDrop::new(self);
        let value = list.nodes[index as usize].value.get();
        // SAFETY: a cell's address is not null, and the slot owned the value.
        unsafe { Linked::link_from(NonNull::new_unchecked(value), ptr::from_ref(list).cast()) }
    }

    #[inline]
    unsafe fn from_link(link: NonNull<queue::Link>) -> Self {
        // SAFETY: the caller passes, once, what `into_link` gave, which noted a list that is
        // borrowed for as long as a slot of this type may live.
        let list = unsafe { &*Linked::<T>::list_of(link).cast::<Freelist<Linked<T>, N>>() };
        let offset = link.addr().get() - list.nodes.as_ptr().addr();
        Self::new(list, (offset / size_of::<Node<Linked<T>>>()) as u32)
    }
}

impl<T, const N: usize> fmt::Debug for Slot<'_, T, N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Slot").field("index", &self.index).finish_non_exhaustive()
    }
}
