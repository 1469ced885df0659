//! What an endpoint keeps for each peer that it has had a transfer for.

use std::ops::{Index, IndexMut};

use super::admission::{InjectRun, Share};
use super::health::{Health, Watch};
use crate::Rank;
use crate::transport::backend::{Limits, PeerAddress};
use crate::transport::rank_map::RankMap;

pub(super) struct Peer {
    pub(super) address: PeerAddress,
    /// The source bits of the alias that it knows us by. In a fixed job it knows us by our rank.
    pub(super) alias: u64,
    /// By [`Side`](super::admission::Side).
    pub(super) shares: [Share; 2],
    pub(super) injects: InjectRun,
    pub(super) health: Health,
    pub(super) watch: Option<Watch>,
    /// Whether a message has come from it since the last sweep for silent peers.
    pub(super) is_heard: bool,
}

/// By rank. Indexing a rank that has not been entered panics.
pub(super) struct Peers(RankMap<Peer>);

impl Peers {
    pub(super) fn new(ranks: usize) -> Self {
        Self(RankMap::new(ranks))
    }

    #[inline]
    pub(super) fn contains(&self, rank: Rank) -> bool {
        self.0.get(rank).is_some()
    }

    pub(super) fn enter(&mut self, rank: Rank, address: PeerAddress, limits: &Limits) {
        let (alias, shares, watch, is_heard) = Default::default();
        let (health, injects) = (Health::Alive, InjectRun::first(limits));
        self.0.insert(rank, Peer { address, alias, shares, injects, health, watch, is_heard });
    }

    pub(super) fn remove(&mut self, rank: Rank) -> Option<PeerAddress> {
        self.0.remove(rank).map(|peer| peer.address)
    }
}

const ENTERED: &str = "a peer is entered before its first transfer gets a slot";

impl Index<Rank> for Peers {
    type Output = Peer;

    #[inline]
    fn index(&self, rank: Rank) -> &Peer {
        self.0.occupant(rank).expect(ENTERED)
    }
}

impl IndexMut<Rank> for Peers {
    #[inline]
    fn index_mut(&mut self, rank: Rank) -> &mut Peer {
        self.0.occupant_mut(rank).expect(ENTERED)
    }
}
