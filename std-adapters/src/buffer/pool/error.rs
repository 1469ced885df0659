//! Why a pool could not give an entry.

use std::error::Error;
use std::fmt;
use std::sync::Arc;

use pinlane_core::pool::Index as EntryIndex;

use crate::domain::DomainError;
use crate::fork::INHERITED;
use crate::memory::MemoryError;

pub(super) type HookError = Box<dyn Error + Send + Sync>;

/// What to do about a pool at its cap, with this many entries parked.
struct CapAdvice(usize);

impl fmt::Display for CapAdvice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            0 => f.write_str("; return some or raise `max_entries`"),
            parked => write!(
                f,
                ", of which up to {parked} are parked in caches; flush the idle ones, return some \
                 entries or raise `max_entries`"
            ),
        }
    }
}

/// Why a [`Pool`](super::Pool) had no entry to give. The pool is as it was, so a later take may work.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum TakeError {
    /// Every entry that the cap allows is out or parked in some cache. Making this error does not
    /// allocate.
    #[error("pool {pool:?} is at its cap of {cap} entries{}", CapAdvice(*parked))]
    #[non_exhaustive]
    AtCap {
        /// The pool's name.
        pool: Arc<str>,
        /// Its cap.
        cap: usize,
        /// The most entries that are parked in caches. It is the room that those have claimed, which
        /// is what they hold once they are full: counting each entry would slow every take.
        parked: usize,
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
    #[error("cannot register {len} bytes for pool {pool:?}: {cause}")]
    #[non_exhaustive]
    Registration {
        /// The pool's name.
        pool: Arc<str>,
        /// The chunk's length in bytes.
        len: usize,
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
    /// A hook, domain or memory source wanted the pool to grow while it was growing or trimming it.
    #[error("pool {pool:?} cannot grow from inside its own growth or trim")]
    #[non_exhaustive]
    Reentered {
        /// The pool's name.
        pool: Arc<str>,
    },
    /// The caller is a forked child of the process that made the pool, and no entry is free.
    #[error("pool {pool:?} {INHERITED}, so it cannot grow; make a new one")]
    #[non_exhaustive]
    Forked {
        /// The pool's name.
        pool: Arc<str>,
    },
}
