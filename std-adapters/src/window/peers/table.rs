//! The peers that have been set up, in the smallest form that the window allows.

use pinlane_core::rcu::RcuCell;
use pinlane_core::table::{self, Lookup, Table};
use static_assertions::const_assert;

use super::epoch::Pinned;
use crate::Rank;
use crate::memory::MemoryError;
use crate::window::layout::place::{EndpointIndex, Place};
use crate::window::layout::plan::{Flavour, Plan};
use crate::window::wire::record::RegionList;
use crate::window::{Shape, WindowError};

/// What first contact finds out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Peer {
    Fixed {
        data: Place,
        shape: Shape,
    },
    /// `slot` holds the region list, and `endpoint` reaches the regions.
    Dynamic {
        slot: Place,
        endpoint: EndpointIndex,
    },
}

pub(crate) enum Peers {
    /// Every rank has this shape, so no peer stores it.
    Uniform(Shape, Table<Place>),
    Varied(Table<(Place, Shape)>),
    Dynamic(Table<DynamicPeer>),
}

// The table keeps its promise about memory for values of up to 128 bytes.
const_assert!(size_of::<Place>() < size_of::<(Place, Shape)>());
const_assert!(size_of::<(Place, Shape)>() <= 128 && size_of::<DynamicPeer>() <= 128);

/// The right to set up one peer.
pub(crate) enum Claim {
    Uniform(table::Claim<Place>),
    Varied(table::Claim<(Place, Shape)>),
    Dynamic(table::Claim<DynamicPeer>),
}

pub(crate) enum PeerStatus {
    Ready,
    Claimed(Claim),
    Pending,
}

impl Peers {
    pub(crate) fn new(plan: &Plan) -> Result<Self, WindowError> {
        let peers = match (plan.flavour, plan.shape) {
            (Flavour::Dynamic, _) => Table::new(plan.ranks).map(Self::Dynamic),
            (_, Some(shape)) => Table::new(plan.ranks).map(|table| Self::Uniform(shape, table)),
            (_, None) => Table::new(plan.ranks).map(Self::Varied),
        };
        peers.map_err(|_| MemoryError::OutOfMemory { len: plan.ranks as usize / 8 }.into())
    }

    #[inline]
    pub(crate) fn lookup(&self, rank: Rank) -> Result<PeerStatus, WindowError> {
        #[inline]
        fn find<T>(
            table: &Table<T>,
            rank: Rank,
            wrap: fn(table::Claim<T>) -> Claim,
        ) -> Result<PeerStatus, WindowError> {
            match table.lookup(rank) {
                Ok(Lookup::Ready(_)) => Ok(PeerStatus::Ready),
                Ok(Lookup::Claimed(claim)) => Ok(PeerStatus::Claimed(wrap(claim))),
                Ok(Lookup::Pending) => Ok(PeerStatus::Pending),
                Err(_) => Err(WindowError::NoSuchRank { rank, ranks: table.ranks() }),
            }
        }
        match self {
            Self::Uniform(_, table) => find(table, rank, Claim::Uniform),
            Self::Varied(table) => find(table, rank, Claim::Varied),
            Self::Dynamic(table) => find(table, rank, Claim::Dynamic),
        }
    }

    /// The shape of `rank`, which is in range, if it is known yet.
    #[inline]
    pub(crate) fn shape(&self, rank: Rank) -> Option<Shape> {
        match self {
            Self::Uniform(shape, _) => Some(*shape),
            Self::Varied(table) => table.get(rank).map(|(_, shape)| *shape),
            Self::Dynamic(_) => None,
        }
    }

    #[inline]
    pub(crate) fn dynamic(&self, rank: Rank) -> Option<&DynamicPeer> {
        match self {
            Self::Dynamic(table) => table.get(rank),
            Self::Uniform(..) | Self::Varied(_) => None,
        }
    }

    /// Where `len` bytes at `displacement` are, on a `rank` that has been set up.
    #[inline]
    pub(crate) fn locate(
        &self,
        rank: Rank,
        displacement: u64,
        len: u64,
    ) -> Result<Place, WindowError> {
        const SET_UP: &str = "ops locate a peer only once it is set up";
        let (data, shape) = match self {
            Self::Uniform(shape, table) => (table.get(rank).expect(SET_UP), shape),
            Self::Varied(table) => {
                table.get(rank).map(|(data, shape)| (data, shape)).expect(SET_UP)
            }
            Self::Dynamic(table) => {
                let found = table.get(rank).expect(SET_UP).locate(rank, displacement, len);
                return found.ok_or_else(|| WindowError::NotAttached {
                    rank,
                    address: displacement,
                    len,
                });
            }
        };
        data.slice(shape.offset(rank, displacement, len)?, len)
            .map_err(|cause| WindowError::Corrupt(data.destination(rank), cause.into()))
    }
}

impl Claim {
    pub(crate) fn publish(self, peer: Peer) {
        match (self, peer) {
            (Self::Uniform(claim), Peer::Fixed { data, .. }) => claim.publish(data),
            (Self::Varied(claim), Peer::Fixed { data, shape }) => claim.publish((data, shape)),
            (Self::Dynamic(claim), Peer::Dynamic { slot, endpoint }) => {
                // Generation 0 is the empty list that every rank starts with.
                let list = RcuCell::new(RegionList::default());
                claim.publish(DynamicPeer { slot, endpoint, list });
            }
            _ => unreachable!("the table and the peer both follow from the window's flavour"),
        }
    }
}

/// A peer of a dynamic window, and the latest generation of its region list that we read.
#[derive(Debug)]
pub(crate) struct DynamicPeer {
    pub(crate) slot: Place,
    endpoint: EndpointIndex,
    /// The engine replaces it while other threads may be reading it.
    list: RcuCell<RegionList, Pinned>,
}

impl DynamicPeer {
    #[inline]
    pub(crate) fn with_list<R>(&self, read: impl FnOnce(&RegionList) -> R) -> R {
        self.list.read(read)
    }

    /// Caches `list`, unless a refresh that began later has finished first.
    pub(crate) fn update(&self, list: RegionList) {
        self.list.replace_if(list, |new, cached| new.generation > cached.generation);
    }

    fn locate(&self, rank: Rank, address: u64, len: u64) -> Option<Place> {
        self.with_list(|list| {
            let (region, offset) = list.find(address, len)?;
            let key = region.keys[self.endpoint.get()].slice(offset, len).ok()?;
            Some(Place::Remote { host: rank, endpoint: self.endpoint, key })
        })
    }
}
