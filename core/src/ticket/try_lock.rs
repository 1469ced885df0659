//! The right to drive an engine.

use core::fmt;
use core::mem::ManuallyDrop;
use core::ops::{Deref, DerefMut};

use super::EventCount;
use crate::sync::{AtomicU8, Ordering, UnsafeCell};

const HELD: u8 = 1;
/// Somebody was turned away, and relies on the holder to hear of it.
const WANTED: u8 = 2;

/// A value that one thread at a time may use, and that nobody ever waits for.
///
/// A thread that is turned away can leave word. The holder learns of that when it lets go, and
/// then does that thread's work, or wakes it.
///
/// ```
/// let lock = pinlane_core::ticket::TryLock::new(0);
/// let mut held = lock.try_take().expect("nobody has it");
/// *held += 1;
/// assert!(lock.take_or_ask().is_none());
/// assert!(held.release(), "somebody asked for it");
/// ```
pub struct TryLock<T> {
    state: AtomicU8,
    value: UnsafeCell<T>,
}

// SAFETY: `HELD` admits one thread at a time to the value, as a mutex does.
unsafe impl<T: Send> Sync for TryLock<T> {}

impl<T> TryLock<T> {
    const_unless_loom! {
        /// Wraps `value`.
        pub const fn new(value: T) -> Self {
            Self { state: AtomicU8::new(0), value: UnsafeCell::new(value) }
        }
    }

    /// Takes it, unless somebody has it. Wait-free.
    #[inline]
    pub fn try_take(&self) -> Option<Held<'_, T>> {
        // Ordering: Acquire receives the value; pairs with the swap in `let_go`.
        let taken = self.state.compare_exchange(0, HELD, Ordering::Acquire, Ordering::Relaxed);
        taken.ok().map(|_| Held { lock: self })
    }

    /// Takes it, or else leaves word for the holder. Wait-free.
    ///
    /// Either way the next [`Held::release`] returns `true`, and sees what the caller wrote before.
    pub fn take_or_ask(&self) -> Option<Held<'_, T>> {
        // Ordering: Acquire receives the value, and Release publishes our request; both pair with
        // the swap in `let_go`.
        let was_free = self.state.fetch_or(HELD | WANTED, Ordering::AcqRel) & HELD == 0;
        was_free.then(|| Held { lock: self })
    }

    /// Takes it, or else returns the key on which to sleep until the holder has let go.
    ///
    /// A holder whose [release](Held::release) says `true` must [notify](EventCount::notify)
    /// `events` of one of `interests`. Wait-free.
    ///
    /// # Errors
    /// If somebody has it.
    pub fn take_or_listen(&self, events: &EventCount, interests: u8) -> Result<Held<'_, T>, u32> {
        let key = events.listen(interests);
        self.take_or_ask().ok_or(key)
    }

    #[inline]
    fn let_go(&self) -> bool {
        // Ordering: Release passes the value to `try_take` and `take_or_ask`; Acquire receives
        // the request from `take_or_ask`.
        self.state.swap(0, Ordering::AcqRel) & WANTED != 0
    }
}

impl<T> fmt::Debug for TryLock<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TryLock").finish_non_exhaustive()
    }
}

/// Sole use of a [`TryLock`]'s value. Dropping it lets go, and ignores any request.
pub struct Held<'a, T> {
    lock: &'a TryLock<T>,
}

// SAFETY: a shared `Held` gives out only `&T`. The automatic bound, `T: Send`, would be wrong.
unsafe impl<T: Sync> Sync for Held<'_, T> {}

impl<T> Held<'_, T> {
    /// Lets go, and returns whether anybody asked for the lock meanwhile. Wait-free.
    #[inline]
    #[must_use = "a thread that asked may be asleep"]
    pub fn release(self) -> bool {
        ManuallyDrop::new(self).lock.let_go()
    }
}

impl<T> Deref for Held<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: we set `HELD`, so this is the only handle, and it is borrowed.
        self.lock.value.with(|value| unsafe { &*value })
    }
}

impl<T> DerefMut for Held<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: we set `HELD`, so this is the only handle, and it is borrowed exclusively.
        self.lock.value.with_mut(|value| unsafe { &mut *value })
    }
}

impl<T> Drop for Held<'_, T> {
    fn drop(&mut self) {
        self.lock.let_go();
    }
}

impl<T: fmt::Debug> fmt::Debug for Held<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        T::fmt(self, f)
    }
}
