//! Blocks of any size, from segments that are registered once.
//!
//! ```text
//!   take ---> own bin ---> other threads' bins ---> holes in the heap ---> a new segment
//!               ^ drop            |                        ^
//!                                 +--- merged on demand ---+
//!   \___________ lock-free ________________/        \_________ locked _________/
//! ```

mod block;
mod builder;
mod class;
mod error;
mod heap;
mod store;

use std::fmt;
use std::sync::Arc;

pub use self::block::Block;
pub use self::builder::StagingBuilder;
use self::class::{Class, GRANULE};
pub use self::error::StagingError;
pub use self::store::StagingStats;
use self::store::Store;
use super::{Exposure, Local, Region};

/// An allocator of pinned or registered blocks of any size, for data on its way to or from a
/// device. Clones share it, and any thread may use it.
///
/// Segments are reserved and registered on demand, and then reused. A freed block waits for the
/// next request of about its size, and is merged with its neighbours when another size needs the
/// room. The allocator keeps nothing of its own in the segments.
///
/// It reserves a segment when nothing else will do, and otherwise only to spare itself repeated
/// merging, up to 1.5 times the bytes that are live at that moment.
///
/// ```
/// use pinlane::buffer::{Buffer, Staging};
///
/// let staging = Staging::builder().max_bytes(64 << 20).build()?;
/// let mut block = staging.take(100_000)?;
/// block.fill(7);
/// let page = staging.take_aligned(512, 4096)?;
/// assert_eq!(page.address().addr() % 4096, 0);
///
/// drop((block, page));
/// assert_eq!(staging.trim(), 4 << 20);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct Staging<E: Exposure = Local> {
    store: Arc<Store<E>>,
}

static_assertions::assert_impl_all!(Staging: Send, Sync);

impl Staging {
    /// Starts from segments of 4 MiB of unregistered host memory, and no cap.
    pub fn builder() -> StagingBuilder {
        StagingBuilder::new()
    }
}

impl<E: Exposure> Staging<E> {
    /// Takes a block of `len` bytes, aligned to 64. Its bytes are as their last owner left them.
    ///
    /// For up to 4 MiB this is lock-free, and does not allocate, whenever a block of that size
    /// class is free. Otherwise it takes a lock to cut one, and may block to register a segment.
    ///
    /// # Errors
    ///
    /// The block does not fit under the cap, or a segment could not be allocated or registered.
    #[inline]
    pub fn take(&self, len: usize) -> Result<Block<E>, StagingError> {
        self.take_aligned(len, GRANULE)
    }

    /// As [`take`](Self::take), with the address a multiple of `align`. An alignment above 4,096
    /// always takes the lock.
    ///
    /// # Errors
    ///
    /// As for `take`, or `align` is not a power of two.
    #[inline]
    pub fn take_aligned(&self, len: usize, align: usize) -> Result<Block<E>, StagingError> {
        if !align.is_power_of_two() {
            return Err(StagingError::BadAlignment { align });
        }
        if self.store.origin.is_inherited() {
            return Err(StagingError::Forked);
        }
        let warm = Class::of(len, align).and_then(|class| self.store.bins.pop(class.own_bin()));
        let piece = match warm {
            Some(piece) => piece,
            None => self.store.find(len, align)?,
        };
        // SAFETY: a class's bins hold only pieces of its size, `find` gives at least `len` bytes,
        // and the store registers every segment for `E`.
        Ok(unsafe { Block::new(piece, len) })
    }

    /// Deregisters and releases every segment that has no live block, and returns their bytes.
    /// Blocking. From inside a domain or memory source that this allocator is calling, and in a
    /// forked child, it does nothing.
    ///
    /// A segment that peers may have a key to stays in use, if a domain would otherwise have to
    /// [keep](super::retired_bytes) it.
    pub fn trim(&self) -> usize {
        self.trim_if(Region::would_go_back)
    }

    /// As [`trim`](Self::trim), but segments that peers have had keys to go as well, and no domain
    /// keeps anything. Call it before dropping an exposed allocator, to have its memory back at once.
    ///
    /// # Safety
    ///
    /// For each block that has been dropped by the end of the call, no peer is reading or writing
    /// it, and none will use a key that it gave, to it or to its segment. A transfer that timed out
    /// or was cancelled may still be under way.
    pub unsafe fn trim_unchecked(&self) -> usize {
        self.trim_if(|region| {
            // SAFETY: this segment has no live block, so the caller vouches for all its keys.
            unsafe { region.forget_keys() };
            true
        })
    }

    fn trim_if(&self, may_release: impl FnMut(&Region) -> bool) -> usize {
        if self.store.origin.is_inherited() { 0 } else { self.store.trim(may_release) }
    }

    /// Counts the memory, in time proportional to the number of blocks. Blocking. The live bytes
    /// are exact only while no other thread takes or drops a block. A forked child counts none.
    pub fn stats(&self) -> StagingStats {
        if self.store.origin.is_inherited() { StagingStats::default() } else { self.store.stats() }
    }
}

impl<E: Exposure> Drop for Staging<E> {
    fn drop(&mut self) {
        if self.store.origin.is_inherited() {
            // Never torn down: a thread that the child lacks may have left the heap half changed.
            std::mem::forget(Arc::clone(&self.store));
        }
    }
}

impl<E: Exposure> fmt::Debug for Staging<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Staging").field("limits", &self.store.limits).finish_non_exhaustive()
    }
}
