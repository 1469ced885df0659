//! Registered buffers: pools, shared slots, staging blocks and the caller's own memory.
//!
//! Each of them is a [`Buffer`], which moves into an op and comes back with its outcome. Who else
//! may touch the bytes is part of the type: see [`Exposure`].

mod build_error;
mod exposure;
mod owned;
mod pool;
mod reentry;
mod region;
mod registered;
mod shared;
mod staging;
mod supply;
mod views;

pub use build_error::BuildError;
pub use exposure::{Device, Exposed, Exposure, Local};
pub use owned::{Buffer, Slice, SliceError};
pub use pool::{
    Cache, Entry, EntryIndex, EntryView, LeakReport, Pool, PoolBuilder, PoolStats, ReclaimError,
    TakeError, flush_implicit_caches,
};
pub use region::{Region, leaked_bytes};
pub use registered::{RegisterError, Registered};
pub use shared::{SharedBuffers, SharedBuffersBuilder, SharedBuffersError, SlotRun};
pub use staging::{Block, Staging, StagingBuilder, StagingError, StagingStats};

pub(crate) use registered::Refusal;
