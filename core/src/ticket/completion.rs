//! One op's outcome, passed from the engine to a ticket that may be waiting, or gone.

use crate::sync::{AtomicU8, AtomicUsize, Ordering, UnsafeCell, fence};

/// The outcome is written.
const RESOLVED: u8 = 1;
/// The engine will not touch the op's memory again.
const ENGINE_LEFT: u8 = 2;
/// The ticket will not touch the op's memory again.
const TICKET_LEFT: u8 = 4;
const CANCELLED: u8 = 8;
/// The slot holds a waker. The side that clears this bit may use the slot.
const WAITING: u8 = 16;
/// The engine has cleared `WAITING`, keeps the slot, and will set `RESOLVED` next.
const WAKING: u8 = 32;
/// The ticket goes by the bits above alone, and no longer by `done`.
const WATCHED: u8 = 64;
/// The engine is in `resolve_late`. A reset clears this, which shows that the op is another.
const LATE: u8 = 128;

/// The state that an op's two owners, the *engine* and the *ticket*, share.
///
/// The engine writes the outcome somewhere and resolves; the ticket sees that, and reads it.
/// Each then leaves, and the one that is told [`Departure::Last`] may reuse the op's memory.
///
/// That takes a CAS, so an engine first [tries a plain store](Self::try_finish), which serves a
/// ticket that only polls. Its tickets [`watch`](Self::watch) before they register or leave.
///
/// ```
/// use pinlane_core::ticket::{Completion, Departure, WakerSlot};
///
/// let (completion, slot) = (Completion::new(), WakerSlot::new());
/// // SAFETY: one engine and one ticket, with one slot.
/// unsafe {
///     assert!(completion.register(&slot, "wake me"));
///     assert_eq!(completion.resolve(&slot), (Some("wake me"), Departure::First));
/// }
/// assert!(completion.is_resolved());
/// assert_eq!(completion.ticket_leaves(), Departure::Last);
/// ```
#[derive(Debug, Default)]
pub struct Completion {
    state: AtomicU8,
    /// The op succeeded, and the engine left without a CAS.
    done: AtomicU8,
}

/// Counts an engine's calls of [`Completion::watch`], so that one fence finds any that raced.
#[derive(Debug, Default)]
pub struct Watchers(AtomicUsize);

impl Watchers {
    /// For the engine, after any number of [`try_finish`](Completion::try_finish): whether it must
    /// call [`resolve_late`](Completion::resolve_late) on those. `seen` starts at 0. Wait-free.
    #[inline]
    pub fn have_come(&self, seen: &mut usize) -> bool {
        // Ordering: either a watcher sees `done`, or we see its count; pairs with `watch`'s fence.
        fence(Ordering::SeqCst);
        // Ordering: Acquire shows `WATCHED` to every later `try_finish`; pairs with `watch`'s add.
        let count = self.0.load(Ordering::Acquire);
        core::mem::replace(seen, count) != count
    }
}

/// Where a [`Completion`] keeps its waker. It is apart so that it can lie on a colder cache line.
#[derive(Debug)]
pub struct WakerSlot<W>(UnsafeCell<Option<W>>);

// SAFETY: the completion's bits give the slot to one thread at a time, and wakers only move.
unsafe impl<W: Send> Sync for WakerSlot<W> {}

impl<W> WakerSlot<W> {
    const_unless_loom! {
        /// An empty slot.
        pub const fn new() -> Self {
            Self(UnsafeCell::new(None))
        }
    }

    /// # Safety
    /// The completion's bits give the slot to the caller.
    unsafe fn replace(&self, waker: Option<W>) -> Option<W> {
        // SAFETY: the caller has the slot to itself.
        self.0.with_mut(|slot| unsafe { slot.replace(waker) })
    }
}

impl<W> Default for WakerSlot<W> {
    fn default() -> Self {
        Self::new()
    }
}

/// Whether the other owner had left already.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[must_use]
pub enum Departure {
    /// It had not. It may free the op's memory at any moment.
    First,
    /// It had. The op's memory is the caller's alone.
    Last,
}

impl Departure {
    #[inline]
    fn given(state: u8, other_left: u8) -> Self {
        if state & other_left == 0 { Self::First } else { Self::Last }
    }
}

impl Completion {
    const_unless_loom! {
        /// The state of an op that is not resolved, and has both owners.
        pub const fn new() -> Self {
            Self { state: AtomicU8::new(0), done: AtomicU8::new(0) }
        }
    }

    /// Makes it as new, for the next op. Wait-free.
    ///
    /// # Safety
    /// No call on the last op but `resolve_late` is running, or yet to come.
    #[inline]
    pub unsafe fn reset(&self) {
        // Ordering: whatever hands the op to the engine publishes this too.
        if self.state.load(Ordering::Relaxed) != 0 {
            // Not a store, which loom cannot order against the updates of `resolve_late`.
            self.state.swap(0, Ordering::Relaxed);
        }
        self.done.store(0, Ordering::Relaxed);
    }

    /// For the engine: publishes a success and leaves, with a plain store, unless the ticket has
    /// done more than poll. After `false`, call [`resolve`](Self::resolve). Wait-free.
    #[inline]
    pub fn try_finish(&self) -> bool {
        let is_unwatched = self.state.load(Ordering::Relaxed) == 0;
        if is_unwatched {
            // Ordering: Release publishes the op; pairs with `is_done`.
            self.done.store(1, Ordering::Release);
        }
        is_unwatched
    }

    /// Resolves the op after all, if its ticket began to watch just as `try_finish` succeeded.
    ///
    /// # Safety
    /// As for `resolve`. The memory may have been reset for another op, but is not freed, and no
    /// other thread calls this or `try_finish`.
    pub unsafe fn resolve_late<W>(&self, slot: &WakerSlot<W>) -> Option<(Option<W>, Departure)> {
        if self.state.load(Ordering::Relaxed) & (WATCHED | RESOLVED) != WATCHED {
            return None;
        }
        // Ordering: Acquire keeps us from taking the last op's `done` for that of the op that is
        // watched; pairs with the `fetch_or` in `watch`.
        let state = self.state.fetch_or(LATE, Ordering::Acquire);
        if state & WATCHED == 0 || self.done.load(Ordering::Relaxed) == 0 {
            return None;
        }
        // SAFETY: the caller's promises are those of `publish`.
        let (waker, state) = unsafe { self.publish(slot, RESOLVED | ENGINE_LEFT, LATE) }?;
        Some((waker, Departure::given(state, TICKET_LEFT)))
    }

    /// For the engine: publishes the outcome and leaves. Returns the waker to wake. Lock-free.
    ///
    /// # Safety
    /// The op is resolved only once, and `slot` is used with this completion alone.
    #[inline]
    pub unsafe fn resolve<W>(&self, slot: &WakerSlot<W>) -> (Option<W>, Departure) {
        // SAFETY: the caller's promises are those of `publish`.
        let (waker, state) =
            unsafe { self.publish(slot, RESOLVED | ENGINE_LEFT, 0) }.unwrap_or_default();
        (waker, Departure::given(state, TICKET_LEFT))
    }

    /// As [`resolve`](Self::resolve), but the engine stays until [it leaves](Self::engine_leaves).
    ///
    /// # Safety
    /// As for `resolve`.
    pub unsafe fn resolve_and_stay<W>(&self, slot: &WakerSlot<W>) -> Option<W> {
        // SAFETY: the caller's promises are those of `publish`.
        unsafe { self.publish(slot, RESOLVED, 0) }?.0
    }

    /// Sets `bits`, unless the op is resolved or lacks one of `needed`.
    ///
    /// # Safety
    /// As for `resolve`.
    unsafe fn publish<W>(
        &self,
        slot: &WakerSlot<W>,
        bits: u8,
        needed: u8,
    ) -> Option<(Option<W>, u8)> {
        let mut waker = None;
        let mut state = self.state.load(Ordering::Relaxed);
        while state & (RESOLVED | needed) == needed {
            // The waker comes out first: once resolved, the slot may belong to the next op.
            let is_waiting = state & WAITING != 0;
            let new = if is_waiting { state & !WAITING | WAKING } else { state | bits };
            // Ordering: Release publishes the outcome; pairs with `is_resolved` and
            // `ticket_leaves`. Acquire receives the waker from `register`, or the memory from
            // `ticket_leaves`.
            match self.state.compare_exchange_weak(state, new, Ordering::AcqRel, Ordering::Relaxed)
            {
                Ok(_) if is_waiting => {
                    // SAFETY: we cleared `WAITING`, and `WAKING` keeps the ticket off the slot.
                    waker = unsafe { slot.replace(None) };
                    state = new;
                }
                Ok(_) => return Some((waker, state)),
                Err(current) => state = current,
            }
        }
        None
    }

    /// For the engine, after [`resolve_and_stay`](Self::resolve_and_stay). Wait-free.
    pub fn engine_leaves(&self) -> Departure {
        // Ordering: Release gives the memory to the ticket, and Acquire takes it from the ticket;
        // both pair with `ticket_leaves`.
        Departure::given(self.state.fetch_or(ENGINE_LEFT, Ordering::AcqRel), TICKET_LEFT)
    }

    /// For the engine: whether the ticket has asked to cancel. Wait-free.
    ///
    /// `false` may be stale, so the ticket follows [`cancel`](Self::cancel) with a signal.
    #[inline]
    pub fn is_cancelled(&self) -> bool {
        self.state.load(Ordering::Relaxed) & CANCELLED != 0
    }

    /// For the ticket: whether the outcome can be read. Wait-free.
    #[inline]
    pub fn is_resolved(&self) -> bool {
        // Ordering: Acquire receives the outcome; pairs with the CAS in `publish`.
        let state = self.state.load(Ordering::Acquire);
        state & RESOLVED != 0 || (state & WATCHED == 0 && self.is_done())
    }

    /// Whether [`try_finish`](Self::try_finish) succeeded. Wait-free.
    #[inline]
    pub fn is_done(&self) -> bool {
        // Ordering: Acquire receives the op; pairs with the store in `try_finish`.
        self.done.load(Ordering::Acquire) != 0
    }

    /// For the ticket: makes sure that the engine notices a later `register` or `ticket_leaves`.
    /// Wait-free.
    pub fn watch(&self, watchers: &Watchers) {
        if self.state.load(Ordering::Relaxed) & (WATCHED | RESOLVED) != 0 {
            return;
        }
        if !self.is_done() {
            // Ordering: Release shows this op's reset to `resolve_late`; pairs with its `fetch_or`.
            self.state.fetch_or(WATCHED, Ordering::Release);
            // Ordering: Release publishes `WATCHED`; pairs with the load in `have_come`.
            watchers.0.fetch_add(1, Ordering::Release);
            // Ordering: pairs with the fence in `have_come`.
            fence(Ordering::SeqCst);
        }
        if self.is_done() {
            self.state.fetch_or(RESOLVED | ENGINE_LEFT, Ordering::Relaxed);
        }
    }

    /// For the ticket: asks to cancel. Returns whether the engine needs to be told. Wait-free.
    pub fn cancel(&self) -> bool {
        self.state.fetch_or(CANCELLED, Ordering::Relaxed) & (CANCELLED | RESOLVED) == 0
    }

    /// For the ticket: leaves `waker` for the engine, in place of any earlier one. Wait-free.
    ///
    /// `false` means that the op is resolved, or will be in a moment: do not sleep.
    ///
    /// # Safety
    /// Only the ticket calls this, before it leaves and from one thread at a time, and `slot` is
    /// used with this completion alone.
    #[must_use = "the waker will not be woken if this is false"]
    pub unsafe fn register<W>(&self, slot: &WakerSlot<W>, waker: W) -> bool {
        // Ordering: only we have written the slot, unless `WAKING` turns us away.
        if self.state.fetch_and(!WAITING, Ordering::Relaxed) & (RESOLVED | WAKING) != 0 {
            return false;
        }
        // SAFETY: `WAITING` and `WAKING` are clear, so the engine keeps off the slot.
        let _earlier = unsafe { slot.replace(Some(waker)) };
        // Ordering: Release publishes the waker; pairs with the CAS in `publish`.
        let is_too_late = self.state.fetch_or(WAITING, Ordering::Release) & RESOLVED != 0;
        if is_too_late {
            // SAFETY: the engine resolved without seeing `WAITING`, and resolves only once.
            drop(unsafe { slot.replace(None) });
        }
        !is_too_late
    }

    /// For the ticket: leaves, whether or not the op is resolved. Wait-free.
    #[inline]
    pub fn ticket_leaves(&self) -> Departure {
        // Ordering: Acquire takes the memory from the engine; pairs with `publish` and
        // `engine_leaves`.
        if self.state.load(Ordering::Acquire) & ENGINE_LEFT != 0 {
            return Departure::Last;
        }
        // Ordering: Acquire as above. Release gives the memory to the engine, in the same calls.
        Departure::given(self.state.fetch_or(TICKET_LEFT, Ordering::AcqRel), ENGINE_LEFT)
    }
}
