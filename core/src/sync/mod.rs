//! The one shim over atomics and cells.
//!
//! | Build | The types are |
//! |---|---|
//! | ordinary | `core`'s, with a stand-in for `AtomicU64` where the target has none |
//! | `--cfg pinlane_loom` | loom's, so that models check the shipped code |
//! | `--cfg pinlane_faults` | `core`'s, behind a hook that can pause a thread or fail a weak CAS |
//!
//! Code written against this module can be model-checked together with the rest of the crate.

/// Declares a function that is `const` except under loom, whose atomics are made at run time.
macro_rules! const_unless_loom {
    ($(#[$attribute:meta])* $visibility:vis const $($rest:tt)*) => {
        #[cfg(not(pinlane_loom))]
        $(#[$attribute])*
        $visibility const $($rest)*

        #[cfg(pinlane_loom)]
        $(#[$attribute])*
        $visibility $($rest)*
    };
}

mod backoff;
mod cell;
#[cfg(pinlane_faults)]
pub mod faults;
#[cfg(any(test, all(not(target_has_atomic = "64"), feature = "critical-section")))]
#[cfg_attr(test, allow(unreachable_pub))]
mod guarded;

pub use core::sync::atomic::Ordering;

pub(crate) use backoff::Backoff;
pub use cell::UnsafeCell;
pub(crate) use crossbeam_utils::CachePadded;

#[cfg(all(not(pinlane_loom), not(pinlane_faults), target_has_atomic = "64"))]
pub use core::sync::atomic::AtomicU64;
#[cfg(not(any(pinlane_loom, pinlane_faults)))]
pub use core::sync::atomic::{AtomicIsize, AtomicPtr, AtomicU8, AtomicU32, AtomicUsize, fence};
#[cfg(pinlane_faults)]
pub use faults::{AtomicIsize, AtomicPtr, AtomicU8, AtomicU32, AtomicU64, AtomicUsize, fence};
#[cfg(all(not(target_has_atomic = "64"), feature = "critical-section"))]
pub use guarded::AtomicU64;
#[cfg(pinlane_loom)]
pub use loom::sync::atomic::{
    AtomicIsize, AtomicPtr, AtomicU8, AtomicU32, AtomicU64, AtomicUsize, fence,
};
#[cfg(all(
    not(any(target_has_atomic = "64", feature = "critical-section")),
    feature = "unsafe-assume-single-core"
))]
pub use portable_atomic::AtomicU64;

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
