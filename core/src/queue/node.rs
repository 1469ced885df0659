//! What can be queued.

use core::fmt;
use core::mem::ManuallyDrop;
use core::ops::{Deref, DerefMut};
use core::ptr::{self, NonNull};

use crate::sync::{AtomicBool, Ordering, UnsafeCell};

/// The part of a node that a queue uses. It is aligned so that the queue has room for its flags.
#[derive(Debug)]
#[repr(align(8))]
pub struct Link {
    pointers: UnsafeCell<Pointers>,
}

/// What one push added is a *run*: a lone node, or a chain, which keeps its order throughout.
#[derive(Clone, Copy, Debug)]
pub(super) struct Pointers {
    /// The next node of the same run, or null.
    pub(super) next: *mut Link,
    /// In a run's first node: the run before it in a queue, and the run after it in a drain.
    pub(super) run: *mut Link,
}

// SAFETY: the pointers are used only by the queue, chain or drain that owns the node's handle.
unsafe impl Send for Link {}
// SAFETY: as above; a shared reference gives no access to them outside this module.
unsafe impl Sync for Link {}

impl Link {
    const_unless_loom! {
        /// A link that is on no queue.
        #[inline]
        pub const fn new() -> Self {
            let pointers = Pointers { next: ptr::null_mut(), run: ptr::null_mut() };
            Self { pointers: UnsafeCell::new(pointers) }
        }
    }

    /// # Safety
    /// `link` came from [`Handle::into_link`], and the caller owns that handle.
    #[inline(always)]
    pub(super) unsafe fn read(link: NonNull<Self>) -> Pointers {
        // SAFETY: the handle keeps the link alive, and only its owner, the caller, touches it.
        unsafe { link.as_ref().pointers.with(|pointers| *pointers) }
    }

    /// # Safety
    /// As for [`Link::read`].
    #[inline(always)]
    pub(super) unsafe fn set_next(link: NonNull<Self>, to: *mut Self) {
        // SAFETY: as in `read`.
        unsafe { link.as_ref().pointers.with_mut(|pointers| (*pointers).next = to) }
    }

    /// # Safety
    /// As for [`Link::read`].
    #[inline(always)]
    pub(super) unsafe fn set_run(link: NonNull<Self>, to: *mut Self) {
        // SAFETY: as in `read`.
        unsafe { link.as_ref().pointers.with_mut(|pointers| (*pointers).run = to) }
    }
}

impl Default for Link {
    fn default() -> Self {
        Self::new()
    }
}

/// An owning pointer to something with a [`Link`] in it.
///
/// It is implemented for `&mut Node<T>`, `Box<Node<T>>` and [`Claimed`], and for a freelist's slot
/// or a pool's entry that holds a [`Linked`](super::Linked). Implement it yourself to choose the node's layout.
///
/// # Safety
/// From [`into_link`](Handle::into_link) until the matching [`from_link`](Handle::from_link), the
/// link must stay alive and in place, and no other handle may give out the same link.
pub unsafe trait Handle: Send {
    /// Gives up the handle for a pointer to its link.
    fn into_link(self) -> NonNull<Link>;

    /// Rebuilds the handle.
    ///
    /// # Safety
    /// `link` came from this type's `into_link`, and is used only once.
    unsafe fn from_link(link: NonNull<Link>) -> Self;
}

/// A value of yours, with a link beside it.
#[repr(C)]
pub struct Node<T> {
    /// First, so that a pointer to the node is a pointer to its link.
    link: Link,
    claimed: AtomicBool,
    value: UnsafeCell<T>,
}

// SAFETY: a shared reference reaches the value only through `claim`, which admits one thread at a
// time, as a mutex does.
unsafe impl<T: Send> Sync for Node<T> {}

impl<T> Node<T> {
    const_unless_loom! {
        /// Wraps `value`.
        #[inline]
        pub const fn new(value: T) -> Self {
            Self { link: Link::new(), claimed: AtomicBool::new(false), value: UnsafeCell::new(value) }
        }
    }

    /// Takes sole ownership of a shared node, such as a static one, unless somebody has it.
    ///
    /// Wait-free; does not allocate.
    #[inline]
    pub fn claim(&self) -> Option<Claimed<'_, T>> {
        // Ordering: Acquire receives the last owner's writes; pairs with the Release store in
        // `Claimed::drop`.
        let claim =
            self.claimed.compare_exchange(false, true, Ordering::Acquire, Ordering::Relaxed);
        claim.ok().map(|_| Claimed { node: self })
    }

    /// The value.
    #[inline]
    pub fn get_mut(&mut self) -> &mut T {
        // SAFETY: the exclusive borrow of the node rules out any `Claimed`.
        self.value.with_mut(|value| unsafe { &mut *value })
    }

    /// Unwraps the value.
    #[inline]
    pub fn into_inner(self) -> T {
        self.value.into_inner()
    }
}

impl<T: Default> Default for Node<T> {
    fn default() -> Self {
        Self::new(T::default())
    }
}

impl<T> fmt::Debug for Node<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Node").finish_non_exhaustive()
    }
}

// SAFETY: the borrow is exclusive and keeps the node in place, and the link is its first field.
unsafe impl<T: Send> Handle for &mut Node<T> {
    #[inline]
    fn into_link(self) -> NonNull<Link> {
        NonNull::from(self).cast()
    }

    #[inline]
    unsafe fn from_link(link: NonNull<Link>) -> Self {
        // SAFETY: the caller passes, once, the pointer that `into_link` made from this borrow.
        unsafe { link.cast().as_mut() }
    }
}

// SAFETY: the leaked box is the node's only owner, and the link is its first field.
#[cfg(feature = "alloc")]
unsafe impl<T: Send> Handle for alloc::boxed::Box<Node<T>> {
    #[inline]
    fn into_link(self) -> NonNull<Link> {
        NonNull::from(Self::leak(self)).cast()
    }

    #[inline]
    unsafe fn from_link(link: NonNull<Link>) -> Self {
        // SAFETY: the caller passes, once, the pointer that `into_link` made from this box.
        unsafe { Self::from_raw(link.cast().as_ptr()) }
    }
}

/// Sole ownership of a shared [`Node`]. Dropping it lets the node be claimed again.
pub struct Claimed<'a, T> {
    node: &'a Node<T>,
}

// SAFETY: a shared `Claimed` gives out only `&T`. The automatic bound, `T: Send`, would be wrong.
unsafe impl<T: Sync> Sync for Claimed<'_, T> {}

impl<T> Deref for Claimed<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: `claim` made this the only handle, and it is borrowed.
        self.node.value.with(|value| unsafe { &*value })
    }
}

impl<T> DerefMut for Claimed<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: `claim` made this the only handle, and it is borrowed exclusively.
        self.node.value.with_mut(|value| unsafe { &mut *value })
    }
}

impl<T> Drop for Claimed<'_, T> {
    #[inline]
    fn drop(&mut self) {
        // Ordering: Release passes our writes to the next owner; pairs with the CAS in `claim`.
        self.node.claimed.store(false, Ordering::Release);
    }
}

impl<T: fmt::Debug> fmt::Debug for Claimed<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        T::fmt(self, f)
    }
}

// SAFETY: the node stays claimed, so there is no second handle; the borrow keeps it in place; and
// the link is its first field.
unsafe impl<T: Send> Handle for Claimed<'_, T> {
    #[inline]
    fn into_link(self) -> NonNull<Link> {
        NonNull::from(ManuallyDrop::new(self).node).cast()
    }

    #[inline]
    unsafe fn from_link(link: NonNull<Link>) -> Self {
        // SAFETY: the caller passes, once, the pointer that `into_link` made from this borrow.
        Self { node: unsafe { link.cast().as_ref() } }
    }
}
