//! A sparse table whose entries are built once: what a rank knows about the peers it talks to.
//!
//! ```text
//! rank / 64 --> [ null | leaf | null | null | leaf | ... ]    one pointer for 64 ranks
//!                         |
//! rank % 64 ------------> [ slot | slot | ... ]               made on first contact
//!
//!                  lookup                publish
//! a slot:  empty ----------> claimed --------------> ready
//!                <----------
//!               claim dropped
//! ```
//!
//! Nothing here waits. Whoever finds a slot empty gets a [`Claim`] and builds the value at leisure,
//! on any thread; others are told that it is pending, and choose for themselves how to wait.

mod slot;

use alloc::boxed::Box;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::marker::PhantomData;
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
    /// Each is null, or the first slot of an `Arc<[Slot<T>]>` of which the table owns one count.
    leaves: Box<[AtomicPtr<Slot<T>>]>,
    ranks: u32,
    owns: PhantomData<Arc<[Slot<T>]>>,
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
    /// An empty table for the ranks below `ranks`. Allocates one bit for each.
    ///
    /// # Errors
    /// [`TableError::OutOfMemory`].
    pub fn new(ranks: u32) -> Result<Self, TableError> {
        let count = (ranks as usize).div_ceil(LEAF_LEN);
        let mut leaves = Vec::new();
        leaves.try_reserve_exact(count).map_err(|_| TableError::OutOfMemory { ranks })?;
        leaves.resize_with(count, || AtomicPtr::new(ptr::null_mut()));
        Ok(Self { leaves: leaves.into_boxed_slice(), ranks, owns: PhantomData })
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
        let leaf = self.leaf(rank.index() / LEAF_LEN)?;
        // SAFETY: a leaf has `LEAF_LEN` slots, and the table's count keeps it while we borrow it.
        unsafe { &*leaf.add(rank.index() % LEAF_LEN) }.get()
    }

    /// The value for `rank`, or the right to build it, or word that somebody else is building it.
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
    fn leaf(&self, number: usize) -> Option<*const Slot<T>> {
        // Ordering: Acquire makes the leaf's empty slots visible; pairs with the Release in `grow`.
        let leaf = self.leaves.get(number)?.load(Ordering::Acquire);
        (!leaf.is_null()).then_some(leaf.cast_const())
    }

    #[cold]
    fn claim(&self, rank: Rank) -> Result<Lookup<'_, T>, TableError> {
        if rank.get() >= self.ranks {
            return Err(TableError::OutOfRange { rank, ranks: self.ranks });
        }
        let number = rank.index() / LEAF_LEN;
        let leaf = whole(self.leaf(number).unwrap_or_else(|| self.grow(number)));
        // SAFETY: the leaf is installed, so the table's count keeps it while we borrow the table.
        let slot = unsafe { &(*leaf)[rank.index() % LEAF_LEN] };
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
    fn grow(&self, number: usize) -> *const Slot<T> {
        let ours: Arc<[Slot<T>]> = (0..LEAF_LEN).map(|_| Slot::new()).collect();
        let ours = Arc::into_raw(ours).cast::<Slot<T>>();
        // Ordering: Release publishes our empty slots to the Acquire in `leaf`, and to the loser's
        // Acquire here, which goes on to use them.
        match self.leaves[number].compare_exchange(
            ptr::null_mut(),
            ours.cast_mut(),
            Ordering::Release,
            Ordering::Acquire,
        ) {
            Ok(_) => ours,
            Err(theirs) => {
                // SAFETY: the pointer came from `Arc::into_raw` above, and nobody else has seen it.
                drop(unsafe { Arc::from_raw(whole(ours)) });
                theirs
            }
        }
    }
}

/// The leaf that starts at `first`.
fn whole<T>(first: *const Slot<T>) -> *const [Slot<T>] {
    ptr::slice_from_raw_parts(first, LEAF_LEN)
}

impl<T> Drop for Table<T> {
    fn drop(&mut self) {
        for leaf in &self.leaves {
            // Ordering: `&mut self` already orders us after every `grow`.
            let leaf = leaf.load(Ordering::Relaxed);
            if !leaf.is_null() {
                // SAFETY: this is the count that `grow` gave the table. Claims have their own.
                drop(unsafe { Arc::from_raw(whole(leaf)) });
            }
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
    leaf: Option<Arc<[Slot<T>]>>,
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
            unsafe { leaf[self.rank.index() % LEAF_LEN].publish(value) };
        }
    }
}

impl<T> Drop for Claim<T> {
    fn drop(&mut self) {
        if let Some(leaf) = self.leaf.take() {
            // SAFETY: `Table::claim` made us because it won this slot, and `publish` has not run.
            unsafe { leaf[self.rank.index() % LEAF_LEN].abandon() };
        }
    }
}

impl<T> fmt::Debug for Claim<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Claim").field("rank", &self.rank).finish_non_exhaustive()
    }
}
