use core::num::NonZeroU64;

use heapless::Vec;

use super::{PatternError, Ring, Tree, ahead, check_in_range};
use crate::Rank;

/// Room for every neighbour of a tree node, which is the most that any pattern names.
type Peers = Vec<Rank, { Tree::MAX_CHILDREN + 1 }>;

/// The peers that one rank receives from and sends to in one pattern.
///
/// A plan never names the rank itself, so a job of one rank plans nothing. The default plan is
/// that empty one.
///
/// ```
/// use pinlane_core::Rank;
/// use pinlane_core::pattern::{Plan, Ring};
///
/// // The root of a broadcast only sends.
/// let root = Rank::new(2);
/// let plan = Plan::pipeline_from(&Ring::in_rank_order(root, 3)?, root)?;
/// assert_eq!(plan.receives_from(), []);
/// assert_eq!(plan.sends_to(), [Rank::new(0)]);
/// # Ok::<(), pinlane_core::pattern::PatternError>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Plan {
    receives_from: Peers,
    sends_to: Peers,
    route: Route,
}

/// How the pieces of a buffer travel.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Route {
    /// Each piece crosses each link once.
    #[default]
    Direct,
    /// A round takes one piece for each rank, and each piece makes `ranks - 1` hops on each lap.
    Around { ranks: u64, laps: u64 },
}

impl Plan {
    /// Once around the ring, as in an all-gather or a reduce-scatter.
    pub fn ring(ring: &Ring<'_>) -> Self {
        Self::around(ring, 1)
    }

    /// Twice around the ring, as in an all-reduce.
    pub fn ring_twice(ring: &Ring<'_>) -> Self {
        Self::around(ring, 2)
    }

    /// Along the ring from `root` to the rank before it, as in a broadcast.
    ///
    /// # Errors
    ///
    /// `root` must be in the ring.
    pub fn pipeline_from(ring: &Ring<'_>, root: Rank) -> Result<Self, PatternError> {
        ring.check_member(root)?;
        let source = (ring.rank() != root).then_some(ring.previous());
        let target = (ring.next() != root).then_some(ring.next());
        Ok(Self::direct(source, target))
    }

    /// Along the ring from the rank after `root` to `root`, as in a reduce.
    ///
    /// # Errors
    ///
    /// `root` must be in the ring.
    pub fn pipeline_to(ring: &Ring<'_>, root: Rank) -> Result<Self, PatternError> {
        ring.check_member(root)?;
        let source = (ring.previous() != root).then_some(ring.previous());
        let target = (ring.rank() != root).then_some(ring.next());
        Ok(Self::direct(source, target))
    }

    /// From the children to the parent.
    pub fn tree_up(tree: &Tree) -> Self {
        Self::direct(tree.children().iter().copied(), tree.parent())
    }

    /// From the parent to the children.
    pub fn tree_down(tree: &Tree) -> Self {
        Self::direct(tree.parent(), tree.children().iter().copied())
    }

    /// Up the tree and down again. Each list has the peers of the way up before those of the way
    /// down.
    pub fn tree_up_down(tree: &Tree) -> Self {
        let children = tree.children().iter().copied();
        Self::direct(
            children.clone().chain(tree.parent()),
            tree.parent().into_iter().chain(children),
        )
    }

    /// Up a collective-network tree: a chain of ranks whose top hands its result to a network that
    /// reduces. The caller gives that network a rank of its own, by custom the number of ranks, as
    /// the parent of each chain's top.
    ///
    /// # Errors
    ///
    /// A node of a chain has at most one child.
    pub fn network_tree_up(chain: &Tree) -> Result<Self, PatternError> {
        check_chain(chain).map(|()| Self::tree_up(chain))
    }

    /// Down a collective-network tree: the way back of [`network_tree_up`](Self::network_tree_up).
    ///
    /// # Errors
    ///
    /// A node of a chain has at most one child.
    pub fn network_tree_down(chain: &Tree) -> Result<Self, PatternError> {
        check_chain(chain).map(|()| Self::tree_down(chain))
    }

    /// To the rank `distance` ahead and from the rank `distance` behind, wrapping around. Distance
    /// 0 is a local copy, and plans nothing.
    ///
    /// # Errors
    ///
    /// `rank` and `distance` must be below `ranks`.
    pub fn point_to_point(rank: Rank, ranks: u32, distance: u32) -> Result<Self, PatternError> {
        check_in_range(rank, ranks)?;
        if distance >= ranks {
            return Err(PatternError::DistanceOutOfRange { distance, ranks });
        }
        if distance == 0 {
            return Ok(Self::default());
        }
        Ok(Self::direct([ahead(rank, ranks - distance, ranks)], [ahead(rank, distance, ranks)]))
    }

    /// The peers that this rank receives from.
    pub fn receives_from(&self) -> &[Rank] {
        &self.receives_from
    }

    /// The peers that this rank sends to.
    pub fn sends_to(&self) -> &[Rank] {
        &self.sends_to
    }

    /// Whether this rank neither sends nor receives.
    pub fn is_empty(&self) -> bool {
        self.receives_from.is_empty() && self.sends_to.is_empty()
    }

    /// How many messages of at most `step_bytes` cross each planned link to move `bytes`.
    ///
    /// Zero bytes is one step, so that the two ends still meet, and an empty plan has none. The
    /// two ring patterns cut the whole buffer into rounds of one piece for each rank, and a round
    /// takes `ranks - 1` steps on each lap. Where the two directions of a point-to-point exchange
    /// differ in size, ask once for each.
    ///
    /// # Errors
    ///
    /// The count must fit in 64 bits.
    pub fn steps(&self, bytes: u64, step_bytes: NonZeroU64) -> Result<u64, PatternError> {
        if self.is_empty() {
            return Ok(0);
        }
        let pieces = bytes.div_ceil(step_bytes.get());
        let steps = match self.route {
            Route::Direct => Some(pieces),
            Route::Around { ranks, laps } => {
                pieces.div_ceil(ranks).checked_mul(ranks - 1).and_then(|lap| lap.checked_mul(laps))
            }
        };
        steps.map(|steps| steps.max(1)).ok_or(PatternError::TooManySteps { bytes })
    }

    fn around(ring: &Ring<'_>, laps: u64) -> Self {
        if ring.next() == ring.rank() {
            return Self::default();
        }
        let route = Route::Around { ranks: ring.ranks(), laps };
        Self { route, ..Self::direct([ring.previous()], [ring.next()]) }
    }

    fn direct(
        sources: impl IntoIterator<Item = Rank>,
        targets: impl IntoIterator<Item = Rank>,
    ) -> Self {
        Self {
            receives_from: sources.into_iter().collect(),
            sends_to: targets.into_iter().collect(),
            route: Route::Direct,
        }
    }
}

/// A second child's sends would have no receive.
fn check_chain(chain: &Tree) -> Result<(), PatternError> {
    match chain.children().len() {
        0 | 1 => Ok(()),
        children => Err(PatternError::TooManyChildren { children, limit: 1 }),
    }
}
