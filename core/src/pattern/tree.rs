use heapless::Vec;

use super::{PatternError, check_in_range};
use crate::Rank;

/// One rank's place in a tree: its parent and its children.
///
/// ```
/// use pinlane_core::{Rank, pattern::Tree};
///
/// let tree = Tree::binary(Rank::new(1), 5)?;
/// assert_eq!(tree.parent(), Some(Rank::new(0)));
/// assert_eq!(tree.children(), [3, 4].map(Rank::new));
/// # Ok::<(), pinlane_core::pattern::PatternError>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tree {
    parent: Option<Rank>,
    children: Vec<Rank, { Self::MAX_CHILDREN }>,
}

impl Tree {
    /// The most children that a node can have. A later version may raise it.
    pub const MAX_CHILDREN: usize = 32;

    /// The place of `rank` in a tree of the caller's own shape. The root has no parent.
    ///
    /// # Errors
    ///
    /// The rank, its parent and its children must all differ, and there can be at most
    /// [`MAX_CHILDREN`](Self::MAX_CHILDREN) children.
    pub fn new(rank: Rank, parent: Option<Rank>, children: &[Rank]) -> Result<Self, PatternError> {
        let too_many =
            PatternError::TooManyChildren { children: children.len(), limit: Self::MAX_CHILDREN };
        let tree = Self { parent, children: Vec::from_slice(children).map_err(|_| too_many)? };
        if parent == Some(rank) {
            return Err(PatternError::Repeated(rank));
        }
        for (place, &child) in children.iter().enumerate() {
            if child == rank || Some(child) == parent || children[..place].contains(&child) {
                return Err(PatternError::Repeated(child));
            }
        }
        Ok(tree)
    }

    /// The place of `rank` in the balanced binary tree whose root is rank 0, and in which the
    /// children of rank `r` are `2r + 1` and `2r + 2`.
    ///
    /// # Errors
    ///
    /// `rank` must be below `ranks`.
    pub fn binary(rank: Rank, ranks: u32) -> Result<Self, PatternError> {
        check_in_range(rank, ranks)?;
        let children = [1, 2]
            .into_iter()
            .filter_map(|side| rank.get().checked_mul(2)?.checked_add(side))
            .filter(|&child| child < ranks);
        Ok(Self {
            parent: rank.get().checked_sub(1).map(|below| Rank::new(below / 2)),
            children: children.map(Rank::new).collect(),
        })
    }

    /// The parent, or `None` at the root.
    pub fn parent(&self) -> Option<Rank> {
        self.parent
    }

    /// The children, in the order given.
    pub fn children(&self) -> &[Rank] {
        &self.children
    }
}
