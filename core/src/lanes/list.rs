//! Doubly linked lists, threaded through an array by index.

/// The index that means "no node".
pub(super) const NONE: u32 = u32::MAX;

/// A value that is on at most one list at a time.
#[derive(Clone, Copy, Debug)]
pub(super) struct Node<T> {
    previous: u32,
    pub(super) next: u32,
    pub(super) value: T,
}

impl<T> Node<T> {
    pub(super) fn new(value: T) -> Self {
        Self { previous: NONE, next: NONE, value }
    }
}

/// A list's two ends. `tail` means nothing if it is empty, and the head's `previous` never does.
#[derive(Clone, Copy, Debug)]
pub(super) struct List {
    pub(super) head: u32,
    tail: u32,
}

impl List {
    pub(super) const EMPTY: Self = Self { head: NONE, tail: NONE };

    #[inline]
    pub(super) fn front(&self) -> Option<u32> {
        (self.head != NONE).then_some(self.head)
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.head == NONE
    }

    #[inline(always)]
    pub(super) fn push_back<T>(&mut self, nodes: &mut [Node<T>], index: u32) {
        let node = &mut nodes[index as usize];
        (node.previous, node.next) = (self.tail, NONE);
        match self.head {
            NONE => self.head = index,
            _ => nodes[self.tail as usize].next = index,
        }
        self.tail = index;
    }

    #[inline(always)]
    pub(super) fn pop_front<T>(&mut self, nodes: &[Node<T>]) -> Option<u32> {
        let next = nodes.get(self.head as usize)?.next;
        Some(core::mem::replace(&mut self.head, next))
    }

    pub(super) fn remove<T>(&mut self, nodes: &mut [Node<T>], index: u32) {
        let Node { previous, next, .. } = nodes[index as usize];
        *(if self.head == index { &mut self.head } else { &mut nodes[previous as usize].next }) =
            next;
        *nodes.get_mut(next as usize).map_or(&mut self.tail, |node| &mut node.previous) = previous;
    }

    /// The list's length, or `None` if it loops or its two directions disagree.
    pub(super) fn checked_len<T>(&self, nodes: &[Node<T>]) -> Option<usize> {
        let (mut len, mut previous, mut index) = (0, NONE, self.head);
        while index != NONE {
            let is_sound =
                |node: &&Node<T>| len < nodes.len() && (len == 0 || node.previous == previous);
            let node = nodes.get(index as usize).filter(is_sound)?;
            (len, previous, index) = (len + 1, index, node.next);
        }
        (len == 0 || previous == self.tail).then_some(len)
    }
}
