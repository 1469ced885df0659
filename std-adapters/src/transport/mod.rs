//! Send, receive, read and write, as ops.

mod backend;
mod error;
mod libfabric;

pub use backend::Transport;
pub use error::TransportError;
