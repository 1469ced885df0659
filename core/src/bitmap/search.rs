//! Taking and freeing runs in a map's words.
//!
//! The words alone say who owns a slot. The hints (where the last search for each length ended)
//! and the summary (a bit for each word that a search found full) only say where to look first,
//! so they are Relaxed, and a search reads every word before it reports that nothing is free.

use super::FreeError;
use super::storage::GROUP;
use super::word::{self, Owner, Slot};
use crate::sync::{AtomicUsize, Backoff, Ordering};

/// One hint for each order that fits in a word, and one for all long runs.
pub(super) const HINTS: usize = word::ORDER as usize + 2;

/// The words tried after the hint before the summary is worth its upkeep.
const NEARBY: usize = 4;

/// A borrowed map, whatever its storage.
#[derive(Clone, Copy)]
pub(super) struct Words<'a> {
    pub(super) slots: &'a [AtomicUsize],
    pub(super) summary: &'a [AtomicUsize],
    pub(super) hints: &'a [AtomicUsize; HINTS],
}

impl Words<'_> {
    /// Takes a run that fits in a word from where the last search ended, if there is one.
    #[inline]
    pub(super) fn take_at_hint(self, order: u32, owner: Owner) -> Option<usize> {
        self.take_at(self.hints[order as usize].load(Ordering::Relaxed), order, owner)
    }

    /// Takes a run that fits in a word from anywhere, and leaves the hint there.
    #[inline]
    pub(super) fn search(self, order: u32, owner: Owner) -> Option<usize> {
        let hint = &self.hints[order as usize];
        let from = hint.load(Ordering::Relaxed);
        let start = circle(from + 1, self.slots.len())
            .take(NEARBY)
            .find_map(|position| self.take_at(position, order, owner))
            .or_else(|| self.search_far(from, order, owner))?;
        hint.store(start / word::SLOTS, Ordering::Relaxed);
        Some(start)
    }

    #[cold]
    fn search_far(self, from: usize, order: u32, owner: Owner) -> Option<usize> {
        if self.slots.len() <= NEARBY {
            return None;
        }
        // Starting with the next group keeps the search from trying the same few words each time.
        circle(from / GROUP + 1, self.summary.len())
            .find_map(|group| self.search_group(group, order, owner))
            .or_else(|| {
                // A free that raced with a search may have left its word marked full.
                let start = (0..self.slots.len()).find_map(|at| self.take_at(at, order, owner))?;
                self.unmark(start / word::SLOTS);
                Some(start)
            })
    }

    /// Tries the words of a group that are not marked full, and marks those that turn out to be.
    fn search_group(self, group: usize, order: u32, owner: Owner) -> Option<usize> {
        let mut untried = !self.summary[group].load(Ordering::Relaxed);
        let (mut full, mut start) = (0, None);
        while untried != 0 && start.is_none() {
            let bit = untried.trailing_zeros() as usize;
            untried &= untried - 1;
            let position = group * GROUP + bit;
            let Some(cell) = self.slots.get(position) else { break };
            if word::is_full(cell.load(Ordering::Relaxed)) {
                full |= 1 << bit;
            } else {
                start = self.take_at(position, order, owner);
            }
        }
        if full != 0 {
            self.summary[group].fetch_or(full, Ordering::Relaxed);
        }
        start
    }

    /// Takes the lowest free slot. It trusts the summary, so each free needs [`Self::unmark_exactly`].
    pub(super) fn take_lowest(self, owner: Owner) -> Option<usize> {
        self.summary.iter().enumerate().find_map(|(group, marks)| {
            let mut untried = !marks.load(Ordering::Relaxed);
            while untried != 0 {
                let bit = untried.trailing_zeros() as usize;
                untried &= untried - 1;
                let position = group * GROUP + bit;
                let cell = self.slots.get(position)?;
                if let Some(slot) = self.take_at(position, 0, owner) {
                    return Some(slot);
                }
                // Ordering: Acquire shows us each free that has cleared this mark already, which
                // would otherwise stay hidden; pairs with the Release in `unmark_exactly`.
                marks.fetch_or(1 << bit, Ordering::Acquire);
                if !word::is_full(cell.load(Ordering::Relaxed)) {
                    marks.fetch_and(!(1 << bit), Ordering::Relaxed);
                }
            }
            None
        })
    }

    /// Clears the mark of a slot that was just freed, even against a search that is setting it.
    pub(super) fn unmark_exactly(self, slot: usize) {
        let position = slot / word::SLOTS;
        // Ordering: Release shows the free to a search that marks the word after this; pairs with
        // the Acquire in `take_lowest`.
        self.summary[position / GROUP].fetch_and(!(1 << (position % GROUP)), Ordering::Release);
    }

    /// Takes one slot, reading each word with a read-modify-write, which is never stale.
    pub(super) fn sweep(self, owner: Owner) -> Option<usize> {
        self.slots.iter().enumerate().find_map(|(position, cell)| {
            let slot = claim(cell, cell.fetch_or(0, Ordering::Relaxed), 0, owner)?;
            Some(position * word::SLOTS + slot)
        })
    }

    #[inline]
    fn take_at(self, position: usize, order: u32, owner: Owner) -> Option<usize> {
        let cell = self.slots.get(position)?;
        let slot = claim(cell, cell.load(Ordering::Relaxed), order, owner)?;
        Some(position * word::SLOTS + slot)
    }

    /// Takes a run that fills several words.
    pub(super) fn take_long(self, order: u32, owner: Owner) -> Option<usize> {
        let span = 1 << (order - word::ORDER);
        let hint = &self.hints[HINTS - 1];
        let position = circle(hint.load(Ordering::Relaxed) / span, self.slots.len() / span)
            .map(|run| run * span)
            .find(|&position| claim_whole(&self.slots[position..position + span]))?;
        self.slots[position].store(word::long_head(order, owner), Ordering::Relaxed);
        hint.store(position, Ordering::Relaxed);
        Some(position * word::SLOTS)
    }

    /// Lets a run that a handle owned be freed by index.
    #[inline]
    pub(super) fn detach(self, start: usize, len: usize) {
        let bits = word::owner_bits(start % word::SLOTS, len);
        self.slots[start / word::SLOTS].fetch_xor(bits, Ordering::Relaxed);
    }

    /// Frees a run that the caller is known to own.
    #[inline]
    pub(super) fn free_owned(self, start: usize, len: usize) {
        let position = start / word::SLOTS;
        if len > word::SLOTS {
            return self.free_long(position, len / word::SLOTS);
        }
        // Ordering: Release passes our use of the slots on to their next owner; pairs with the
        // Acquire in `claim` or `claim_whole`.
        self.slots[position].fetch_and(!word::mask(start % word::SLOTS, len), Ordering::Release);
        self.unmark(position);
    }

    /// Frees the run at `index`, which is in range, if it is as the caller says.
    #[inline]
    pub(super) fn free_checked(self, index: usize, given: usize) -> Result<(), FreeError> {
        let (position, slot) = (index / word::SLOTS, index % word::SLOTS);
        let cell = &self.slots[position];
        let mut seen = cell.load(Ordering::Relaxed);
        loop {
            match word::describe(seen, slot) {
                Slot::Free => return Err(FreeError::AlreadyFree { index }),
                Slot::Inside => return Err(FreeError::InsideRun { index }),
                Slot::Start { owner: Owner::Handle, .. } => {
                    return Err(FreeError::HeldByHandle { index });
                }
                Slot::Start { len: actual, .. } if actual != given => {
                    return Err(FreeError::WrongLength { index, given, actual });
                }
                Slot::Start { .. } => {}
            }
            // A long run first loses its head, so that only one of two racing frees goes on.
            let long = given > word::SLOTS;
            let next = if long { word::LONG_BODY } else { seen & !word::mask(slot, given) };
            // Ordering: Release, as in `free_owned`; pairs with `claim` or `claim_whole`.
            match cell.compare_exchange_weak(seen, next, Ordering::Release, Ordering::Relaxed) {
                Ok(_) if long => self.free_long(position, given / word::SLOTS),
                Ok(_) => self.unmark(position),
                // A neighbour changed, or another free of this run won: check again.
                Err(now) => {
                    seen = now;
                    continue;
                }
            }
            return Ok(());
        }
    }

    fn free_long(self, first: usize, span: usize) {
        // Last word first: a taker starts at the first, and then finds the rest free too.
        for position in (first..first + span).rev() {
            // Ordering: Release, as in `free_owned`; pairs with `claim` or `claim_whole`.
            self.slots[position].store(word::EMPTY, Ordering::Release);
            self.unmark(position);
        }
    }

    #[inline]
    fn unmark(self, position: usize) {
        let (marks, bit) = (&self.summary[position / GROUP], 1 << (position % GROUP));
        if marks.load(Ordering::Relaxed) & bit != 0 {
            marks.fetch_and(!bit, Ordering::Relaxed);
        }
    }
}

/// Every number below `count` once, from `first` round to just before it.
#[inline]
fn circle(first: usize, count: usize) -> impl Iterator<Item = usize> {
    let first = first.min(count);
    (first..first + count).map(move |at| if at < count { at } else { at - count })
}

/// Takes a run within one word, last read as `seen`, and returns its first slot.
#[inline]
fn claim(cell: &AtomicUsize, mut seen: usize, order: u32, owner: Owner) -> Option<usize> {
    let mut backoff = Backoff::new();
    loop {
        let slot = word::find(seen, order)?;
        let next = seen | word::short_run(slot, 1 << order, owner);
        // Ordering: Acquire receives the last owner's use of the slots; pairs with the Release in
        // `free_owned`, `free_checked` or `free_long`.
        match cell.compare_exchange_weak(seen, next, Ordering::Acquire, Ordering::Relaxed) {
            Ok(_) => return Some(slot),
            Err(now) => seen = now,
        }
        backoff.spin();
    }
}

/// Takes every one of `cells`, or none.
fn claim_whole(cells: &[AtomicUsize]) -> bool {
    if cells.iter().any(|cell| cell.load(Ordering::Relaxed) != word::EMPTY) {
        return false;
    }
    let lost = cells.iter().position(|cell| {
        // Ordering: Acquire, as in `claim`; pairs with the same three frees.
        cell.compare_exchange(word::EMPTY, word::LONG_BODY, Ordering::Acquire, Ordering::Relaxed)
            .is_err()
    });
    for cell in &cells[..lost.unwrap_or(0)] {
        // A store would cut the next owner off from the last one's Release; a swap does not.
        cell.swap(word::EMPTY, Ordering::Relaxed);
    }
    lost.is_none()
}
