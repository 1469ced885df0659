//! Which indices belong to which chunk, and which to none.

use alloc::vec::Vec;
use core::cmp::Reverse;
use core::ops::Range;

use super::arena::OutOfMemory;

/// The indices of one chunk, ascending. They are one range unless it filled gaps that a trim left.
#[derive(Default)]
pub(super) struct Indices(Vec<Range<u32>>);

impl Indices {
    pub(super) fn iter(&self) -> impl DoubleEndedIterator<Item = u32> + '_ {
        self.0.iter().cloned().flatten()
    }

    pub(super) fn len(&self) -> usize {
        self.0.iter().map(ExactSizeIterator::len).sum()
    }

    /// One more than the highest.
    pub(super) fn end(&self) -> u32 {
        self.0.last().map_or(0, |range| range.end)
    }
}

pub(super) struct Chunk<C> {
    pub(super) indices: Indices,
    pub(super) value: C,
}

/// A pool's chunks. The methods that change them cannot fail, since room is made beforehand.
pub(super) struct Chunks<C> {
    list: Vec<Chunk<C>>,
    /// The indices of trimmed chunks, the lowest range last.
    vacant: Vec<Range<u32>>,
}

impl<C> Chunks<C> {
    pub(super) fn new() -> Self {
        Self { list: Vec::new(), vacant: Vec::new() }
    }

    pub(super) fn all(&self) -> &[Chunk<C>] {
        &self.list
    }

    /// Makes room for one more chunk, and picks its `count` indices: the lowest vacant ones, and
    /// then new ones from `first_new`.
    pub(super) fn prepare_add(
        &mut self,
        mut count: u32,
        first_new: u32,
    ) -> Result<Indices, OutOfMemory> {
        self.list.try_reserve(1)?;
        let mut ranges = Vec::new();
        for gap in self.vacant.iter().rev().cloned().chain(Some(first_new..u32::MAX)) {
            let len = count.min(gap.end - gap.start);
            if len == 0 {
                break;
            }
            ranges.try_reserve(1)?;
            ranges.push(gap.start..gap.start + len);
            count -= len;
        }
        Ok(Indices(ranges))
    }

    /// Adds a chunk whose indices the last call of `prepare_add` gave.
    pub(super) fn add(&mut self, chunk: Chunk<C>) {
        let end = chunk.indices.end();
        while self.vacant.pop_if(|gap| gap.end <= end).is_some() {}
        if let Some(gap) = self.vacant.last_mut() {
            gap.start = gap.start.max(end);
        }
        self.list.push(chunk);
    }

    /// Makes room to remove any of the chunks, and gives a vector that can hold them.
    pub(super) fn prepare_remove(&mut self) -> Result<Vec<Chunk<C>>, OutOfMemory> {
        self.vacant.try_reserve(self.list.iter().map(|chunk| chunk.indices.0.len()).sum())?;
        let mut removed = Vec::new();
        removed.try_reserve_exact(self.list.len())?;
        Ok(removed)
    }

    /// Moves the chunks that `is_wanted` picks to the vector that `prepare_remove` gave.
    pub(super) fn remove(
        &mut self,
        mut is_wanted: impl FnMut(&Indices) -> bool,
        removed: &mut Vec<Chunk<C>>,
    ) {
        removed.extend(self.list.extract_if(.., |chunk| is_wanted(&chunk.indices)));
        self.vacant.extend(removed.iter().flat_map(|chunk| chunk.indices.0.iter().cloned()));
        self.vacant.sort_unstable_by_key(|gap| Reverse(gap.start));
        self.vacant.dedup_by(|lower, upper| {
            let touches = lower.end == upper.start;
            if touches {
                upper.start = lower.start;
            }
            touches
        });
    }
}
