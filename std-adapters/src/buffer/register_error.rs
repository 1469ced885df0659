//! Why memory could not be registered.

use crate::domain::DomainError;
use crate::memory::{Memory, MemoryError};

/// Why memory could not be registered. It carries the memory back.
#[derive(Debug, thiserror::Error)]
#[error("cannot register {len} bytes: {cause}")]
pub struct RegisterError {
    pub(crate) cause: Refusal,
    len: usize,
    memory: Option<Box<Memory>>,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum Refusal {
    #[error(transparent)]
    Memory(MemoryError),
    #[error(transparent)]
    Domain(Box<DomainError>),
}

impl RegisterError {
    pub(super) fn unsuitable(cause: MemoryError, memory: Memory) -> Self {
        Self { cause: Refusal::Memory(cause), len: memory.len(), memory: Some(Box::new(memory)) }
    }

    pub(super) fn refused(cause: DomainError, len: usize, memory: Option<Memory>) -> Self {
        Self { cause: Refusal::Domain(Box::new(cause)), len, memory: memory.map(Box::new) }
    }

    /// The domain's error; `None` if the memory itself did not suit the [`Exposure`](super::Exposure).
    pub fn domain_error(&self) -> Option<&DomainError> {
        match &self.cause {
            Refusal::Domain(error) => Some(error),
            Refusal::Memory(_) => None,
        }
    }

    /// Gives back the memory, unless undoing an earlier domain's registration failed too.
    pub fn into_memory(self) -> Option<Memory> {
        self.memory.map(|memory| *memory)
    }
}
