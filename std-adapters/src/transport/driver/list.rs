//! Doubly linked lists of slots, which allocate only when the slots do.

use super::slots::SlotIndex;

/// The two ends of one list.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct List {
    first: Option<SlotIndex>,
    last: Option<SlotIndex>,
}

impl List {
    #[inline]
    pub(super) fn first(&self) -> Option<SlotIndex> {
        self.first
    }
}

#[derive(Clone, Copy, Default)]
struct Link {
    previous: Option<SlotIndex>,
    next: Option<SlotIndex>,
    is_listed: bool,
}

/// The links of a family of lists. A slot is on at most one list of the family.
#[derive(Default)]
pub(super) struct Links(Vec<Link>);

impl Links {
    pub(super) fn grow_to(&mut self, slots: usize) {
        self.0.resize(slots, Link::default());
    }

    #[inline]
    pub(super) fn is_listed(&self, slot: SlotIndex) -> bool {
        self.0[slot.get()].is_listed
    }

    #[inline]
    pub(super) fn previous(&self, slot: SlotIndex) -> Option<SlotIndex> {
        self.0[slot.get()].previous
    }

    #[inline]
    pub(super) fn next(&self, slot: SlotIndex) -> Option<SlotIndex> {
        self.0[slot.get()].next
    }

    /// Does nothing to a slot that is on the list already.
    #[inline]
    pub(super) fn push_back(&mut self, list: &mut List, slot: SlotIndex) {
        if self.is_listed(slot) {
            return;
        }
        self.0[slot.get()] = Link { previous: list.last, next: None, is_listed: true };
        match list.last.replace(slot) {
            Some(last) => self.0[last.get()].next = Some(slot),
            None => list.first = Some(slot),
        }
    }

    /// As [`push_back`](Self::push_back), at the other end.
    #[inline]
    pub(super) fn push_front(&mut self, list: &mut List, slot: SlotIndex) {
        if self.is_listed(slot) {
            return;
        }
        self.0[slot.get()] = Link { previous: None, next: list.first, is_listed: true };
        match list.first.replace(slot) {
            Some(first) => self.0[first.get()].previous = Some(slot),
            None => list.last = Some(slot),
        }
    }

    /// Puts a slot that is on no list right behind `previous`, which is on this one.
    pub(super) fn insert_after(&mut self, list: &mut List, previous: SlotIndex, slot: SlotIndex) {
        let next = self.0[previous.get()].next.replace(slot);
        self.0[slot.get()] = Link { previous: Some(previous), next, is_listed: true };
        match next {
            Some(next) => self.0[next.get()].previous = Some(slot),
            None => list.last = Some(slot),
        }
    }

    /// Does nothing to a slot that is on no list.
    #[inline]
    pub(super) fn remove(&mut self, list: &mut List, slot: SlotIndex) {
        let Link { previous, next, is_listed: true } = std::mem::take(&mut self.0[slot.get()])
        else {
            return;
        };
        match previous {
            Some(previous) => self.0[previous.get()].next = next,
            None => list.first = next,
        }
        match next {
            Some(next) => self.0[next.get()].previous = previous,
            None => list.last = previous,
        }
    }
}
