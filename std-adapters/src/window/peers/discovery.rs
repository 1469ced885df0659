//! First contact: from a rank's number to its place and shape, in at most two remote reads.
//!
//! This only decides what to read and what the bytes mean. An op does the reading, or in tests a
//! simulation of a job that is too big to run.

use super::table::Peer;
use crate::Rank;
use crate::window::layout::place::Place;
use crate::window::layout::plan::Flavour;
use crate::window::layout::topology::Topology;
use crate::window::wire::frame::require;
use crate::window::wire::record::{DirectoryEntry, StateRecord};
use crate::window::{RecordError, WindowError};

/// A record to be read.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ReadRequest {
    pub(crate) place: Place,
    pub(crate) len: usize,
}

/// A first contact that is waiting for a record.
#[derive(Debug)]
pub(crate) struct Discovery {
    rank: Rank,
    pub(crate) next_read: ReadRequest,
    wanted: Wanted,
}

#[derive(Clone, Copy, Debug)]
enum Wanted {
    DirectoryEntry,
    StateRecord { leader: Rank },
}

/// What a step of a first contact leads to: another record to read, or the peer.
#[derive(Debug)]
pub(crate) enum Discovered {
    Read(Discovery),
    Found(Peer),
}

impl Discovery {
    /// Starts on `rank`, which is in range.
    pub(crate) fn start(topology: &Topology, rank: Rank) -> Result<Discovered, WindowError> {
        if let Some(local_rank) = topology.node.local_rank(rank) {
            let slot = Place::Segment(topology.plan.slot_offset(local_rank));
            return Self::found_slot(topology, rank, topology.node.leader(), slot);
        }
        let next_read = ReadRequest {
            place: topology.entry(rank)?,
            len: DirectoryEntry::len(topology.plan.endpoints),
        };
        Ok(Discovered::Read(Self { rank, next_read, wanted: Wanted::DirectoryEntry }))
    }

    /// Takes in the record that `next_read` named.
    pub(crate) fn on_record(
        &self,
        topology: &Topology,
        bytes: &[u8],
    ) -> Result<Discovered, WindowError> {
        match self.wanted {
            Wanted::DirectoryEntry => self.read_entry(topology, bytes),
            Wanted::StateRecord { leader } => {
                self.read_state(topology, leader, bytes).map(Discovered::Found)
            }
        }
    }

    fn read_entry(&self, topology: &Topology, bytes: &[u8]) -> Result<Discovered, WindowError> {
        let Topology { plan, node, .. } = topology;
        let entry = DirectoryEntry::decode(bytes, plan.owner(self.rank), plan.endpoints)
            .and_then(|entry| {
                let elsewhere = node.local_rank(entry.leader).is_none();
                require(elsewhere, "it puts a stranger on our node").map(|()| entry)
            })
            .map_err(|cause| self.corrupt(cause))?;
        let slot = topology
            .remote(self.rank, entry.leader, &entry.keys)?
            .slice(plan.slot_offset(entry.local_rank), plan.slot_len())
            .map_err(|cause| self.corrupt(cause.into()))?;
        Self::found_slot(topology, self.rank, entry.leader, slot)
    }

    /// `slot` is where `rank` keeps its own records, in the segment of its node.
    fn found_slot(
        topology: &Topology,
        rank: Rank,
        leader: Rank,
        slot: Place,
    ) -> Result<Discovered, WindowError> {
        if topology.plan.flavour == Flavour::Dynamic {
            let endpoint = topology.endpoint(rank, rank)?;
            return Ok(Discovered::Found(Peer::Dynamic { slot, endpoint }));
        }
        let next_read = ReadRequest { place: slot, len: StateRecord::len(topology.plan.endpoints) };
        Ok(Discovered::Read(Self { rank, next_read, wanted: Wanted::StateRecord { leader } }))
    }

    fn read_state(
        &self,
        topology: &Topology,
        leader: Rank,
        bytes: &[u8],
    ) -> Result<Peer, WindowError> {
        let Topology { plan, node, me, .. } = topology;
        let state = StateRecord::decode(bytes, plan.owner(self.rank), plan.endpoints)
            .and_then(|state| {
                let agreed = plan.shape.is_none_or(|shape| shape == state.shape);
                require(agreed, "its size or unit is not the one agreed").map(|()| state)
            })
            .map_err(|cause| self.corrupt(cause))?;
        let data = match plan.flavour {
            Flavour::Allocated if leader == node.leader() => {
                require(state.offset >= plan.data_offset(node), "its data lies among the records")
                    .map_err(|cause| self.corrupt(cause))?;
                Place::Segment(state.offset)
            }
            Flavour::Allocated => topology.remote(self.rank, leader, &state.keys)?,
            _ if self.rank == *me => Place::Own(0),
            _ => topology.remote(self.rank, self.rank, &state.keys)?,
        };
        Ok(Peer::Fixed { data, shape: state.shape })
    }

    fn corrupt(&self, cause: RecordError) -> WindowError {
        WindowError::Corrupt(self.next_read.place.destination(self.rank), cause)
    }
}
