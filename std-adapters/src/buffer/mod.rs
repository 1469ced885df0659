//! Registered buffers: pools, shared slots, staging blocks and the caller's own memory.
//!
//! Each of them is a [`Buffer`], which moves into an op and comes back with its outcome. Who else
//! may touch the bytes is part of the type: see [`Exposure`].

mod exposure;
mod owned;
mod pool;
mod region;
mod registered;

pub use exposure::{Device, Exposed, Exposure, Local};
pub use owned::{Buffer, Slice, SliceError};
pub use pool::{
    Cache, Entry, EntryIndex, EntryView, LeakReport, Pool, PoolBuildError, PoolBuilder, PoolStats,
    ReclaimError, TakeError, flush_implicit_caches,
};
pub use region::{Region, leaked_bytes};
pub use registered::{RegisterError, Registered};

pub(crate) use registered::Refusal;
