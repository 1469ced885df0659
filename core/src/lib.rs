//! A lock-free freelist, bitmap and MPSC queue, with no operating system underneath.
//!
//! | You want | Take | Which is |
//! |---|---|---|
//! | A fixed number of objects to reuse | [`freelist::Freelist`] | an intrusive Treiber stack |
//! | Numbered slots, runs of slots, or ids | [`bitmap::Bitmap`], [`bitmap::IdPool`] | a bitmap of atomic words |
//! | Many producers and one consumer | [`queue::Queue`] | an intrusive MPSC queue |
//! | Objects to reuse, as many as it takes | `pool::Pool::from_fn`, with `alloc` | thread caches over a freelist |
//!
//! The first three can be `static`s. They never allocate or wait, so an interrupt handler may use
//! them, and an empty or full one says so at once.
//!
//! ```
//! use pinlane_core::freelist::{Freelist, Node, Slot};
//! use pinlane_core::queue::{Linked, Queue};
//!
//! type Frame = Linked<[u8; 1536]>;
//! static FRAMES: Freelist<Frame, 16> = Freelist::new([const { Node::new(Linked::new([0; 1536])) }; 16]);
//! static INBOX: Queue<Slot<'static, Frame, 16>> = Queue::new();
//!
//! // Any number of producers:
//! let mut frame = FRAMES.pop().expect("one is free");
//! frame[..5].copy_from_slice(b"hello");
//! INBOX.push(frame).expect("the queue is open");
//!
//! // One consumer. Dropping a frame puts it back on the freelist.
//! for frame in INBOX.consumer().expect("there is no other").drain() {
//!     assert!(frame.starts_with(b"hello"));
//! }
//! assert_eq!(FRAMES.available(), 16);
//! ```
//!
//! # Features
//!
//! | Feature | Gives |
//! |---|---|
//! | `alloc` | The growable pool, the sparse table, the ring of indices, and bitmaps sized at run time |
//! | `critical-section` | The freelist on a target with no 64-bit atomic, through the program's critical section |
//! | `unsafe-assume-single-core` | The same by masking interrupts, which is sound only on one core in privileged mode |
//!
//! Every protocol here is checked with loom, and [`sync`] lets your own models include them. The
//! `pinlane` crate binds these parts to registered memory, devices and a progress thread.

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
#[doc(hidden)]
pub mod rcu;
#[cfg(feature = "alloc")]
pub mod table;
#[doc(hidden)]
pub mod ticket;

pub use rank::Rank;

/// Runs the examples of the manual's page as doctests.
#[cfg(all(doctest, feature = "alloc"))]
#[doc = include_str!("../../docs/core.md")]
struct Manual;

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
