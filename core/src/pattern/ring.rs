use super::{PatternError, ahead, check_in_range};
use crate::Rank;

/// One rank's place in a ring.
///
/// ```
/// use pinlane_core::{Rank, pattern::Ring};
///
/// let order = [4, 9, 6].map(Rank::new);
/// let ring = Ring::new(Rank::new(4), &order)?;
/// assert_eq!((ring.previous(), ring.next()), (Rank::new(6), Rank::new(9)));
/// # Ok::<(), pinlane_core::pattern::PatternError>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Ring<'a> {
    members: Members<'a>,
    previous: Rank,
    rank: Rank,
    next: Rank,
}

#[derive(Clone, Copy, Debug)]
enum Members<'a> {
    Listed(&'a [Rank]),
    Counted(u32),
}

impl<'a> Ring<'a> {
    /// The place of `rank` in a ring that passes data along `order`, and from its end back to its
    /// start. The ring may hold any subset of a job's ranks. Takes time linear in its length.
    ///
    /// # Errors
    ///
    /// `rank` must be in `order` exactly once. Each rank checks only its own entry, so another
    /// rank that is listed twice is refused when that rank builds its ring.
    pub fn new(rank: Rank, order: &'a [Rank]) -> Result<Self, PatternError> {
        let mut places = (0..order.len()).filter(|&place| order[place] == rank);
        let place = places.next().ok_or(PatternError::NotInRing(rank))?;
        if places.next().is_some() {
            return Err(PatternError::Repeated(rank));
        }
        Ok(Self {
            members: Members::Listed(order),
            previous: order[(place + order.len() - 1) % order.len()],
            rank,
            next: order[(place + 1) % order.len()],
        })
    }

    /// The place of `rank` in the ring 0, 1, 2, ..., `ranks - 1`.
    ///
    /// # Errors
    ///
    /// `rank` must be below `ranks`.
    pub fn in_rank_order(rank: Rank, ranks: u32) -> Result<Self, PatternError> {
        check_in_range(rank, ranks)?;
        Ok(Self {
            members: Members::Counted(ranks),
            previous: ahead(rank, ranks - 1, ranks),
            rank,
            next: ahead(rank, 1, ranks),
        })
    }

    /// The rank whose place this is.
    pub fn rank(&self) -> Rank {
        self.rank
    }

    /// The rank before this one. A ring of one is its own neighbour.
    pub fn previous(&self) -> Rank {
        self.previous
    }

    /// The rank after this one. A ring of one is its own neighbour.
    pub fn next(&self) -> Rank {
        self.next
    }

    pub(super) fn ranks(&self) -> u64 {
        match self.members {
            Members::Listed(order) => order.len() as u64,
            Members::Counted(ranks) => ranks.into(),
        }
    }

    pub(super) fn check_member(&self, rank: Rank) -> Result<(), PatternError> {
        let found = match self.members {
            Members::Listed(order) => order.contains(&rank),
            Members::Counted(ranks) => rank.get() < ranks,
        };
        if found { Ok(()) } else { Err(PatternError::NotInRing(rank)) }
    }
}
