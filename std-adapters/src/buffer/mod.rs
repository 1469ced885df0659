//! Registered buffers: pools, shared slots, staging blocks and the caller's own memory.
//!
//! Each of them is a [`Buffer`], which moves into an op and comes back with its outcome. Who else
//! may touch the bytes is part of the type: see [`Exposure`].
//!
//! To run many ops inside one range of memory at once:
//!
//! | You have | Make | To get |
//! |---|---|---|
//! | a buffer | a [`Piece`] | disjoint buffers, which can be joined again |
//! | a buffer that ops only read | a [`Frozen`] | overlapping views, for sends and writes |
//! | a pointer to memory that you go on using | a [`Loan`] | [`View`]s, and word when the last has gone |
//! | many such pointers, which recur | a [`RegistrationCache`] | the same, without registering each time |

mod bindings;
mod build_error;
mod exposure;
mod frozen;
mod lent;
mod operand;
mod owned;
mod part;
mod piece;
mod pool;
mod range;
mod reentry;
mod region;
mod register_error;
mod registered;
mod shared;
mod staging;
mod supply;
mod views;

pub use build_error::BuildError;
pub use exposure::{Device, Exposed, Exposure, Local};
pub use frozen::Frozen;
pub use lent::{
    Invalidation, LendError, Loan, LoanError, RegistrationCache, RegistrationCacheBuilder,
    RegistrationCacheStats, Retention, StillInUse, View,
};
pub use operand::{Readable, Writable};
pub use owned::{Buffer, Slice, SliceError};
pub use piece::{JoinError, Piece};
pub use pool::{
    Cache, Entry, EntryIndex, EntryView, LeakReport, Pool, PoolBuilder, PoolStats, ReclaimError,
    TakeError, flush_implicit_caches,
};
pub use range::RangeError;
pub use region::{Region, leaked_bytes};
pub use register_error::RegisterError;
pub use registered::Registered;
pub use shared::{SharedBuffers, SharedBuffersBuilder, SharedBuffersError, SlotRun};
pub use staging::{Block, Staging, StagingBuilder, StagingError, StagingStats};

pub use crate::memory::retired::retired_bytes;

pub(crate) use operand::{Extent, Operand};
pub(crate) use register_error::Refusal;
