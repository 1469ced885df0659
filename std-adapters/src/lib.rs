//! Registered buffer pools, a progress engine and one-sided windows for communication runtimes.

pub mod buffer;
pub mod domain;
pub mod memory;
pub mod progress;
pub mod transport;
pub mod window;

pub use pinlane_core::{Rank, pattern};
