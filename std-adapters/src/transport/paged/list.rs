//! Which bytes of one side a paged transfer moves.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use crate::transport::segments::Segment;
use crate::transport::{PageSide, TransportError};

/// The pages on one side of a [paged transfer](super::PagedOp), in the order in which they pair up
/// with the other side's. Offsets count from the start of the buffer, or of the key.
///
/// Making a list takes its `Vec` as it is, and looks at no entry. Clones share the entries, so one
/// list serves every layer of a model and every peer without allocating.
///
/// ```
/// use pinlane::transport::PageList;
///
/// // The first 4 KiB of blocks 7, 2 and 3, which lie 8 KiB apart, and then the second 4 KiB of each.
/// let keys = PageList::numbered(vec![7, 2, 3], 4096).with_stride(8192);
/// let values = keys.clone().with_offset(4096);
/// assert_eq!(values.get(1), Some(20_480..24_576));
/// ```
#[derive(Clone)]
pub struct PageList {
    entries: Arc<Entries>,
    /// The distance between numbered pages.
    stride: usize,
    offset: usize,
}

enum Entries {
    Ranges(Vec<Range<usize>>),
    Numbered { numbers: Vec<u32>, page_len: usize },
}

impl PageList {
    /// Pages of `page_len` bytes, by number. Page `n` starts at `n * page_len`, unless the list is
    /// given a [stride](Self::with_stride) or an [offset](Self::with_offset).
    pub fn numbered(numbers: Vec<u32>, page_len: usize) -> Self {
        let entries = Arc::new(Entries::Numbered { numbers, page_len });
        Self { entries, stride: page_len, offset: 0 }
    }

    /// Byte ranges of any lengths. Empty ones move nothing.
    pub fn ranges(ranges: Vec<Range<usize>>) -> Self {
        Self { entries: Arc::new(Entries::Ranges(ranges)), stride: 0, offset: 0 }
    }

    /// One range, to gather the other side's pages into or to scatter them from.
    pub fn contiguous(range: Range<usize>) -> Self {
        Self::ranges(vec![range])
    }

    /// Puts numbered pages `stride` bytes apart. It does nothing to ranges.
    #[must_use]
    pub fn with_stride(self, stride: usize) -> Self {
        Self { stride, ..self }
    }

    /// Moves every page `offset` bytes further on, in place of any earlier offset.
    #[must_use]
    pub fn with_offset(self, offset: usize) -> Self {
        Self { offset, ..self }
    }

    /// How many entries there are.
    #[inline]
    pub fn len(&self) -> usize {
        match &*self.entries {
            Entries::Ranges(ranges) => ranges.len(),
            Entries::Numbered { numbers, .. } => numbers.len(),
        }
    }

    /// Whether there are no entries.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The bytes of the entry at `position`. An end that would overflow is `usize::MAX`.
    #[inline]
    pub fn get(&self, position: usize) -> Option<Range<usize>> {
        let Range { start, end } = match &*self.entries {
            Entries::Ranges(ranges) => ranges.get(position)?.clone(),
            Entries::Numbered { numbers, page_len } => {
                let start = (*numbers.get(position)? as usize).saturating_mul(self.stride);
                start..start.saturating_add(*page_len)
            }
        };
        Some(start.saturating_add(self.offset)..end.saturating_add(self.offset))
    }

    /// The entry at `position` of a list that has been checked.
    #[inline]
    pub(super) fn segment(&self, position: usize) -> Option<Segment> {
        self.get(position).map(|range| Segment { offset: range.start, len: range.len() })
    }

    /// Checks that the entries at `positions` lie within `size` bytes, and adds up their lengths.
    pub(in crate::transport) fn check(
        &self,
        positions: Range<usize>,
        side: PageSide,
        size: usize,
    ) -> Result<usize, TransportError> {
        let mut total = 0_usize;
        for position in positions {
            let Some(Range { start, end }) = self.get(position) else { break };
            if start > end {
                return Err(TransportError::PageReversed { side, position });
            }
            if end > size || end == usize::MAX {
                return Err(TransportError::PageOutOfRange { side, position, end, size });
            }
            total = total.saturating_add(end - start);
        }
        Ok(total)
    }
}

impl fmt::Debug for PageList {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PageList")
            .field("len", &self.len())
            .field("first", &self.get(0))
            .finish_non_exhaustive()
    }
}

impl fmt::Display for PageSide {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Local => "local",
            Self::Remote => "remote",
        })
    }
}
