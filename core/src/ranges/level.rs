//! How an entry is cut into cells.
//!
//! An entry's level is the largest power of four that is no longer than its range. That level cuts
//! the address space into cells of its size, of which the entry touches at most five. So a lookup
//! tries one cell for each level in use, however many entries there are, and meets at most two
//! entries there that do not overlap.

use core::iter;
use core::ops::Range;

/// 2<sup>64</sup> divided by the golden ratio: the multiplier with which cells are hashed.
pub(super) const GOLDEN_RATIO: u64 = 0x9E37_79B9_7F4A_7C15;

/// The base-2 logarithm of a cell's size. It is even.
#[derive(Clone, Copy)]
pub(super) struct Level(pub(super) u32);

impl Level {
    #[inline]
    pub(super) fn of(range: &Range<usize>) -> Self {
        Self((range.len() | 1).ilog2() & !1)
    }

    /// The levels whose cell sizes are bits of `mask`, smallest first.
    #[inline]
    pub(super) fn each(mut mask: usize) -> impl Iterator<Item = Self> {
        iter::from_fn(move || {
            let level = (mask != 0).then(|| Self(mask.trailing_zeros()))?;
            mask &= mask - 1;
            Some(level)
        })
    }

    #[inline]
    pub(super) fn cell_size(self) -> usize {
        1 << self.0
    }

    /// The number of the cell that has `address`.
    #[inline]
    pub(super) fn cell_of(self, address: usize) -> usize {
        address >> self.0
    }

    /// `range`, which is not empty, cut where one cell meets the next.
    pub(super) fn parts(self, range: &Range<usize>) -> impl Iterator<Item = Range<usize>> + use<> {
        let Range { start, end } = *range;
        let cells = (self.cell_of(start)..=self.cell_of(end - 1)).map(move |cell| cell << self.0);
        cells.map(move |cell| start.max(cell)..end.min(cell.saturating_add(self.cell_size())))
    }
}
