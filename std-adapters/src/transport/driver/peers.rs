//! What an endpoint keeps for each peer that it has had a transfer for.

use std::ops::{Index, IndexMut};

use super::admission::{InjectRun, Share};
use super::health::{Health, Watch};
use crate::Rank;
use crate::transport::backend::PeerAddress;

pub(super) struct Peer {
    pub(super) address: PeerAddress,
    /// By [`Side`](super::admission::Side).
    pub(super) shares: [Share; 2],
    pub(super) injects: InjectRun,
    pub(super) health: Health,
    pub(super) watch: Option<Watch>,
}

/// By rank. Indexing a rank that has not been entered panics.
pub(super) struct Peers(Box<[Option<Box<Peer>>]>);

impl Peers {
    pub(super) fn new(ranks: usize) -> Self {
        Self((0..ranks).map(|_| None).collect())
    }

    #[inline]
    pub(super) fn contains(&self, rank: Rank) -> bool {
        self.0[rank.index()].is_some()
    }

    pub(super) fn enter(&mut self, rank: Rank, address: PeerAddress) {
        let (shares, injects) = (Default::default(), InjectRun::default());
        let peer = Peer { address, shares, injects, health: Health::Alive, watch: None };
        self.0[rank.index()] = Some(Box::new(peer));
    }
}

const ENTERED: &str = "a peer is entered before its first transfer gets a slot";

impl Index<Rank> for Peers {
    type Output = Peer;

    #[inline]
    fn index(&self, rank: Rank) -> &Peer {
        self.0[rank.index()].as_deref().expect(ENTERED)
    }
}

impl IndexMut<Rank> for Peers {
    #[inline]
    fn index_mut(&mut self, rank: Rank) -> &mut Peer {
        self.0[rank.index()].as_deref_mut().expect(ENTERED)
    }
}
