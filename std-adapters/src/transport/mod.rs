//! Send, receive, read and write, as ops.
//!
//! Open a [`Transport`], with [`Transport::libfabric`] or on an [`embedded`] network, and connect
//! it into an [`Endpoint`]: one of a fixed job, or an [open](Endpoint::open) one whose peers come and
//! go. The endpoint makes ops, which you submit to a lane of its engine.

mod address;
mod announcing;
mod backend;
mod credit;
mod device;
mod directory;
mod driver;
pub mod embedded;
mod endpoint;
mod error;
mod libfabric;
mod membership;
mod message_copy;
mod ops;
mod paged;
mod rank_map;
mod record;
mod recv_any;
mod roster;
mod segments;
mod tag;
mod transfer;

pub use backend::Transport;
pub use credit::WithCredit;
pub use device::{DeviceEndpoint, DeviceOp};
pub use directory::PeerEvent;
pub use endpoint::Endpoint;
pub(crate) use endpoint::KeptMemory;
pub use error::{PageSide, TransportError};
pub use membership::{FlushOp, PeerEventOp};
pub use ops::{ReadOp, RecvOp, SendOp, WriteOp};
pub use paged::{NoPayload, PageList, PagedOp};
pub use recv_any::RecvAnyOp;
pub use tag::{Tag, Tags};
