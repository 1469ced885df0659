//! Registered buffer pools, a progress engine and one-sided windows for communication runtimes.

#[cfg(pinlane_loom)]
compile_error!("only pinlane-core runs under loom: depend on it alone when `pinlane_loom` is set");

pub mod buffer;
pub mod domain;
pub mod memory;
pub mod progress;
pub mod transport;
pub mod window;
mod wire;

pub use pinlane_core::{Rank, pattern};
