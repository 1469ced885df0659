//! Who an endpoint's peers are, as every thread sees it, and the changes that its driver has yet to
//! make. Transfers never come here.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard};
use std::time::Instant;

use pinlane_core::sync::{AtomicU32, Ordering};

use super::address::{Incarnation, OpenAddress};
use super::rank_map::RankMap;
use super::{Tag, TransportError};
use crate::Rank;
use crate::lock::lock;

/// The most peers at once, counting removed ones that have yet to acknowledge it.
pub(super) const MAX_PEERS: usize = 1 << 16;

/// A change in an open endpoint's peers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum PeerEvent {
    /// Each side now knows the other, whichever of them did the adding.
    Joined(Rank),
    /// The peer has removed this endpoint, closed or died, or could never be reached. The messages
    /// that it sent can still be received, until you [remove](super::Endpoint::remove_peer) it.
    Left(Rank),
}

#[derive(Debug)]
pub(super) enum Change {
    /// With the time by which it must have answered, if any.
    Add(Rank, OpenAddress, Option<Instant>),
    Remove(Rank),
    Discard(Rank, Tag),
}

#[derive(Debug)]
pub(super) struct Directory {
    /// How many changes wait. It only says when to take the lock, so every access is Relaxed. An op that is submitted after
    /// a change sees it through the engine's own ordering.
    changes: AtomicU32,
    listing: Mutex<Listing>,
}

#[derive(Debug)]
pub(super) struct Listing {
    /// Every rank that the driver still has a use for. `None` once the peer has been removed.
    ranks: RankMap<Option<OpenAddress>>,
    /// The peers that have neither left nor been removed.
    current: HashMap<Incarnation, Rank>,
    last_rank: u32,
    max_rank: u32,
    changes: Vec<Change>,
    /// Nobody is left to make changes.
    is_closed: bool,
}

impl Directory {
    /// It deals out the ranks from 1 to `max_rank` in turn.
    pub(super) fn new(max_rank: u32) -> Self {
        let mut ranks = RankMap::new(1);
        // The endpoint's own.
        ranks.insert(Rank::new(0), None);
        let (current, changes) = Default::default();
        let listing = Listing { ranks, current, last_rank: 0, max_rank, changes, is_closed: false };
        Self { changes: AtomicU32::new(0), listing: Mutex::new(listing) }
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, Listing> {
        lock(&self.listing)
    }

    /// Queues a change in `listing`, which is this directory's.
    pub(super) fn request(&self, listing: &mut Listing, change: Change) {
        listing.changes.push(change);
        self.changes.fetch_add(1, Ordering::Relaxed);
    }

    #[inline]
    pub(super) fn has_changes(&self) -> bool {
        self.changes.load(Ordering::Relaxed) > 0
    }

    /// Takes the changes out of `listing`, which is this directory's.
    pub(super) fn take_changes(&self, listing: &mut Listing) -> Vec<Change> {
        self.changes.store(0, Ordering::Relaxed);
        std::mem::take(&mut listing.changes)
    }
}

impl Listing {
    pub(super) fn close(&mut self) {
        self.is_closed = true;
    }

    pub(super) fn check_open(&self) -> Result<(), TransportError> {
        if self.is_closed { Err(TransportError::Closed) } else { Ok(()) }
    }

    pub(super) fn rank_of(&self, incarnation: Incarnation) -> Option<Rank> {
        self.current.get(&incarnation).copied()
    }

    pub(super) fn address_of(&self, rank: Rank) -> Option<&OpenAddress> {
        self.ranks.get(rank)?.as_ref()
    }

    pub(super) fn peers(&self) -> impl Iterator<Item = Rank> {
        self.ranks.iter().filter(|(_, address)| address.is_some()).map(|(rank, _)| rank)
    }

    pub(super) fn add(&mut self, address: &OpenAddress) -> Result<Rank, TransportError> {
        let rank = self.take_rank(MAX_PEERS, Some(address.clone()))?;
        self.current.insert(address.incarnation, rank);
        Ok(rank)
    }

    /// A rank for an endpoint that is only to be told that it is no peer. There is room for those
    /// even when there is none for peers.
    pub(super) fn add_stranger(&mut self) -> Result<Rank, TransportError> {
        self.take_rank(2 * MAX_PEERS, None)
    }

    fn take_rank(
        &mut self,
        limit: usize,
        address: Option<OpenAddress>,
    ) -> Result<Rank, TransportError> {
        if self.ranks.len() > limit {
            return Err(TransportError::TooManyPeers { limit: MAX_PEERS });
        }
        self.ranks.make_room();
        loop {
            self.last_rank = self.last_rank % self.max_rank + 1;
            let rank = Rank::new(self.last_rank);
            if self.ranks.is_vacant(rank) {
                self.ranks.insert(rank, address);
                return Ok(rank);
            }
        }
    }

    /// Has the same address get a new rank from now on.
    pub(super) fn note_left(&mut self, rank: Rank, incarnation: Incarnation) {
        if self.rank_of(incarnation) == Some(rank) {
            self.current.remove(&incarnation);
        }
    }

    pub(super) fn remove(&mut self, rank: Rank) -> Result<(), TransportError> {
        let address = self.ranks.get_mut(rank).and_then(Option::take);
        self.note_left(rank, address.ok_or(TransportError::NoSuchPeer(rank))?.incarnation);
        Ok(())
    }

    /// Frees the place of a removed peer, of which the driver has nothing left.
    pub(super) fn release(&mut self, rank: Rank) {
        self.ranks.remove(rank);
    }
}
