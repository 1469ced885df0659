//! Lists of nodes that one thread owns: on their way into a queue, and on their way out.

use core::fmt;
use core::iter::FusedIterator;
use core::marker::PhantomData;
use core::mem;
use core::ptr::{self, NonNull};

use super::{Handle, Link};

/// Nodes staged privately, to be pushed in one step. Dropping it drops them.
///
/// Nothing here allocates, and all but iteration is wait-free and O(1).
///
/// ```
/// use pinlane_core::queue::{Chain, Node, Queue};
///
/// let mut nodes = [1, 2, 3].map(Node::new);
/// let queue = Queue::new();
/// queue.push_chain(nodes.iter_mut().collect::<Chain<_>>()).expect("the queue is open");
///
/// let mut consumer = queue.consumer().expect("there is no other consumer");
/// assert!(consumer.drain().map(|node| *node.get_mut()).eq([1, 2, 3]));
/// ```
pub struct Chain<H: Handle> {
    /// Each node links to the one after it. The newest's link is unspecified.
    ends: Option<Ends>,
    handles: PhantomData<H>,
}

#[derive(Clone, Copy)]
pub(super) struct Ends {
    pub(super) oldest: NonNull<Link>,
    pub(super) newest: NonNull<Link>,
}

// SAFETY: a chain owns its handles, which are `Send`.
unsafe impl<H: Handle> Send for Chain<H> {}
// SAFETY: a shared reference reaches no node.
unsafe impl<H: Handle> Sync for Chain<H> {}

impl<H: Handle> Chain<H> {
    /// An empty chain.
    #[inline]
    pub const fn new() -> Self {
        Self { ends: None, handles: PhantomData }
    }

    /// Whether it has no nodes.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.ends.is_none()
    }

    /// Adds a node at the back.
    #[inline]
    pub fn push(&mut self, node: H) {
        let link = node.into_link();
        // SAFETY: the link came from a handle that we owned.
        self.append(unsafe { Self::from_ends(Ends { oldest: link, newest: link }) });
    }

    /// Adds all of `later` at the back.
    #[inline]
    pub fn append(&mut self, later: Self) {
        let Some(mut ends) = later.into_ends() else { return };
        if let Some(earlier) = self.ends {
            // SAFETY: the chain owns this node.
            unsafe { Link::set_next(earlier.newest, ends.oldest.as_ptr()) };
            ends.oldest = earlier.oldest;
        }
        self.ends = Some(ends);
    }

    #[inline]
    pub(super) fn into_ends(mut self) -> Option<Ends> {
        let ends = self.ends.take();
        mem::forget(self);
        ends
    }

    /// # Safety
    /// The caller owns the `H`s between `ends`, and gives them up.
    #[inline]
    pub(super) unsafe fn from_ends(ends: Ends) -> Self {
        Self { ends: Some(ends), handles: PhantomData }
    }
}

impl<H: Handle> Default for Chain<H> {
    fn default() -> Self {
        Self::new()
    }
}

impl<H: Handle> Extend<H> for Chain<H> {
    #[inline]
    fn extend<I: IntoIterator<Item = H>>(&mut self, nodes: I) {
        nodes.into_iter().for_each(|node| self.push(node));
    }
}

impl<H: Handle> FromIterator<H> for Chain<H> {
    #[inline]
    fn from_iter<I: IntoIterator<Item = H>>(nodes: I) -> Self {
        let mut chain = Self::new();
        chain.extend(nodes);
        chain
    }
}

impl<H: Handle> IntoIterator for Chain<H> {
    type Item = H;
    type IntoIter = Drain<H>;

    fn into_iter(self) -> Drain<H> {
        let run = self.into_ends().map_or(ptr::null_mut(), |ends| {
            // SAFETY: the chain owned these nodes, and now we do.
            unsafe {
                Link::set_next(ends.newest, ptr::null_mut());
                Link::set_run(ends.oldest, ptr::null_mut());
            }
            ends.oldest.as_ptr()
        });
        // SAFETY: the chain gave up its nodes, which are now a list of one run.
        unsafe { Drain::reversing(run) }
    }
}

impl<H: Handle> Drop for Chain<H> {
    #[inline]
    fn drop(&mut self) {
        if !self.is_empty() {
            drop(mem::take(self).into_iter());
        }
    }
}

impl<H: Handle> fmt::Debug for Chain<H> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Chain").field("is_empty", &self.is_empty()).finish()
    }
}

/// The nodes taken from a queue or a chain, oldest first. Dropping it drops the rest.
pub struct Drain<H: Handle> {
    /// The rest of the run in hand.
    next: *mut Link,
    /// The first node of the run after it.
    later: *mut Link,
    pub(super) nudged: bool,
    pub(super) closed: bool,
    handles: PhantomData<H>,
}

// SAFETY: a drain owns its handles, which are `Send`.
unsafe impl<H: Handle> Send for Drain<H> {}
// SAFETY: a shared reference reaches no node.
unsafe impl<H: Handle> Sync for Drain<H> {}

impl<H: Handle> Drain<H> {
    /// # Safety
    /// The caller owns the `H`s of the null-terminated list of runs at `newest`, and gives them up.
    #[inline]
    pub(super) unsafe fn reversing(mut newest: *mut Link) -> Self {
        let mut later = ptr::null_mut();
        while let Some(link) = NonNull::new(newest) {
            // SAFETY: the caller gave us every node on the list, and their pushes exposed them.
            unsafe {
                newest = ptr::with_exposed_provenance_mut(Link::read(link).run.addr());
                Link::set_run(link, later);
            }
            later = link.as_ptr();
        }
        let next = ptr::null_mut();
        Self { next, later, nudged: false, closed: false, handles: PhantomData }
    }

    #[inline]
    fn next_run(&mut self) -> Option<NonNull<Link>> {
        let first = NonNull::new(self.later)?;
        // SAFETY: we own every node on the list.
        self.later = unsafe { Link::read(first).run };
        Some(first)
    }

    /// Whether no nodes are left.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.next.is_null() && self.later.is_null()
    }

    /// Whether the queue was nudged or closed since it was last drained.
    #[inline]
    pub fn was_nudged(&self) -> bool {
        self.nudged
    }

    /// Whether the queue was closed, so that no node will ever follow these.
    #[inline]
    pub fn is_final(&self) -> bool {
        self.closed
    }
}

impl<H: Handle> Iterator for Drain<H> {
    type Item = H;

    #[inline]
    fn next(&mut self) -> Option<H> {
        let link = NonNull::new(self.next).or_else(|| self.next_run())?;
        // SAFETY: we own the node, and are done with its link before we give it away.
        unsafe {
            self.next = Link::read(link).next;
            Some(H::from_link(link))
        }
    }
}

impl<H: Handle> FusedIterator for Drain<H> {}

impl<H: Handle> Drop for Drain<H> {
    #[inline]
    fn drop(&mut self) {
        while self.next().is_some() {}
    }
}

impl<H: Handle> fmt::Debug for Drain<H> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Drain").field("is_empty", &self.is_empty()).finish_non_exhaustive()
    }
}
