//! What the bits of one word mean. Nothing here is atomic.
//!
//! Each slot has a bit in both halves of its word, so that one CAS both takes a run and records
//! its extent, and one load can check a free.
//!
//! ```text
//! high  low
//!   0    0   free
//!   0    1   starts a run that a handle owns
//!   1    0   starts a run that is freed by index
//!   1    1   continues the run on its left
//! ```
//!
//! Slot 0 has nothing on its left, so `1 1` there marks a word of a *long* run, one that fills
//! several words. Its low half is all ones, and its high half is `order << 2 | by_index << 1 | 1`,
//! where the order is 0 in every word but the first.

/// The slots in a word.
pub(super) const SLOTS: usize = usize::BITS as usize / 2;
/// The order (log2 of the length) of a run that fills one word.
pub(super) const ORDER: u32 = SLOTS.ilog2();
/// A word with every slot free.
pub(super) const EMPTY: usize = 0;
/// A word of a long run other than its first, or one whose run is being taken or freed.
pub(super) const LONG_BODY: usize = LOW | 1 << SLOTS;

const LOW: usize = ones(SLOTS);

/// Who may free a run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Owner {
    Handle,
    Index,
}

/// What one slot is doing.
pub(super) enum Slot {
    Free,
    Inside,
    Start { len: usize, owner: Owner },
}

#[inline]
const fn ones(count: usize) -> usize {
    (1 << count) - 1
}

/// A word in which only the first `usable` slots can ever be taken.
pub(super) const fn with_usable(usable: usize) -> usize {
    if usable >= SLOTS { EMPTY } else { LOW & !ones(usable) }
}

#[inline]
fn free_slots(word: usize) -> usize {
    !(word | word >> SLOTS) & LOW
}

#[inline]
pub(super) fn is_full(word: usize) -> bool {
    free_slots(word) == 0
}

/// The first slot of the lowest free aligned run of `order`, which is at most [`ORDER`].
#[inline]
pub(super) fn find(word: usize, order: u32) -> Option<usize> {
    let mut starts = free_slots(word);
    for step in 0..order {
        starts &= (starts >> (1 << step)) & ALIGNED[step as usize];
    }
    (starts != 0).then(|| starts.trailing_zeros() as usize)
}

/// Entry `i` has a bit at every multiple of `2 << i`.
const ALIGNED: [usize; ORDER as usize] = {
    let mut masks = [0; ORDER as usize];
    let mut step = 0;
    while step < masks.len() {
        masks[step] = LOW / ones(2 << step);
        step += 1;
    }
    masks
};

/// Both bits of each slot of a run within a word.
#[inline]
pub(super) fn mask(slot: usize, len: usize) -> usize {
    (ones(len) | ones(len) << SLOTS) << slot
}

/// The bits that are set while a run within a word is taken.
#[inline]
pub(super) fn short_run(slot: usize, len: usize, owner: Owner) -> usize {
    let unset = match owner {
        Owner::Handle => 1 << SLOTS,
        Owner::Index => 1,
    };
    mask(slot, len) ^ (unset << slot)
}

/// The first word of a long run.
pub(super) fn long_head(order: u32, owner: Owner) -> usize {
    LONG_BODY | ((order as usize) << 2 | usize::from(owner == Owner::Index) << 1) << SLOTS
}

/// The bits to flip to change the [`Owner`] of the run that starts at `slot`.
#[inline]
pub(super) fn owner_bits(slot: usize, len: usize) -> usize {
    if len <= SLOTS { mask(slot, 1) } else { 2 << SLOTS }
}

#[inline]
pub(super) fn describe(word: usize, slot: usize) -> Slot {
    let owner = |by_index: usize| if by_index & 1 == 1 { Owner::Index } else { Owner::Handle };
    let high = word >> SLOTS;
    let continuing = word & high;
    if continuing & 1 == 1 {
        return match (slot, high >> 2) {
            (0, order @ 1..) => Slot::Start { len: 1 << order, owner: owner(high >> 1) },
            _ => Slot::Inside,
        };
    }
    if (continuing >> slot) & 1 == 1 {
        Slot::Inside
    } else if (free_slots(word) >> slot) & 1 == 1 {
        Slot::Free
    } else {
        let len = 1 + (continuing >> (slot + 1)).trailing_ones() as usize;
        Slot::Start { len, owner: owner(high >> slot) }
    }
}
