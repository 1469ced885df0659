//! What a window's handle and its ops have in common.

use std::sync::{Arc, Mutex, MutexGuard};

use pinlane_core::sync::{AtomicUsize, Ordering};

use super::WindowError;
use super::layout::place::{Place, local_offset};
use super::layout::topology::Topology;
use super::peers::table::Peers;
use super::regions::attachments::Attachments;
use super::regions::scratch::Scratch;
use crate::Rank;
use crate::buffer::Region;
use crate::domain::{Domain, RemoteKey};
use crate::lock::lock;
use crate::memory::Memory;
use crate::transport::Endpoint;

/// How much a rank has had to find out about the others.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct WindowStats {
    /// The other ranks that this one has set up.
    pub peers_set_up: usize,
    /// The remote reads that setting them up took, failed attempts included.
    pub set_up_reads: usize,
    /// The remote reads that kept the region lists of a dynamic window current.
    pub region_list_reads: usize,
}

#[derive(Debug, Default)]
pub(super) struct Counter(AtomicUsize);

impl Counter {
    #[inline]
    pub(super) fn bump(&self) {
        self.0.fetch_add(1, Ordering::Relaxed);
    }

    pub(super) fn get(&self) -> usize {
        self.0.load(Ordering::Relaxed)
    }
}

#[derive(Debug, Default)]
pub(super) struct Counters {
    pub(super) peers_set_up: Counter,
    pub(super) set_up_reads: Counter,
    pub(super) region_list_reads: Counter,
}

pub(crate) struct WindowInner {
    pub(super) topology: Topology,
    pub(super) peers: Peers,
    pub(super) counters: Counters,
    pub(super) scratch: Scratch,
    /// Our mapping of the node's segment. Only the leader's is registered.
    pub(super) segment: Region,
    /// The memory that the window was created over.
    pub(super) own: Option<Region>,
    /// For each endpoint, the key to the memory that holds our data: `own`, or else the segment.
    pub(super) data_keys: Vec<RemoteKey>,
    /// Never locked by an op.
    pub(super) attachments: Mutex<Attachments>,
    pub(super) domains: Vec<Arc<dyn Domain>>,
    /// Last, so that they stay open until the memory is deregistered.
    pub(super) endpoints: Vec<Endpoint>,
}

impl WindowInner {
    /// The memory that holds `place` and the offset in it, unless it takes an endpoint to get there.
    #[inline]
    pub(super) fn local(&self, place: &Place) -> Option<(&Memory, usize)> {
        let (region, offset) = match *place {
            Place::Segment(offset) => (&self.segment, offset),
            Place::Own(offset) => (self.own.as_ref()?, offset),
            Place::Remote { .. } => return None,
        };
        Some((region.memory(), local_offset(offset)))
    }

    /// The `len` bytes of `rank`'s data at a [local](Self::local) place, as another node reaches them.
    pub(super) fn through_endpoint(
        &self,
        rank: Rank,
        place: &Place,
        len: u64,
    ) -> Result<Place, WindowError> {
        let (host, offset) = match *place {
            Place::Segment(offset) => (self.topology.node.leader(), offset),
            Place::Own(offset) => (self.topology.me, offset),
            Place::Remote { .. } => return Ok(*place),
        };
        let whole = self.topology.remote(rank, host, &self.data_keys)?;
        whole
            .slice(offset, len)
            .map_err(|cause| WindowError::Corrupt(whole.destination(rank), cause.into()))
    }

    pub(super) fn attachments(&self) -> MutexGuard<'_, Attachments> {
        lock(&self.attachments)
    }
}
