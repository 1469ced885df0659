//! A range of a buffer, from any of Rust's range types.

use std::ops::{Bound, Range, RangeBounds};

/// A range that is not inside the piece, view or loan that it was to be taken from.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the range {range:?} is not within a buffer of {size} bytes")]
pub struct RangeError {
    pub(super) range: Range<usize>,
    pub(super) size: usize,
}

/// `range`, if it lies within `size` bytes.
#[inline]
pub(super) fn within(
    range: impl RangeBounds<usize>,
    size: usize,
) -> Result<Range<usize>, RangeError> {
    // No buffer is `usize::MAX` bytes long, so a saturated bound is still refused.
    let start = match range.start_bound() {
        Bound::Included(&start) => start,
        Bound::Excluded(&before) => before.saturating_add(1),
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(&last) => last.saturating_add(1),
        Bound::Excluded(&end) => end,
        Bound::Unbounded => size,
    };
    if start <= end && end <= size {
        Ok(start..end)
    } else {
        Err(RangeError { range: start..end, size })
    }
}
