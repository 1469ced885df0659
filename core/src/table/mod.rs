//! A sparse table whose entries are built once: what a rank knows about the peers it talks to.
//!
//! ```text
//! rank / 64 --> [ blank | leaf | blank | blank | leaf | ... ]    one pointer for 64 ranks
//!                          |
//! rank % 64 -------------> [ slot | slot | ... ]                 made on first contact
//!
//!                  lookup                publish
//! a slot:  empty ----------> claimed --------------> ready
//!                <----------
//!               claim dropped
//! ```
//!
//! Nothing here waits. Whoever finds a slot empty gets a [`Claim`] and builds the value later,
//! on any thread; others are told that it is pending, and choose for themselves how to wait.

mod slot;

use alloc::boxed::Box;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::{fmt, ptr};

use self::slot::{Slot, State};
use crate::Rank;
use crate::sync::{AtomicPtr, Ordering};

/// Slots in a leaf. Models use small leaves, because loom tracks every slot.
const LEAF_LEN: usize = if cfg!(pinlane_loom) { 2 } else { 64 };

/// A map from rank to a value that is built at most once, and then never changes or moves.
///
/// It costs one bit per rank, plus 64 slots for each run of 64 ranks that has been looked up. A
/// million ranks with 100 touched take under 1 MiB for values of up to 128 bytes; box larger ones.
///
/// ```
/// use pinlane_core::Rank;
/// use pinlane_core::table::{Lookup, Table};
///
/// let peers = Table::new(1_000_000)?;
/// let rank = Rank::new(7);
/// let Lookup::Claimed(claim) = peers.lookup(rank)? else { unreachable!("we are the first") };
/// assert!(matches!(peers.lookup(rank)?, Lookup::Pending));
///
/// claim.publish("10.0.0.7");
/// assert_eq!(peers.get(rank), Some(&"10.0.0.7"));
/// # Ok::<(), pinlane_core::table::TableError>(())
/// ```
///
/// Threads that share a table share its values, and one may drop what another built:
///
/// ```compile_fail,E0277
/// fn share<T: Sync>(_: T) {}
/// share(pinlane_core::table::Table::<std::cell::Cell<u8>>::new(1));
/// ```
///
/// ```compile_fail,E0277
/// fn share<T: Sync>(_: T) {}
/// share(pinlane_core::table::Table::<std::sync::MutexGuard<'static, u8>>::new(1));
/// ```
pub struct Table<T> {
    /// Each is the [`base`] of `blank`, or of a leaf of which the table owns one count.
    leaves: Box<[AtomicPtr<Slot<T>>]>,
    /// Stands in for every leaf that has not been made, so that a hit needs no test for null.
    /// Its slots stay empty.
    blank: Arc<Leaf<T>>,
    ranks: u32,
}

/// What [`Table::lookup`] found.
#[derive(Debug)]
#[must_use = "dropping a claim gives it up"]
pub enum Lookup<'table, T> {
    /// The value has been built.
    Ready(&'table T),
    /// Nobody had built it, and now that is the caller's job.
    Claimed(Claim<T>),
    /// Somebody holds the claim: another thread, or this one further up its stack.
    Pending,
}

/// Why a table could not be made, or a rank looked up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum TableError {
    /// The rank is not below the table's number of ranks.
    #[error("rank {rank} is out of range: there are {ranks} ranks")]
    OutOfRange {
        /// The rank that was asked for.
        rank: Rank,
        /// The table's number of ranks.
        ranks: u32,
    },
    /// The allocator refused the table's first level.
    #[error("out of memory for a table of {ranks} ranks")]
    OutOfMemory {
        /// The number of ranks that was asked for.
        ranks: u32,
    },
}

impl<T> Table<T> {
    /// An empty table for the ranks below `ranks`. Allocates a bit for each, and 64 slots.
    ///
    /// # Errors
    /// [`TableError::OutOfMemory`].
    pub fn new(ranks: u32) -> Result<Self, TableError> {
        let count = (ranks as usize).div_ceil(LEAF_LEN);
        let mut leaves = Vec::new();
        leaves.try_reserve_exact(count).map_err(|_| TableError::OutOfMemory { ranks })?;
        let blank = Leaf::new();
        leaves.extend((0..count).map(|number| AtomicPtr::new(base(Arc::as_ptr(&blank), number))));
        Ok(Self { leaves: leaves.into_boxed_slice(), blank, ranks })
    }

    /// The number of ranks, built or not.
    pub fn ranks(&self) -> u32 {
        self.ranks
    }

    /// The value for `rank`, if it has been published.
    ///
    /// Wait-free; allocates nothing and writes nothing.
    #[inline]
    pub fn get(&self, rank: Rank) -> Option<&T> {
        // The last leaf may have slots past `ranks`, but `lookup` never lets them be claimed.
        let slot = self.base(rank.index() / LEAF_LEN)?.wrapping_add(rank.index());
        // SAFETY: adding the rank to its leaf's base gives a slot of that leaf, or of `blank`.
        // The table's count keeps either while we borrow the table.
        let slot = unsafe {
            // After wrapping arithmetic the compiler would test the result for null.
            core::hint::assert_unchecked(!slot.is_null());
            &*slot
        };
        slot.get()
    }

    /// The value for `rank`, or the right to build it, or `Pending` if another has that right.
    ///
    /// A hit is as [`get`](Self::get). A miss is wait-free too, except that the first in a run of
    /// 64 ranks allocates their slots.
    ///
    /// # Errors
    /// [`TableError::OutOfRange`].
    #[inline]
    pub fn lookup(&self, rank: Rank) -> Result<Lookup<'_, T>, TableError> {
        match self.get(rank) {
            Some(value) => Ok(Lookup::Ready(value)),
            None => self.claim(rank),
        }
    }

    /// The published values in order of rank. One published meanwhile may be missed.
    ///
    /// Wait-free; allocates nothing.
    pub fn iter(&self) -> impl Iterator<Item = (Rank, &T)> {
        (0..self.leaves.len())
            .filter(|&number| self.leaf(number).is_some())
            .flat_map(|number| (0..LEAF_LEN).map(move |slot| number * LEAF_LEN + slot))
            .map(|index| Rank::new(index as u32))
            .filter_map(|rank| Some((rank, self.get(rank)?)))
    }

    #[inline]
    fn base(&self, number: usize) -> Option<*mut Slot<T>> {
        // Ordering: Acquire makes the leaf's empty slots visible; pairs with the Release in `grow`.
        Some(self.leaves.get(number)?.load(Ordering::Acquire))
    }

    /// Leaf `number`, if it has been made.
    fn leaf(&self, number: usize) -> Option<*const Leaf<T>> {
        let leaf = leaf_from(self.base(number)?, number);
        (!ptr::eq(leaf, Arc::as_ptr(&self.blank))).then_some(leaf)
    }

    #[cold]
    fn claim(&self, rank: Rank) -> Result<Lookup<'_, T>, TableError> {
        if rank.get() >= self.ranks {
            return Err(TableError::OutOfRange { rank, ranks: self.ranks });
        }
        let number = rank.index() / LEAF_LEN;
        let leaf = self.leaf(number).unwrap_or_else(|| self.grow(number));
        // SAFETY: the leaf is installed, so the table's count keeps it while we borrow the table.
        let slot = unsafe { &*leaf }.slot(rank);
        Ok(match slot.claim() {
            State::Ready(value) => Lookup::Ready(value),
            State::Pending => Lookup::Pending,
            State::Claimed => {
                // SAFETY: `grow` made this pointer with `Arc::into_raw`, and the table's own count
                // is still there. We add the count that the new `Arc` will give back.
                let leaf = unsafe {
                    Arc::increment_strong_count(leaf);
                    Arc::from_raw(leaf)
                };
                Lookup::Claimed(Claim { leaf: Some(leaf), rank })
            }
        })
    }

    /// Installs leaf `number`, or returns the one that another thread installed first.
    fn grow(&self, number: usize) -> *const Leaf<T> {
        let ours = Arc::into_raw(Leaf::new());
        // Ordering: Release publishes our empty slots to the Acquire in `base`, and to the
        // loser's Acquire here, which goes on to use them.
        match self.leaves[number].compare_exchange(
            base(Arc::as_ptr(&self.blank), number),
            base(ours, number),
            Ordering::Release,
            Ordering::Acquire,
        ) {
            Ok(_) => ours,
            Err(theirs) => {
                // SAFETY: the pointer came from `Arc::into_raw` above, and nobody else has seen it.
                drop(unsafe { Arc::from_raw(ours) });
                leaf_from(theirs, number)
            }
        }
    }
}

/// Aligned so that no slot of a power-of-two size straddles two cache lines.
#[repr(C, align(64))]
struct Leaf<T>([Slot<T>; LEAF_LEN]);

impl<T> Leaf<T> {
    /// Built in place, because 64 large values might not fit on the stack.
    fn new() -> Arc<Self> {
        let leaf = Arc::into_raw(Arc::<Self>::new_uninit()).cast_mut();
        // SAFETY: nobody else has the new allocation, and a leaf is just its slots, all of which
        // are written before it is taken for initialised.
        unsafe {
            (0..LEAF_LEN).for_each(|index| leaf.cast::<Slot<T>>().add(index).write(Slot::new()));
            Arc::from_raw(leaf).assume_init()
        }
    }

    fn slot(&self, rank: Rank) -> &Slot<T> {
        &self.0[rank.index() % LEAF_LEN]
    }
}

/// Where rank 0's slot would be if all slots were one array, of which `leaf` was part `number`.
/// Storing this saves a hit from reducing the rank to an index within its leaf.
fn base<T>(leaf: *const Leaf<T>, number: usize) -> *mut Slot<T> {
    leaf.cast::<Slot<T>>().wrapping_sub(number * LEAF_LEN).cast_mut()
}

/// The inverse of [`base`].
fn leaf_from<T>(base: *mut Slot<T>, number: usize) -> *const Leaf<T> {
    base.wrapping_add(number * LEAF_LEN).cast()
}

impl<T> Drop for Table<T> {
    fn drop(&mut self) {
        for leaf in (0..self.leaves.len()).filter_map(|number| self.leaf(number)) {
            // SAFETY: this is the count that `grow` gave the table. Claims have their own.
            drop(unsafe { Arc::from_raw(leaf) });
        }
    }
}

impl<T: fmt::Debug> fmt::Debug for Table<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.iter()).finish()
    }
}

/// The sole right to build the value for one rank.
///
/// Dropping it, as an early return or a panic does, lets the next lookup try again, and that one
/// sees whatever this attempt did. Forgetting it leaves the rank pending for ever. It does not
/// borrow the table, so it can live in an op that finishes the job later.
#[must_use = "dropping a claim gives it up"]
pub struct Claim<T> {
    /// `None` once the value is published.
    leaf: Option<Arc<Leaf<T>>>,
    rank: Rank,
}

impl<T> Claim<T> {
    /// The rank whose value is to be built.
    pub fn rank(&self) -> Rank {
        self.rank
    }

    /// Makes `value` visible, whole, to every later lookup. Wait-free; allocates nothing.
    pub fn publish(mut self, value: T) {
        if let Some(leaf) = self.leaf.take() {
            // SAFETY: `Table::claim` made us because it won this slot, and we end the claim once.
            unsafe { leaf.slot(self.rank).publish(value) };
        }
    }
}

impl<T> Drop for Claim<T> {
    fn drop(&mut self) {
        if let Some(leaf) = self.leaf.take() {
            // SAFETY: `Table::claim` made us because it won this slot, and `publish` has not run.
            unsafe { leaf.slot(self.rank).abandon() };
        }
    }
}

impl<T> fmt::Debug for Claim<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Claim").field("rank", &self.rank).finish_non_exhaustive()
    }
}
