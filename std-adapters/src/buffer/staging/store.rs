//! What a take does when its own bin is empty, and when to reserve and release segments.

use std::collections::BTreeSet;
use std::marker::PhantomData;
use std::sync::Mutex;

use pinlane_core::bins::{Bins, Item, Writer};

use super::StagingError;
use super::class::{BINS, Class, GRANULE, UNCLASSED_BIN};
use super::heap::{Heap, Piece, Shape};
use crate::buffer::reentry::CalloutLock;
use crate::buffer::supply::{Supply, SupplyError, whole_pages};
use crate::buffer::{Exposure, Region};
use crate::deferred;
use crate::fork::Origin;
use crate::lock::lock;
use crate::memory::MemoryError;

/// How much memory a [`Staging`](super::Staging) allocator has, and how much of it is in use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct StagingStats {
    /// The bytes in all segments.
    pub reserved_bytes: usize,
    /// The lengths of the live blocks, added up.
    pub live_bytes: usize,
    /// The number of segments.
    pub segments: usize,
    /// How many blocks have been cut from a segment so far. Every other take was lock-free.
    pub blocks_cut: u64,
}

/// Adding up the live bytes visits every descriptor, so it waits until it costs at most this many
/// visits for each block merged since the last time.
const VISITS_PER_MERGE: usize = 64;

/// Whole pages, once built.
#[derive(Clone, Copy, Debug)]
pub(super) struct Limits {
    pub(super) segment_size: usize,
    pub(super) max_bytes: usize,
}

/// What the clones of an allocator share. Lock `growth` before `state`.
pub(super) struct Store<E> {
    pub(super) bins: Bins<Piece>,
    pub(super) limits: Limits,
    /// In a forked child, both locks may be held for good.
    pub(super) origin: Origin,
    /// Never held across a call to a memory source, or to a domain except for its `info`.
    state: Mutex<State>,
    /// Held while segments are added or released, so that the cap holds at every moment.
    growth: CalloutLock<Supply>,
    exposure: PhantomData<E>,
}

struct State {
    heap: Heap,
    writer: Writer<Piece>,
    cut: u64,
    /// Blocks merged for the sake of another size since the live bytes were last added up.
    merged: usize,
    /// The classes that have lost a block that way.
    robbed: BTreeSet<Class>,
    /// A size at which a spare segment was refused, so that it is not asked for again and again.
    refused_at: Option<usize>,
}

impl<E: Exposure> Store<E> {
    pub(super) fn new(limits: Limits, supply: Supply) -> Self {
        let (bins, writer) = Bins::new(BINS);
        let (heap, robbed) = Default::default();
        let state = Mutex::new(State { heap, writer, cut: 0, merged: 0, robbed, refused_at: None });
        let (origin, growth) = (Origin::current(), CalloutLock::new(supply));
        Self { bins, limits, origin, state, growth, exposure: PhantomData }
    }

    /// Finds at least `len` bytes aligned to `align`, a power of two, wherever they may be.
    #[cold]
    #[inline(never)]
    pub(super) fn find(&self, len: usize, align: usize) -> Result<Item<Piece>, StagingError> {
        let max_bytes = self.limits.max_bytes;
        if len > max_bytes {
            return Err(StagingError::TooLarge { len, limit: max_bytes });
        }
        if let Some(class) = Class::of(len, align) {
            let steal = |class: Class| {
                let home = class.own_bin();
                class.bins().find_map(|bin| self.bins.steal(bin, home))
            };
            let reuse = || class.and_stand_in(align).find_map(steal);
            if let Some(piece) = reuse().or_else(|| deferred::poll_streams().then(reuse)?) {
                return Ok(piece);
            }
            let shape = Shape { size: class.size(), align: class.align() };
            if let Some(piece) = self.cut_or_grow(len, shape, Some(class))? {
                return Ok(piece);
            }
            // Under a tight cap the exact size may fit where the class does not.
        }
        deferred::poll_streams();
        let shape = Shape { size: len.max(1).next_multiple_of(GRANULE), align: align.max(GRANULE) };
        self.cut_or_grow(len, shape, None)?.ok_or(StagingError::AtCap { len, max_bytes })
    }

    /// `None` means that the cap leaves no room.
    fn cut_or_grow(
        &self,
        len: usize,
        shape: Shape,
        class: Option<Class>,
    ) -> Result<Option<Item<Piece>>, StagingError> {
        let bin = class.map_or(UNCLASSED_BIN, Class::own_bin);
        let mut state = lock(&self.state);
        if let Some(piece) = state.cut(&self.bins, shape) {
            let item = state.describe(piece, bin)?;
            let cramped = class.is_some_and(|class| state.is_cramped(class, self.limits));
            drop(state);
            if cramped {
                self.add_spare_segment();
            }
            return Ok(Some(item));
        }
        drop(state);
        let supply = self.growth.lock().ok_or(StagingError::Reentered { len })?;
        self.grow(&supply, shape, bin)
    }

    fn grow(
        &self,
        supply: &Supply,
        shape: Shape,
        bin: usize,
    ) -> Result<Option<Item<Piece>>, StagingError> {
        let mut state = lock(&self.state);
        // The thread that had the lock before us may have made room.
        if let Some(piece) = state.cut(&self.bins, shape) {
            return state.describe(piece, bin).map(Some);
        }
        let room = self.limits.max_bytes - state.heap.reserved();
        let (needed, empty) = (whole_pages(shape.size), state.heap.empty_bytes());
        let Some(needed) = needed.filter(|&needed| needed <= room + empty) else { return Ok(None) };
        // No empty segment suits, so they make way: before the new one only if the cap says so.
        let displaced = state.heap.remove_empty(needed.saturating_sub(room), |_| true);
        let room = self.limits.max_bytes - state.heap.reserved();
        let usual = self.limits.segment_size.min(room);
        // The first is whole, since one block does not yet show which sizes will follow.
        let size =
            needed.max(if state.heap.segments() == 0 { usual } else { fitted(usual, shape) });
        drop(state);
        drop(displaced);

        let region = new_segment::<E>(supply, size, shape.align)?;
        let mut state = lock(&self.state);
        state.heap.add(region, size);
        let piece = state.heap.cut(shape).expect("the new segment has the size and the alignment");
        let item = state.describe(piece, bin);
        let displaced = state.heap.remove_empty(size.min(empty), |_| true);
        drop(state);
        drop(displaced);
        item.map(Some)
    }

    /// Nobody waits for this segment, so a busy lock or a refusal only means that there is none.
    fn add_spare_segment(&self) {
        let Some(supply) = self.growth.try_lock() else { return };
        if !lock(&self.state).may_add_spare(self.limits) {
            return;
        }
        let size = self.limits.segment_size;
        match new_segment::<E>(&supply, size, 1) {
            Ok(region) => lock(&self.state).heap.add(region, size),
            Err(error) => {
                tracing::debug!(%error, "staging does without a spare segment");
                let mut state = lock(&self.state);
                state.refused_at = Some(state.heap.reserved());
            }
        }
    }

    /// `may_release` is asked about each empty segment, before another block can be cut from it.
    pub(super) fn trim(&self, may_release: impl FnMut(&Region) -> bool) -> usize {
        deferred::poll_streams();
        let Some(_growth) = self.growth.lock() else { return 0 };
        let mut state = lock(&self.state);
        for bin in 0..BINS {
            while state.merge_from(&self.bins, bin).is_some() {}
        }
        let before = state.heap.reserved();
        let segments = state.heap.remove_empty(before, may_release);
        let released = before - state.heap.reserved();
        drop(state);
        drop(segments);
        released
    }

    pub(super) fn stats(&self) -> StagingStats {
        let state = lock(&self.state);
        StagingStats {
            reserved_bytes: state.heap.reserved(),
            live_bytes: state.writer.total_weight(),
            segments: state.heap.segments(),
            blocks_cut: state.cut,
        }
    }
}

/// `size`, or less if blocks of this shape would leave over an eighth of it unused. With the quarter
/// that a class may add, blocks of one size then reserve under 1.45 times their length.
fn fitted(size: usize, shape: Shape) -> usize {
    let unused = size % shape.size;
    if unused > size / 8 { whole_pages(size - unused).unwrap_or(size) } else { size }
}

fn new_segment<E: Exposure>(
    supply: &Supply,
    len: usize,
    align: usize,
) -> Result<Region, StagingError> {
    supply.region::<E>(len, align).map_err(|error| match error {
        SupplyError::Memory(cause) => StagingError::Memory { len, cause: cause.into() },
        SupplyError::Registration(cause) => StagingError::Registration { len, cause: cause.into() },
    })
}

impl State {
    /// Cuts a piece, merging free blocks until there is a hole for it. The largest go first: they
    /// make the most room for the least work.
    fn cut(&mut self, bins: &Bins<Piece>, shape: Shape) -> Option<Piece> {
        while self.merge_from(bins, UNCLASSED_BIN).is_some() {}
        if let Some(piece) = self.heap.cut(shape) {
            return Some(piece);
        }
        let all =
            Class::largest_first().flat_map(|class| class.bins().map(move |bin| (class, bin)));
        for (class, bin) in all {
            while let Some(hole) = self.merge_from(bins, bin) {
                self.merged += 1;
                self.robbed.insert(class);
                if hole >= shape.size
                    && let Some(piece) = self.heap.cut(shape)
                {
                    return Some(piece);
                }
            }
        }
        None
    }

    /// Merges one block of `bin` into the heap, and returns the size of the hole that it is in.
    fn merge_from(&mut self, bins: &Bins<Piece>, bin: usize) -> Option<usize> {
        Some(self.heap.merge(self.writer.remove(bins.pop(bin)?)))
    }

    /// Gives a piece its descriptor, or puts it back.
    fn describe(&mut self, piece: Piece, bin: usize) -> Result<Item<Piece>, StagingError> {
        let len = piece.size;
        let item = self.writer.insert(bin, piece).map_err(|piece| {
            self.heap.merge(piece);
            StagingError::Memory { len, cause: MemoryError::OutOfMemory { len }.into() }
        })?;
        self.cut += 1;
        Ok(item)
    }

    /// Whether sizes keep taking memory from each other, and another segment may stop that. A size
    /// that never lost a block is new, and should use up what the old ones left.
    fn is_cramped(&mut self, wanted: Class, limits: Limits) -> bool {
        let due = self.merged > self.writer.high_water() / VISITS_PER_MERGE;
        if !due || !self.robbed.contains(&wanted) {
            return false;
        }
        self.merged = 0;
        self.may_add_spare(limits)
    }

    /// Whether one more segment stays under the cap, and within 1.5 times the live bytes.
    fn may_add_spare(&self, Limits { segment_size, max_bytes }: Limits) -> bool {
        let reserved = self.heap.reserved() + segment_size;
        self.refused_at != Some(self.heap.reserved())
            && reserved <= max_bytes
            && reserved / 3 <= self.writer.total_weight() / 2
    }
}
