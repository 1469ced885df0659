//! Finds the entry that has an address, through the core's index of ranges.

use std::ops::Range;
use std::sync::Mutex;

use pinlane_core::pool::Index as EntryIndex;
use pinlane_core::ranges::{Index, Rights, Stamp, Writer};

use super::geometry::Geometry;
use crate::lock::lock;

/// One chunk's entries, in the order of their addresses.
struct Entries {
    start: usize,
    indices: Vec<EntryIndex>,
}

pub(super) struct AddressIndex {
    chunks: Index<Entries>,
    /// Only the thread that is growing the pool takes this lock.
    writer: Mutex<Writer<Entries>>,
    geometry: Geometry,
}

/// Keeps one chunk in an [`AddressIndex`].
pub(super) struct Listing {
    chunks: Index<Entries>,
    addresses: Range<usize>,
}

impl AddressIndex {
    pub(super) fn new(geometry: Geometry) -> Self {
        let writer = Writer::new();
        Self { chunks: writer.index().clone(), writer: Mutex::new(writer), geometry }
    }

    /// Adds a chunk whose first entry is at `start`.
    pub(super) fn list(&self, start: usize, indices: Vec<EntryIndex>) -> Listing {
        let addresses = start..start + indices.len() * self.geometry.stride;
        let mut writer = lock(&self.writer);
        writer.collect(drop);
        let claim = writer.insert(addresses.clone(), Rights(0), Stamp(0));
        drop(claim.publish(Entries { start, indices }, true));
        Listing { chunks: self.chunks.clone(), addresses }
    }

    /// The entry that has `address`. The gap after an entry is no part of it. Lock-free.
    pub(super) fn find(&self, address: usize) -> Option<EntryIndex> {
        let chunk = self.chunks.get(address..address.checked_add(1)?, Rights(0))?;
        let (offset, Geometry { entry_size, stride, .. }) = (address - chunk.start, self.geometry);
        (offset % stride < entry_size).then(|| chunk.indices[offset / stride])
    }
}

impl Drop for Listing {
    fn drop(&mut self) {
        self.chunks.invalidate(self.addresses.clone());
        self.chunks.reap();
    }
}
