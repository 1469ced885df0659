//! An intrusive singly linked list with a tail pointer. No operation allocates.

use std::ptr::NonNull;

#[repr(C, align(64))]
pub(crate) struct Node<T> {
    next: Option<NonNull<Node<T>>>,
    pub(crate) value: T,
}

// SAFETY: `next` is followed only by the list that owns both nodes.
unsafe impl<T: Send> Send for Node<T> {}

impl<T> Node<T> {
    pub(crate) fn new(value: T) -> Box<Self> {
        Box::new(Self { next: None, value })
    }
}

/// Owns the nodes from `head` to `tail`, each of which came from a `Box`. `tail` means nothing
/// while the list is empty.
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
    pub(crate) fn push_front(&mut self, mut node: Box<Node<T>>) {
        node.next = self.head;
        let node = NonNull::from(Box::leak(node));
        if self.head.replace(node).is_none() {
            self.tail = node;
        }
    }

    #[inline]
    pub(crate) fn push_back(&mut self, node: Box<Node<T>>) {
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
    pub(crate) fn pop_front(&mut self) -> Option<Box<Node<T>>> {
        // SAFETY: the list owns this node, which `push_front` leaked from a `Box`, and unlinks it.
        let node = unsafe { Box::from_raw(self.head?.as_ptr()) };
        self.head = node.next;
        Some(node)
    }
}

impl<T> FromIterator<T> for List<T> {
    fn from_iter<I: IntoIterator<Item = T>>(values: I) -> Self {
        let mut list = Self::default();
        values.into_iter().for_each(|value| list.push_back(Node::new(value)));
        list
    }
}

impl<T> Drop for List<T> {
    #[inline]
    fn drop(&mut self) {
        while self.pop_front().is_some() {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nodes_come_out_in_order() {
        let mut list: List<u32> = (1..3).collect();
        list.push_front(Node::new(0));
        list.append(List::default());
        list.append((3..5).collect());
        let values: Vec<_> = std::iter::from_fn(|| list.pop_front()).map(|it| it.value).collect();
        assert_eq!(values, [0, 1, 2, 3, 4]);
    }
}
