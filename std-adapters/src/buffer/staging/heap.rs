//! The segments, and the holes in them: best fit, with neighbouring holes merged.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::class::GRANULE;
use crate::buffer::Region;

/// How many holes that are long enough but misaligned a search passes before it tries those
/// that fit at any alignment.
const MISALIGNED_TRIES: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct SegmentId(u64);

impl SegmentId {
    const LOWEST: Self = Self(0);
}

/// A size and an alignment, both multiples of the granule.
#[derive(Clone, Copy, Debug)]
pub(super) struct Shape {
    pub(super) size: usize,
    pub(super) align: usize,
}

/// Bytes cut from a segment. Nothing else covers them until the piece is merged back.
#[derive(Debug)]
pub(super) struct Piece {
    pub(super) region: Arc<Region>,
    pub(super) offset: usize,
    pub(super) size: usize,
    segment: SegmentId,
}

#[derive(Debug)]
struct Segment {
    region: Arc<Region>,
    size: usize,
    /// The size of each hole, by its offset.
    holes: BTreeMap<usize, usize>,
}

impl Segment {
    fn is_empty(&self) -> bool {
        self.holes.get(&0) == Some(&self.size)
    }
}

/// Ordered so that the best fit comes first, and among equals the one in the oldest segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Hole {
    size: usize,
    segment: SegmentId,
    offset: usize,
}

#[derive(Debug, Default)]
pub(super) struct Heap {
    segments: BTreeMap<SegmentId, Segment>,
    holes: BTreeSet<Hole>,
    added: u64,
    reserved: usize,
}

impl Heap {
    /// The bytes in all segments.
    pub(super) fn reserved(&self) -> usize {
        self.reserved
    }

    pub(super) fn segments(&self) -> usize {
        self.segments.len()
    }

    /// Adds the first `size` bytes of `region` as a segment.
    pub(super) fn add(&mut self, region: Region, size: usize) {
        assert!(size <= region.len());
        let segment = SegmentId(self.added);
        self.added += 1;
        self.reserved += size;
        let holes = BTreeMap::new();
        self.segments.insert(segment, Segment { region: Arc::new(region), size, holes });
        self.open(Hole { size, segment, offset: 0 });
    }

    /// The bytes in segments from which nothing is cut.
    pub(super) fn empty_bytes(&self) -> usize {
        self.segments.values().filter(|each| each.is_empty()).map(|each| each.size).sum()
    }

    /// Removes empty segments that `may_go` agrees to, newest first, until they amount to `wanted`
    /// bytes. The caller drops them once it has let go of the lock.
    #[must_use]
    pub(super) fn remove_empty(
        &mut self,
        wanted: usize,
        mut may_go: impl FnMut(&Region) -> bool,
    ) -> Vec<Arc<Region>> {
        let floor = self.reserved.saturating_sub(wanted);
        let empty =
            self.segments.iter().rev().filter(|(_, each)| each.is_empty() && may_go(&each.region));
        let mut regions = Vec::new();
        for segment in empty.map(|(&id, _)| id).collect::<Vec<_>>() {
            if self.reserved > floor
                && let Some(Segment { region, size, .. }) = self.segments.remove(&segment)
            {
                self.holes.remove(&Hole { size, segment, offset: 0 });
                self.reserved -= size;
                regions.push(region);
            }
        }
        regions
    }

    /// Cuts a piece from the smallest hole that has room.
    pub(super) fn cut(&mut self, Shape { size, align }: Shape) -> Option<Piece> {
        let at_least =
            |size| self.holes.range(Hole { size, segment: SegmentId::LOWEST, offset: 0 }..);
        let snug = at_least(size).take(MISALIGNED_TRIES);
        let roomy = std::iter::once_with(|| at_least(size.saturating_add(align - GRANULE)));
        let rest = std::iter::once_with(|| at_least(size).skip(MISALIGNED_TRIES));
        let mut candidates = snug.chain(roomy.flatten()).chain(rest.flatten());
        let (hole, gap, region) = candidates.find_map(|&hole| {
            let region = &self.segments[&hole.segment].region;
            let gap = (region.address().addr() + hole.offset).wrapping_neg() & (align - 1);
            (gap <= hole.size - size).then(|| (hole, gap, Arc::clone(region)))
        })?;
        let offset = hole.offset + gap;
        self.close(hole);
        self.open(Hole { size: gap, ..hole });
        self.open(Hole { size: hole.size - gap - size, offset: offset + size, ..hole });
        Some(Piece { region, offset, size, segment: hole.segment })
    }

    /// Makes a piece a hole again, one with its neighbours, and returns that hole's size.
    pub(super) fn merge(&mut self, Piece { offset, size, segment, .. }: Piece) -> usize {
        let holes = &self.segments[&segment].holes;
        let hole = |(&offset, &size)| Hole { size, segment, offset };
        let before = holes.range(..offset).next_back().map(hole);
        let before = before.filter(|before| before.offset + before.size == offset);
        let after = holes.get_key_value(&(offset + size)).map(hole);

        let mut merged = Hole { size, segment, offset };
        for neighbour in [before, after].into_iter().flatten() {
            self.close(neighbour);
            merged.offset = merged.offset.min(neighbour.offset);
            merged.size += neighbour.size;
        }
        self.open(merged);
        merged.size
    }

    fn open(&mut self, hole: Hole) {
        if hole.size > 0 {
            self.holes_of(hole.segment).insert(hole.offset, hole.size);
            self.holes.insert(hole);
        }
    }

    fn close(&mut self, hole: Hole) {
        self.holes_of(hole.segment).remove(&hole.offset);
        self.holes.remove(&hole);
    }

    fn holes_of(&mut self, segment: SegmentId) -> &mut BTreeMap<usize, usize> {
        &mut self.segments.get_mut(&segment).expect("only empty segments are removed").holes
    }
}
