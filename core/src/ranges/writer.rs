//! The one side that adds, evicts and unlinks entries.

use alloc::collections::BTreeSet;
use alloc::vec::Vec;
use core::fmt;
use core::ops::Range;
use core::ptr::NonNull;

use super::list::NodeList;
use super::node::{Node, State};
use super::table::{Table, Usage};
use super::{Arc, Claim, Index, Rights, Shared, Stamp};
use crate::sync::{AtomicU64, CachePadded, Ordering};

const MAX_SPARE_NODES: usize = 256;

/// Changes which entries an [`Index`] has. Its methods allocate, and never hold up a reader.
pub struct Writer<T> {
    index: Index<T>,
    usage: Usage,
    /// Every entry in the table, by a stamp no later than its last use. Hits do not reorder it:
    /// `evict` does, when it finds an entry that has been used since.
    queue: BTreeSet<(Stamp, NonNull<Node<T>>)>,
    free: Vec<NonNull<Node<T>>>,
    insertions: u64,
}

// SAFETY: the pointers are to nodes of the index, which is `Send` on the same condition.
unsafe impl<T: Send + Sync> Send for Writer<T> {}

/// What [`Writer::evict`] did.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Eviction {
    /// An entry now waits for [`Index::reap`].
    Evicted,
    /// None is idle, but one is retiring or vacant, so room will come.
    Retiring,
    /// Every entry is pending or in use.
    AllInUse,
}

impl<T> Writer<T> {
    /// The writer of a new, empty index.
    pub fn new() -> Self {
        let index = Index(Arc::new(Shared {
            table: CachePadded::new(Table::new()),
            nodes: NodeList::new(),
            stale: NodeList::new(),
            vacant: NodeList::new(),
            tag_wraps: AtomicU64::new(0),
            invalidations: AtomicU64::new(0),
        }));
        let (queue, free) = (BTreeSet::new(), Vec::new());
        Self { index, usage: Usage::default(), queue, free, insertions: 0 }
    }

    /// The readers' side.
    pub fn index(&self) -> &Index<T> {
        &self.index
    }

    /// How many entries have been inserted and not collected.
    pub fn entries(&self) -> usize {
        self.queue.len()
    }

    /// How many of them are idle. It looks at every node.
    pub fn idle(&self) -> usize {
        self.index.0.nodes.iter().filter(|node| node.state().is_idle()).count()
    }

    /// Whether the lengths of the entries that nobody holds add up to `bytes`. It looks at no more
    /// of them than that takes.
    pub fn can_free(&self, bytes: usize) -> bool {
        // SAFETY: we keep the index, and so its nodes, alive.
        let nodes = self.queue.iter().map(|(_, node)| unsafe { node.as_ref() });
        let (mut unheld, mut lacking) = (nodes.filter(|node| !node.state().is_held()), bytes);
        while lacking > 0 {
            let Some(node) = unheld.next() else { return false };
            lacking = lacking.saturating_sub(node.range().len());
        }
        true
    }

    /// How often [`Index::get`] has succeeded. It looks at every node.
    pub fn hits(&self) -> u64 {
        let shared = &self.index.0;
        let tags: u64 = shared.nodes.iter().map(|node| u64::from(node.state().tag())).sum();
        let wrapped = shared.tag_wraps.load(Ordering::Relaxed) << u32::BITS;
        // A hit that has wrapped a tag, and not yet counted the wrap, makes this too low for now.
        (tags + wrapped).saturating_sub(self.insertions)
    }

    /// Adds a pending entry, which an invalidation already finds.
    ///
    /// # Panics
    ///
    /// If `range` is empty.
    pub fn insert(&mut self, range: Range<usize>, rights: Rights, now: Stamp) -> Claim<T> {
        assert!(!range.is_empty(), "an entry has at least one byte");
        let shared = &self.index.0;
        if self.free.is_empty() {
            // Allocate several nodes at a time, so that they lie together and hits touch few pages.
            let spare = (self.queue.len() / 4).min(MAX_SPARE_NODES);
            self.free.extend((0..spare).map(|_| NonNull::from(shared.nodes.allocate())));
        }
        // SAFETY: we keep the index, and so its nodes, alive.
        let reused = self.free.pop().map(|node| unsafe { node.as_ref() });
        let node = reused.unwrap_or_else(|| shared.nodes.allocate());
        // SAFETY: the node is new, or `collect` received it vacant, so its content is ours alone.
        node.content.with_mut(|content| unsafe { (*content).index = Some(Arc::clone(shared)) });
        node.touch(now);
        node.queued_at.store(now.0, Ordering::Relaxed);
        self.queue.insert((now, node.into()));
        shared.note_tag_bump(node.occupy(range, rights));
        self.insertions += 1;
        // SAFETY: the node is the index's own, and we have just occupied it.
        unsafe {
            shared.table.insert(&mut self.usage, node);
            Claim::new(node)
        }
    }

    /// Unlinks the vacant entries, and tells `gone` the range of each.
    pub fn collect(&mut self, mut gone: impl FnMut(Range<usize>)) {
        let shared = &self.index.0;
        for node in shared.vacant.take() {
            shared.table.remove(&mut self.usage, node);
            self.queue.remove(&(Stamp(node.queued_at.load(Ordering::Relaxed)), node.into()));
            self.free.push(node.into());
            gone(node.range());
        }
    }

    /// Evicts the idle entry that was used least recently. A use after `now` counts as one at
    /// `now`, so that hits cannot keep the search going, and so does an entry that is in use.
    pub fn evict(&mut self, now: Stamp) -> Eviction {
        let (mut outcome, mut passed) = (Eviction::AllInUse, Vec::new());
        while outcome != Eviction::Evicted
            && let Some((queued_at, pointer)) = self.queue.pop_first()
        {
            // SAFETY: we keep the index, and so its nodes, alive.
            let node = unsafe { pointer.as_ref() };
            let last_used = node.last_used();
            if queued_at < last_used.min(now) {
                node.queued_at.store(last_used.0, Ordering::Relaxed);
                self.queue.insert((last_used, pointer));
                continue;
            }
            if self.index.0.kill(node, State::is_idle) {
                outcome = Eviction::Evicted;
            } else if !node.state().is_held() {
                // It is retiring or vacant, or became idle after `kill` looked. Either way the caller
                // should try again.
                outcome = Eviction::Retiring;
            }
            node.queued_at.store(now.0, Ordering::Relaxed);
            passed.push((now, pointer));
        }
        self.queue.extend(passed);
        outcome
    }
}

impl<T> Default for Writer<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T> fmt::Debug for Writer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Writer").field("entries", &self.entries()).finish_non_exhaustive()
    }
}
