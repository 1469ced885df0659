//! Why a pool could not be built, or give an entry.

use std::error::Error;
use std::sync::Arc;

use super::EntryIndex;
use crate::domain::DomainError;
use crate::memory::{Memory, MemoryError};

pub(super) type HookError = Box<dyn Error + Send + Sync>;

/// Why a [`Pool`](super::Pool) had no entry to give. The pool is as it was, so a later take may work.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum TakeError {
    /// Every entry that the cap allows is out or parked in some cache. Making this error does not
    /// allocate.
    #[error("pool {pool:?} is at its cap of {cap} entries; return some or raise `max_entries`")]
    #[non_exhaustive]
    AtCap {
        /// The pool's name.
        pool: Arc<str>,
        /// Its cap.
        cap: usize,
    },
    /// The host or the device has no room for another chunk, or for its descriptors.
    #[error("cannot grow pool {pool:?}: out of memory")]
    #[non_exhaustive]
    OutOfMemory {
        /// The pool's name.
        pool: Arc<str>,
    },
    /// The memory source failed for another reason, or gave memory that does not suit the pool.
    #[error("cannot get memory for pool {pool:?}: {cause}")]
    #[non_exhaustive]
    Memory {
        /// The pool's name.
        pool: Arc<str>,
        /// What went wrong.
        cause: Box<MemoryError>,
    },
    /// A domain refused to register the new chunk.
    #[error("cannot register {bytes} bytes for pool {pool:?}: {cause}")]
    #[non_exhaustive]
    Registration {
        /// The pool's name.
        pool: Arc<str>,
        /// The chunk's size.
        bytes: usize,
        /// The domain's error.
        cause: Box<DomainError>,
    },
    /// The hook that makes an entry's state failed or panicked.
    #[error("cannot initialise entry {index} of pool {pool:?}: {cause}")]
    #[non_exhaustive]
    Init {
        /// The pool's name.
        pool: Arc<str>,
        /// The entry.
        index: EntryIndex,
        /// The hook's error, or the message of its panic.
        cause: Box<dyn Error + Send + Sync>,
    },
    /// A hook, domain or memory source wanted the pool to grow while it was growing that pool.
    #[error("pool {pool:?} cannot grow from inside its own growth")]
    #[non_exhaustive]
    Reentered {
        /// The pool's name.
        pool: Arc<str>,
    },
}

/// Why [`PoolBuilder::build`](super::PoolBuilder::build) made no pool.
#[derive(Debug, thiserror::Error)]
#[error("{cause}")]
pub struct PoolBuildError {
    pub(super) cause: BuildCause,
    pub(super) memory: Option<Box<Memory>>,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum BuildCause {
    #[error("cannot build pool {pool:?}: `{field}` {fault}")]
    Field { pool: Arc<str>, field: &'static str, fault: String },
    #[error(transparent)]
    Growth(#[from] TakeError),
}

impl PoolBuildError {
    /// The setting that is wrong, by the name of its builder method; `None` if all were right.
    pub fn field(&self) -> Option<&'static str> {
        match self.cause {
            BuildCause::Field { field, .. } => Some(field),
            BuildCause::Growth(_) => None,
        }
    }

    /// Why the initial entries could not be made; `None` if a setting was wrong.
    pub fn growth_error(&self) -> Option<&TakeError> {
        match &self.cause {
            BuildCause::Field { .. } => None,
            BuildCause::Growth(error) => Some(error),
        }
    }

    /// Gives back what was passed to [`memory`](super::PoolBuilder::memory), unless a domain then
    /// failed to deregister it.
    pub fn into_memory(self) -> Option<Memory> {
        self.memory.map(|memory| *memory)
    }
}
