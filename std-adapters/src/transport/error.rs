use crate::Rank;
use crate::buffer::StagingError;
use crate::domain::{Access, DomainError, KeyError};
use crate::gpu::GpuError;
use crate::memory::MemoryError;

/// Why a transfer failed, or an endpoint could not be connected.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
// With a one-byte tag, every result that holds one would be copied at odd offsets, and stall.
#[repr(usize)]
pub enum TransportError {
    /// The job has no such rank.
    #[error("there is no rank {rank} in a job of {ranks}")]
    NoSuchRank {
        /// The rank named.
        rank: Rank,
        /// How many there are.
        ranks: u32,
    },
    /// The peer is on another transport, provider or host than this endpoint can reach.
    #[error("rank {0} is unreachable from this endpoint")]
    Unreachable(Rank),
    /// The addresses could not be exchanged, or what came back is not one address for each rank.
    #[error("cannot exchange addresses: {0}")]
    Bootstrap(String),
    /// The buffer is not registered with the endpoint's domain.
    #[error("the buffer is not registered with this endpoint's domain")]
    NotRegistered,
    /// The buffer's registration, or the remote key, lacks a right.
    #[error("the memory is not registered for {0:?}")]
    AccessDenied(Access),
    /// The remote range is not inside the key's.
    #[error(transparent)]
    Key(#[from] KeyError),
    /// The key was issued by another rank's domain, or another transport's.
    #[error("the key was not issued by rank {0} for this transport")]
    WrongKey(Rank),
    /// The target refused the key or the range: it may have deregistered the memory.
    #[error("the peer refused the key or the range; it may have deregistered that memory")]
    RemoteAccess,
    /// The tag does not fit beside the source rank in the provider's tag bits.
    #[error("tag {tag} is above this endpoint's limit of {limit}")]
    TagTooLarge {
        /// The tag given.
        tag: u32,
        /// The largest that fits.
        limit: u32,
    },
    /// The provider cannot carry a message this long.
    #[error("a message of {len} bytes is above this endpoint's limit of {limit}")]
    MessageTooLong {
        /// The length given.
        len: usize,
        /// The longest that it carries.
        limit: usize,
    },
    /// The message was longer than the buffer that received it.
    #[error("the message was longer than the receive buffer of {capacity} bytes")]
    Truncated {
        /// The length of the buffer.
        capacity: usize,
    },
    /// The peer closed its endpoint, died, or removed this one.
    #[error("the peer has closed its endpoint or died, or has removed this one")]
    PeerLost,
    /// The connection to a peer that is still alive dropped in the middle of a message.
    #[error("the connection dropped in the middle of the message")]
    Interrupted,
    /// The transfer was withdrawn before it finished.
    #[error("the transfer was cancelled")]
    Cancelled,
    /// The endpoint is closed, or belongs to another engine than the one that ran the op.
    #[error("the endpoint is closed, or belongs to another engine")]
    Closed,
    /// The engine has stopped, and takes no more endpoints.
    #[error("the engine has stopped")]
    EngineStopped,
    /// A test asked the embedded transport for this failure.
    #[error("injected failure")]
    Injected,
    /// The provider failed a call or a completion.
    #[error(transparent)]
    Provider(Box<DomainError>),
    /// The buffer could not be copied.
    #[error(transparent)]
    Memory(Box<MemoryError>),
    /// The buffer could not be copied between its GPU and pinned staging.
    #[error(transparent)]
    Gpu(Box<GpuError>),
    /// There was no pinned staging for a GPU's buffer.
    #[error(transparent)]
    Staging(Box<StagingError>),
    /// A page is not all inside the buffer, or the key's range.
    #[error(
        "entry {position} of the {side} page list ends at byte {end}, beyond the {size} there are"
    )]
    PageOutOfRange {
        /// Which list.
        side: PageSide,
        /// Where in the list the page is.
        position: usize,
        /// Where the page ends, or `usize::MAX` if that overflows.
        end: usize,
        /// The length of the buffer, or of the key's range.
        size: usize,
    },
    /// A range of a page list ends before it starts.
    #[error("entry {position} of the {side} page list ends before it starts")]
    PageReversed {
        /// Which list.
        side: PageSide,
        /// Where in the list the range is.
        position: usize,
    },
    /// The two lists of a paged transfer do not hold the same number of bytes.
    #[error("the local pages hold {local} bytes, but the remote ones {remote}")]
    PageListsDiffer {
        /// The bytes of the local list.
        local: usize,
        /// The bytes of the remote list.
        remote: usize,
    },
    /// An open endpoint has no such peer, or no longer.
    #[error("rank {0} is not a peer of this endpoint: it was removed, or never added")]
    NoSuchPeer(Rank),
    /// An address cannot be added as a peer, for this reason.
    #[error("the peer's address {0}")]
    BadAddress(&'static str),
    /// An open endpoint has as many peers as it can.
    #[error("the endpoint has its limit of {limit} peers; remove those that have left")]
    TooManyPeers {
        /// The most that it can have.
        limit: usize,
    },
    /// Only an [open](super::Endpoint::open) endpoint can do this.
    #[error("the peers of a fixed job do not come and go; use `Endpoint::open`")]
    FixedJob,
}

/// Names one of a paged transfer's two lists, in an error.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PageSide {
    /// The pages of the op's buffer.
    Local,
    /// The pages of the peer's memory.
    Remote,
}

impl From<DomainError> for TransportError {
    fn from(error: DomainError) -> Self {
        Self::Provider(Box::new(error))
    }
}

impl From<GpuError> for TransportError {
    fn from(error: GpuError) -> Self {
        Self::Gpu(Box::new(error))
    }
}

impl From<MemoryError> for TransportError {
    fn from(error: MemoryError) -> Self {
        Self::Memory(Box::new(error))
    }
}
