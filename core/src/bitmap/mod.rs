//! Slot and id allocators.
//!
//! A [`Bitmap`] hands out single slots and aligned power-of-two runs of them. An [`IdPool`] hands
//! out ids, and is exact about running out. Both are lock-free, allocate nothing once made, and
//! live either in a `static` ([`Inline`] storage) or, with the `alloc` feature, on the heap.

mod error;
mod ids;
mod map;
mod search;
mod storage;
mod word;

pub use error::{CapacityError, FreeError, TakeError};
pub use ids::{Id, IdPool, OwnedId};
pub use map::{Bitmap, Run, SlotIndex};
#[cfg(feature = "alloc")]
pub use storage::Heap;
pub use storage::{Inline, Storage, words_for};

/// The most slots in a bitmap, or ids in a pool.
pub const MAX_SLOTS: usize = 1 << 30;
