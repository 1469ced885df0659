//! Why a window, or an operation on one, failed.

use std::fmt;

use crate::Rank;
use crate::domain::{DomainError, KeyError};
use crate::fork::INHERITED;
use crate::memory::{Memory, MemoryError};
use crate::progress::{OpError, Refusal, WaitError};
use crate::transport::TransportError;

/// Why a window, or an operation on one, failed.
///
/// In the outcome of an op it is the cause: see [`OpError::downcast_ref`].
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum WindowError {
    /// The window has no such rank.
    #[error("there is no rank {rank} in a window of {ranks} ranks")]
    NoSuchRank {
        /// The rank named.
        rank: Rank,
        /// How many there are.
        ranks: u32,
    },
    /// The bytes are not all inside the target's part of the window.
    #[error("{len} bytes at displacement {displacement} are outside rank {rank}'s {shape}")]
    OutOfRange {
        /// The target.
        rank: Rank,
        /// Where the access starts, in the target's units.
        displacement: u64,
        /// How long it is, in bytes.
        len: u64,
        /// What the target has.
        shape: super::Shape,
    },
    /// No one region that the target has attached holds all the bytes.
    #[error("rank {rank} has attached no region that holds {len} bytes at address {address:#x}")]
    NotAttached {
        /// The target.
        rank: Rank,
        /// Where the access starts.
        address: u64,
        /// How long it is, in bytes.
        len: u64,
    },
    /// The new region overlaps one that is attached.
    #[error("{len} bytes at address {address:#x} overlap the region attached at {attached:#x}")]
    Overlap {
        /// Where the new region starts.
        address: u64,
        /// How long it is.
        len: u64,
        /// Where the other starts.
        attached: u64,
    },
    /// The rank has as many regions as the window allows.
    #[error(
        "all {limit} regions are attached, or detached since the last fence; \
         call `fence` or raise `max_regions`"
    )]
    TooManyRegions {
        /// The window's limit.
        limit: u32,
    },
    /// The buffer is not registered with every one of the window's domains.
    #[error("the buffer is not registered with domain {domain}")]
    NotRegistered {
        /// The name of a domain that it lacks.
        domain: String,
    },
    /// None of the window's endpoints reaches the rank that had to be asked.
    #[error("{0} is unreachable: none of the window's endpoints leads there")]
    Unreachable(Destination),
    /// The deadline passed while waiting for a rank.
    #[error("{0} did not answer in time")]
    TimedOut(Destination),
    /// The transport failed on the way to a rank.
    #[error("cannot communicate with {0}: {1}")]
    Transport(Destination, TransportError),
    /// A record that was read from a rank is not valid.
    #[error("{0} has a corrupt record: {1}")]
    Corrupt(Destination, RecordError),
    /// A collective failed on another rank.
    #[error("rank {rank} reports: {message}")]
    Reported {
        /// The rank that met the error.
        rank: Rank,
        /// What it said.
        message: String,
    },
    /// An option or a call is wrong, or the ranks disagree about one.
    #[error("{0}")]
    Invalid(String),
    /// An earlier collective failed, so the ranks may be out of step and no other can run.
    #[error("an earlier collective on this window failed: {0}")]
    Broken(Box<WindowError>),
    /// Memory could not be allocated, shared or copied.
    #[error(transparent)]
    Memory(Box<MemoryError>),
    /// A domain would not register or deregister memory.
    #[error(transparent)]
    Domain(Box<DomainError>),
    /// The engine did not accept an op.
    #[error(transparent)]
    Refused(#[from] Refusal),
    /// The op was cancelled, or the engine has stopped or cannot be waited on from here.
    #[error(transparent)]
    Engine(OpError),
    /// The caller is a forked child of the process that made the window or its endpoints.
    #[error("the window or its endpoint {INHERITED}")]
    Forked,
}

impl WindowError {
    pub(super) fn closed() -> Self {
        Self::invalid("the window is closed, or belongs to another engine")
    }

    pub(super) fn invalid(message: impl fmt::Display) -> Self {
        Self::Invalid(message.to_string())
    }

    /// What it means for us that a transport op towards `destination` ended with `error`.
    pub(super) fn on_the_way_to(destination: Destination, error: OpError) -> Self {
        match (error.root(), error.downcast_ref::<TransportError>()) {
            (_, Some(cause)) => Self::Transport(destination, cause.clone()),
            (OpError::TimedOut, _) => Self::TimedOut(destination),
            _ => Self::Engine(error),
        }
    }
}

impl From<MemoryError> for WindowError {
    fn from(error: MemoryError) -> Self {
        Self::Memory(Box::new(error))
    }
}

impl From<WaitError> for WindowError {
    fn from(error: WaitError) -> Self {
        Self::Engine(OpError::new(error))
    }
}

impl From<DomainError> for WindowError {
    fn from(error: DomainError) -> Self {
        Self::Domain(Box::new(error))
    }
}

/// The rank that an operation was for, and the leader that it had to go through.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Destination {
    /// The target of the operation.
    pub rank: Rank,
    /// The node leader that was being asked in its place, if any.
    pub leader: Option<Rank>,
}

impl Destination {
    pub(super) fn direct(rank: Rank) -> Self {
        Self { rank, leader: None }
    }

    pub(super) fn through(rank: Rank, host: Rank) -> Self {
        Self { rank, leader: (host != rank).then_some(host) }
    }
}

impl fmt::Display for Destination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.leader {
            Some(leader) => write!(f, "rank {leader} (the leader that serves rank {})", self.rank),
            None => write!(f, "rank {}", self.rank),
        }
    }
}

/// What is wrong with a record from another rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum RecordError {
    /// It does not start as that kind of record does.
    #[error("it is not the kind of record that belongs there")]
    WrongKind,
    /// Another release wrote it.
    #[error("it has format version {0}, which this release does not read")]
    UnknownVersion(u32),
    /// Its bytes do not match its checksum.
    #[error("its checksum is wrong")]
    Checksum,
    /// It is too short or too long.
    #[error("its length is wrong")]
    WrongLength,
    /// It is about another window or another rank.
    #[error("it belongs to another window or rank")]
    Misplaced,
    /// A field has a value that no rank would write.
    #[error("{0}")]
    Field(&'static str),
    /// A key in it is not valid, or does not cover what it should.
    #[error(transparent)]
    Key(#[from] KeyError),
}

/// Why the caller's memory did not become part of a window. It carries the memory back.
#[derive(Debug, thiserror::Error)]
#[error("{reason}")]
pub struct ExposeError {
    /// Why.
    pub reason: WindowError,
    pub(super) memory: Option<Box<Memory>>,
}

impl ExposeError {
    pub(super) fn new(reason: WindowError, memory: Option<Memory>) -> Self {
        Self { reason, memory: memory.map(Box::new) }
    }

    /// Gives back the memory, unless peers may have begun to use it or it could not be deregistered.
    pub fn into_memory(self) -> Option<Memory> {
        self.memory.map(|memory| *memory)
    }
}

impl From<ExposeError> for WindowError {
    fn from(error: ExposeError) -> Self {
        error.reason
    }
}

/// A put or get that was refused, with its buffer.
pub type Refused<T> = crate::progress::Refused<T, WindowError>;

impl<T> From<Refused<T>> for WindowError {
    fn from(refused: Refused<T>) -> Self {
        refused.reason
    }
}
