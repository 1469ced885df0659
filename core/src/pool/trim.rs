//! Giving back the chunks whose entries are all free, while others take and return.
//!
//! A stack cannot give up nodes from its middle, so a trim moves the free nodes one by one to a
//! second stack and back, where takers can reach them all along:
//!
//! ```text
//!   freelist, depot --- 1. note each ---> trim_list --- 2. ---> freelist
//!                                               +-----------> held, if its whole chunk was noted
//! ```
//!
//! Takers may get in between, so the notes are only a guess. A chunk goes only if the trim ends up
//! holding every node of it. Nodes stay allocated, since a stale pop may still read their links.

use alloc::vec::Vec;

use super::arena::{Arena, OutOfMemory};
use super::chunks::{Chunk, Chunks, Indices};
use super::refills::Refill;
use super::shared::{Node, NodePtr, Shared};
use super::{Pool, Source, TakeError};
use crate::freelist::stack::{Nodes, Stack};
use crate::sync::Ordering;

/// What a trim knows of one node.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Status {
    Unknown,
    /// It was free when the first pass came by.
    Noted,
    /// The trim owns it, and will put it back.
    Held,
    /// The trim owns it, and its chunk is to go.
    Released,
}

/// One pass over a pool's free nodes and back. Dropping it returns those that are still held.
struct Sweep<'pool, S: Source> {
    shared: &'pool Shared<S>,
    /// By index.
    nodes: Vec<Status>,
    /// Keeps takers from concluding that the pool is empty, until the held nodes are back.
    _refill: Refill<'pool>,
}

impl<'pool, S: Source> Sweep<'pool, S> {
    /// The caller is an owner, and holds the growth lock.
    fn begin(shared: &'pool Shared<S>) -> Result<Self, OutOfMemory> {
        let (mut nodes, len) = (Vec::new(), shared.made.load(Ordering::Relaxed) as usize);
        nodes.try_reserve_exact(len)?;
        nodes.resize(len, Status::Unknown);
        Ok(Self { shared, nodes, _refill: shared.refills.begin() })
    }

    /// # Safety
    ///
    /// The caller owns the node and gives it up.
    unsafe fn push(&self, stack: &Stack, index: u32) {
        // SAFETY: whatever made the node the caller's acquired its initialisation.
        let pushed = stack.push::<Arena<Node<S>>>(index, unsafe { self.shared.nodes.link(index) });
        debug_assert!(pushed.is_ok(), "the pool closed while it had an owner");
    }

    fn all_are(&self, indices: &Indices, status: Status) -> bool {
        indices.iter().all(|index| self.nodes[index as usize] == status)
    }

    fn set_all(&mut self, indices: &Indices, status: Status) {
        indices.iter().for_each(|index| self.nodes[index as usize] = status);
    }

    /// The first pass. Its loops are bounded, because others may keep returning entries.
    fn note_free_nodes(&mut self) {
        let shared = self.shared;
        let capacity = shared.capacity.load(Ordering::Relaxed) as usize;
        let mut note = |index: u32| {
            self.nodes[index as usize] = Status::Noted;
            // SAFETY: each caller below has just been given the node, by a pop or by the depot.
            unsafe { self.push(&shared.trim_list, index) };
        };
        (0..capacity).map_while(|_| shared.freelist.pop(&shared.nodes)).for_each(&mut note);
        for _ in 0..capacity.checked_div(shared.config.magazine_size).unwrap_or(0) {
            // SAFETY: the nodes live as long as the pool, and this field never changes.
            let index = |node: &NodePtr<S>| unsafe { (*node.as_ptr()).index };
            if !shared.depot.withdraw(|nodes| nodes.iter().map(index).for_each(&mut note)) {
                break;
            }
        }
    }

    /// The second pass. It ends, since only the first pushes onto `trim_list`.
    fn hold_noted_chunks(&mut self, chunks: &[Chunk<S::Chunk>]) {
        for Chunk { indices, .. } in chunks {
            if !self.all_are(indices, Status::Noted) {
                self.set_all(indices, Status::Unknown);
            }
        }
        while let Some(index) = self.shared.trim_list.pop(&self.shared.nodes) {
            match &mut self.nodes[index as usize] {
                status @ Status::Noted => *status = Status::Held,
                // SAFETY: the pop made the node ours.
                _ => unsafe { self.push(&self.shared.freelist, index) },
            }
        }
    }

    /// Takes the chunks that are held whole, and that `may_release` agrees to, out of the pool.
    fn remove_held_chunks(
        &mut self,
        chunks: &mut Chunks<S::Chunk>,
        mut may_release: impl FnMut(&S::Chunk) -> bool,
        removed: &mut Vec<Chunk<S::Chunk>>,
    ) {
        for Chunk { indices, value } in chunks.all() {
            if self.all_are(indices, Status::Held) && may_release(value) {
                self.set_all(indices, Status::Released);
            }
        }
        chunks.remove(|indices| self.all_are(indices, Status::Released), removed);
        for Chunk { indices, .. } in removed {
            self.set_all(indices, Status::Unknown);
            // Ordering: the end of the refill publishes this, to takers that find no entry.
            self.shared.capacity.fetch_sub(indices.len() as u32, Ordering::Relaxed);
        }
    }
}

impl<S: Source> Drop for Sweep<'_, S> {
    fn drop(&mut self) {
        // A node is still marked as released only if `may_release` panicked.
        let is_ours =
            |&index: &u32| matches!(self.nodes[index as usize], Status::Held | Status::Released);
        // SAFETY: the second pass popped these nodes, and `begin`'s caller is an owner.
        unsafe {
            let indices = (0..self.nodes.len() as u32).rev().filter(is_ours);
            self.shared.push_free(indices.map(|index| self.shared.nodes.place(index)));
        }
    }
}

impl<S: Source> Pool<S> {
    /// Retires the items of each chunk whose entries are all free and outside caches, drops those
    /// chunks, and says how many entries went. The pool can grow again, and reuses their indices.
    /// Blocking; allocates; takes time in proportion to the entries.
    ///
    /// `may_release` is asked once about each such chunk, after the last use of its entries. It
    /// must not take from this pool, and if it panics, no chunk goes.
    ///
    /// Others go on taking and returning. They cannot reach the entries of a chunk that seems wholly
    /// free, or the one entry or magazine that is being moved. A take that finds no other waits.
    ///
    /// # Errors
    ///
    /// The heap has no room for the trim's notes, or the source ended the wait for a growth. The
    /// pool is then as it was.
    pub fn trim(
        &self,
        may_release: impl FnMut(&S::Chunk) -> bool,
    ) -> Result<usize, TakeError<S::Error>> {
        let shared = self.shared();
        // Otherwise repeated trims of an empty pool would keep takers from growing it.
        if shared.freelist.count(&shared.nodes, 1) + shared.depot.count(1) == 0 {
            return Ok(0);
        }
        // Held to the end, so that no index is made again before it has been retired.
        let _lock = self.lock_growth()?;
        let removed = shared.chunks.with_mut(|chunks| {
            // SAFETY: we hold the growth lock.
            let chunks = unsafe { &mut *chunks };
            let (mut removed, mut sweep) = (chunks.prepare_remove()?, Sweep::begin(shared)?);
            sweep.note_free_nodes();
            sweep.hold_noted_chunks(chunks.all());
            sweep.remove_held_chunks(chunks, may_release, &mut removed);
            Ok::<_, OutOfMemory>(removed)
        })?;
        // SAFETY: the sweep popped these nodes, and no chunk of the pool lists them any more.
        unsafe { shared.retire(removed.iter().flat_map(|chunk| chunk.indices.iter())) };
        Ok(removed.iter().map(|chunk| chunk.indices.len()).sum())
    }
}
