//! Doubly linked lists, threaded through an array by index.

/// The index that means "no node".
pub(super) const NONE: u32 = u32::MAX;

/// A value that is on at most one list at a time.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Node<T> {
    previous: u32,
    pub(super) next: u32,
    pub(super) value: T,
}

/// A list's two ends. `tail` means nothing if it is empty, and the head's `previous` never does.
#[derive(Clone, Copy, Debug)]
pub(super) struct List {
    pub(super) head: u32,
    tail: u32,
}

impl Default for List {
    fn default() -> Self {
        Self::EMPTY
    }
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
    pub(super) fn pop_front<'a, T>(
        &mut self,
        nodes: &'a mut [Node<T>],
    ) -> Option<(u32, &'a mut T)> {
        let node = nodes.get_mut(self.head as usize)?;
        Some((core::mem::replace(&mut self.head, node.next), &mut node.value))
    }

    pub(super) fn remove<T>(&mut self, nodes: &mut [Node<T>], index: u32) {
        let Node { previous, next, .. } = nodes[index as usize];
        *(if self.head == index { &mut self.head } else { &mut nodes[previous as usize].next }) =
            next;
        *nodes.get_mut(next as usize).map_or(&mut self.tail, |node| &mut node.previous) = previous;
    }

    /// Removes a node that is on one of `lists`. Only a node at an end needs to know which.
    #[cold]
    pub(super) fn remove_from_any<'a, T>(
        mut lists: impl Iterator<Item = &'a mut Self>,
        nodes: &mut [Node<T>],
        index: u32,
    ) {
        let own = lists.find(|list| !list.is_empty() && [list.head, list.tail].contains(&index));
        own.unwrap_or(&mut { Self::EMPTY }).remove(nodes, index);
    }

    /// Becomes `other`, and empties that. Word by word, since one wide load of ends that were just
    /// stored has to wait for them.
    #[inline(always)]
    pub(super) fn take_from(&mut self, other: &mut Self) {
        if !other.is_empty() {
            self.tail = other.tail;
            self.head = core::mem::replace(&mut other.head, NONE);
        }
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
