//! One entry's place in the index, and the word that says who may use it.

use core::ops::Range;
use core::ptr;

use super::{Arc, Rights, Shared, Stamp};
use crate::sync::{AtomicPtr, AtomicU32, AtomicU64, AtomicUsize, Ordering, UnsafeCell};

/// ```text
/// | tag: 32 | OCCUPIED | LIVE | READY | KEPT | holders: 28 |
/// ```
///
/// The tag rises with each hit and with each entry that the node is reused for. So a CAS that
/// succeeds shows that the range which was read since the load is this entry's, and the tags add up
/// to a count of hits that costs no write of its own.
#[derive(Clone, Copy, Debug)]
pub(super) struct State(u64);

const HOLDERS: u64 = (1 << 28) - 1;
/// It becomes idle, not retiring, when its last holder goes.
const KEPT: u64 = 1 << 28;
/// It has its value.
const READY: u64 = 1 << 29;
/// It has been neither invalidated nor evicted.
const LIVE: u64 = 1 << 30;
/// It is not vacant.
const OCCUPIED: u64 = 1 << 31;
const TAG: u64 = 1 << 32;

impl State {
    #[inline]
    fn has(self, flags: u64) -> bool {
        self.0 & flags == flags
    }

    #[inline]
    fn holders(self) -> u64 {
        self.0 & HOLDERS
    }

    #[inline]
    pub(super) fn tag(self) -> u32 {
        (self.0 / TAG) as u32
    }

    pub(super) fn is_held(self) -> bool {
        self.holders() > 0
    }

    pub(super) fn is_pending(self) -> bool {
        self.has(LIVE) && !self.has(READY) && self.is_held()
    }

    /// Whether a hit may hold it: it is live and ready, and either kept or held. The order of the
    /// fields makes that one comparison.
    #[inline]
    pub(super) fn is_available(self) -> bool {
        self.0 as u32 > (OCCUPIED | LIVE | READY) as u32
    }

    pub(super) fn is_idle(self) -> bool {
        self.has(LIVE | KEPT) && self.holders() == 0
    }

    pub(super) fn is_retiring(self) -> bool {
        self.holders() == 0 && !self.has(LIVE | KEPT) && self.has(OCCUPIED)
    }

    /// Only forgotten holds come near the limit. Half of the field is left for threads that race.
    #[inline]
    fn check_holders(self) {
        assert!(self.holders() <= HOLDERS / 2, "an entry has too many holders");
    }
}

/// What a hit touches comes first, on a cache line that no other node shares.
#[repr(C, align(64))]
pub(super) struct Node<T> {
    state: AtomicU64,
    /// Atomic, like the rights, because a reader may look while the node is being reused.
    bounds: [AtomicUsize; 2],
    rights: AtomicU32,
    last_used: AtomicU64,
    /// The writer's own: the stamp under which it has queued the entry for eviction.
    pub(super) queued_at: AtomicU64,
    /// The next of the stale or the vacant nodes.
    pub(super) next: AtomicPtr<Self>,
    /// The node that was allocated before this one.
    pub(super) older: AtomicPtr<Self>,
    /// Written by whoever has the entry alone: while it is pending, retiring or vacant.
    pub(super) content: UnsafeCell<Content<T>>,
}

pub(super) struct Content<T> {
    pub(super) value: Option<T>,
    /// Keeps the node allocated for as long as it is occupied.
    pub(super) index: Option<Arc<Shared<T>>>,
}

impl<T> Node<T> {
    pub(super) fn new() -> Self {
        Self {
            state: AtomicU64::new(0),
            bounds: [AtomicUsize::new(0), AtomicUsize::new(0)],
            rights: AtomicU32::new(0),
            last_used: AtomicU64::new(0),
            queued_at: AtomicU64::new(0),
            next: AtomicPtr::new(ptr::null_mut()),
            older: AtomicPtr::new(ptr::null_mut()),
            content: UnsafeCell::new(Content { value: None, index: None }),
        }
    }

    #[inline]
    pub(super) fn state(&self) -> State {
        // Ordering: Acquire receives the range, the value or its destructor's work; pairs with the
        // Release in `occupy`, `make_ready`, `release` and `vacate`.
        State(self.state.load(Ordering::Acquire))
    }

    /// The range of the entry that `state` last showed, or bounds of a later one.
    #[inline]
    pub(super) fn range(&self) -> Range<usize> {
        // Ordering: Acquire tells `is_retiring`, if these are a later entry's, that the earlier
        // value has gone; pairs with the Release in `occupy`.
        let [start, end] = [0, 1].map(|side| self.bounds[side].load(Ordering::Acquire));
        start..end
    }

    #[inline]
    pub(super) fn covers(&self, range: &Range<usize>, rights: Rights) -> bool {
        let ours = self.range();
        let lacking = rights.0 & !self.rights.load(Ordering::Relaxed);
        (ours.start <= range.start) & (range.end <= ours.end) & (lacking == 0)
    }

    pub(super) fn overlaps(&self, range: &Range<usize>) -> bool {
        let ours = self.range();
        ours.start < range.end && range.start < ours.end
    }

    /// Only eviction's choice depends on the stamp, so a stale one is harmless.
    pub(super) fn last_used(&self) -> Stamp {
        Stamp(self.last_used.load(Ordering::Relaxed))
    }

    #[inline]
    pub(super) fn touch(&self, now: Stamp) {
        self.last_used.store(now.0, Ordering::Relaxed);
    }

    /// Makes a vacant node pending, with one holder, and gives its state before.
    pub(super) fn occupy(&self, range: Range<usize>, rights: Rights) -> State {
        for (bound, address) in self.bounds.iter().zip([range.start, range.end]) {
            // Ordering: Release passes on that the last value has gone; pairs with `range`.
            bound.store(address, Ordering::Release);
        }
        self.rights.store(rights.0, Ordering::Relaxed);
        let before = self.state.load(Ordering::Relaxed);
        // ABA tag bump
        let tag = before.wrapping_add(TAG);
        // Ordering: Release publishes the range to `kill`; pairs with the Acquire in `state`.
        self.state.store(tag | OCCUPIED | LIVE | 1, Ordering::Release);
        State(before)
    }

    pub(super) fn make_ready(&self, keep: bool) {
        // Ordering: Release publishes the value; pairs with the Acquire in `state`.
        self.state.fetch_or(if keep { READY | KEPT } else { READY }, Ordering::Release);
    }

    /// Adds a holder if the entry serves the request, and gives its state before.
    #[inline]
    pub(super) fn try_hold(&self, range: &Range<usize>, rights: Rights) -> Option<State> {
        loop {
            let state = self.state();
            if !(state.is_available() & self.covers(range, rights)) {
                return None;
            }
            state.check_holders();
            let held = state.0.wrapping_add(TAG + 1);
            // Ordering: `state` has acquired this entry's value, and the tag shows that it is still
            // this entry. A loser starts again, since it may be another by now.
            let relaxed = Ordering::Relaxed;
            if self.state.compare_exchange_weak(state.0, held, relaxed, relaxed).is_ok() {
                return Some(state);
            }
        }
    }

    /// Adds a holder beside the caller, who is one.
    #[inline]
    pub(super) fn hold_again(&self) {
        State(self.state.load(Ordering::Relaxed)).check_holders();
        self.state.fetch_add(1, Ordering::Relaxed);
    }

    /// Takes a holder away, and says whether that leaves the entry for the caller to retire.
    #[inline]
    pub(super) fn release(&self) -> bool {
        // Ordering: Release passes our use of the value on to whoever drops it, and Acquire
        // receives the others' in case that is us; pairs with itself and the Acquire in `state`.
        let state = State(self.state.fetch_sub(1, Ordering::AcqRel) - 1);
        // The first test is implied by the second, and much shorter.
        !state.is_available() && state.is_retiring()
    }

    /// Ends hits if the entry is live and `condition` holds, and gives its state before.
    pub(super) fn kill(&self, condition: impl Fn(State) -> bool) -> Option<State> {
        loop {
            let state = self.state();
            if !state.has(LIVE) || state.is_retiring() || !condition(state) {
                return None;
            }
            // Ordering: if it is idle, `state` has acquired every holder's use, and the tag shows
            // that none has come since.
            let relaxed = Ordering::Relaxed;
            if self.state.compare_exchange_weak(state.0, state.0 & !LIVE, relaxed, relaxed).is_ok()
            {
                return Some(state);
            }
        }
    }

    /// Makes a retiring node vacant.
    pub(super) fn vacate(&self) {
        let tag = self.state.load(Ordering::Relaxed) & !(TAG - 1);
        // Ordering: Release passes on what the value's destructor did; pairs with `state`.
        self.state.store(tag, Ordering::Release);
    }
}

#[cfg(all(test, not(pinlane_loom)))]
mod tests {
    use super::*;
    use crate::ranges::Writer;

    #[test]
    fn hits_are_counted_across_the_wrap_of_a_tag() {
        let mut writer = Writer::new();
        drop(writer.insert(0..8, Rights(0), Stamp(0)).publish((), true));
        let index = writer.index().clone();
        let skipped = u64::from(u32::MAX - 2);
        index.0.nodes.iter().next().unwrap().state.fetch_add(skipped * TAG, Ordering::Relaxed);
        (0..5).for_each(|_| drop(index.get(0..8, Rights(0)).unwrap()));
        assert_eq!(writer.hits(), skipped + 5);
        index.invalidate(0..8);
        index.reap();
    }
}
