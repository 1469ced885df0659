//! What a window's handle and its ops have in common.

use std::sync::{Arc, Mutex, MutexGuard};

use pinlane_core::sync::{AtomicUsize, Ordering};

use super::layout::place::{Place, local_offset};
use super::layout::topology::Topology;
use super::peers::table::Peers;
use super::regions::attachments::Attachments;
use super::regions::scratch::Scratch;
use crate::buffer::Region;
use crate::domain::Domain;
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

    pub(super) fn attachments(&self) -> MutexGuard<'_, Attachments> {
        lock(&self.attachments)
    }
}
