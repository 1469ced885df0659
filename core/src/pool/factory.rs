//! A pool of plain values, for those who need no [`Source`] of their own.

use alloc::boxed::Box;
use core::convert::Infallible;
use core::fmt;
use core::ptr::NonNull;

use super::{Config, Entry, Index, Pool, Source};
use crate::queue::{Handle, Link, Linked};

/// A growth adds this many entries, or fewer if they would take more than [`CHUNK_BYTES`].
const CHUNK_ENTRIES: usize = 64;
const CHUNK_BYTES: usize = 64 << 10;

/// The [`Source`] that makes each item with a closure. See [`Pool::from_fn`].
///
/// Give one to [`Pool::new`] to choose the limits:
///
/// ```
/// use pinlane_core::pool::{Config, Factory, Pool, TakeError};
///
/// let pool = Pool::new(Factory::new(String::new), Config::new(1, Some(1)))?;
/// let only = pool.take()?;
/// assert_eq!(pool.take().unwrap_err(), TakeError::AtCap);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Factory<T>(Box<dyn Fn() -> T + Send + Sync>);

impl<T> Factory<T> {
    /// Calls `make` once for each entry, as the pool grows. It must not take from that pool, since
    /// it would wait for itself. Other takers that find the pool empty spin meanwhile.
    pub fn new(make: impl Fn() -> T + Send + Sync + 'static) -> Self {
        Self(Box::new(make))
    }
}

impl<T: Send> Source for Factory<T> {
    type Item = T;
    type Chunk = ();
    type Error = Infallible;

    fn chunk(&self, _entries: usize) -> Result<(), Infallible> {
        Ok(())
    }

    fn item(&self, (): &mut (), _position: usize, _: Index) -> Result<T, Infallible> {
        Ok((self.0)())
    }
}

impl<T> fmt::Debug for Factory<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Factory").finish_non_exhaustive()
    }
}

impl<T: Send> Pool<Factory<T>> {
    /// A pool of what `make` makes, with no cap. It starts empty, and grows by 64 entries at a
    /// time, or by as many as fit in 64 KiB. `make` is as for [`Factory::new`].
    ///
    /// ```
    /// use pinlane_core::pool::Pool;
    ///
    /// let pool = Pool::from_fn(|| [0u8; 1536]);
    ///
    /// let mut cache = pool.cache(); // one for each thread
    /// let mut packet = cache.take()?;
    /// packet[0] = 1;
    /// cache.put(packet); // or drop it, on any thread
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn from_fn(make: impl Fn() -> T + Send + Sync + 'static) -> Self {
        let growth_step = (CHUNK_BYTES / size_of::<T>().max(1)).clamp(1, CHUNK_ENTRIES);
        Self::new(Factory::new(make), Config::new(growth_step, None)).expect("the step is in range")
    }
}

// SAFETY: an entry is its item's only owner, the item never moves, and it keeps the pool alive until
// `from_raw`. The link is the item's first field.
unsafe impl<T, S: Source<Item = Linked<T>>> Handle for Entry<S> {
    #[inline]
    fn into_link(self) -> NonNull<Link> {
        Self::into_raw(self).cast()
    }

    #[inline]
    unsafe fn from_link(link: NonNull<Link>) -> Self {
        // SAFETY: the caller passes, once, the pointer that `into_link` got from `into_raw`.
        unsafe { Self::from_raw(link.cast()) }
    }
}
