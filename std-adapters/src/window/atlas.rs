//! Where things are, as far as a rank knows before it has contacted anybody.

use super::message::Holders;
use super::node::Node;
use super::plan::Plan;
use super::{Destination, RecordError, WindowError};
use crate::Rank;
use crate::domain::{KeyError, RemoteKey};

/// An index into the window's list of endpoints.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct EndpointIndex(pub(super) u8);

impl EndpointIndex {
    pub(super) fn get(self) -> usize {
        self.0.into()
    }
}

/// Finds the first endpoint that reaches a rank.
pub(super) type Chooser = Box<dyn Fn(Rank) -> Option<EndpointIndex> + Send + Sync>;

/// Where a range of bytes starts, and how to get there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Place {
    /// This far into our node's segment.
    Segment(u64),
    /// This far into the memory that we created the window over.
    Own(u64),
    /// Behind a key that `host` issued.
    Remote { host: Rank, endpoint: EndpointIndex, key: RemoteKey },
}

impl Place {
    /// The place of `len` bytes at `offset`. Local copies check their own bounds.
    #[inline]
    pub(super) fn slice(&self, offset: u64, len: u64) -> Result<Self, KeyError> {
        Ok(match *self {
            Self::Segment(start) => Self::Segment(start.saturating_add(offset)),
            Self::Own(start) => Self::Own(start.saturating_add(offset)),
            Self::Remote { host, endpoint, ref key } => {
                Self::Remote { host, endpoint, key: key.slice(offset, len)? }
            }
        })
    }

    /// Who is at fault if this place, which is about `rank`, cannot be reached or is corrupt.
    #[inline]
    pub(super) fn destination(&self, rank: Rank) -> Destination {
        match *self {
            Self::Remote { host, .. } => Destination::through(rank, host),
            Self::Segment(_) | Self::Own(_) => Destination::direct(rank),
        }
    }
}

/// All that a rank keeps about a window, apart from its peers. Its size does not grow with the job.
pub(super) struct Atlas {
    pub(super) plan: Plan,
    pub(super) me: Rank,
    pub(super) node: Node,
    choose: Chooser,
    /// Each holder's part of the directory; `None` if no endpoint reaches it.
    directory: Box<[Option<Place>]>,
}

impl Atlas {
    pub(super) fn new(
        plan: Plan,
        me: Rank,
        node: Node,
        holders: &Holders,
        choose: Chooser,
    ) -> Result<Self, WindowError> {
        let complete = holders.0.iter().map(|(rank, _)| rank).eq(&plan.holders)
            && holders.0.iter().all(|(_, keys)| keys.len() == plan.endpoints);
        if !complete {
            let cause = RecordError::Field("it lacks keys for part of the directory");
            return Err(WindowError::Corrupt(Destination::direct(Rank::new(0)), cause));
        }
        let mut atlas = Self { plan, me, node, choose, directory: Box::default() };
        let place = |(holder, keys): &(Rank, Vec<RemoteKey>)| {
            if *holder == atlas.node.leader() {
                return Some(Place::Segment(atlas.plan.table_len(&atlas.node)));
            }
            atlas.remote(*holder, *holder, keys).ok()
        };
        atlas.directory = holders.0.iter().map(place).collect();
        Ok(atlas)
    }

    /// The first endpoint that reaches `host`, which we need on account of `rank`.
    pub(super) fn endpoint(&self, rank: Rank, host: Rank) -> Result<EndpointIndex, WindowError> {
        (self.choose)(host)
            .ok_or_else(|| WindowError::Unreachable(Destination::through(rank, host)))
    }

    /// The place behind `keys`, which `host` issued, one for each endpoint.
    pub(super) fn remote(
        &self,
        rank: Rank,
        host: Rank,
        keys: &[RemoteKey],
    ) -> Result<Place, WindowError> {
        let endpoint = self.endpoint(rank, host)?;
        Ok(Place::Remote { host, endpoint, key: keys[endpoint.get()] })
    }

    /// Where `rank`'s line of the directory is.
    pub(super) fn entry(&self, rank: Rank) -> Result<Place, WindowError> {
        let (holder, offset) = self.plan.entry_of(rank);
        let destination = Destination::through(rank, self.plan.holders[holder]);
        let part = self.directory[holder].ok_or(WindowError::Unreachable(destination))?;
        part.slice(offset, self.plan.entry_len())
            .map_err(|cause| WindowError::Corrupt(destination, cause.into()))
    }
}
