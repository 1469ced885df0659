//! Intrusive stacks of nodes. Nothing pops a single node, so there is no ABA problem.

use alloc::boxed::Box;
use core::{iter, ptr};

use super::node::Node;
use crate::sync::{AtomicPtr, Ordering};

pub(super) struct NodeList<T>(AtomicPtr<Node<T>>);

/// The nodes that were on a list. Each may go on another as soon as it has been yielded.
pub(super) struct Taken<'a, T>(Option<&'a Node<T>>);

impl<T> NodeList<T> {
    pub(super) fn new() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()))
    }

    /// # Safety
    ///
    /// `node` lives as long as the list, and the caller alone may use its `next` link.
    pub(super) unsafe fn push(&self, node: &Node<T>) {
        self.link(ptr::from_ref(node).cast_mut(), &node.next);
    }

    /// Allocates a node, on the list of all nodes.
    pub(super) fn allocate(&self) -> &Node<T> {
        let pointer = Box::into_raw(Box::new(Node::new()));
        // SAFETY: only `free_all` frees it.
        let node = unsafe { &*pointer };
        self.link(pointer, &node.older);
        node
    }

    fn link(&self, node: *mut Node<T>, link: &AtomicPtr<Node<T>>) {
        let mut head = self.0.load(Ordering::Relaxed);
        loop {
            link.store(head, Ordering::Relaxed);
            // Ordering: Release hands the node over; pairs with the Acquires in `take` and `iter`.
            match self.0.compare_exchange_weak(head, node, Ordering::Release, Ordering::Relaxed) {
                Ok(_) => return,
                Err(now) => head = now,
            }
        }
    }

    /// Empties a list that `push` filled.
    pub(super) fn take(&self) -> Taken<'_, T> {
        // Ordering: Acquire receives the nodes; pairs with the Release in `link`.
        let head = self.0.swap(ptr::null_mut(), Ordering::Acquire);
        // SAFETY: `push`'s callers promised that the nodes live as long as we do.
        Taken(unsafe { head.as_ref() })
    }

    /// The nodes that `allocate` has made.
    pub(super) fn iter(&self) -> impl Iterator<Item = &Node<T>> {
        // Ordering: Acquire receives the nodes; pairs with the Release in `link`.
        let head = self.0.load(Ordering::Acquire);
        // SAFETY: only `free_all` frees them, and their `older` links never change.
        let follow = |node: *mut Node<T>| unsafe { node.as_ref() };
        iter::successors(follow(head), move |node| follow(node.older.load(Ordering::Relaxed)))
    }

    /// Frees the nodes that `allocate` has made.
    ///
    /// # Safety
    ///
    /// Neither the list nor any of them is used again.
    pub(super) unsafe fn free_all(&mut self) {
        let mut next = self.0.load(Ordering::Relaxed);
        while !next.is_null() {
            // SAFETY: `allocate` made this pointer from a box, and listed it once.
            next = unsafe { Box::from_raw(next) }.older.load(Ordering::Relaxed);
        }
    }
}

impl<'a, T> Iterator for Taken<'a, T> {
    type Item = &'a Node<T>;

    fn next(&mut self) -> Option<&'a Node<T>> {
        let node = self.0?;
        // SAFETY: the link is null or a node of the same list, and is ours until we yield `node`.
        self.0 = unsafe { node.next.load(Ordering::Relaxed).as_ref() };
        Some(node)
    }
}
