use crate::domain::DomainError;
use crate::fork::INHERITED;
use crate::memory::MemoryError;

/// Why a [`Staging`](super::Staging) allocator gave no block. It is still usable.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum StagingError {
    /// The alignment is not a power of two.
    #[error("alignment {align} is not a power of two")]
    BadAlignment {
        /// The alignment asked for.
        align: usize,
    },
    /// The block could not fit even if nothing else were live.
    #[error("a staging block of {len} bytes is above the limit of {limit}")]
    TooLarge {
        /// The bytes asked for.
        len: usize,
        /// The cap, or the most that any allocation can have.
        limit: usize,
    },
    /// There is no room under the cap now. Try again once a block has been dropped.
    #[error("no room for a staging block of {len} bytes under the cap of {max_bytes}")]
    AtCap {
        /// The bytes asked for.
        len: usize,
        /// The cap.
        max_bytes: usize,
    },
    /// A segment, or the descriptor of a block, could not be allocated.
    #[error("cannot allocate {len} bytes for staging: {cause}")]
    Memory {
        /// The length of the segment or the block.
        len: usize,
        /// What the memory source said.
        cause: Box<MemoryError>,
    },
    /// A domain refused a segment.
    #[error("cannot register a staging segment of {len} bytes: {cause}")]
    Registration {
        /// The length of the segment.
        len: usize,
        /// What the domain said.
        cause: Box<DomainError>,
    },
    /// A domain or memory source wanted a new segment while the allocator was calling it.
    #[error("staging cannot add a segment for {len} bytes from inside its own growth or trim")]
    Reentered {
        /// The bytes asked for.
        len: usize,
    },
    /// The caller is a forked child of the process that made the allocator.
    #[error("the staging allocator {INHERITED}; make a new one")]
    Forked,
}
