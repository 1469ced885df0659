//! The device's record of one transfer.

use std::ptr::NonNull;

use crate::transport::TransportError;
use crate::transport::backend::ProviderContext;
use crate::transport::embedded::bytes::Bytes;
use crate::transport::embedded::packet::TransferId;
use crate::transport::segments::{Segment, Segments};

#[derive(Clone, Copy)]
pub(super) struct Pattern {
    pub(super) tag: u64,
    pub(super) ignore: u64,
}

impl Pattern {
    pub(super) fn matches(self, tag: u64) -> bool {
        tag | self.ignore == self.tag | self.ignore
    }
}

#[derive(Clone, Copy)]
pub(super) enum Job {
    /// A send that waits for its first answer.
    Announce,
    Stream {
        receive: TransferId,
    },
    Receive(Pattern),
    /// A receive that has matched a message of this length.
    Gather {
        len: usize,
        tag: u64,
    },
    Write {
        key: u64,
        base: u64,
    },
    Read {
        key: u64,
        base: u64,
    },
}

pub(super) struct Transfer {
    pub(super) id: TransferId,
    pub(super) context: NonNull<ProviderContext>,
    pub(super) job: Job,
    pub(super) peer: usize,
    pub(super) bytes: Bytes,
    /// Which of them a read or write moves, if not all.
    pub(super) segments: Option<Segments>,
    /// How many bytes have been put in packets, or in a receive taken out of them.
    pub(super) handled: usize,
    pub(super) packets_out: usize,
    pub(super) corrupt: bool,
    pub(super) error: Option<TransportError>,
}

impl Transfer {
    /// The next local bytes that are contiguous on both sides, and their remote offset.
    pub(super) fn next_run(&self) -> Option<(Segment, usize)> {
        let (offset, len) = (self.handled, self.bytes.len() - self.handled.min(self.bytes.len()));
        match &self.segments {
            Some(segments) => segments.run_at(offset),
            None => (len > 0).then_some((Segment { offset, len }, offset)),
        }
    }

    pub(super) fn maybe_corrupt(&mut self, bytes: &mut [u8]) {
        if let (true, Some(byte)) = (self.corrupt, bytes.last_mut()) {
            *byte ^= 1;
            self.corrupt = false;
        }
    }
}
