//! Treiber's stack (1986) over indices, under the freelist, the pool and the pool's depot.

use crate::sync::{AtomicU32, AtomicU64, Ordering};

/// The widest index. The values above it are marks, and a walk ends at any of them.
pub(crate) const MAX_INDEX_BITS: u32 = 28;

/// The nodes that one stack is made of.
pub(crate) trait Nodes {
    /// The width of the head's index field, whose two highest values are not indices.
    const INDEX_BITS: u32;
    /// The index field of an empty stack, and the link of the bottom node.
    const END: u32 = (1 << Self::INDEX_BITS) - 1;
    /// The index field of a stack that refuses pushes.
    const CLOSED: u32 = Self::END - 1;
    /// Every index is below this, and a walk ends at any value that is not.
    const LIMIT: u32 = Self::CLOSED;

    /// What a link holds to say that `below` comes next.
    #[inline(always)]
    fn encode(below: u32) -> u32 {
        below
    }

    /// The node below the one at `index`, whose link holds `stored`.
    #[inline(always)]
    fn decode(index: u32, stored: u32) -> u32 {
        let _ = index;
        stored
    }

    /// The link of a node.
    ///
    /// # Safety
    ///
    /// The node's initialisation happens before this call.
    unsafe fn link(&self, index: u32) -> &Link;
}

/// The index of the node below, as [`Nodes::encode`] gives it. It is apart from the payload and
/// lives as long as the stack, because a popper that is about to lose its race reads the link of a
/// node that has an owner.
#[derive(Debug)]
#[repr(transparent)]
pub(crate) struct Link(pub(crate) AtomicU32);

impl Link {
    const_unless_loom! {
        pub(crate) const fn new(below: u32) -> Self {
            Self(AtomicU32::new(below))
        }
    }

    /// Points a node that the caller owns at another node that it owns.
    #[inline]
    pub(crate) fn chain_to(&self, below: u32) {
        // Ordering: Release shows the initialisation of `below` to a stale walk that comes this
        // way; pairs with the Acquire load in `follow`.
        self.0.store(below, Ordering::Release);
    }

    /// The node below, for a caller that will not visit it unless it owns this node.
    #[inline]
    pub(crate) fn peek(&self) -> u32 {
        self.0.load(Ordering::Relaxed)
    }

    /// The node below, for a caller that will visit it although others may have taken both.
    #[inline]
    fn follow(&self) -> u32 {
        // Ordering: Acquire, because the link may by now lead into a chunk newer than the head
        // that we read; pairs with the Release store in `chain_to`.
        self.0.load(Ordering::Acquire)
    }
}

/// Linked nodes that have one owner. The link of the last one means nothing.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Run {
    pub(crate) first: u32,
    pub(crate) last: u32,
    pub(crate) len: usize,
}

/// A push came after [`Stack::close`].
#[derive(Debug)]
pub(crate) struct Closed;

/// ```text
///  63                     INDEX_BITS                 0
/// +--------------------------------+------------------+
/// | tag: counts removals           | index of the top |
/// +--------------------------------+------------------+
/// ```
///
/// A push changes the index, and only a removal can change it back. So a head that compares equal
/// has not been written since it was read, and all that is below it is as it was.
///
/// Every method must be given the same `Nodes`, and only indices of initialised nodes.
#[derive(Debug)]
pub(crate) struct Stack {
    head: AtomicU64,
    #[cfg(pinlane_faults)]
    pub(crate) tag_bits: u32,
}

impl Stack {
    const_unless_loom! {
        pub(crate) const fn new(top: u32) -> Self {
            Self {
                head: AtomicU64::new(top as u64),
                #[cfg(pinlane_faults)]
                tag_bits: u64::BITS,
            }
        }
    }

    /// The head and its index field.
    #[inline]
    fn top<N: Nodes>(&self) -> (u64, u32) {
        // Ordering: Acquire takes over the links and payloads of every node on the stack; pairs
        // with the Release CAS in `try_push`, whose release sequence all later updates continue.
        let head = self.head.load(Ordering::Acquire);
        (head, head as u32 & N::END)
    }

    /// Replaces the top, unless the head has been written since `top` returned `head`.
    #[inline]
    fn try_remove<N: Nodes>(&self, head: u64, new_top: u32) -> bool {
        let one = 1u64 << N::INDEX_BITS;
        #[cfg(pinlane_faults)]
        let one = one.max(1 << (u64::BITS - self.tag_bits));
        let tag = head & !u64::from(N::END);
        // ABA tag bump
        let tag = tag.wrapping_add(one);
        // Ordering: a CAS that wins has read the very store that `top` acquired.
        let new = tag | u64::from(new_top);
        self.head.compare_exchange_weak(head, new, Ordering::Relaxed, Ordering::Relaxed).is_ok()
    }

    /// One attempt at `push`; `None` is a lost race.
    #[inline]
    pub(crate) fn try_push<N: Nodes>(&self, first: u32, last: &Link) -> Option<Result<(), Closed>> {
        let (head, top) = self.top::<N>();
        if top == N::CLOSED {
            return Some(Err(Closed));
        }
        last.chain_to(N::encode(top));
        let new = head & !u64::from(N::END) | u64::from(first);
        // Ordering: Release passes links and payloads on to their next owner; pairs with the
        // Acquire load in `top` and the Acquire swap in `close`.
        let won = self.head.compare_exchange_weak(head, new, Ordering::Release, Ordering::Relaxed);
        won.is_ok().then_some(Ok(()))
    }

    /// Pushes the caller's nodes from `first` down to the one that holds `last`.
    ///
    /// It touches nothing after the CAS that wins, so from then on the stack may be freed.
    #[inline]
    pub(crate) fn push<N: Nodes>(&self, first: u32, last: &Link) -> Result<(), Closed> {
        match self.try_push::<N>(first, last) {
            Some(result) => result,
            None => self.retry::<N, _>(move || self.try_push::<N>(first, last)),
        }
    }

    #[inline]
    pub(crate) fn pop<N: Nodes>(&self, nodes: &N) -> Option<u32> {
        // SAFETY: `pop_with` asks only about nodes whose initialisation it has acquired.
        self.pop_with::<N, _>(move |index| (index, unsafe { nodes.link(index) }))
    }

    /// Pops with one lookup of the node: `find` gives the result for an index, and that node's link.
    /// It is asked only about initialised nodes, but another thread may win them.
    #[inline]
    pub(crate) fn pop_with<'nodes, N: Nodes, R>(
        &self,
        find: impl Fn(u32) -> (R, &'nodes Link) + Copy,
    ) -> Option<R> {
        match self.try_pop::<N, R>(find) {
            Some(result) => result,
            None => self.retry::<N, _>(move || self.try_pop::<N, R>(find)),
        }
    }

    /// One attempt at `pop_with`; the outer `None` is a lost race.
    #[inline]
    fn try_pop<'nodes, N: Nodes, R>(
        &self,
        find: impl Fn(u32) -> (R, &'nodes Link),
    ) -> Option<Option<R>> {
        let (head, top) = self.top::<N>();
        if top >= N::LIMIT {
            return Some(None);
        }
        let (found, link) = find(top);
        self.try_remove::<N>(head, N::decode(top, link.peek())).then_some(Some(found))
    }

    /// Removes as many nodes as `most` says, or all if there are fewer. It asks once an attempt.
    pub(crate) fn pop_run<N: Nodes>(&self, nodes: &N, mut most: impl FnMut() -> usize) -> Run {
        let mut attempt = move || {
            let (head, top) = self.top::<N>();
            // SAFETY: whoever pushed `top` had initialised it, and we acquired that push.
            let (run, below) = unsafe { walk(nodes, top, most()) };
            (run.len == 0 || self.try_remove::<N>(head, below)).then_some(run)
        };
        attempt().unwrap_or_else(|| self.retry::<N, _>(attempt))
    }

    /// Removes every node. The race is over before the walk starts, however long the stack is.
    pub(crate) fn pop_all<N: Nodes>(&self, nodes: &N) -> Run {
        let attempt = move || {
            let (head, top) = self.top::<N>();
            (top >= N::LIMIT || self.try_remove::<N>(head, N::END)).then_some(top)
        };
        let top = attempt().unwrap_or_else(|| self.retry::<N, _>(attempt));
        // SAFETY: whoever pushed `top` had initialised it, and we acquired that push.
        unsafe { walk(nodes, top, usize::MAX) }.0
    }

    /// Counts up to `most` nodes. The answer is exact only while nobody pops.
    pub(crate) fn count<N: Nodes>(&self, nodes: &N, most: usize) -> usize {
        // SAFETY: whoever pushed the top had initialised it, and `top` acquires that push.
        unsafe { walk(nodes, self.top::<N>().1, most) }.0.len
    }

    /// Repeats an attempt that has lost once, with a pause before each few tries.
    ///
    /// Each time that two busy threads take turns, three cache lines move between their cores. If
    /// that happens often, the stack is no faster than a mutex. So a loser backs off for long if
    /// another thread is popping in a tight loop, and briefly if it only collided once.
    /// `freelist/2-threads` shows both the throughput and the fairness.
    #[cold]
    #[inline(never)]
    pub(crate) fn retry<N: Nodes, T>(&self, mut attempt: impl FnMut() -> Option<T>) -> T {
        const SHORT_PAUSE: u32 = 32;
        const LONG_PAUSE: u32 = 256;
        /// Removals during a short pause that show a thread in a tight loop.
        const BUSY: u64 = 8;
        /// A lost try has fetched the lines, so the next is quick enough to beat a busy thread.
        const TRIES: u32 = 4;

        let pause = |spins| (0..spins).for_each(|_| core::hint::spin_loop());
        let tag = || self.head.load(Ordering::Relaxed) >> N::INDEX_BITS;
        // Under loom a pause only multiplies the interleavings.
        if cfg!(not(pinlane_loom)) {
            let before = tag();
            pause(SHORT_PAUSE);
            if tag().wrapping_sub(before) >= BUSY {
                pause(LONG_PAUSE);
            }
        }
        loop {
            if let Some(result) = (0..TRIES).find_map(|_| attempt()) {
                return result;
            }
            if cfg!(not(pinlane_loom)) {
                pause(SHORT_PAUSE);
            }
        }
    }

    /// Refuses all later pushes, and removes every node. Nobody may be popping.
    #[cfg(feature = "alloc")]
    pub(crate) fn close<N: Nodes>(&self, nodes: &N) -> Run {
        // Ordering: Acquire takes over every node on the stack, to count it and to tear it down;
        // pairs with the Release CAS in `try_push`.
        let head = self.head.swap(u64::from(N::CLOSED), Ordering::Acquire);
        // SAFETY: whoever pushed the top had initialised it, and we acquired that push.
        unsafe { walk(nodes, head as u32 & N::END, usize::MAX) }.0
    }
}

/// Walks down at most `most` nodes from `top`, and returns them and the index below them.
/// Stale links can form a cycle, so a caller that does not own the nodes must set a bound.
///
/// # Safety
///
/// `top` is a mark, or a node whose initialisation happens before this call.
unsafe fn walk<N: Nodes>(nodes: &N, top: u32, most: usize) -> (Run, u32) {
    let mut run = Run { first: top, last: top, len: 0 };
    let mut below = top;
    while run.len < most && below < N::LIMIT {
        run.last = below;
        run.len += 1;
        // SAFETY: the caller vouches for the first node, and `follow` acquires each later one.
        below = N::decode(below, unsafe { nodes.link(below) }.follow());
    }
    (run, below)
}
