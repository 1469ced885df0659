use std::{fmt, mem};

use crate::domain::{Access, DomainError};
use crate::memory::{DeviceId, MemoryKind};

/// Why a copy failed, or a stream could not be used.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum GpuError {
    /// The source is longer than the target.
    #[error("cannot copy {len} bytes into a buffer of {capacity}")]
    TooLong {
        /// The length of the source.
        len: usize,
        /// The length of the target.
        capacity: usize,
    },
    /// The driver would make its caller wait for a copy of pageable memory.
    #[error(
        "the host buffer is not pinned; give its pool or allocator the accelerator as a domain"
    )]
    NotPinned,
    /// The host buffer shares a page with an earlier registration, whose end would unpin that page
    /// under the copy.
    #[error(
        "the host buffer shares a pinned page with another; use a pool, staging or `Memory::host`"
    )]
    SharedPage,
    /// Neither buffer is on the copier's device, or one is on another vendor's.
    #[error("a copier for {device} cannot copy from {from} to {to}")]
    WrongMemory {
        /// The copier's device.
        device: DeviceId,
        /// Where the source is.
        from: MemoryKind,
        /// Where the target is.
        to: MemoryKind,
    },
    /// Two views share some bytes.
    #[error("the source and the target of a copy overlap")]
    Overlap,
    /// A buffer was registered, or lent, without a right.
    #[error("the memory is not registered for {0:?}")]
    AccessDenied(Access),
    /// The stream is of another device than the copier, or for a wait of another vendor.
    #[error("the stream is of {found}, and the copy of {expected}")]
    WrongDevice {
        /// The copier's device.
        expected: DeviceId,
        /// The stream's.
        found: DeviceId,
    },
    /// The stream is being captured into a graph, so what is queued on it does not run.
    #[error("the stream is being captured into a graph")]
    Capturing,
    /// The handle means another stream on each thread.
    #[error("the per-thread default stream cannot be shared with other threads")]
    PerThreadStream,
    /// The copy was told to wait for a second stream.
    #[error("a copy waits for one stream; make that one wait for the others")]
    AlreadyWaiting,
    /// A copy's buffers were asked for before its stream, or one that it was to follow, had finished.
    #[error("a stream may still be using the buffers; ask again later, or drop the copy")]
    InUse,
    /// The copier's engine has stopped, or is not the one that ran the op.
    #[error("the copier's engine has stopped, or is not the one that ran the op")]
    Closed,
    /// A call into the driver failed.
    #[error(transparent)]
    Driver(Box<DomainError>),
}

impl From<DomainError> for GpuError {
    fn from(error: DomainError) -> Self {
        Self::Driver(Box::new(error))
    }
}

/// A buffer that could not be released in stream order.
///
/// The stream may still be using it. So dropping this error leaks the buffer, which is a `tracing`
/// error. To avoid that, wait for the stream and then drop [`into_buffer`](Self::into_buffer).
#[derive(thiserror::Error)]
#[error("cannot release a buffer in stream order: {cause}")]
pub struct ReleaseError<B> {
    cause: GpuError,
    /// `None` once it has been given back.
    buffer: Option<B>,
}

impl<B> ReleaseError<B> {
    pub(super) fn new(cause: GpuError, buffer: B) -> Self {
        Self { cause, buffer: Some(buffer) }
    }

    /// Why.
    pub fn cause(&self) -> &GpuError {
        &self.cause
    }

    /// Gives back the buffer.
    pub fn into_buffer(mut self) -> B {
        self.buffer.take().expect("only this takes it")
    }
}

impl<B> Drop for ReleaseError<B> {
    fn drop(&mut self) {
        if self.buffer.take().map(mem::forget).is_some() {
            tracing::error!(error = %self.cause, "a buffer that a stream may be using is leaked");
        }
    }
}

impl<B> fmt::Debug for ReleaseError<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ReleaseError").field("cause", &self.cause).finish_non_exhaustive()
    }
}
