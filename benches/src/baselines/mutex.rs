//! The C library's mutex and condition variable, which the runtimes that we compare with use.

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

/// A default pthread mutex, on the same cache line as what it guards.
pub(crate) struct Mutex<T>(Box<Inner<T>>);

/// Boxed, because a pthread mutex must not move.
#[repr(C, align(128))]
struct Inner<T> {
    raw: UnsafeCell<libc::pthread_mutex_t>,
    value: UnsafeCell<T>,
}

// SAFETY: the value is reached only through a `Guard`, and the mutex allows one at a time.
unsafe impl<T: Send> Sync for Mutex<T> {}

impl<T> Mutex<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(Box::new(Inner { raw: libc::PTHREAD_MUTEX_INITIALIZER.into(), value: value.into() }))
    }

    #[inline]
    pub(crate) fn lock(&self) -> Guard<'_, T> {
        // SAFETY: `new` initialised the mutex, and its box has not moved since.
        unsafe { libc::pthread_mutex_lock(self.0.raw.get()) };
        Guard { inner: &self.0, stays_on_its_thread: PhantomData }
    }
}

pub(crate) struct Guard<'a, T> {
    inner: &'a Inner<T>,
    stays_on_its_thread: PhantomData<*mut T>,
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: this guard holds the lock, so no other thread has the value.
        unsafe { &*self.inner.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: this guard holds the lock, and is itself borrowed exclusively.
        unsafe { &mut *self.inner.value.get() }
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: `lock` locked it on this thread, which a guard cannot leave.
        unsafe { libc::pthread_mutex_unlock(self.inner.raw.get()) };
    }
}

pub(crate) struct Condvar(Box<UnsafeCell<libc::pthread_cond_t>>);

// SAFETY: it is touched only by the pthread calls, which any thread may make.
unsafe impl Sync for Condvar {}

impl Condvar {
    pub(crate) fn new() -> Self {
        Self(Box::new(libc::PTHREAD_COND_INITIALIZER.into()))
    }

    /// # Safety
    ///
    /// Every wait on one condition variable must use the same mutex.
    pub(crate) unsafe fn wait<T>(&self, guard: &mut Guard<'_, T>) {
        // SAFETY: the guard shows that this thread holds the mutex, and the caller vouches that it
        // is the right one. The exclusive borrow ends every reference to the value meanwhile.
        unsafe { libc::pthread_cond_wait(self.0.get(), guard.inner.raw.get()) };
    }

    pub(crate) fn signal(&self) {
        // SAFETY: `new` initialised it, and its box has not moved since.
        unsafe { libc::pthread_cond_signal(self.0.get()) };
    }
}
