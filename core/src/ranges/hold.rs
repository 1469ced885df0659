//! Counted references to an entry.

use core::fmt;
use core::ops::{Deref, Range};
use core::ptr::NonNull;

use super::node::Node;
use super::{Arc, Rights, Shared, Stamp};

/// Keeps an entry's value alive, even beyond its index. The last hold of an entry that is not kept,
/// or has been invalidated, drops the value. Otherwise cloning and dropping are wait-free.
pub struct Hold<T>(NonNull<Node<T>>);

// SAFETY: as for `Arc`: any thread may borrow the value, or be the one to drop it.
unsafe impl<T: Send + Sync> Send for Hold<T> {}
// SAFETY: as for `Send`.
unsafe impl<T: Send + Sync> Sync for Hold<T> {}

impl<T> Hold<T> {
    #[inline(always)]
    pub(super) fn try_new(
        node: &Node<T>,
        range: &Range<usize>,
        rights: Rights,
        index: &Shared<T>,
    ) -> Option<Self> {
        // The line is about to be written, so fetching it to read would move it twice.
        crate::prefetch::to_write(core::ptr::from_ref(node).addr());
        index.note_tag_bump(node.try_hold(range, rights)?);
        Some(Self(node.into()))
    }

    #[inline]
    fn node(&self) -> &Node<T> {
        // SAFETY: a node that has a holder is occupied, and so keeps its index alive.
        unsafe { self.0.as_ref() }
    }

    /// Notes a use, which moves the entry away from eviction. Wait-free.
    #[inline]
    pub fn touch(&self, now: Stamp) {
        self.node().touch(now);
    }
}

impl<T> Deref for Hold<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: a hold leaves this module only once the value is there, and the content is not
        // written again while there is a holder.
        self.node().content.with(|content| unsafe { (*content).value.as_ref().unwrap_unchecked() })
    }
}

impl<T> Clone for Hold<T> {
    #[inline]
    fn clone(&self) -> Self {
        self.node().hold_again();
        Self(self.0)
    }
}

impl<T> Drop for Hold<T> {
    #[inline]
    fn drop(&mut self) {
        if self.node().release() {
            // SAFETY: our release made it retiring, which happens once to an entry.
            unsafe { retire(self.0) };
        }
    }
}

/// A pending entry. Dropping it gives the entry up.
pub struct Claim<T>(Hold<T>);

impl<T> Claim<T> {
    /// # Safety
    ///
    /// The caller has just occupied `node`, and hands over its one holder.
    pub(super) unsafe fn new(node: &Node<T>) -> Self {
        Self(Hold(node.into()))
    }

    /// Gives the entry its value. With `keep` it stays when it is idle. One that was invalidated
    /// while it was pending serves only this hold and its clones. Wait-free.
    pub fn publish(self, value: T, keep: bool) -> Hold<T> {
        let node = self.0.node();
        // SAFETY: nobody else holds an entry, or reads its content, before it is ready.
        node.content.with_mut(|content| unsafe { (*content).value = Some(value) });
        node.make_ready(keep);
        self.0
    }
}

/// Drops an entry's value, and hands its node back to the writer.
///
/// # Safety
///
/// The entry is retiring, and this is the one call for it.
#[cold]
pub(super) unsafe fn retire<T>(node: NonNull<Node<T>>) {
    /// Runs even if the value's destructor panics, since others may be waiting for the node.
    struct Vacate<T>(NonNull<Node<T>>, Arc<Shared<T>>);

    impl<T> Drop for Vacate<T> {
        fn drop(&mut self) {
            // SAFETY: our `Arc` keeps the node allocated, and a retiring node's link is ours.
            unsafe {
                self.0.as_ref().vacate();
                self.1.vacant.push(self.0.as_ref());
            }
        }
    }

    // SAFETY: the node is occupied, so it is allocated. It has no holder and can get none.
    let (value, index) = unsafe {
        node.as_ref().content.with_mut(|content| ((*content).value.take(), (*content).index.take()))
    };
    let _vacate = index.map(|index| Vacate(node, index));
    drop(value);
}

impl<T: fmt::Debug> fmt::Debug for Hold<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Hold").field(&**self).finish()
    }
}

impl<T> fmt::Debug for Claim<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Claim").field(&self.0.node().range()).finish()
    }
}
