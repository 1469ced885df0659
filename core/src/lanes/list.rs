//! Doubly linked lists of ops, threaded through their slots by index.

use super::schedule::Slot;

/// The index that means "no op".
pub(super) const NONE: u32 = u32::MAX;

/// A list's two ends. A slot is on at most one list at a time.
#[derive(Clone, Copy, Debug)]
pub(super) struct List {
    head: u32,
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

    /// Word by word, because one wide load of heads that were just stored has to wait for them.
    #[inline]
    pub(super) fn are_all_empty([first, second, third, fourth]: &[Self; 4]) -> bool {
        first.head & second.head & third.head & fourth.head == NONE
    }

    #[inline]
    pub(super) fn push_back(&mut self, slots: &mut [Slot], index: u32) {
        let slot = &mut slots[index as usize];
        (slot.previous, slot.next) = (self.tail, NONE);
        match self.tail {
            NONE => self.head = index,
            tail => slots[tail as usize].next = index,
        }
        self.tail = index;
    }

    #[inline]
    pub(super) fn remove(&mut self, slots: &mut [Slot], index: u32) {
        let Slot { previous, next, .. } = slots[index as usize];
        match previous {
            NONE => self.head = next,
            previous => slots[previous as usize].next = next,
        }
        match next {
            NONE => self.tail = previous,
            next => slots[next as usize].previous = previous,
        }
    }

    /// The list's length, or `None` if it loops or its two directions disagree.
    pub(super) fn checked_len(&self, slots: &[Slot]) -> Option<usize> {
        let (mut len, mut previous, mut index) = (0, NONE, self.head);
        while index != NONE {
            // A loop re-enters some slot from a second predecessor, so this check ends the walk.
            let slot = slots.get(index as usize).filter(|slot| slot.previous == previous)?;
            (len, previous, index) = (len + 1, index, slot.next);
        }
        (previous == self.tail).then_some(len)
    }
}
