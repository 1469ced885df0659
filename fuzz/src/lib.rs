//! Reference models of pinlane, driven by fuzzers and seeded tests.

pub mod bitmap;
pub mod pool;
pub mod staging;
pub mod table;
