//! Why an op, a submission or a wait did not succeed.

use std::error::Error;
use std::sync::Arc;

/// Why an op did not finish.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum OpError {
    /// The op reported this error of its own. [`OpError::downcast_ref`] gives its type back.
    #[error(transparent)]
    Failed(Arc<dyn Error + Send + Sync>),
    /// The op, or a source, panicked with this message.
    #[error("panicked: {0}")]
    Panicked(Arc<str>),
    /// The op was cancelled, or its batch was dropped.
    #[error("the op was cancelled")]
    Cancelled,
    /// The op's deadline passed.
    #[error("the op did not finish by its deadline")]
    TimedOut,
    /// The op never started, because an earlier one on its lane ended with this error.
    #[error("an earlier op failed the lane, which must be reset: {0}")]
    LaneFailed(Arc<OpError>),
    /// The engine was aborted, shut down or dropped.
    #[error("the engine was stopped")]
    Aborted,
    /// A source reported this error, which stopped the engine.
    #[error("a fatal error stopped the engine: {0}")]
    Fatal(Arc<OpError>),
}

impl OpError {
    /// Wraps an op's own error, or a message. Allocates. An `OpError` is returned as it is.
    pub fn new(cause: impl Into<Box<dyn Error + Send + Sync>>) -> Self {
        match cause.into().downcast::<Self>() {
            Ok(error) => *error,
            Err(cause) => Self::Failed(cause.into()),
        }
    }

    /// The error that began it all: what failed the lane or the engine, or else this one.
    pub fn root(&self) -> &Self {
        match self {
            Self::LaneFailed(cause) | Self::Fatal(cause) => cause.root(),
            _ => self,
        }
    }

    /// The error that the [root](Self::root) wraps, if it is an `E`.
    pub fn downcast_ref<E: Error + 'static>(&self) -> Option<&E> {
        match self.root() {
            Self::Failed(cause) => cause.downcast_ref(),
            _ => None,
        }
    }
}
