//! The ranks that share this rank's node.

use crate::Rank;
use crate::window::WindowError;

/// The most ranks on one node. Its leader exchanges a message with each.
pub(crate) const MAX_NODE_RANKS: usize = 65_536;

/// The ranks of one node, in order. The first is its leader.
#[derive(Clone, Debug)]
pub(crate) struct Node {
    members: Box<[Rank]>,
    me: Rank,
}

impl Node {
    /// The node of `me` and `others`, which may come in any order and may include `me`.
    pub(crate) fn new(me: Rank, others: &[Rank], ranks: u32) -> Result<Self, WindowError> {
        let mut members = [&[me], others].concat();
        members.sort_unstable();
        members.dedup();
        if others.len() > MAX_NODE_RANKS || members.len() > MAX_NODE_RANKS {
            return Err(WindowError::invalid(format_args!(
                "a node can have at most {MAX_NODE_RANKS} ranks"
            )));
        }
        match members.last() {
            Some(&rank) if rank.get() >= ranks => Err(WindowError::NoSuchRank { rank, ranks }),
            _ => Ok(Self { members: members.into(), me }),
        }
    }

    pub(crate) fn leader(&self) -> Rank {
        self.members[0]
    }

    pub(crate) fn members(&self) -> &[Rank] {
        &self.members
    }

    pub(crate) fn local_rank(&self, rank: Rank) -> Option<u32> {
        self.members.binary_search(&rank).ok().map(|index| index as u32)
    }

    pub(crate) fn own_local_rank(&self) -> u32 {
        self.members.partition_point(|&rank| rank < self.me) as u32
    }

    pub(crate) fn is_led_by_us(&self) -> bool {
        self.me == self.leader()
    }

    /// Our term of a sum over all ranks that is zero if each node's ranks agree on who they are.
    ///
    /// Every rank adds a hash of itself and its node, and every leader takes away what it expects
    /// of its members. So the placement is checked without anybody gathering it.
    pub(crate) fn placement_checksum(&self) -> u64 {
        let node = self.members.iter().fold(0, |hash, &rank| mix(hash, rank));
        let expected = if self.is_led_by_us() { self.members() } else { &[] };
        expected.iter().fold(mix(node, self.me), |sum, &rank| sum.wrapping_sub(mix(node, rank)))
    }
}

/// SplitMix64's step. The standard library's hashers may differ between the ranks' builds.
fn mix(hash: u64, rank: Rank) -> u64 {
    let mut bits = (hash ^ u64::from(rank.get())).wrapping_add(0x9e37_79b9_7f4a_7c15);
    bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ (bits >> 31)
}
