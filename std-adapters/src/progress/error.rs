//! Why an op, a submission or a wait did not succeed.

use std::error::Error;
use std::sync::Arc;
use std::{fmt, io};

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
    /// The op never started, because it [depends](super::Options::depend_on_earlier) on one that
    /// ended with this error.
    #[error("an earlier op of the lane, on which this one depends, did not succeed: {0}")]
    DependencyFailed(Arc<OpError>),
    /// The ticket was inherited across a `fork`. The op and its outcome are the parent's.
    #[error("{FORKED}")]
    Forked,
}

pub(super) const FORKED: &str =
    "the engine was inherited across a fork and belongs to the parent; make a new one";

impl OpError {
    /// Wraps an op's own error, or a message. Allocates. An `OpError` is returned as it is.
    pub fn new(cause: impl Into<Box<dyn Error + Send + Sync>>) -> Self {
        match cause.into().downcast::<Self>() {
            Ok(error) => *error,
            Err(cause) => Self::Failed(cause.into()),
        }
    }

    /// The error that began it all: what failed the lane, a dependency or the engine, or else this.
    pub fn root(&self) -> &Self {
        match self {
            Self::LaneFailed(cause) | Self::Fatal(cause) | Self::DependencyFailed(cause) => {
                cause.root()
            }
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

/// How an op ended: the op itself if it finished, with its buffers and results inside.
pub type Outcome<O> = Result<O, Failure<O>>;

/// An op that did not finish.
#[derive(thiserror::Error)]
#[error("{error}{}", if op.is_none() { "; a device may still hold its buffers" } else { "" })]
#[non_exhaustive]
pub struct Failure<O> {
    /// Why.
    pub error: OpError,
    /// The op, or `None` if it is *retained*: a device may still hold its buffers, so the engine
    /// keeps it, and drops it once the device has let go. To get it back then, submit it with
    /// [`Options::return_retained`](super::Options::return_retained).
    pub op: Option<O>,
}

impl<O> fmt::Debug for Failure<O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let is_retained = self.op.is_none();
        f.debug_struct("Failure")
            .field("error", &self.error)
            .field("retained", &is_retained)
            .finish()
    }
}

impl<O> From<Failure<O>> for OpError {
    fn from(failure: Failure<O>) -> Self {
        failure.error
    }
}

/// Why an engine did not take an op or a source.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Refusal {
    /// As many ops as the engine allows are in flight.
    #[error("the engine is full: {limit} ops are in flight or have outcomes that nobody has taken")]
    Full {
        /// The engine's [`max_in_flight`](super::EngineBuilder::max_in_flight).
        limit: usize,
    },
    /// There is no memory for more descriptors.
    #[error("there is no memory for more op descriptors")]
    OutOfMemory,
    /// The engine is finishing the ops that it has, and will then stop.
    #[error("the engine is shutting down")]
    ShuttingDown,
    /// The engine has stopped: [`OpError::Aborted`] or [`OpError::Fatal`].
    #[error(transparent)]
    Stopped(OpError),
    /// The lane is not of the engine of the batch or submitter.
    #[error("the lane belongs to another engine")]
    ForeignLane,
    /// The counter is not of the lane's engine.
    #[error("the counter belongs to another engine")]
    ForeignCounter,
    /// The caller is a forked child of the process that made the engine.
    #[error("{FORKED}")]
    Forked,
}

/// A call that was refused, and what it was given. `?` keeps the reason and drops the value.
#[derive(thiserror::Error)]
#[error("{reason}")]
#[non_exhaustive]
pub struct Refused<T, R = Refusal> {
    /// Why.
    pub reason: R,
    /// What was passed in, untouched.
    pub value: T,
}

impl<T, R: fmt::Debug> fmt::Debug for Refused<T, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Refused").field("reason", &self.reason).finish_non_exhaustive()
    }
}

impl<T> From<Refused<T>> for Refusal {
    fn from(refused: Refused<T>) -> Self {
        refused.reason
    }
}

/// Why a wait ended early. What was waited for goes on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
// It shares a result with the op. Beside one byte the op would be copied at odd offsets, and stall.
#[repr(usize)]
pub enum WaitError {
    /// The timeout passed.
    #[error("the wait timed out")]
    TimedOut,
    /// The caller is an op, a source or a callback of this engine, and would wait for itself.
    #[error("an op, source or callback cannot wait for the engine that is running it")]
    OnProgressThread,
    /// The ticket has already given its outcome.
    #[error("the ticket's outcome has already been taken")]
    Taken,
    /// The caller is a forked child of the process that made the engine.
    #[error("{FORKED}")]
    Forked,
}

/// Why an engine could not be built.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum BuildError {
    /// A setting is out of range, or at odds with another.
    #[error("cannot build the engine: `{field}` {problem}")]
    Invalid {
        /// The builder's method.
        field: &'static str,
        /// What is wrong with its value.
        problem: String,
    },
    /// There is no memory for this many ops.
    #[error("cannot build the engine: no memory for {0} ops; lower `max_in_flight`")]
    OutOfMemory(usize),
    /// The operating system refused.
    #[error("cannot build the engine: cannot {attempt}: {cause}")]
    System {
        /// What was attempted.
        attempt: String,
        /// The system's answer.
        cause: io::Error,
    },
}

impl BuildError {
    /// The setting that is wrong, by the name of its builder method; `None` if all were right.
    pub fn field(&self) -> Option<&'static str> {
        match *self {
            Self::Invalid { field, .. } => Some(field),
            Self::OutOfMemory(_) | Self::System { .. } => None,
        }
    }
}
