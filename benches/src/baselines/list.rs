//! An intrusive singly linked list with a tail pointer. No operation allocates.

use std::ptr::NonNull;

#[derive(Default)]
#[repr(C, align(64))]
pub(crate) struct Node<T> {
    next: Option<NonNull<Node<T>>>,
    pub(crate) value: T,
}

// SAFETY: `next` is followed only by the list that owns both nodes.
unsafe impl<T: Send> Send for Node<T> {}

impl<T> Node<T> {
    /// Writes to the node, as our queue's consumer does.
    #[inline]
    pub(crate) fn clear_link(&mut self) {
        self.next = None;
    }
}

/// Owns the nodes from `head` to `tail`. `tail` means nothing while the list is empty.
pub(crate) struct List<T> {
    head: Option<NonNull<Node<T>>>,
    tail: NonNull<Node<T>>,
}

// SAFETY: the list owns its nodes, and nothing else points to them.
unsafe impl<T: Send> Send for List<T> {}

impl<T> Default for List<T> {
    fn default() -> Self {
        Self { head: None, tail: NonNull::dangling() }
    }
}

impl<T> List<T> {
    #[inline]
    pub(crate) fn push_front(&mut self, node: &'static mut Node<T>) {
        node.next = self.head;
        let node = NonNull::from(node);
        if self.head.replace(node).is_none() {
            self.tail = node;
        }
    }

    #[inline]
    pub(crate) fn push_back(&mut self, node: &'static mut Node<T>) {
        let mut single = Self::default();
        single.push_front(node);
        self.append(single);
    }

    #[inline]
    pub(crate) fn append(&mut self, mut other: Self) {
        let Some(first) = other.head.take() else { return };
        match self.head {
            // SAFETY: the list is not empty, so `tail` is a node that it owns.
            Some(_) => unsafe { self.tail.as_mut().next = Some(first) },
            None => self.head = Some(first),
        }
        self.tail = other.tail;
    }

    #[inline]
    pub(crate) fn pop_front(&mut self) -> Option<&'static mut Node<T>> {
        // SAFETY: the list owns this node, which `push_front` was lent for good, and unlinks it.
        let node = unsafe { self.head?.as_mut() };
        self.head = node.next;
        Some(node)
    }
}

/// A list of boxed nodes.
pub(crate) struct Stock<T: 'static>(List<T>);

impl<T> Stock<T> {
    #[inline]
    pub(crate) fn pop(&mut self) -> Option<Box<Node<T>>> {
        // SAFETY: `push` leaked every node of the list from a `Box`.
        self.0.pop_front().map(|node| unsafe { Box::from_raw(node) })
    }

    #[inline]
    pub(crate) fn push(&mut self, node: Box<Node<T>>) {
        self.0.push_front(Box::leak(node));
    }
}

impl<T> FromIterator<T> for Stock<T> {
    fn from_iter<I: IntoIterator<Item = T>>(values: I) -> Self {
        let mut list = List::default();
        let nodes = values.into_iter().map(|value| Box::new(Node { next: None, value }));
        nodes.for_each(|node| list.push_back(Box::leak(node)));
        Self(list)
    }
}

impl<T> Drop for Stock<T> {
    fn drop(&mut self) {
        while self.pop().is_some() {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nodes_come_out_in_order() {
        let [mut stock, mut later]: [Stock<u32>; 2] = [(1..3).collect(), (3..5).collect()];
        stock.push(Box::default());
        stock.0.append(List::default());
        stock.0.append(std::mem::take(&mut later.0));
        let values: Vec<_> = std::iter::from_fn(|| stock.pop()).map(|it| it.value).collect();
        assert_eq!(values, [0, 1, 2, 3, 4]);
    }
}
