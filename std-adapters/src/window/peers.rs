//! The peers that have been set up, in the smallest form that the window allows.

use crossbeam_epoch::{self as epoch, Atomic, Owned};
use pinlane_core::sync::Ordering;
use pinlane_core::table::{self, Lookup, Table};
use static_assertions::const_assert;

use super::atlas::{EndpointIndex, Place};
use super::plan::{Flavour, Plan};
use super::record::RegionList;
use super::{Shape, WindowError};
use crate::Rank;
use crate::memory::MemoryError;

/// What first contact finds out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Peer {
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

pub(super) enum Peers {
    /// Every rank has this shape, so no peer stores it.
    Uniform(Shape, Table<Place>),
    Varied(Table<(Place, Shape)>),
    Dynamic(Table<DynamicPeer>),
}

// The table keeps its promise about memory for values of up to 128 bytes.
const_assert!(size_of::<Place>() < size_of::<(Place, Shape)>());
const_assert!(size_of::<(Place, Shape)>() <= 128 && size_of::<DynamicPeer>() <= 128);

/// The right to set up one peer.
pub(super) enum Claim {
    Uniform(table::Claim<Place>),
    Varied(table::Claim<(Place, Shape)>),
    Dynamic(table::Claim<DynamicPeer>),
}

pub(super) enum Standing {
    Ready,
    Claimed(Claim),
    Pending,
}

impl Peers {
    pub(super) fn new(plan: &Plan) -> Result<Self, WindowError> {
        let peers = match (plan.flavour, plan.shape) {
            (Flavour::Dynamic, _) => Table::new(plan.ranks).map(Self::Dynamic),
            (_, Some(shape)) => Table::new(plan.ranks).map(|table| Self::Uniform(shape, table)),
            (_, None) => Table::new(plan.ranks).map(Self::Varied),
        };
        peers.map_err(|_| MemoryError::OutOfMemory { len: plan.ranks as usize / 8 }.into())
    }

    #[inline]
    pub(super) fn lookup(&self, rank: Rank) -> Result<Standing, WindowError> {
        #[inline]
        fn find<T>(
            table: &Table<T>,
            rank: Rank,
            wrap: fn(table::Claim<T>) -> Claim,
        ) -> Result<Standing, WindowError> {
            match table.lookup(rank) {
                Ok(Lookup::Ready(_)) => Ok(Standing::Ready),
                Ok(Lookup::Claimed(claim)) => Ok(Standing::Claimed(wrap(claim))),
                Ok(Lookup::Pending) => Ok(Standing::Pending),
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
    pub(super) fn shape(&self, rank: Rank) -> Option<Shape> {
        match self {
            Self::Uniform(shape, _) => Some(*shape),
            Self::Varied(table) => table.get(rank).map(|(_, shape)| *shape),
            Self::Dynamic(_) => None,
        }
    }

    #[inline]
    pub(super) fn dynamic(&self, rank: Rank) -> Option<&DynamicPeer> {
        match self {
            Self::Dynamic(table) => table.get(rank),
            Self::Uniform(..) | Self::Varied(_) => None,
        }
    }

    /// Where `len` bytes at `displacement` are, on a `rank` that has been set up.
    #[inline]
    pub(super) fn locate(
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
    pub(super) fn publish(self, peer: Peer) {
        match (self, peer) {
            (Self::Uniform(claim), Peer::Fixed { data, .. }) => claim.publish(data),
            (Self::Varied(claim), Peer::Fixed { data, shape }) => claim.publish((data, shape)),
            (Self::Dynamic(claim), Peer::Dynamic { slot, endpoint }) => {
                // Generation 0 is the empty list that every rank starts with.
                let list = Atomic::new(RegionList::default());
                claim.publish(DynamicPeer { slot, endpoint, list });
            }
            _ => unreachable!("the table and the peer both follow from the window's flavour"),
        }
    }
}

/// A peer of a dynamic window, and the last edition of its list that we read.
#[derive(Debug)]
pub(super) struct DynamicPeer {
    pub(super) slot: Place,
    endpoint: EndpointIndex,
    /// Never null. The engine replaces it while other threads may be reading it.
    list: Atomic<RegionList>,
}

impl DynamicPeer {
    #[inline]
    pub(super) fn with_list<R>(&self, read: impl FnOnce(&RegionList) -> R) -> R {
        let guard = epoch::pin();
        // SAFETY: the pointer is never null, and `update` frees a list only once every thread that
        // was pinned when it was replaced has unpinned.
        read(unsafe { self.list.load_consume(&guard).deref() })
    }

    /// Caches `list`, unless a refresh that began later has finished first. Only ops call this,
    /// and they run one at a time.
    pub(super) fn update(&self, list: RegionList) {
        if self.with_list(|cached| cached.generation >= list.generation) {
            return;
        }
        let guard = epoch::pin();
        // Ordering: Release publishes the list to the `load_consume` in `with_list`.
        let old = self.list.swap(Owned::new(list), Ordering::Release, &guard);
        // SAFETY: our swap unlinked it, so only threads that are pinned now can still see it.
        unsafe { guard.defer_destroy(old) };
    }

    fn locate(&self, rank: Rank, address: u64, len: u64) -> Option<Place> {
        self.with_list(|list| {
            let (region, offset) = list.find(address, len)?;
            let key = region.keys[self.endpoint.get()].slice(offset, len).ok()?;
            Some(Place::Remote { host: rank, endpoint: self.endpoint, key })
        })
    }
}

impl Drop for DynamicPeer {
    fn drop(&mut self) {
        // SAFETY: the pointer is never null, and readers borrow `self`, so there are none.
        drop(unsafe { std::mem::take(&mut self.list).into_owned() });
    }
}
