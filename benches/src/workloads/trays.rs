//! Carries handles between threads a tray at a time, which costs every contender the same.

use std::mem;

use crossbeam_queue::ArrayQueue;
use crossbeam_utils::Backoff;

/// Handles in a full tray.
pub(super) const TRAY: usize = 256;

pub(super) struct Trays<T> {
    pub(super) full: Pile<T>,
    pub(super) empty: Pile<T>,
}

impl<T> Trays<T> {
    /// Makes `empty` empty trays, with room for `held` more that threads start out with.
    pub(super) fn new(empty: usize, held: usize) -> Self {
        let [full_pile, empty_pile] = [(); 2].map(|()| Pile(ArrayQueue::new(empty + held)));
        (0..empty).for_each(|_| empty_pile.put(tray()));
        Self { full: full_pile, empty: empty_pile }
    }
}

pub(super) fn tray<T>() -> Vec<T> {
    Vec::with_capacity(TRAY)
}

pub(super) struct Pile<T>(ArrayQueue<Vec<T>>);

impl<T> Pile<T> {
    pub(super) fn take(&self) -> Option<Vec<T>> {
        self.0.pop()
    }

    pub(super) fn put(&self, tray: Vec<T>) {
        assert!(self.0.push(tray).is_ok(), "a pile has room for every tray");
    }

    /// Replaces `tray` with one from this pile, and puts it on `other`. If there is none, waits
    /// a little longer each time and returns false.
    #[inline(never)]
    pub(super) fn exchange(&self, tray: &mut Vec<T>, other: &Self, backoff: &Backoff) -> bool {
        let Some(next) = self.take() else {
            backoff.snooze();
            return false;
        };
        other.put(mem::replace(tray, next));
        backoff.reset();
        true
    }
}
