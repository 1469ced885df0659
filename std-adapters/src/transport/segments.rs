//! The ranges of one read or write that gathers and scatters.

use std::ptr::NonNull;

/// The most segments on one side of a post. No provider that we know of takes more.
pub(super) const MOST_SEGMENTS: usize = 4;

/// How many segments a provider takes on each side of one post.
#[derive(Clone, Copy, Debug)]
pub(super) struct SegmentLimits {
    pub(super) local: usize,
    pub(super) remote: usize,
}

impl SegmentLimits {
    pub(super) const fn new(local: usize, remote: usize) -> Self {
        const fn usable(limit: usize) -> usize {
            match limit {
                0 => 1,
                1..MOST_SEGMENTS => limit,
                _ => MOST_SEGMENTS,
            }
        }
        Self { local: usable(local), remote: usable(remote) }
    }
}

/// Bytes at an offset from the start of a transfer's local bytes, or from its remote address.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Segment {
    pub(super) offset: usize,
    pub(super) len: usize,
}

/// One side of a post. No segment is empty.
pub(super) type SegmentList = heapless::Vec<Segment, MOST_SEGMENTS>;

/// Both sides hold the same number of bytes, which pair up in order, wherever the segments end.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Segments {
    pub(super) local: SegmentList,
    pub(super) remote: SegmentList,
    /// For a write, that it may complete as soon as its bytes have been read. A later write's
    /// delivery will stand for it.
    pub(super) is_unconfirmed: bool,
}

impl Segments {
    /// The local segment and the remote offset of the longest run that starts `done` bytes in, and
    /// is contiguous on both sides. `None` at the end.
    pub(super) fn run_at(&self, done: usize) -> Option<(Segment, usize)> {
        let (local, remote) = (rest_at(&self.local, done)?, rest_at(&self.remote, done)?);
        Some((Segment { len: local.len.min(remote.len), ..local }, remote.offset))
    }
}

fn rest_at(list: &SegmentList, mut skip: usize) -> Option<Segment> {
    for &Segment { offset, len } in list {
        if skip < len {
            return Some(Segment { offset: offset + skip, len: len - skip });
        }
        skip -= len;
    }
    None
}

/// A transfer's [`Segments`], which its op keeps for it until it has been posted.
/// They are not in the transfer's slot, which every send and receive would pay for.
#[derive(Clone, Copy, Debug)]
pub(super) struct SegmentsPtr(pub(super) NonNull<Segments>);

// SAFETY: only the thread that drives the engine follows it, and segments belong to no thread.
unsafe impl Send for SegmentsPtr {}
// SAFETY: sharing it shares only the address, which takes `unsafe` to follow.
unsafe impl Sync for SegmentsPtr {}
