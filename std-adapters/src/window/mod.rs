//! One-sided windows, in which a rank pays only for the peers that it talks to.
//!
//! Every rank exposes some memory, and any rank can [put](Window::put) to or [get](Window::get)
//! from any other without its help. Nothing per rank is exchanged when a window is made. The first
//! op for a peer reads two records by RMA: the peer's line of a directory that is spread over the
//! node leaders, and then its size, unit and key. Later ops go straight there.
//!
//! | Made by | The memory is | Reached by |
//! |---|---|---|
//! | [`allocate`](WindowBuilder::allocate) | in the node's shared segment | a copy within the node, else the leader's endpoint |
//! | [`create`](WindowBuilder::create) | the caller's | the peer's endpoint |
//! | [`dynamic`](WindowBuilder::dynamic) | whatever is [attached](Window::attach) | the peer's endpoint, after a check of its list |
//!
//! A rank's engine must make progress for others to reach it, or the node that it leads.

mod approach;
mod atlas;
mod attachments;
mod builder;
mod creation;
mod discovery;
mod error;
mod fence;
mod flush;
mod frame;
#[cfg(feature = "unstable-fuzzing")]
#[doc(hidden)]
pub mod fuzzing;
mod handle;
mod inquiry;
mod keeper;
mod ledger;
mod message;
mod messenger;
mod node;
mod peers;
mod plan;
mod publication;
mod record;
mod refresh;
mod rma;
mod scratch;
mod shape;
mod shared;
#[cfg(test)]
mod simulation;

pub use attachments::Detached;
pub use builder::WindowBuilder;
pub use error::{Destination, ExposeError, RecordError, Refused, WindowError};
pub use flush::FlushOp;
pub use handle::Window;
pub use rma::{ContactOp, RmaOp};
pub use shape::Shape;
pub use shared::WindowStats;
