//! Why a pool, shared buffers or a staging allocator could not be built.

use std::sync::Arc;

use super::TakeError;
use crate::memory::Memory;

/// Why a builder made no [`Pool`](super::Pool), [`SharedBuffers`](super::SharedBuffers),
/// [`Staging`](super::Staging) allocator or [`RegistrationCache`](super::RegistrationCache).
#[derive(Debug, thiserror::Error)]
#[error("{cause}")]
pub struct BuildError {
    pub(super) cause: BuildCause,
    pub(super) memory: Option<Box<Memory>>,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum BuildCause {
    #[error("bad `{field}`: {problem}")]
    Field { field: &'static str, problem: String },
    #[error("cannot build pool {pool:?}: `{field}` {fault}")]
    PoolField { pool: Arc<str>, field: &'static str, fault: String },
    #[error(transparent)]
    Growth(#[from] TakeError),
}

impl BuildError {
    pub(super) fn invalid(field: &'static str, problem: impl Into<String>) -> Self {
        Self { cause: BuildCause::Field { field, problem: problem.into() }, memory: None }
    }

    /// The setting that is wrong, by the name of its builder method; `None` if all were right.
    pub fn field(&self) -> Option<&'static str> {
        match self.cause {
            BuildCause::Field { field, .. } | BuildCause::PoolField { field, .. } => Some(field),
            BuildCause::Growth(_) => None,
        }
    }

    /// Why a pool's initial entries could not be made; `None` if a setting was wrong.
    pub fn growth_error(&self) -> Option<&TakeError> {
        match &self.cause {
            BuildCause::Growth(error) => Some(error),
            BuildCause::Field { .. } | BuildCause::PoolField { .. } => None,
        }
    }

    /// Gives back what was passed to [`PoolBuilder::memory`](super::PoolBuilder::memory), unless a
    /// domain then failed to deregister it.
    pub fn into_memory(self) -> Option<Memory> {
        self.memory.map(|memory| *memory)
    }
}
