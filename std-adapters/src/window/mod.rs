//! One-sided windows, in which a rank pays only for the peers that it talks to.
//!
//! Every rank exposes some memory, and any rank can [put](Window::put) to or [get](Window::get)
//! from any other without its help. Nothing per rank is exchanged when a window is made. The first
//! op for a peer reads two records by RMA: the peer's entry in a directory that is spread over the
//! node leaders, and then its size, unit and key. Later ops go straight there.
//!
//! | Made by | The memory is | Reached by |
//! |---|---|---|
//! | [`allocate`](WindowBuilder::allocate) | in the node's shared segment | a copy within the node, else the leader's endpoint |
//! | [`create`](WindowBuilder::create) | the caller's | the peer's endpoint |
//! | [`dynamic`](WindowBuilder::dynamic) | whatever is [attached](Window::attach) | the peer's endpoint, after a check of its list |
//!
//! A rank's engine must make progress for others to reach it, or the node that it leads.

// Each of these uses only those in the groups above it.
mod error;
mod shape;
mod wire;

mod layout;

mod peers;
mod regions;

mod collective;
mod inner;

mod ops;

mod handle;

mod lifecycle;

#[cfg(feature = "unstable-fuzzing")]
#[doc(hidden)]
pub mod fuzzing;
#[cfg(test)]
mod simulation;

pub use error::{Destination, ExposeError, RecordError, Refused, WindowError};
pub use handle::Window;
pub use inner::WindowStats;
pub use lifecycle::builder::WindowBuilder;
pub use ops::flush::FlushOp;
pub use ops::rma::{ContactOp, RmaOp};
pub use regions::attachments::Detached;
pub use shape::Shape;
