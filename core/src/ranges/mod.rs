//! The index of a registration cache: values for address ranges, found by any range inside them.
//!
//! Ranges may overlap, and are never merged. Any thread finds, holds and invalidates entries
//! through the [`Index`], without a lock or an allocation. The one [`Writer`] adds entries, evicts
//! them and unlinks the dead. It never drops a value, so its owner's lock is never held around that.
//!
//! | An entry is | From | Until |
//! |---|---|---|
//! | pending | [`Writer::insert`] | its [`Claim`] is published or dropped |
//! | in use | then, or a hit | its last [`Hold`] goes |
//! | idle | then, if it is kept | a hit, an invalidation or an eviction |
//! | retiring | it is neither of those | its last holder, or [`Index::reap`], has dropped its value |
//! | vacant | then | [`Writer::collect`] frees its node for another entry |
//!
//! ```
//! use pinlane_core::ranges::{Rights, Stamp, Writer};
//!
//! let mut writer = Writer::new();
//! let index = writer.index().clone();
//! drop(writer.insert(100..200, Rights(0b11), Stamp(0)).publish("a key", true));
//!
//! assert_eq!(index.get(150..160, Rights(0b01)).as_deref(), Some(&"a key"));
//! assert!(index.get(150..201, Rights(0b01)).is_none());
//! assert_eq!(index.invalidate(199..300), 1);
//! assert!(index.get(150..160, Rights(0b01)).is_none());
//! ```

mod backlog;
mod hints;
mod hold;
mod level;
mod list;
mod node;
mod table;
mod writer;

#[cfg(not(pinlane_loom))]
use alloc::sync::Arc;
use core::fmt;
use core::ops::Range;

#[cfg(pinlane_loom)]
use loom::sync::Arc;

pub use backlog::Backlog;
pub use hold::{Claim, Hold};
pub use writer::{Eviction, Writer};

use self::list::{NodeList, Taken};
use self::node::{Node, State};
use self::table::Table;
use crate::sync::{AtomicU64, CachePadded, Ordering};

/// A set of bits. An entry serves a request that has none which the entry lacks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rights(pub u32);

/// When an entry was used, on the caller's clock. The idle entry with the lowest is evicted first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Stamp(pub u64);

/// What [`Index::peek`] found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Readiness {
    /// An entry whose [`Claim`] is still out.
    Pending,
    /// An entry that is in use or idle.
    Ready,
}

/// The readers' side. Entries that are still idle when it and the [`Writer`] have gone are leaked,
/// so invalidate and reap them first.
pub struct Index<T>(Arc<Shared<T>>);

struct Shared<T> {
    table: CachePadded<Table<T>>,
    /// Every node. None is freed before the index, so a reader may look at any that it has seen.
    nodes: NodeList<T>,
    /// Idle entries that were invalidated or evicted, and still have their values.
    stale: NodeList<T>,
    /// Entries whose values have gone, and that are still in the table.
    vacant: NodeList<T>,
    /// How often a node's tag has wrapped around.
    tag_wraps: AtomicU64,
    invalidations: AtomicU64,
}

// SAFETY: the nodes' protocol orders every access to a value. Any thread may borrow one or drop it.
unsafe impl<T: Send + Sync> Send for Shared<T> {}
// SAFETY: as for `Send`.
unsafe impl<T: Send + Sync> Sync for Shared<T> {}

impl<T> Index<T> {
    /// Holds an entry that has all of `range` and of `rights`. Lock-free. It finds any such entry
    /// that is in use or idle throughout the call, whatever the writer is doing.
    #[inline(always)]
    pub fn get(&self, range: Range<usize>, rights: Rights) -> Option<Hold<T>> {
        self.get_by_hint(range.clone(), rights).or_else(|| self.get_by_search(range, rights))
    }

    /// The first half of [`get`](Self::get), which may miss an entry. A miss changes nothing, so a
    /// model can check the halves one at a time.
    #[inline(always)]
    pub fn get_by_hint(&self, range: Range<usize>, rights: Rights) -> Option<Hold<T>> {
        Hold::try_new(self.0.table.hint(range.start)?, &range, rights, &self.0)
    }

    /// The second half of [`get`](Self::get), which is slower and misses nothing.
    #[cold]
    #[inline(never)]
    pub fn get_by_search(&self, range: Range<usize>, rights: Rights) -> Option<Hold<T>> {
        self.0.table.find_covering(&range, |node| Hold::try_new(node, &range, rights, &self.0))
    }

    /// Whether an entry would serve [`get`](Self::get), now or once it is published. Lock-free.
    pub fn peek(&self, range: Range<usize>, rights: Rights) -> Option<Readiness> {
        self.0.table.find_covering(&range, |node| {
            let readiness = match node.state() {
                state if state.is_available() => Readiness::Ready,
                state if state.is_pending() => Readiness::Pending,
                _ => return None,
            };
            node.covers(&range, rights).then_some(readiness)
        })
    }

    /// Ends hits on every entry that has a byte of `range`, and counts them. Lock-free, and drops
    /// nothing: the idle ones wait for [`reap`](Self::reap), and the others for their last holder.
    pub fn invalidate(&self, range: Range<usize>) -> usize {
        let mut count = 0;
        self.visit_near(&range, |node| {
            count += usize::from(self.0.kill(node, |_| node.overlaps(&range)));
        });
        self.0.invalidations.fetch_add(count as u64, Ordering::Relaxed);
        count
    }

    /// How many entries have been invalidated so far. Wait-free.
    pub fn invalidations(&self) -> u64 {
        self.0.invalidations.load(Ordering::Relaxed)
    }

    /// Drops the values of the idle entries that were invalidated or evicted.
    pub fn reap(&self) {
        /// Goes on with the rest if a destructor panics.
        struct Rest<'a, T>(Taken<'a, T>);

        impl<T> Rest<'_, T> {
            fn retire(&mut self) {
                // SAFETY: `kill` listed each node once, as it made it retiring, and we took the list.
                self.0.by_ref().for_each(|node| unsafe { hold::retire(node.into()) });
            }
        }

        impl<T> Drop for Rest<'_, T> {
            fn drop(&mut self) {
                self.retire();
            }
        }

        Rest(self.0.stale.take()).retire();
    }

    /// Whether an entry that has a byte of `range` is retiring. If not, the caller sees all that
    /// the destructors of earlier ones did. Lock-free.
    pub fn is_retiring(&self, range: Range<usize>) -> bool {
        self.has_any(range, State::is_retiring)
    }

    /// Whether an entry that has a byte of `range` is pending or in use, invalidated or not.
    /// Lock-free.
    pub fn is_held(&self, range: Range<usize>) -> bool {
        self.has_any(range, State::is_held)
    }

    fn has_any(&self, range: Range<usize>, condition: impl Fn(State) -> bool) -> bool {
        let mut found = false;
        self.visit_near(&range, |node| found |= condition(node.state()) && node.overlaps(&range));
        found
    }

    /// Visits at least the entries that overlap `range`: through the table, or all if that is quicker.
    fn visit_near(&self, range: &Range<usize>, mut visit: impl FnMut(&Node<T>)) {
        if !range.is_empty() && !self.0.table.visit_cells(range, &mut visit) {
            self.0.nodes.iter().for_each(visit);
        }
    }
}

impl<T> Shared<T> {
    /// Ends hits on `node` if it is live and `condition` holds, and says whether it did.
    fn kill(&self, node: &Node<T>, condition: impl Fn(State) -> bool) -> bool {
        let Some(before) = node.kill(condition) else { return false };
        if before.is_idle() {
            // SAFETY: an idle node is on no such list, and only we made it retiring.
            unsafe { self.stale.push(node) };
        }
        true
    }

    /// Keeps the count of hits, which is in the tags, when a tag goes from `before` to the next.
    #[inline]
    fn note_tag_bump(&self, before: State) {
        if before.tag() == u32::MAX {
            self.tag_wraps.fetch_add(1, Ordering::Relaxed);
        }
    }
}

impl<T> Drop for Shared<T> {
    fn drop(&mut self) {
        // SAFETY: an entry with a value keeps us alive, so no hold, claim or reader is left.
        unsafe { self.nodes.free_all() };
    }
}

impl<T> Clone for Index<T> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

/// Two are equal if they are the same index.
impl<T> PartialEq for Index<T> {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl<T> fmt::Debug for Index<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Index").finish_non_exhaustive()
    }
}
