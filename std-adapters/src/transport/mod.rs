//! Send, receive, read and write, as ops.
//!
//! Open a [`Transport`], with [`Transport::libfabric`] or on an [`embedded`] network, and connect
//! it into an [`Endpoint`]. The endpoint makes ops, which you submit to a lane of its engine.

mod address;
mod backend;
mod driver;
pub mod embedded;
mod endpoint;
mod error;
mod libfabric;
mod ops;
mod paged;
mod roster;
mod segments;
mod tag;
mod transfer;

pub use backend::Transport;
pub use endpoint::Endpoint;
pub(crate) use endpoint::KeptMemory;
pub use error::TransportError;
pub use ops::{ReadOp, RecvOp, SendOp, WriteOp};
pub use paged::{NoPayload, PageList, PageSide, PagedOp};
pub use tag::Tag;
