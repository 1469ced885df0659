//! The right to drive an engine.

use core::fmt;
use core::mem::ManuallyDrop;
use core::ops::{Deref, DerefMut};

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
/// let baton = pinlane_core::ticket::Baton::new(0);
/// let mut held = baton.try_take().expect("nobody has it");
/// *held += 1;
/// assert!(baton.take_or_ask().is_none());
/// assert!(held.release(), "somebody asked for it");
/// ```
pub struct Baton<T> {
    state: AtomicU8,
    value: UnsafeCell<T>,
}

// SAFETY: `HELD` admits one thread at a time to the value, as a mutex does.
unsafe impl<T: Send> Sync for Baton<T> {}

impl<T> Baton<T> {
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
        taken.ok().map(|_| Held { baton: self })
    }

    /// Takes it, or else leaves word for the holder. Wait-free.
    ///
    /// Either way the next [`Held::release`] returns `true`, and sees what the caller wrote before.
    pub fn take_or_ask(&self) -> Option<Held<'_, T>> {
        // Ordering: Acquire receives the value, and Release publishes our request; both pair with
        // the swap in `let_go`.
        let was_free = self.state.fetch_or(HELD | WANTED, Ordering::AcqRel) & HELD == 0;
        was_free.then(|| Held { baton: self })
    }

    #[inline]
    fn let_go(&self) -> bool {
        // Ordering: Release passes the value to `try_take` and `take_or_ask`; Acquire receives
        // the request from `take_or_ask`.
        self.state.swap(0, Ordering::AcqRel) & WANTED != 0
    }
}

impl<T> fmt::Debug for Baton<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Baton").finish_non_exhaustive()
    }
}

/// Sole use of a [`Baton`]'s value. Dropping it lets go, and ignores any request.
pub struct Held<'a, T> {
    baton: &'a Baton<T>,
}

// SAFETY: a shared `Held` gives out only `&T`. The automatic bound, `T: Send`, would be wrong.
unsafe impl<T: Sync> Sync for Held<'_, T> {}

impl<T> Held<'_, T> {
    /// Lets go, and returns whether anybody asked for the baton meanwhile. Wait-free.
    #[inline]
    #[must_use = "a thread that asked may be asleep"]
    pub fn release(self) -> bool {
        ManuallyDrop::new(self).baton.let_go()
    }
}

impl<T> Deref for Held<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: we set `HELD`, so this is the only handle, and it is borrowed.
        self.baton.value.with(|value| unsafe { &*value })
    }
}

impl<T> DerefMut for Held<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: we set `HELD`, so this is the only handle, and it is borrowed exclusively.
        self.baton.value.with_mut(|value| unsafe { &mut *value })
    }
}

impl<T> Drop for Held<'_, T> {
    fn drop(&mut self) {
        self.baton.let_go();
    }
}

impl<T: fmt::Debug> fmt::Debug for Held<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        T::fmt(self, f)
    }
}
