//! The shared word, and the two roles that use it.

use core::fmt;
use core::marker::PhantomData;
use core::ptr;

use super::chain::Ends;
use super::{Chain, Drain, Handle, Link};
use crate::sync::{AtomicBool, AtomicPtr, Backoff, CachePadded, Ordering};

/// Pushes are refused. Never cleared.
const CLOSED: usize = 1;
/// The consumer sleeps, or is about to. Whoever clears it wakes the consumer.
const ASLEEP: usize = 2;
/// [`Queue::nudge`] or [`Queue::close`] has been called since the last drain, which clears this.
const NUDGED: usize = 4;
const FLAGS: usize = CLOSED | ASLEEP | NUDGED;

static_assertions::const_assert!(align_of::<Link>() > FLAGS);

/// The queue. See the [module](super) for an example.
///
/// What it carries must be able to change threads:
///
/// ```compile_fail,E0277
/// use pinlane_core::queue::{Node, Queue};
///
/// let mut node = Node::new(std::rc::Rc::new(1));
/// let queue = Queue::<&mut Node<std::rc::Rc<i32>>>::new();
/// ```
///
/// And it cannot be made to hold a node for longer than the node lives:
///
/// ```compile_fail,E0597
/// use pinlane_core::queue::{Node, Queue};
///
/// static QUEUE: Queue<&'static mut Node<u8>> = Queue::new();
/// let mut node = Node::new(1);
/// let _ = QUEUE.push(&mut node);
/// ```
pub struct Queue<H: Handle> {
    /// ```text
    /// | address of the newest run, or 0 | NUDGED | ASLEEP | CLOSED |
    /// ```
    /// A run is what one push added. Its first node links to the run pushed before it.
    head: CachePadded<AtomicPtr<Link>>,
    has_consumer: AtomicBool,
    /// Owns `H`s, and is invariant in `H` because a shared reference can store one.
    handles: PhantomData<(H, *mut H)>,
}

// SAFETY: the queue owns its handles, which are `Send`.
unsafe impl<H: Handle> Send for Queue<H> {}
// SAFETY: a shared reference moves handles in and out, and never lends one.
unsafe impl<H: Handle> Sync for Queue<H> {}

/// Whether the caller must now wake the consumer. It can be ignored if the consumer never sleeps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wake {
    /// The consumer is asleep, and nobody else has been told so.
    Needed,
    /// The consumer is awake, or somebody else is waking it.
    NotNeeded,
}

impl Wake {
    #[inline]
    fn after_replacing(head: *mut Link) -> Self {
        if head.addr() & ASLEEP == 0 { Self::NotNeeded } else { Self::Needed }
    }
}

/// The queue is closed. Holds what was refused.
#[derive(thiserror::Error)]
#[error("the queue is closed")]
pub struct Closed<T>(pub T);

impl<T> fmt::Debug for Closed<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Closed(..)")
    }
}

#[inline]
fn newest(head: *mut Link) -> *mut Link {
    head.map_addr(|address| address & !FLAGS)
}

impl<H: Handle> Queue<H> {
    const_unless_loom! {
        /// An open, empty queue.
        pub const fn new() -> Self {
            Self {
                head: CachePadded::new(AtomicPtr::new(ptr::null_mut())),
                has_consumer: AtomicBool::new(false),
                handles: PhantomData,
            }
        }
    }

    /// Adds a node at the back. Lock-free; does not allocate.
    ///
    /// # Errors
    /// If the queue is closed.
    #[inline]
    pub fn push(&self, node: H) -> Result<Wake, Closed<H>> {
        let link = node.into_link();
        // SAFETY: the link came from a handle that we owned, and is ours again if it is refused.
        unsafe {
            self.publish(Ends { oldest: link, newest: link })
                .ok_or_else(|| Closed(H::from_link(link)))
        }
    }

    /// Adds all of `chain` in one step, with nothing in between. Lock-free; does not allocate.
    ///
    /// # Errors
    /// If the queue is closed, and the chain is not empty.
    #[inline]
    pub fn push_chain(&self, chain: Chain<H>) -> Result<Wake, Closed<Chain<H>>> {
        let Some(ends) = chain.into_ends() else { return Ok(Wake::NotNeeded) };
        // SAFETY: the chain gave up its nodes, and they are ours again if they are refused.
        unsafe { self.publish(ends).ok_or_else(|| Closed(Chain::from_ends(ends))) }
    }

    /// # Safety
    /// The caller owns the `H`s between `ends`, and gives them up unless the answer is `None`.
    #[inline]
    unsafe fn publish(&self, ends: Ends) -> Option<Wake> {
        // SAFETY: the nodes are the caller's.
        unsafe { Link::set_next(ends.newest, ptr::null_mut()) };
        // For `Drain::reversing`, which may reach this node by an older pointer to its address.
        let _ = ends.oldest.as_ptr().expose_provenance();
        let mut backoff = Backoff::new();
        // Ordering: a stale value only fails the CAS, and we never follow the pointer.
        let mut head = self.head.load(Ordering::Relaxed);
        loop {
            if head.addr() & CLOSED != 0 {
                return None;
            }
            // SAFETY: the nodes are the caller's until the CAS succeeds.
            unsafe { Link::set_run(ends.oldest, newest(head)) };
            let new = ends.oldest.as_ptr().map_addr(|address| address | (head.addr() & NUDGED));
            // Ordering: Release publishes the nodes; pairs with the Acquire CAS in `drain`, also
            // through later pushes, which continue the release sequence.
            match self.head.compare_exchange_weak(head, new, Ordering::Release, Ordering::Relaxed) {
                Ok(_) => return Some(Wake::after_replacing(head)),
                // The consumer emptied the queue. It will be busy for a while, so retry at once.
                Err(current) if newest(current).is_null() => head = current,
                // Another producer won.
                Err(_) => {
                    backoff.spin();
                    head = self.head.load(Ordering::Relaxed);
                }
            }
        }
    }

    /// Tells the consumer to look at something outside the queue, even if that is closed.
    ///
    /// The next drain [was nudged](Drain::was_nudged), and sees all that the caller wrote before.
    /// Lock-free; does not allocate.
    pub fn nudge(&self) -> Wake {
        self.raise(NUDGED)
    }

    /// Refuses every later push, and nudges the consumer. Nodes already pushed are still drained.
    ///
    /// Lock-free; does not allocate.
    pub fn close(&self) -> Wake {
        self.raise(CLOSED | NUDGED)
    }

    fn raise(&self, flags: usize) -> Wake {
        let mut head = self.head.load(Ordering::Relaxed);
        loop {
            let new = head.map_addr(|address| (address | flags) & !ASLEEP);
            // Ordering: Release publishes what the caller wrote before, so this writes even if the
            // flags are set already; pairs with the Acquire CAS in `drain`.
            match self.head.compare_exchange_weak(head, new, Ordering::Release, Ordering::Relaxed) {
                Ok(_) => return Wake::after_replacing(head),
                Err(current) => head = current,
            }
        }
    }

    /// Whether the queue is closed. Only `false` can go stale. Wait-free; does not allocate.
    #[inline]
    pub fn is_closed(&self) -> bool {
        self.head.load(Ordering::Relaxed).addr() & CLOSED != 0
    }

    /// Takes the consumer's role, unless somebody has it. Wait-free; does not allocate.
    pub fn consumer(&self) -> Option<Consumer<'_, H>> {
        // Ordering: Acquire orders this consumer after the last; pairs with `Consumer::drop`.
        let claim =
            self.has_consumer.compare_exchange(false, true, Ordering::Acquire, Ordering::Relaxed);
        claim.ok().map(|_| Consumer { queue: self })
    }
}

impl<H: Handle> Default for Queue<H> {
    fn default() -> Self {
        Self::new()
    }
}

impl<H: Handle> Drop for Queue<H> {
    fn drop(&mut self) {
        // SAFETY: the exclusive borrow ends all pushes and drains, so the nodes left are ours.
        drop(unsafe { Drain::<H>::reversing(newest(self.head.load(Ordering::Relaxed))) });
    }
}

impl<H: Handle> fmt::Debug for Queue<H> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Queue").field("is_closed", &self.is_closed()).finish_non_exhaustive()
    }
}

/// The one handle that takes from a [`Queue`]. Two threads cannot use it at once:
///
/// ```compile_fail,E0499
/// use pinlane_core::queue::{Node, Queue};
///
/// let queue = Queue::<&mut Node<u8>>::new();
/// let mut consumer = queue.consumer().unwrap();
/// std::thread::scope(|scope| {
///     scope.spawn(|| consumer.drain().count());
///     scope.spawn(|| consumer.drain().count());
/// });
/// ```
pub struct Consumer<'a, H: Handle> {
    queue: &'a Queue<H>,
}

impl<H: Handle> Consumer<'_, H> {
    /// Takes every node, and counts as awake again.
    ///
    /// Lock-free; does not allocate. With no push or nudge since the last drain, it is one load.
    #[inline]
    #[must_use = "dropping a drain drops its nodes"]
    pub fn drain(&mut self) -> Drain<H> {
        let shared = &self.queue.head;
        // Ordering: missing a push is harmless, because `try_sleep` cannot miss it.
        let mut head = shared.load(Ordering::Relaxed);
        while head.addr() & !CLOSED != 0 {
            // A swap would open a closed queue for a moment.
            let empty = ptr::without_provenance_mut(head.addr() & CLOSED);
            // Ordering: Acquire receives the nodes, and what a nudger wrote; pairs with `publish`
            // and `raise`.
            match shared.compare_exchange_weak(head, empty, Ordering::Acquire, Ordering::Relaxed) {
                Ok(taken) => {
                    head = taken;
                    break;
                }
                Err(current) => head = current,
            }
        }
        // SAFETY: the list is empty, or our CAS unlinked it, and producers follow no links.
        let mut drain = unsafe { Drain::reversing(newest(head)) };
        (drain.nudged, drain.closed) = (head.addr() & NUDGED != 0, head.addr() & CLOSED != 0);
        drain
    }

    /// As [`drain`](Self::drain), but gives the nodes to `visit`, newest first. The result is empty.
    #[deprecated = "use `drain`"]
    #[doc(hidden)]
    pub fn drain_backwards(&mut self, visit: impl FnMut(H)) -> Drain<H> {
        let mut drain = self.drain();
        let turn_round = |later: Chain<H>, node| {
            let mut chain = Chain::from_iter([node]);
            chain.append(later);
            chain
        };
        drain.by_ref().fold(Chain::new(), turn_round).into_iter().for_each(visit);
        drain
    }

    /// The same as [`drain`](Self::drain).
    #[deprecated = "use `drain`"]
    #[must_use = "dropping a drain drops its nodes"]
    pub fn gather(&mut self) -> Drain<H> {
        self.drain()
    }

    /// Whether there is no node. Only `true` can go stale. Wait-free; does not allocate.
    #[inline]
    pub fn is_empty(&self) -> bool {
        newest(self.queue.head.load(Ordering::Relaxed)).is_null()
    }

    /// Announces that the consumer will sleep, unless a push or a nudge is waiting to be drained.
    ///
    /// After `true`, the next push, nudge or close is answered [`Wake::Needed`]. A close that has
    /// been drained no longer prevents sleep, so check [`Drain::is_final`].
    ///
    /// Wait-free; does not allocate.
    #[must_use = "the consumer must not sleep if this is false"]
    pub fn try_sleep(&mut self) -> bool {
        let head = self.queue.head.load(Ordering::Relaxed);
        let asleep = head.map_addr(|address| address | ASLEEP);
        // Ordering: pushes, nudges and this flag share one word, so its modification order decides
        // which came first.
        head.addr() & !(CLOSED | ASLEEP) == 0
            && (self.queue.head)
                .compare_exchange(head, asleep, Ordering::Relaxed, Ordering::Relaxed)
                .is_ok()
    }
}

impl<H: Handle> Drop for Consumer<'_, H> {
    fn drop(&mut self) {
        // Ordering: Release orders the next consumer after us; pairs with `Queue::consumer`.
        self.queue.has_consumer.store(false, Ordering::Release);
    }
}

impl<H: Handle> fmt::Debug for Consumer<'_, H> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Consumer").field("queue", self.queue).finish()
    }
}
