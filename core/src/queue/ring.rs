//! A bounded MPSC queue of indices.

use alloc::collections::TryReserveError;
use alloc::vec::Vec;
use core::fmt;

use super::{Closed, Wake};
use crate::sync::{AtomicU32, AtomicU64, Backoff, CachePadded, Ordering, fence};

const INDEX: u64 = Ring::MAX_INDICES as u64 - 1;
/// The slot holds an index. The first slot of a lap that does not is the *tail*.
const FILLED: u64 = 1 << 24;
/// The index is the first of a batch.
const BATCH: u64 = 1 << 25;
/// The consumer has a message that is not an index.
const NUDGED: u64 = 1 << 26;
/// In the tail: the consumer sleeps, or is about to. Whoever clears this wakes it.
const ASLEEP: u64 = 1 << 27;
/// In the tail: it is never filled.
const CLOSED: u64 = 1 << 28;
const ONE_LAP: u64 = 1 << 29;
const LAP: u64 = !(ONE_LAP - 1);

/// How many indices of a batch one cache miss brings.
const BLOCK: usize = 8;
const NONE: u32 = u32::MAX;

/// Hands indices into an array of yours from any number of threads to one.
///
/// The consumer learns many indices from one cache line, so it can fetch scattered items at once,
/// where a linked queue takes their misses one after another. A push is one CAS, on the slot
/// itself: a producer that stops at any point hides nothing and delays nobody, and pushes keep
/// their order across threads. Sleeping is as for [`Queue`](super::Queue).
///
/// An index may be in the ring, or in a batch, only once at a time, so the ring is never full. If
/// that is broken, or the [`Cursor`] is not its only one, indices are lost or repeated.
///
/// ```
/// use pinlane_core::queue::{Cursor, Ring};
///
/// let (ring, mut cursor, mut seen) = (Ring::new(8)?, Cursor::new(), Vec::new());
/// ring.push(5).expect("the ring is open");
/// ring.push(2).expect("the ring is open");
/// ring.drain(&mut cursor, |index| seen.push(index));
/// assert_eq!(seen, [5, 2]);
/// # Ok::<(), std::collections::TryReserveError>(())
/// ```
pub struct Ring {
    /// ```text
    /// | lap: 35 bits | CLOSED | ASLEEP | NUDGED | BATCH | FILLED | index: 24 bits |
    /// ```
    /// A word of an earlier lap counts as empty, so the consumer need not clear what it has read.
    slots: Vec<AtomicU64>,
    /// By index: the indices that follow it in its batch. The last of a block has the next block.
    blocks: Vec<Block>,
    /// A position at or before the tail: a lap, as in a slot, plus the number of a slot.
    hint: CachePadded<AtomicU64>,
}

#[repr(align(32))]
struct Block([AtomicU32; BLOCK]);

/// How far the consumer of a [`Ring`] has read.
#[derive(Debug, Default)]
pub struct Cursor(u64);

impl Cursor {
    /// At the start of a new ring.
    pub const fn new() -> Self {
        Self(0)
    }
}

/// Indices that were [staged](Ring::stage), to be pushed in one step.
#[derive(Clone, Copy, Debug, Default)]
pub struct Batch {
    first: u32,
    /// The index whose block is being filled.
    owner: u32,
    len: usize,
}

/// What a [drain](Ring::drain) found besides indices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Drained {
    /// The ring was nudged or closed since the last drain.
    pub was_nudged: bool,
    /// The ring is closed, so no index will follow.
    pub is_final: bool,
}

/// The bits of `word` below its lap, or 0 if it is of an earlier lap than `position`.
#[inline]
fn contents(word: u64, position: u64) -> u64 {
    if word & LAP == position & LAP { word & !LAP } else { 0 }
}

impl Ring {
    /// The most indices that a ring can be made for.
    pub const MAX_INDICES: u32 = 1 << 24;

    /// An open, empty ring for the indices below `count`. It allocates 40 bytes for each.
    ///
    /// # Errors
    /// If there is no memory.
    ///
    /// # Panics
    /// If `count` is above [`MAX_INDICES`](Self::MAX_INDICES).
    pub fn new(count: u32) -> Result<Self, TryReserveError> {
        assert!(count <= Self::MAX_INDICES, "a ring has at most 2^24 indices");
        let block = || Block(core::array::from_fn(|_| AtomicU32::new(NONE)));
        Ok(Self {
            // One more, so that there is a tail even when every index is queued.
            slots: crate::try_vec(count as usize + 1, || AtomicU64::new(LAP | FILLED))?,
            blocks: crate::try_vec(count as usize, block)?,
            hint: CachePadded::new(AtomicU64::new(0)),
        })
    }

    #[inline]
    fn slot(&self, position: u64) -> &AtomicU64 {
        &self.slots[(position & !LAP) as usize]
    }

    #[inline]
    fn after(&self, position: u64) -> u64 {
        let is_last = (position & !LAP) as usize + 1 == self.slots.len();
        if is_last { (position & LAP).wrapping_add(ONE_LAP) } else { position + 1 }
    }

    /// A stale one only lengthens the search for the tail.
    #[inline]
    fn hint(&self) -> u64 {
        // Ordering: Acquire shows the slots that we skip to any drain that follows our push, which
        // would otherwise stop at one; pairs with the store in `try_update`.
        self.hint.load(Ordering::Acquire)
    }

    /// Makes `new` the contents of the tail, if that is at `position` and still has `word`.
    #[inline(always)]
    fn try_update(&self, position: u64, word: u64, new: u64) -> Result<u64, u64> {
        let (slot, new) = (self.slot(position), position & LAP | new);
        let tail = if new & FILLED == 0 { position } else { self.after(position) };
        // Ordering: Release publishes the item or the message, so this writes even if the bits are
        // up already; pairs with the Acquire accesses in `drain`.
        let updated = slot.compare_exchange_weak(word, new, Ordering::Release, Ordering::Relaxed);
        // Ordering: Release pairs with the load in `hint`.
        updated.inspect(|_| self.hint.store(tail, Ordering::Release))
    }

    /// Fills the tail, unless the ring is closed. It is usually at the hint, with no flag.
    #[inline(always)]
    fn fill(&self, bits: u64) -> Option<Wake> {
        let position = self.hint();
        // Ordering: a stale word only fails the CAS.
        let word = self.slot(position).load(Ordering::Relaxed);
        let is_unused = (word.wrapping_add(ONE_LAP) ^ position) & LAP == 0;
        if is_unused && self.try_update(position, word, FILLED | bits).is_ok() {
            return Some(Wake::NotNeeded);
        }
        self.update_tail(FILLED | bits, CLOSED)
    }

    /// Finds the tail and adds `bits`, if there are any, unless it has one of `unless`.
    fn update_tail(&self, bits: u64, unless: u64) -> Option<Wake> {
        let (mut backoff, mut position) = (Backoff::new(), self.hint());
        let mut word = self.slot(position).load(Ordering::Relaxed);
        loop {
            if (word & LAP).wrapping_sub(position & LAP).cast_signed() > 0 {
                // Other producers have lapped us. Ordering: as in `hint`; pairs with their CAS.
                fence(Ordering::Acquire);
                position = word & LAP | position & !LAP;
            }
            let old = contents(word, position);
            if old & FILLED != 0 {
                position = self.after(position);
                word = self.slot(position).load(Ordering::Relaxed);
            } else if old & unless != 0 || bits == 0 {
                return (old & unless == 0).then_some(Wake::NotNeeded);
            } else if let Err(current) = self.try_update(position, word, old & !ASLEEP | bits) {
                // Another producer won, or the consumer changed a flag.
                backoff.spin();
                word = current;
            } else {
                return Some(if old & ASLEEP == 0 { Wake::NotNeeded } else { Wake::Needed });
            }
        }
    }

    /// Adds `index` at the back. Lock-free; does not allocate.
    ///
    /// # Errors
    /// If the ring is closed.
    ///
    /// # Panics
    /// If the ring was not made for such an index.
    #[inline(always)]
    pub fn push(&self, index: u32) -> Result<Wake, Closed<u32>> {
        assert!((index as usize) < self.blocks.len(), "the index is beyond the ring's");
        self.fill(index.into()).ok_or(Closed(index))
    }

    /// Adds `index` to `batch`, which the consumer cannot see yet. Wait-free; panics as `push` does.
    #[inline]
    pub fn stage(&self, batch: &mut Batch, index: u32) {
        assert!((index as usize) < self.blocks.len(), "the index is beyond the ring's");
        self.set_next(batch, index);
        if batch.len == 0 {
            batch.first = index;
        }
        if batch.len.is_multiple_of(BLOCK) {
            batch.owner = index;
        }
        batch.len += 1;
    }

    #[inline]
    fn set_next(&self, batch: &Batch, index: u32) {
        if let Some(place) = batch.len.checked_sub(1) {
            // Ordering: the CAS that pushes the batch publishes this.
            self.blocks[batch.owner as usize].0[place % BLOCK].store(index, Ordering::Relaxed);
        }
    }

    /// Adds all of `batch` in one step, with nothing in between. Lock-free; does not allocate.
    ///
    /// # Errors
    /// If the ring is closed, and the batch is not empty.
    #[inline]
    pub fn push_batch(&self, batch: Batch) -> Result<Wake, Closed<Batch>> {
        if batch.len == 0 {
            return Ok(Wake::NotNeeded);
        }
        self.set_next(&batch, NONE);
        self.fill(BATCH | u64::from(batch.first)).ok_or(Closed(batch))
    }

    /// Gives `visit` the indices of a batch that will not be pushed.
    pub fn unstage(&self, batch: Batch, mut visit: impl FnMut(u32)) {
        if batch.len > 0 {
            self.set_next(&batch, NONE);
            self.visit_batch(batch.first, &mut visit);
        }
    }

    #[inline]
    fn visit_batch(&self, mut index: u32, visit: &mut impl FnMut(u32)) {
        while let Some(Block(block)) = self.blocks.get(index as usize) {
            // Read first: once it is visited, its owner may be staged again.
            for next in block.each_ref().map(|next| next.load(Ordering::Relaxed)) {
                visit(core::mem::replace(&mut index, next));
                if next == NONE {
                    return;
                }
            }
        }
    }

    /// Tells the consumer to look at something outside the ring, even if that is closed.
    ///
    /// The drain that finds the nudge sees all that the caller wrote before, and no earlier drain
    /// finds an index that is pushed afterwards. Lock-free; does not allocate.
    pub fn nudge(&self) -> Wake {
        self.update_tail(NUDGED, 0).unwrap_or(Wake::NotNeeded)
    }

    /// Refuses every later push, and nudges the consumer. Lock-free; does not allocate.
    pub fn close(&self) -> Wake {
        self.update_tail(CLOSED | NUDGED, 0).unwrap_or(Wake::NotNeeded)
    }

    /// Whether the ring is closed. Only `false` can go stale. Lock-free; does not allocate.
    pub fn is_closed(&self) -> bool {
        self.update_tail(0, CLOSED).is_none()
    }

    /// Gives `visit` every index, oldest first, and counts as awake again.
    ///
    /// Lock-free; does not allocate. It writes to the ring only after a nudge or a sleep.
    #[inline(always)]
    pub fn drain(&self, cursor: &mut Cursor, mut visit: impl FnMut(u32)) -> Drained {
        // In locals, since the compiler cannot tell that `visit` leaves them alone.
        let (slots, mut flags, mut position) = (&*self.slots, 0, cursor.0);
        loop {
            let slot = &slots[(position & !LAP) as usize];
            // Ordering: Acquire receives items and messages; pairs with the CAS in `try_update`.
            let word = slot.load(Ordering::Acquire);
            let found = contents(word, position);
            flags |= found;
            if found & FILLED != 0 {
                position = self.after(position);
                cursor.0 = position;
                match found & BATCH {
                    0 => visit((found & INDEX) as u32),
                    _ => self.visit_batch((found & INDEX) as u32, &mut visit),
                }
                continue;
            }
            let calm = word & !(NUDGED | ASLEEP);
            // Ordering: Acquire receives the message of a nudge that came after the load, and left
            // the word as it was; pairs with the CAS in `try_update`.
            if found & (NUDGED | ASLEEP) == 0
                || slot.compare_exchange(word, calm, Ordering::Acquire, Ordering::Relaxed).is_ok()
            {
                return Drained { was_nudged: flags & NUDGED != 0, is_final: flags & CLOSED != 0 };
            }
        }
    }

    /// Whether there is no index to drain. Only `true` can go stale. Wait-free.
    #[inline]
    pub fn is_empty(&self, cursor: &Cursor) -> bool {
        contents(self.slot(cursor.0).load(Ordering::Relaxed), cursor.0) & FILLED == 0
    }

    /// Announces that the consumer will sleep, unless there is something to drain first.
    ///
    /// After `true`, the next push, nudge or close is told to wake it. Wait-free.
    #[must_use = "the consumer must not sleep if this is false"]
    pub fn try_sleep(&self, cursor: &Cursor) -> bool {
        let slot = self.slot(cursor.0);
        let word = slot.load(Ordering::Relaxed);
        let found = contents(word, cursor.0);
        let asleep = cursor.0 & LAP | found | ASLEEP;
        // Ordering: pushes and sleep share one word, whose own order decides which came first.
        found & (FILLED | NUDGED) == 0
            && slot.compare_exchange(word, asleep, Ordering::Relaxed, Ordering::Relaxed).is_ok()
    }
}

impl fmt::Debug for Ring {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Ring").field("indices", &self.blocks.len()).finish_non_exhaustive()
    }
}
