//! First contact: from a rank's number to its place and shape, in at most two remote reads.
//!
//! This only decides what to read and what the bytes mean. An op does the reading, and so does the
//! simulation of a window too big to run.

use super::atlas::{Atlas, Place};
use super::frame::require;
use super::peers::Peer;
use super::plan::Flavour;
use super::record::{Entry, State};
use super::{RecordError, WindowError};
use crate::Rank;

/// A record to be read.
#[derive(Clone, Copy, Debug)]
pub(super) struct Question {
    pub(super) place: Place,
    pub(super) len: usize,
}

/// A first contact that is waiting for a record.
#[derive(Debug)]
pub(super) struct Discovery {
    rank: Rank,
    pub(super) question: Question,
    wanted: Wanted,
}

#[derive(Clone, Copy, Debug)]
enum Wanted {
    Entry,
    State { leader: Rank },
}

#[derive(Debug)]
pub(super) enum Progress {
    Ask(Discovery),
    Found(Peer),
}

impl Discovery {
    /// Starts on `rank`, which is in range.
    pub(super) fn start(atlas: &Atlas, rank: Rank) -> Result<Progress, WindowError> {
        if let Some(local_rank) = atlas.node.local_rank(rank) {
            let slot = Place::Segment(atlas.plan.slot_offset(local_rank));
            return Self::found_slot(atlas, rank, atlas.node.leader(), slot);
        }
        let question =
            Question { place: atlas.entry(rank)?, len: Entry::len(atlas.plan.endpoints) };
        Ok(Progress::Ask(Self { rank, question, wanted: Wanted::Entry }))
    }

    /// Goes on with the `bytes` that were asked for.
    pub(super) fn answer(&self, atlas: &Atlas, bytes: &[u8]) -> Result<Progress, WindowError> {
        match self.wanted {
            Wanted::Entry => self.read_entry(atlas, bytes),
            Wanted::State { leader } => self.read_state(atlas, leader, bytes).map(Progress::Found),
        }
    }

    fn read_entry(&self, atlas: &Atlas, bytes: &[u8]) -> Result<Progress, WindowError> {
        let Atlas { plan, node, .. } = atlas;
        let entry = Entry::decode(bytes, plan.owner(self.rank), plan.endpoints)
            .and_then(|entry| {
                let elsewhere = node.local_rank(entry.leader).is_none();
                require(elsewhere, "it puts a stranger on our node").map(|()| entry)
            })
            .map_err(|cause| self.corrupt(cause))?;
        let slot = atlas
            .remote(self.rank, entry.leader, &entry.keys)?
            .slice(plan.slot_offset(entry.local_rank), plan.slot_len())
            .map_err(|cause| self.corrupt(cause.into()))?;
        Self::found_slot(atlas, self.rank, entry.leader, slot)
    }

    fn found_slot(
        atlas: &Atlas,
        rank: Rank,
        leader: Rank,
        slot: Place,
    ) -> Result<Progress, WindowError> {
        if atlas.plan.flavour == Flavour::Dynamic {
            let endpoint = atlas.endpoint(rank, rank)?;
            return Ok(Progress::Found(Peer::Dynamic { slot, endpoint }));
        }
        let question = Question { place: slot, len: State::len(atlas.plan.endpoints) };
        Ok(Progress::Ask(Self { rank, question, wanted: Wanted::State { leader } }))
    }

    fn read_state(&self, atlas: &Atlas, leader: Rank, bytes: &[u8]) -> Result<Peer, WindowError> {
        let Atlas { plan, node, me, .. } = atlas;
        let state = State::decode(bytes, plan.owner(self.rank), plan.endpoints)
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
            Flavour::Allocated => atlas.remote(self.rank, leader, &state.keys)?,
            _ if self.rank == *me => Place::Own(0),
            _ => atlas.remote(self.rank, self.rank, &state.keys)?,
        };
        Ok(Peer::Fixed { data, shape: state.shape })
    }

    fn corrupt(&self, cause: RecordError) -> WindowError {
        WindowError::Corrupt(self.question.place.destination(self.rank), cause)
    }
}
