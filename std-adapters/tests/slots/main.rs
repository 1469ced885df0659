//! Shared buffers and the staging allocator.

mod doubles;
mod footprint;
mod segments;
mod shared;
mod staging;
mod warm;
