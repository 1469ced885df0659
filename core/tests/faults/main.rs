//! Faults injected into the shipped atomics. Run these with `scripts/faults`.

#![cfg(pinlane_faults)]

mod bins;
mod bitmap;
mod freelist;
mod inject;
#[path = "../support/numbers.rs"]
mod numbers;
mod pool;
mod queue;
mod ranges;
mod ring;
mod self_check;
mod table;
mod ticket;
