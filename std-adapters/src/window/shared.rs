//! What a window's handle and its ops have in common.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use pinlane_core::sync::{AtomicUsize, Ordering};

use super::atlas::{Atlas, Place};
use super::attachments::Attachments;
use super::peers::Peers;
use super::scratch::Scratch;
use super::{ExposeError, WindowError};
use crate::buffer::{Exposed, Refusal, Region};
use crate::domain::{Access, Domain, RemoteKey};
use crate::memory::{Memory, MemoryError};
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

pub(super) struct Shared {
    pub(super) atlas: Atlas,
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

impl Shared {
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
        self.attachments.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// An offset that is too big for this machine becomes one that every copy refuses.
#[inline]
pub(super) fn local_offset(offset: u64) -> usize {
    usize::try_from(offset).unwrap_or(usize::MAX)
}

/// A region that peers may reach, and its key for each of the window's endpoints.
pub(super) struct KeyedRegion {
    pub(super) region: Region,
    pub(super) keys: Vec<RemoteKey>,
}

impl KeyedRegion {
    /// Registers `memory` with every domain. A refusal carries it back, unless a domain then failed
    /// to deregister it.
    pub(super) fn new(
        memory: Memory,
        domains: &[Arc<dyn Domain>],
        access: Access,
    ) -> Result<Self, ExposeError> {
        let region = Region::with_access::<Exposed>(memory, domains, access).map_err(|error| {
            let reason = match &error.cause {
                Refusal::Memory(cause) => MemoryError::clone(cause).into(),
                Refusal::Domain(cause) => WindowError::Domain(cause.clone()),
            };
            ExposeError::new(reason, error.into_memory())
        })?;
        let key = |domain: &Arc<dyn Domain>| region.remote_key(&**domain, 0..region.len());
        match domains.iter().map(key).collect() {
            Ok(keys) => Ok(Self { region, keys }),
            Err(error) => {
                let reason = WindowError::invalid(format_args!("cannot expose memory: {error}"));
                Err(ExposeError::new(reason, region.into_memory().ok()))
            }
        }
    }
}
