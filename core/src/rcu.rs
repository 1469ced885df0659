//! Read-copy-update: a value that is read without a lock, and replaced whole.
//!
//! This module publishes the values. Knowing when no reader is left needs a list of threads, which
//! a `no_std` crate does not have, so a [`Reclaim`] supplies that.

use alloc::boxed::Box;
use core::fmt;
use core::marker::PhantomData;
use core::ptr::NonNull;

use crate::sync::{AtomicPtr, Ordering};

/// A read-side critical section of some scheme of deferred freeing, such as an epoch's guard. It
/// lasts until it is dropped.
///
/// # Safety
///
/// A retired box is dropped only after the end of every section that may have loaded the pointer
/// before it was replaced.
pub unsafe trait Reclaim {
    /// Begins a section.
    fn enter() -> Self;

    /// Drops `value` once no reader can have it, on any thread.
    ///
    /// # Safety
    ///
    /// `value` came from a box, is retired once, and has been replaced wherever readers find it.
    unsafe fn retire<T: Send + 'static>(&self, value: NonNull<T>);
}

/// A value that any thread may read or replace. Both are lock-free if `R` is.
pub struct RcuCell<T, R> {
    /// From a box, and never null.
    current: AtomicPtr<T>,
    owns: PhantomData<Box<T>>,
    scheme: PhantomData<fn() -> R>,
}

impl<T: Send + Sync + 'static, R: Reclaim> RcuCell<T, R> {
    /// Allocates.
    pub fn new(value: T) -> Self {
        let current = AtomicPtr::new(Box::into_raw(Box::new(value)));
        Self { current, owns: PhantomData, scheme: PhantomData }
    }

    #[inline]
    fn load(&self, _: &R) -> NonNull<T> {
        // Ordering: Acquire receives the value; pairs with the Release CAS in `replace_if`.
        // SAFETY: every pointer that is stored comes from a box.
        unsafe { NonNull::new_unchecked(self.current.load(Ordering::Acquire)) }
    }

    /// Lends the current value to `read`. Does not allocate.
    #[inline]
    pub fn read<U>(&self, read: impl FnOnce(&T) -> U) -> U {
        let section = R::enter();
        // SAFETY: we loaded it within a section, which lasts until `read` has returned.
        read(unsafe { self.load(&section).as_ref() })
    }

    /// Makes `value` current if `is_better(&value, current)`, and says whether it did. If another
    /// thread replaces the value meanwhile, it asks again. Allocates.
    pub fn replace_if(&self, value: T, is_better: impl Fn(&T, &T) -> bool) -> bool {
        let (section, mut value) = (R::enter(), Box::new(value));
        loop {
            let old = self.load(&section);
            // SAFETY: we loaded it within the section, which also keeps its address from being reused.
            if !is_better(&value, unsafe { old.as_ref() }) {
                return false;
            }
            let (new, relaxed) = (Box::into_raw(value), Ordering::Relaxed);
            // Ordering: Release publishes the value; pairs with the Acquire in `load`.
            if self.current.compare_exchange(old.as_ptr(), new, Ordering::Release, relaxed).is_ok()
            {
                // SAFETY: our CAS replaced it, which happens to a value once.
                unsafe { section.retire(old) };
                return true;
            }
            // SAFETY: the CAS failed, so the box is still ours alone.
            value = unsafe { Box::from_raw(new) };
        }
    }
}

impl<T, R> Drop for RcuCell<T, R> {
    fn drop(&mut self) {
        // SAFETY: it came from a box, and readers borrow the cell, so there are none.
        drop(unsafe { Box::from_raw(self.current.load(Ordering::Relaxed)) });
    }
}

impl<T, R> fmt::Debug for RcuCell<T, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RcuCell").finish_non_exhaustive()
    }
}
