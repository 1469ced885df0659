//! Shared buffers and the staging allocator.

mod doubles;
mod footprint;
mod pinning;
mod reentry;
mod segments;
mod shared;
mod staging;
mod warm;
