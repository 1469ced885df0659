//! An intrusive singly linked list with a tail pointer, of nodes that are never freed.

use std::ptr::NonNull;

#[derive(Default)]
#[repr(C, align(64))]
pub(crate) struct Node<T> {
    next: Option<NonNull<Node<T>>>,
    pub(crate) value: T,
}

// SAFETY: `next` is followed only by the list that owns both nodes.
unsafe impl<T: Send> Send for Node<T> {}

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

impl<T: 'static> FromIterator<T> for List<T> {
    fn from_iter<I: IntoIterator<Item = T>>(values: I) -> Self {
        let mut list = Self::default();
        let nodes = values.into_iter().map(|value| Box::new(Node { next: None, value }));
        nodes.for_each(|node| list.push_back(Box::leak(node)));
        list
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nodes_come_out_in_order() {
        let mut list: List<u32> = (1..3).collect();
        list.push_front(Box::leak(Box::default()));
        list.append(List::default());
        list.append((3..5).collect());
        let values: Vec<_> = std::iter::from_fn(|| list.pop_front()).map(|it| it.value).collect();
        assert_eq!(values, [0, 1, 2, 3, 4]);
    }
}
