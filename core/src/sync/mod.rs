//! The one shim over atomics and cells.
//!
//! | Build | The types are |
//! |---|---|
//! | ordinary | `core`'s, with a stand-in for `AtomicU64` where the target has none |
//! | `--cfg pinlane_loom` | loom's, so that models check the shipped code |
//! | `--cfg pinlane_faults` | `core`'s, behind a hook that can pause a thread or fail a weak CAS |
//!
//! Code written against this module can be model-checked together with the rest of the crate, and
//! needs no `cfg` of its own:
//!
//! ```
//! use pinlane_core::sync::{self, AtomicBool, Ordering};
//!
//! struct Latch(AtomicBool);
//!
//! impl Latch {
//!     sync::const_unless_loom! {
//!         const fn new() -> Self {
//!             Self(AtomicBool::new(false))
//!         }
//!     }
//!
//!     fn wait(&self) {
//!         while !self.0.load(Ordering::Acquire) {
//!             sync::spin_loop();
//!         }
//!     }
//! }
//!
//! static READY: Latch = Latch::new();
//! READY.0.store(true, Ordering::Release);
//! READY.wait();
//! ```

// There are two definitions, so that a crate that uses the macro need not declare the `cfg`.
#[cfg(not(pinlane_loom))]
#[doc(hidden)]
#[macro_export]
macro_rules! __const_unless_loom {
    ($(#[$attribute:meta])* $visibility:vis const $($rest:tt)*) => {
        $(#[$attribute])*
        $visibility const $($rest)*
    };
}

#[cfg(pinlane_loom)]
#[doc(hidden)]
#[macro_export]
macro_rules! __const_unless_loom {
    ($(#[$attribute:meta])* $visibility:vis const $($rest:tt)*) => {
        $(#[$attribute])*
        $visibility $($rest)*
    };
}

/// The short name, throughout this crate.
macro_rules! const_unless_loom {
    ($($function:tt)*) => { $crate::__const_unless_loom! { $($function)* } };
}

mod backoff;
mod cell;
#[cfg(pinlane_faults)]
pub mod faults;
#[cfg(any(test, all(not(target_has_atomic = "64"), feature = "critical-section")))]
#[cfg_attr(test, allow(unreachable_pub))]
mod guarded;

pub use core::sync::atomic::Ordering;

/// Declares one function that is `const` except under loom, whose atomics are made at run time.
#[doc(inline)]
pub use crate::__const_unless_loom as const_unless_loom;

pub(crate) use backoff::Backoff;
pub use cell::UnsafeCell;
pub(crate) use crossbeam_utils::CachePadded;

#[cfg(all(not(pinlane_loom), not(pinlane_faults), target_has_atomic = "64"))]
pub use core::sync::atomic::AtomicU64;
#[cfg(not(any(pinlane_loom, pinlane_faults)))]
pub use core::sync::atomic::{
    AtomicBool, AtomicIsize, AtomicPtr, AtomicU8, AtomicU32, AtomicUsize, fence,
};
#[cfg(pinlane_faults)]
pub use faults::{
    AtomicBool, AtomicIsize, AtomicPtr, AtomicU8, AtomicU32, AtomicU64, AtomicUsize, fence,
};
#[cfg(all(not(target_has_atomic = "64"), feature = "critical-section"))]
pub use guarded::AtomicU64;
#[cfg(pinlane_loom)]
pub use loom::sync::atomic::{
    AtomicBool, AtomicIsize, AtomicPtr, AtomicU8, AtomicU32, AtomicU64, AtomicUsize, fence,
};
#[cfg(all(
    not(any(target_has_atomic = "64", feature = "critical-section")),
    feature = "unsafe-assume-single-core"
))]
pub use portable_atomic::AtomicU64;

/// Call this in each turn of a loop that waits for another thread. It is the processor's spin hint.
/// Under loom it lets the other threads run, without which the model would never end.
#[inline]
pub fn spin_loop() {
    #[cfg(pinlane_loom)]
    loom::thread::yield_now();
    core::hint::spin_loop();
}

// portable-atomic's default is a global lock, on which an interrupt handler can deadlock.
#[cfg(not(any(
    target_has_atomic = "64",
    feature = "critical-section",
    feature = "unsafe-assume-single-core"
)))]
compile_error!(
    "this target has no 64-bit atomic for the freelist's head: enable pinlane-core's \
     `critical-section` or `unsafe-assume-single-core` feature"
);
