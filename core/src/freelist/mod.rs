//! A lock-free list of free nodes, in storage of your own.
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
use core::ops::{Deref, DerefMut};

pub use self::chain::Chain;
use self::stack::{Link, MAX_INDEX_BITS, Nodes, Run, Stack};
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

    #[inline]
    unsafe fn link(&self, index: u32) -> &Link {
        &self.nodes[index as usize].link
    }
}

impl<T, const N: usize> Freelist<T, N> {
    const_unless_loom! {
        /// A list on which all of `nodes` are free, the first on top.
        ///
        /// More than 2<sup>28</sup> − 2 nodes do not compile.
        pub const fn new(mut nodes: [Node<T>; N]) -> Self {
            let mut top = Self::END;
            let mut index = N;
            while index > 0 {
                index -= 1;
                nodes[index].link = Link::new(top);
                top = index as u32;
            }
            Self { stack: CachePadded::new(Stack::new(top)), nodes }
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

impl<T, const N: usize> fmt::Debug for Slot<'_, T, N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Slot").field("index", &self.index).finish_non_exhaustive()
    }
}
