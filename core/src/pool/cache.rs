//! One thread's cache of free entries.

use alloc::vec::Vec;
use core::fmt;
use core::mem::MaybeUninit;

use super::shared::NodePtr;
use super::{Entry, MAX_MAGAZINE_SIZE, Pool, Source, TakeError};

/// A private stack of up to two magazines of free entries, in front of a [`Pool`].
///
/// A take that finds an entry here, and a return that finds room, use no atomic and are wait-free.
/// Otherwise one magazine moves from or to the pool, which is lock-free. Dropping the cache flushes
/// it. It is a handle to the pool too, and keeps it open.
///
/// Entries in a cache are out of reach of every other taker; see [the module](super#exhaustion).
pub struct Cache<S: Source> {
    pool: Pool<S>,
    /// Two magazines, so that a thread at either edge does not visit the depot on every call. Where
    /// parking is bounded, it is this cache's share, which starts at 0.
    limit: usize,
    /// What `room` may promise before any claim: two magazines if parking has no bound, else 0.
    assured: usize,
    nodes: Parked<S>,
}

type Parked<S> = heapless::Vec<NodePtr<S>, { 2 * MAX_MAGAZINE_SIZE }>;

// SAFETY: it holds a pool handle and free entries, and both may change threads.
unsafe impl<S: Source> Send for Cache<S> {}
// SAFETY: a shared cache gives out only its pool handle and its length.
unsafe impl<S: Source> Sync for Cache<S> {}

impl<S: Source> Cache<S> {
    pub(super) fn new(pool: Pool<S>) -> Self {
        let config = pool.config();
        let full = 2 * config.magazine_size;
        let limit = if config.max_parked.is_some() { 0 } else { full };
        let assured = if matches!(config.max_parked, None | Some(usize::MAX)) { full } else { 0 };
        Self { limit, assured, pool, nodes: heapless::Vec::new() }
    }

    /// Asks for room for `wanted` entries, which is at most two magazines.
    fn claim_room(&mut self, wanted: usize) {
        if let Some(parking) = self.pool.shared().parking.as_ref().filter(|_| self.limit < wanted) {
            self.limit = parking.claim(self.limit, wanted);
        }
    }

    /// Leaves the room of an empty cache to the others.
    fn release_room(&mut self) {
        if let Some(parking) = self.pool.shared().parking.as_ref().filter(|_| self.limit > 0) {
            parking.release(core::mem::take(&mut self.limit));
        }
    }

    /// The pool behind the cache. Wait-free.
    #[inline]
    pub fn pool(&self) -> &Pool<S> {
        &self.pool
    }

    /// How many free entries are parked here. Wait-free.
    #[inline]
    pub fn parked(&self) -> usize {
        self.nodes.len()
    }

    /// How many more entries can be parked before a return has to visit the pool. Wait-free.
    ///
    /// Where [`max_parked`](super::Config::max_parked) is a bound, this is what is left of the
    /// cache's share. One that has no share yet reports what it could claim now.
    #[inline]
    pub fn room(&self) -> usize {
        match self.limit.max(self.assured) {
            0 => self.room_on_offer(),
            limit => limit.saturating_sub(self.nodes.len()),
        }
    }

    /// As [`room`](Self::room), but only what the cache has claimed already. Wait-free.
    #[inline]
    #[doc(hidden)]
    pub fn claimed_room(&self) -> usize {
        self.limit - self.nodes.len()
    }

    #[cold]
    fn room_on_offer(&self) -> usize {
        let full = 2 * self.pool.config().magazine_size;
        self.pool
            .shared()
            .parking
            .as_ref()
            .map_or(0, |parking| parking.offer(parking.claimed(), full))
    }

    /// Takes a parked entry, and never visits the pool. Wait-free.
    #[inline]
    #[doc(hidden)]
    pub fn take_parked(&mut self) -> Option<Entry<S>> {
        // SAFETY: the cache owned the node until this pop.
        self.nodes.pop().map(|node| unsafe { Entry::new(node) })
    }

    /// Takes an entry without growing the pool. Lock-free; does not allocate.
    #[inline]
    #[must_use = "dropping the entry returns it"]
    pub fn try_take(&mut self) -> Option<Entry<S>> {
        self.take_parked().or_else(|| self.refill_and_take())
    }

    /// Takes an entry. Lock-free, without allocating, while the pool has a free one; otherwise as
    /// [`Pool::take`].
    ///
    /// # Errors
    ///
    /// As for [`Pool::take`].
    #[inline]
    pub fn take(&mut self) -> Result<Entry<S>, TakeError<S::Error>> {
        match self.try_take() {
            Some(entry) => Ok(entry),
            None => self.pool.take_or_grow(),
        }
    }

    /// Appends up to `most` entries to `out`, each through `wrap`, without growing the pool, and
    /// says how many. Lock-free; allocates only if `out` lacks the room.
    #[inline]
    pub fn try_take_many<T>(
        &mut self,
        most: usize,
        out: &mut Vec<T>,
        mut wrap: impl FnMut(Entry<S>) -> T,
    ) -> usize {
        let mut wanted = most;
        while wanted > 0 {
            if self.nodes.is_empty() {
                let Some(entry) = self.refill_and_take() else { break };
                out.push(wrap(entry));
                wanted -= 1;
            }
            let count = wanted.min(self.nodes.len());
            let kept = self.nodes.len() - count;
            out.reserve(count);
            self.nodes.truncate(kept);
            // SAFETY: `out` has the room, and these places held the cache's nodes until just now.
            unsafe { hand_over(&self.nodes.spare_capacity_mut()[..count], out, &mut wrap) };
            wanted -= count;
        }
        most - wanted
    }

    /// Returns an entry; one of another pool goes back to that pool, as if dropped. Lock-free;
    /// does not allocate.
    #[inline]
    pub fn put(&mut self, entry: Entry<S>) {
        if self.pool.owns(&entry) && self.nodes.len() < self.limit {
            // SAFETY: `Config` keeps a magazine, and so `limit`, within the array.
            unsafe { self.nodes.push_unchecked(entry.into_node()) };
        } else {
            self.spill_and_put(entry);
        }
    }

    /// Returns each of `entries`, as [`put`](Self::put) does.
    #[inline]
    pub fn put_many(&mut self, entries: impl IntoIterator<Item = Entry<S>>) {
        let mut entries = entries.into_iter();
        while let Some(entry) = self.put_while_they_fit(&mut entries) {
            self.spill_and_put(entry);
        }
    }

    /// Stops at the first entry that is foreign or finds no room. The loop makes no call, so its
    /// counts stay in registers and each entry costs one store.
    #[inline]
    fn put_while_they_fit(
        &mut self,
        entries: &mut impl Iterator<Item = Entry<S>>,
    ) -> Option<Entry<S>> {
        /// Sets the length even if the iterator panics.
        struct Filling<'a, S: Source>(&'a mut Parked<S>, usize);

        impl<S: Source> Drop for Filling<'_, S> {
            #[inline]
            fn drop(&mut self) {
                // SAFETY: the loop below has filled the array this far.
                unsafe { self.0.set_len(self.1) };
            }
        }

        let (home, limit, len) = (self.pool.shared, self.limit, self.nodes.len());
        let mut filling = Filling(&mut self.nodes, len);
        for entry in entries {
            if filling.1 >= limit || entry.home() != home {
                return Some(entry);
            }
            // SAFETY: `Config` keeps `limit` within the array.
            unsafe { filling.0.as_mut_ptr().add(filling.1).write(entry.into_node()) };
            filling.1 += 1;
        }
        None
    }

    /// Gives every parked entry back to the pool with one CAS. Lock-free; does not allocate.
    pub fn flush(&mut self) {
        // SAFETY: the cache is an owner, and it forgets these nodes on the next line.
        unsafe { self.pool.shared().push_free(self.nodes.iter().copied()) };
        self.nodes.clear();
        self.release_room();
    }

    #[cold]
    #[inline(never)]
    fn refill_and_take(&mut self) -> Option<Entry<S>> {
        let magazine_size = self.pool.config().magazine_size;
        self.claim_room(magazine_size);
        let (shared, nodes) = (self.pool.shared(), &mut self.nodes);
        let wanted = magazine_size.min(self.limit);
        let refilled = wanted == magazine_size
            && shared.depot.withdraw(|magazine| {
                let (start, len) = (nodes.len(), magazine.len());
                let spare = &mut nodes.spare_capacity_mut()[..len];
                // SAFETY: `spare` has room for the magazine and is no part of it.
                unsafe {
                    spare.as_mut_ptr().copy_from_nonoverlapping(magazine.as_ptr().cast(), len);
                    nodes.set_len(start + len);
                }
            });
        if !refilled {
            shared.pop_free_run(wanted.max(1), |node| nodes.extend([node]));
            // The top of the list is the likeliest to be in the processor's cache.
            nodes.reverse();
        }
        let entry = self.take_parked().or_else(|| self.pool.take_from_depot_or_trim());
        if entry.is_none() {
            self.release_room();
        }
        entry
    }

    #[cold]
    #[inline(never)]
    fn spill_and_put(&mut self, entry: Entry<S>) {
        if !self.pool.owns(&entry) {
            return drop(entry);
        }
        let magazine_size = self.pool.config().magazine_size;
        self.claim_room(if self.limit < magazine_size { magazine_size } else { 2 * magazine_size });
        if self.limit == 0 {
            return drop(entry);
        }
        if self.nodes.len() == self.limit {
            let (shared, kept) = (self.pool.shared(), self.limit / 2);
            let spilled = &self.nodes[kept..];
            // Others may be holding every empty magazine for a moment.
            if spilled.len() != magazine_size || !shared.depot.deposit(spilled) {
                // SAFETY: the cache is an owner, and it forgets these nodes below.
                unsafe { shared.push_free(spilled.iter().copied()) };
            }
            self.nodes.truncate(kept);
        }
        self.nodes.extend([entry.into_node()]);
    }
}

/// Appends `nodes` to `out`, each through `wrap`. If that panics, the rest go back to their pool.
///
/// `Vec::extend` with such a guard in its closure is not inlined, and runs a fifth more instructions.
///
/// # Safety
///
/// The caller owns the nodes and gives them up, and `out` has room for them all.
#[inline]
unsafe fn hand_over<S: Source, T>(
    nodes: &[MaybeUninit<NodePtr<S>>],
    out: &mut Vec<T>,
    mut wrap: impl FnMut(Entry<S>) -> T,
) {
    struct Progress<'a, S: Source, T> {
        nodes: &'a [MaybeUninit<NodePtr<S>>],
        out: &'a mut Vec<T>,
        written: usize,
    }

    impl<S: Source, T> Drop for Progress<'_, S, T> {
        #[inline]
        fn drop(&mut self) {
            // SAFETY: the loop below has written this many values after the last.
            unsafe { self.out.set_len(self.out.len() + self.written) };
            if self.written == self.nodes.len() {
                return;
            }
            // The node after those went into the call that panicked.
            for node in &self.nodes[self.written + 1..] {
                // SAFETY: the caller gave up this node, and the loop never came to it.
                drop(unsafe { Entry::new(node.assume_init()) });
            }
        }
    }

    let mut progress = Progress { nodes, out, written: 0 };
    for (place, node) in progress.out.spare_capacity_mut().iter_mut().zip(nodes) {
        // SAFETY: the caller gave up this node, and the loop comes to it once.
        place.write(wrap(unsafe { Entry::new(node.assume_init()) }));
        progress.written += 1;
    }
}

impl<S: Source> Drop for Cache<S> {
    fn drop(&mut self) {
        self.flush();
    }
}

impl<S: Source> fmt::Debug for Cache<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cache").field("pool", &self.pool).field("parked", &self.parked()).finish()
    }
}
