//! The lock-free parts of a communication runtime, with no operating system underneath.
//!
//! Everything here is `no_std`, and needs an allocator only with the `alloc` feature. Most users
//! want the `pinlane` crate, which binds these parts to memory, devices and threads.

#![no_std]

#[cfg(feature = "alloc")]
extern crate alloc;

#[macro_use]
pub mod sync;

#[cfg(feature = "alloc")]
#[doc(hidden)]
pub mod bins;
pub mod bitmap;
pub mod freelist;
pub mod lanes;
pub mod pattern;
#[cfg(feature = "alloc")]
pub mod pool;
#[doc(hidden)]
pub mod prefetch;
pub mod queue;
#[cfg(all(feature = "alloc", target_has_atomic = "64"))]
#[doc(hidden)]
pub mod ranges;
mod rank;
#[cfg(feature = "alloc")]
pub mod table;
#[doc(hidden)]
pub mod ticket;

pub use rank::Rank;

/// A vector of `len` values, unless there is no memory for it.
#[cfg(feature = "alloc")]
#[doc(hidden)]
pub fn try_vec<T>(
    len: usize,
    value: impl FnMut() -> T,
) -> Result<alloc::vec::Vec<T>, alloc::collections::TryReserveError> {
    let mut values = alloc::vec::Vec::new();
    values.try_reserve_exact(len)?;
    values.resize_with(len, value);
    Ok(values)
}
