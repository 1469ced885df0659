//! What a rank knows about the job before any first contact: its node, and where the directory is.

use super::node::Node;
use super::place::{EndpointIndex, Place};
use super::plan::Plan;
use crate::Rank;
use crate::domain::RemoteKey;
use crate::window::{Destination, RecordError, WindowError};

/// Finds the first endpoint that reaches a rank.
pub(crate) type EndpointSelector = Box<dyn Fn(Rank) -> Option<EndpointIndex> + Send + Sync>;

/// All that a rank keeps about a window, apart from its peers. Its size does not grow with the job.
pub(crate) struct Topology {
    pub(crate) plan: Plan,
    pub(crate) me: Rank,
    pub(crate) node: Node,
    select_endpoint: EndpointSelector,
    /// Each holder's part of the directory; `None` if no endpoint reaches it.
    directory: Box<[Option<Place>]>,
}

impl Topology {
    pub(crate) fn new(
        plan: Plan,
        me: Rank,
        node: Node,
        holders: &[(Rank, Vec<RemoteKey>)],
        select_endpoint: EndpointSelector,
    ) -> Result<Self, WindowError> {
        let complete = holders.iter().map(|(rank, _)| rank).eq(&plan.holders)
            && holders.iter().all(|(_, keys)| keys.len() == plan.endpoints);
        if !complete {
            let cause = RecordError::Field("it lacks keys for part of the directory");
            return Err(WindowError::Corrupt(Destination::direct(Rank::new(0)), cause));
        }
        let mut topology = Self { plan, me, node, select_endpoint, directory: Box::default() };
        let place = |(holder, keys): &(Rank, Vec<RemoteKey>)| {
            if *holder == topology.node.leader() {
                return Some(Place::Segment(topology.plan.table_len(&topology.node)));
            }
            topology.remote(*holder, *holder, keys).ok()
        };
        topology.directory = holders.iter().map(place).collect();
        Ok(topology)
    }

    /// The first endpoint that reaches `host`, which we need on account of `rank`.
    pub(crate) fn endpoint(&self, rank: Rank, host: Rank) -> Result<EndpointIndex, WindowError> {
        (self.select_endpoint)(host)
            .ok_or_else(|| WindowError::Unreachable(Destination::through(rank, host)))
    }

    /// The place behind `keys`, which `host` issued, one for each endpoint.
    pub(crate) fn remote(
        &self,
        rank: Rank,
        host: Rank,
        keys: &[RemoteKey],
    ) -> Result<Place, WindowError> {
        let endpoint = self.endpoint(rank, host)?;
        Ok(Place::Remote { host, endpoint, key: keys[endpoint.get()] })
    }

    /// Where `rank`'s directory entry is.
    pub(crate) fn entry(&self, rank: Rank) -> Result<Place, WindowError> {
        let (holder, offset) = self.plan.entry_of(rank);
        let destination = Destination::through(rank, self.plan.holders[holder]);
        let part = self.directory[holder].ok_or(WindowError::Unreachable(destination))?;
        part.slice(offset, self.plan.entry_len())
            .map_err(|cause| WindowError::Corrupt(destination, cause.into()))
    }
}
