//! How entries lie in a chunk.

/// ```text
/// | to align | entry | gap | entry | gap | ... | rest of the last page |
///            |<- stride ->|
/// ```
#[derive(Clone, Copy, Debug)]
pub(super) struct Geometry {
    pub(super) entry_size: usize,
    pub(super) alignment: usize,
    pub(super) stride: usize,
    /// Chunks are filled up to a multiple of this many bytes, which is 1 unless that was asked for.
    pub(super) page_size: usize,
}

impl Geometry {
    /// How many entries fit in the pages that `entries` need.
    pub(super) fn fill(&self, entries: usize) -> usize {
        let bytes = entries.checked_mul(self.stride);
        let bytes = bytes.and_then(|bytes| bytes.checked_next_multiple_of(self.page_size));
        bytes.map_or(entries, |bytes| bytes / self.stride)
    }

    /// Where the first entry starts. Only the caller's own memory can be out of line.
    pub(super) fn first_offset(&self, start: *mut u8) -> usize {
        start.addr().wrapping_neg() % self.alignment
    }
}
