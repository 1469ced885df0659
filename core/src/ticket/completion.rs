//! One op's outcome, passed from the engine to a ticket that may be waiting, or gone.

use crate::sync::{AtomicU8, Ordering, UnsafeCell};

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

/// The state that an op's two owners, the *engine* and the *ticket*, share.
///
/// The engine writes the outcome somewhere and resolves; the ticket sees that, and reads it.
/// Each then leaves, and the one that is told [`Departure::Last`] may reuse the op's memory.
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
            Self { state: AtomicU8::new(0) }
        }
    }

    /// Makes it as new, for the next op. Wait-free.
    ///
    /// # Safety
    /// No call on the last op is running, or yet to come.
    #[inline]
    pub unsafe fn reset(&self) {
        // Ordering: whatever hands the op to the engine publishes this too.
        self.state.store(0, Ordering::Relaxed);
    }

    /// For the engine: publishes the outcome and leaves. Returns the waker to wake. Lock-free.
    ///
    /// # Safety
    /// The op is resolved only once, and `slot` is used with this completion alone.
    #[inline]
    pub unsafe fn resolve<W>(&self, slot: &WakerSlot<W>) -> (Option<W>, Departure) {
        let bits = RESOLVED | ENGINE_LEFT;
        // Ordering: Release publishes the outcome; pairs with `is_resolved` and `ticket_leaves`.
        // From 0 there is nothing to acquire: no waker, and the ticket has not left.
        if self.state.compare_exchange_weak(0, bits, Ordering::Release, Ordering::Relaxed).is_ok() {
            return (None, Departure::First);
        }
        // SAFETY: the caller's promises are those of `publish`.
        let (waker, state) = unsafe { self.publish(slot, bits) };
        (waker, Departure::given(state, TICKET_LEFT))
    }

    /// As [`resolve`](Self::resolve), but the engine stays until [it leaves](Self::engine_leaves).
    ///
    /// # Safety
    /// As for `resolve`.
    pub unsafe fn resolve_and_stay<W>(&self, slot: &WakerSlot<W>) -> Option<W> {
        // SAFETY: the caller's promises are those of `publish`.
        unsafe { self.publish(slot, RESOLVED) }.0
    }

    /// # Safety
    /// As for `resolve`.
    #[inline(never)]
    unsafe fn publish<W>(&self, slot: &WakerSlot<W>, bits: u8) -> (Option<W>, u8) {
        let mut waker = None;
        let mut state = self.state.load(Ordering::Relaxed);
        loop {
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
                Ok(_) => return (waker, state),
                Err(current) => state = current,
            }
        }
    }

    /// For the engine, after [`resolve_and_stay`](Self::resolve_and_stay). Wait-free.
    pub fn engine_leaves(&self) -> Departure {
        // Ordering: Release gives the memory to the ticket, and Acquire takes it from the ticket;
        // both pair with `ticket_leaves`.
        Departure::given(self.state.fetch_or(ENGINE_LEFT, Ordering::AcqRel), TICKET_LEFT)
    }

    /// For the engine: whether the ticket has asked to cancel. Wait-free.
    ///
    /// `false` may be stale, so the ticket follows [`cancel`](Self::cancel) with a
    /// [`Signal`](super::Signal).
    #[inline]
    pub fn is_cancelled(&self) -> bool {
        self.state.load(Ordering::Relaxed) & CANCELLED != 0
    }

    /// For the ticket: whether the outcome can be read. Wait-free.
    #[inline]
    pub fn is_resolved(&self) -> bool {
        // Ordering: Acquire receives the outcome; pairs with the CASes in `resolve` and `publish`.
        self.state.load(Ordering::Acquire) & RESOLVED != 0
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
        // Ordering: Acquire takes the memory from the engine; pairs with `resolve`, `publish` and
        // `engine_leaves`.
        if self.state.load(Ordering::Acquire) & ENGINE_LEFT != 0 {
            return Departure::Last;
        }
        // Ordering: Acquire as above. Release gives the memory to the engine, in the same calls.
        Departure::given(self.state.fetch_or(TICKET_LEFT, Ordering::AcqRel), ENGINE_LEFT)
    }
}
