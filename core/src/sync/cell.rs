#[cfg(not(pinlane_loom))]
use core::cell::UnsafeCell as InnerUnsafeCell;

#[cfg(pinlane_loom)]
use loom::cell::UnsafeCell as InnerUnsafeCell;

/// A cell whose accesses loom can see, because each one is a closure.
#[derive(Debug, Default)]
#[repr(transparent)]
pub struct UnsafeCell<T>(InnerUnsafeCell<T>);

impl<T> UnsafeCell<T> {
    const_unless_loom! {
        /// Wraps `value`.
        #[inline]
        pub const fn new(value: T) -> Self {
            Self(InnerUnsafeCell::new(value))
        }
    }

    /// Runs `read` on the contents. loom reports a write that is not ordered with it.
    #[inline(always)]
    pub fn with<R>(&self, read: impl FnOnce(*const T) -> R) -> R {
        #[cfg(pinlane_loom)]
        return self.0.with(read);
        #[cfg(not(pinlane_loom))]
        read(self.0.get())
    }

    /// Runs `write` on the contents. loom reports any access that is not ordered with it.
    #[inline(always)]
    pub fn with_mut<R>(&self, write: impl FnOnce(*mut T) -> R) -> R {
        #[cfg(pinlane_loom)]
        return self.0.with_mut(write);
        #[cfg(not(pinlane_loom))]
        write(self.0.get())
    }

    /// Unwraps the value.
    #[inline]
    pub fn into_inner(self) -> T {
        self.0.into_inner()
    }
}
