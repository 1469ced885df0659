use std::io;

use crate::domain_error::DomainError;
use crate::fork::INHERITED;

/// Why memory could not be allocated, used or copied.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum MemoryError {
    /// The host or the device has no room.
    #[error("out of memory: cannot allocate {len} bytes")]
    OutOfMemory {
        /// The bytes asked for.
        len: usize,
    },
    /// The alignment is not a power of two.
    #[error("alignment {0} is not a power of two")]
    BadAlignment(usize),
    /// The bytes named are not all inside the memory or buffer.
    #[error("{len} bytes at offset {offset} do not fit in {size} bytes")]
    OutOfRange {
        /// Where the access starts.
        offset: usize,
        /// How long it is.
        len: usize,
        /// How many bytes there are.
        size: usize,
    },
    /// The memory cannot serve the purpose that it was given for.
    #[error("unsuitable memory: {0}")]
    Unsuitable(&'static str),
    /// The name is not that of a shared segment that is alive on this host.
    #[error("cannot open the shared segment: {0}")]
    BadSharedName(&'static str),
    /// A system call failed.
    #[error("{call} failed: {}", io::Error::from_raw_os_error(*errno))]
    Os {
        /// The call.
        call: &'static str,
        /// Its `errno`.
        errno: i32,
    },
    /// An accelerator's library refused.
    #[error(transparent)]
    Device(#[from] DomainError),
    /// The caller is a forked child, and these bytes are not a copy but its parent's own.
    #[error("the shared or device memory {INHERITED}")]
    Forked,
}

impl MemoryError {
    /// For `map_err` on a system call that was to provide `len` bytes.
    pub(super) fn os(call: &'static str, len: usize) -> impl Fn(rustix::io::Errno) -> Self {
        move |errno| match errno {
            rustix::io::Errno::NOMEM => Self::OutOfMemory { len },
            _ => Self::Os { call, errno: errno.raw_os_error() },
        }
    }
}
