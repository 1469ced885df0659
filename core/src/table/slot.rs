//! One rank's place in the table: a cell that is written once, by whoever claims it.

use core::mem::MaybeUninit;

use crate::sync::{AtomicU8, Ordering, UnsafeCell};

// Zero is "ready", so that a hit tests the state without a comparison.
const READY: u8 = 0;
const EMPTY: u8 = 1;
const CLAIMED: u8 = 2;

pub(super) struct Slot<T> {
    state: AtomicU8,
    /// Initialised exactly when the state is `READY`, which is final.
    value: UnsafeCell<MaybeUninit<T>>,
}

// SAFETY: the value is written only by the one holder of the claim, and read only once `READY` is
// seen. Any thread may move it in or drop it, hence `Send`, and all may borrow it, hence `Sync`.
unsafe impl<T: Send + Sync> Sync for Slot<T> {}

/// The answer to an attempt to claim a slot.
pub(super) enum State<'slot, T> {
    Ready(&'slot T),
    /// The caller won, and must call `publish` or `abandon`.
    Claimed,
    Pending,
}

impl<T> Slot<T> {
    pub(super) fn new() -> Self {
        Self { state: AtomicU8::new(EMPTY), value: UnsafeCell::new(MaybeUninit::uninit()) }
    }

    #[inline]
    pub(super) fn get(&self) -> Option<&T> {
        // Ordering: Acquire makes the value visible; pairs with the Release in `publish`.
        let ready = self.state.load(Ordering::Acquire) == READY;
        // SAFETY: we have just acquired `READY`.
        ready.then(|| unsafe { self.value() })
    }

    pub(super) fn claim(&self) -> State<'_, T> {
        // Ordering: the winner acquires what a failed attempt did, from the Release in `abandon`.
        // A loser that finds `READY` acquires the value, from the Release in `publish`.
        match self.state.compare_exchange(EMPTY, CLAIMED, Ordering::Acquire, Ordering::Acquire) {
            Ok(_) => State::Claimed,
            // SAFETY: we have just acquired `READY`.
            Err(READY) => State::Ready(unsafe { self.value() }),
            Err(_) => State::Pending,
        }
    }

    /// # Safety
    /// The caller holds the claim, and gives it up by this call.
    pub(super) unsafe fn publish(&self, value: T) {
        // SAFETY: the claim excludes other writers, and nobody reads before the store below.
        self.value.with_mut(|cell| unsafe { cell.write(MaybeUninit::new(value)) });
        // Ordering: Release publishes the value; pairs with the Acquires in `get` and `claim`.
        self.state.store(READY, Ordering::Release);
    }

    /// # Safety
    /// The caller holds the claim, and gives it up by this call.
    pub(super) unsafe fn abandon(&self) {
        // Ordering: Release passes what this attempt did to the next; pairs with the winner's
        // Acquire in `claim`.
        self.state.store(EMPTY, Ordering::Release);
    }

    /// # Safety
    /// The caller has read `READY` with Acquire.
    #[inline]
    unsafe fn value(&self) -> &T {
        // SAFETY: `publish` wrote the value before it stored `READY`, and nothing writes it again.
        self.value.with(|cell| unsafe { (*cell).assume_init_ref() })
    }
}

impl<T> Drop for Slot<T> {
    fn drop(&mut self) {
        // Ordering: the leaf's `Arc` already orders us after every other access.
        if self.state.load(Ordering::Relaxed) == READY {
            // SAFETY: `READY` means initialised, and `&mut self` means that nobody borrows it.
            self.value.with_mut(|cell| unsafe { (*cell).assume_init_drop() });
        }
    }
}
