//! Who sends to whom in a collective, and in how many steps.
//!
//! The caller describes one rank's place in a [`Ring`] or a [`Tree`]. A [`Plan`] then names the
//! peers that this rank receives from and sends to. When the ranks of a job plan the same pattern
//! over the same ring or tree, every planned send has its receive.
//!
//! Everything here is plain arithmetic: it is wait-free and never allocates.
//!
//! ```
//! use core::num::NonZeroU64;
//! use pinlane_core::Rank;
//! use pinlane_core::pattern::{Plan, Ring};
//!
//! let order = [2, 0, 3, 1].map(Rank::new);
//! let ring = Ring::new(Rank::new(3), &order)?;
//!
//! let all_reduce = Plan::ring_twice(&ring);
//! assert_eq!(all_reduce.receives_from(), [Rank::new(0)]);
//! assert_eq!(all_reduce.sends_to(), [Rank::new(1)]);
//!
//! // Four pieces of 1 KiB each make three hops to be reduced, and three to be shared.
//! let step_bytes = NonZeroU64::new(1024).unwrap();
//! assert_eq!(all_reduce.steps(4096, step_bytes)?, 6);
//! # Ok::<(), pinlane_core::pattern::PatternError>(())
//! ```

mod plan;
mod ring;
mod tree;

pub use plan::Plan;
pub use ring::Ring;
pub use tree::Tree;

use crate::Rank;

/// Why a ring, a tree or a plan was refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum PatternError {
    /// A rank's number is not below the number of ranks.
    #[error("rank {rank} is not one of {ranks} ranks")]
    RankOutOfRange {
        /// The rank that was given.
        rank: Rank,
        /// How many ranks there are.
        ranks: u32,
    },
    /// The planning rank, or the root, is missing from the ring.
    #[error("rank {0} is not in the ring")]
    NotInRing(Rank),
    /// A rank has two places in a ring, or two roles at one node of a tree.
    #[error("rank {0} is listed twice")]
    Repeated(Rank),
    /// A node has more children than the pattern can serve.
    #[error("a node with {children} children is beyond the limit of {limit}")]
    TooManyChildren {
        /// How many children were given.
        children: usize,
        /// How many the pattern can serve.
        limit: usize,
    },
    /// A point-to-point distance is not below the number of ranks.
    #[error("a distance of {distance} does not fit in {ranks} ranks")]
    DistanceOutOfRange {
        /// The distance that was given.
        distance: u32,
        /// How many ranks there are.
        ranks: u32,
    },
    /// The step count does not fit in 64 bits.
    #[error("{bytes} bytes take more steps than 64 bits can count")]
    TooManySteps {
        /// The size that was given.
        bytes: u64,
    },
}

fn check_in_range(rank: Rank, ranks: u32) -> Result<(), PatternError> {
    if rank.get() < ranks { Ok(()) } else { Err(PatternError::RankOutOfRange { rank, ranks }) }
}

/// The rank `distance` places after `rank` when `ranks` ranks stand in a circle.
fn ahead(rank: Rank, distance: u32, ranks: u32) -> Rank {
    let number = (u64::from(rank.get()) + u64::from(distance)) % u64::from(ranks);
    Rank::new(number as u32)
}
