//! What every rank knows about a window, and the layout of a node's segment that follows from it.
//!
//! ```text
//! | state table: a slot per rank of the node | part of the directory | data, rank by rank |
//!                                              holders only            allocated windows only
//! ```

use std::fmt;
use std::ops::Range;

use super::node::Node;
use crate::Rank;
use crate::window::wire::frame::Owner;
use crate::window::wire::record::{DirectoryEntry, ListStamp, RegionList, StateRecord};
use crate::window::{RecordError, Shape, WindowError};

pub(crate) const MAX_ENDPOINTS: usize = 4;
pub(crate) const MAX_REGIONS: u32 = 4096;
/// The most leaders that hold a part of the directory. Every rank keeps a key for each, so this is
/// what stops a window from growing with the job when every rank is alone on its node.
pub(crate) const MAX_HOLDERS: usize = 256;
/// Slots and data start on cache lines of their own.
pub(crate) const ALIGN: u64 = 64;
/// In a dynamic window's slot, the list follows the stamp.
pub(crate) const LIST_OFFSET: u64 = (ListStamp::LEN as u64).next_multiple_of(ALIGN);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Flavour {
    /// Over the caller's memory.
    Created = 1,
    Allocated = 2,
    Dynamic = 3,
}

impl Flavour {
    pub(crate) fn from_wire(number: u32) -> Result<Self, RecordError> {
        let all = [Self::Created, Self::Allocated, Self::Dynamic];
        let found = all.into_iter().find(|&flavour| flavour as u32 == number);
        found.ok_or(RecordError::Field("its flavour is unknown"))
    }
}

/// One rank's proposal for a window; after merging them all, the window.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Plan {
    /// A random number that every record carries. Rank 0's wins.
    pub(crate) window: u64,
    pub(crate) ranks: u32,
    pub(crate) flavour: Flavour,
    pub(crate) endpoints: usize,
    /// 0 unless the window is dynamic.
    pub(crate) max_regions: u32,
    /// The shape that every rank has, if there is one.
    pub(crate) shape: Option<Shape>,
    /// The *holders*: the lowest-ranked leaders, in order, each of which holds a part of the
    /// directory, which says for every rank which node it is on.
    pub(crate) holders: Vec<Rank>,
}

impl Plan {
    pub(crate) fn merge(&mut self, child: Rank, other: Self) -> Result<(), WindowError> {
        fn agree<T: PartialEq + fmt::Debug>(
            child: Rank,
            what: &str,
            ours: T,
            theirs: T,
        ) -> Result<(), WindowError> {
            if ours == theirs {
                return Ok(());
            }
            Err(WindowError::invalid(format_args!(
                "the ranks disagree about {what}: rank {child} says {theirs:?}, not {ours:?}"
            )))
        }
        agree(child, "the number of ranks", self.ranks, other.ranks)?;
        agree(child, "the window's flavour", self.flavour, other.flavour)?;
        agree(child, "the number of endpoints", self.endpoints, other.endpoints)?;
        agree(child, "`max_regions`", self.max_regions, other.max_regions)?;
        self.shape = self.shape.filter(|&shape| Some(shape) == other.shape);
        self.holders.extend(other.holders);
        self.holders.sort_unstable();
        self.holders.truncate(MAX_HOLDERS);
        Ok(())
    }

    pub(crate) fn owner(&self, rank: Rank) -> Owner {
        Owner { window: self.window, rank }
    }

    pub(crate) fn entry_len(&self) -> u64 {
        DirectoryEntry::len(self.endpoints) as u64
    }

    pub(crate) fn slot_len(&self) -> u64 {
        let used = match self.flavour {
            Flavour::Dynamic => LIST_OFFSET + self.list_len(self.max_regions),
            Flavour::Created | Flavour::Allocated => StateRecord::len(self.endpoints) as u64,
        };
        used.next_multiple_of(ALIGN)
    }

    pub(crate) fn list_len(&self, count: u32) -> u64 {
        RegionList::len(self.endpoints, count) as u64
    }

    /// Where the slot of a node's `local_rank` starts. The limits keep this far from overflow.
    pub(crate) fn slot_offset(&self, local_rank: u32) -> u64 {
        u64::from(local_rank) * self.slot_len()
    }

    /// The length of `node`'s state table, which is where its part of the directory starts.
    pub(crate) fn table_len(&self, node: &Node) -> u64 {
        self.slot_offset(node.members().len() as u32)
    }

    /// The length of `node`'s part of the directory.
    pub(crate) fn directory_len(&self, node: &Node) -> u64 {
        self.held_by(node.leader()).len() as u64 * self.entry_len()
    }

    /// Where the data starts in `node`'s segment.
    pub(crate) fn data_offset(&self, node: &Node) -> u64 {
        (self.table_len(node) + self.directory_len(node)).next_multiple_of(ALIGN)
    }

    /// Which of the holders has `rank`'s entry, and how far into its part.
    pub(crate) fn entry_of(&self, rank: Rank) -> (usize, u64) {
        let each = self.ranks_per_holder();
        ((rank.get() / each) as usize, u64::from(rank.get() % each) * self.entry_len())
    }

    /// The ranks whose entries `leader` holds.
    pub(crate) fn held_by(&self, leader: Rank) -> Range<u32> {
        let Ok(holder) = self.holders.binary_search(&leader) else { return 0..0 };
        let start = |holder: usize| (holder as u32).saturating_mul(self.ranks_per_holder());
        start(holder).min(self.ranks)..start(holder + 1).min(self.ranks)
    }

    fn ranks_per_holder(&self) -> u32 {
        self.ranks.div_ceil(self.holders.len() as u32)
    }
}
