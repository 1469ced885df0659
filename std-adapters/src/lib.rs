//! Registered buffer pools, a progress engine and one-sided windows for communication runtimes.
//!
//! | Module | Start with | To |
//! |---|---|---|
//! | [`buffer`] | [`Pool`](buffer::Pool) | take and return registered buffers without a lock |
//! | [`progress`] | [`Engine`](progress::Engine) | run ops in order, on a thread or on yours |
//! | [`transport`] | [`Endpoint`](transport::Endpoint) | send, receive, read and write |
//! | [`window`] | [`Window`](window::Window) | put to and get from lazily discovered peers |
//! | [`gpu`] | [`Copier`](gpu::Copier) | copy on a GPU's streams, and free buffers in their order |
//! | [`domain`] | [`Domain`](domain::Domain) | register with a NIC, or pin for a GPU |
//! | [`memory`] | [`Memory`](memory::Memory) | own host, huge, shared or device pages |
//! | [`pattern`] | | plan who sends to whom in a collective |
//!
//! Each part works alone. A buffer moves into its op and comes back with the outcome, so safe code
//! cannot touch it while a device does. [`transport::embedded`] has an example that needs nothing
//! installed.
//!
//! # Features
//!
//! - `poison` marks free pool entries, and a gap after each, so that AddressSanitizer reports their
//!   use.

#[cfg(pinlane_loom)]
compile_error!("only pinlane-core runs under loom: depend on it alone when `pinlane_loom` is set");

pub mod buffer;
mod deferred;
pub mod domain;
mod domain_error;
mod fork;
pub mod gpu;
mod lock;
pub mod memory;
pub mod progress;
mod signal_mask;
mod this_thread;
pub mod transport;
pub mod window;
mod wire;

pub use pinlane_core::{Rank, pattern};

#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
struct ReadmeExample;
