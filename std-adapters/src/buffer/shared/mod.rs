//! One registered region, cut into a pool of slots for each channel and direction.

mod builder;
mod run;

use std::fmt;
use std::marker::PhantomData;
use std::sync::{Arc, OnceLock};

use pinlane_core::bitmap::Bitmap;
use pinlane_core::lanes::Direction;

pub use self::builder::SharedBuffersBuilder;
pub use self::run::SlotRun;
use self::run::{Anchor, SlotPool};
use super::reentry::CalloutLock;
use super::supply::{Supply, SupplyError};
use super::{Exposed, Exposure, Local, Region};
use crate::domain::{Domain, DomainError, KeyError, RemoteKey};
use crate::fork::{INHERITED, Origin};
use crate::memory::MemoryError;

/// Buffers that all the peers of a channel share, so that memory does not grow with their number.
///
/// One region holds a pool of equal slots for each channel and direction, and a full pool never
/// affects another. A request gets the shortest run of 1, 2, 4, ... slots that holds it. The
/// region is allocated and registered on first use, and lives until the last handle and the last
/// run are gone. Clones share it.
///
/// ```
/// use pinlane::buffer::{SharedBuffers, SharedBuffersError};
/// use pinlane::progress::Direction;
///
/// let shared = SharedBuffers::builder().channels(2).slots(6).slot_size(1024).build()?;
/// let mut run = shared.take(1, Direction::Send, 3000)?; // four slots
/// run[..5].copy_from_slice(b"hello");
///
/// let refused = shared.take(1, Direction::Send, 3000);
/// assert!(matches!(refused, Err(SharedBuffersError::Full { .. })));
/// assert!(shared.take(1, Direction::Receive, 3000).is_ok());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct SharedBuffers<E: Exposure = Local> {
    inner: Arc<Inner>,
    exposure: PhantomData<E>,
}

#[derive(Debug)]
struct Inner {
    geometry: Geometry,
    /// Held by the thread that makes the pools, so that a failure can be tried again.
    supply: CalloutLock<Supply>,
    made: OnceLock<Made>,
    origin: Origin,
}

#[derive(Debug)]
struct Made {
    region: Arc<Region>,
    pools: Box<[Front]>,
}

#[derive(Clone, Copy, Debug)]
struct Geometry {
    channels: usize,
    slots: usize,
    slot_size: usize,
    /// All the pools, in whole pages. Set by `build`.
    region_len: usize,
}

/// What a take needs of one pool.
struct Front {
    pool: Arc<SlotPool>,
    anchors: Box<[Arc<Anchor>]>,
}

impl<E: Exposure> SharedBuffers<E> {
    /// Takes a run that holds `len` bytes from the pool of `channel` (counted from 0) and
    /// `direction`. Its bytes are as their last owner left them.
    ///
    /// The first use blocks while the region is made. After it, this is lock-free and does not
    /// allocate.
    ///
    /// # Errors
    ///
    /// [`Full`](SharedBuffersError::Full) if no such run is free now. That can be spurious while
    /// other threads use the same pool, as [`Bitmap`] explains. After a failure to make the region,
    /// the next call tries again.
    #[inline]
    pub fn take(
        &self,
        channel: usize,
        direction: Direction,
        len: usize,
    ) -> Result<SlotRun<E>, SharedBuffersError> {
        let Geometry { channels, slot_size, .. } = self.inner.geometry;
        if channel >= channels {
            return Err(SharedBuffersError::NoSuchChannel { channel, channels });
        }
        if len > self.max_len() {
            return Err(SharedBuffersError::TooLarge { len, limit: self.max_len() });
        }
        let slots = len.div_ceil(slot_size).next_power_of_two();
        let front = &self.made()?.pools[2 * channel + usize::from(direction == Direction::Send)];
        match front.pool.map.take_index(slots) {
            // SAFETY: the map just gave us these slots, which hold `len` bytes, and `make`
            // registered the region for `E`.
            Ok(first) => Ok(unsafe { SlotRun::new(&front.anchors[first.get()], slots, len) }),
            Err(_) => Err(SharedBuffersError::Full { channel, direction, len }),
        }
    }

    /// The most bytes in one run: the slot size times the largest power of two of slots in a pool.
    #[inline]
    pub fn max_len(&self) -> usize {
        self.inner.geometry.slot_size << self.inner.geometry.slots.ilog2()
    }

    /// The whole region. This counts as a use, so it blocks if the region is not made yet.
    ///
    /// # Errors
    ///
    /// The memory could not be allocated or registered.
    pub fn region(&self) -> Result<&Region, SharedBuffersError> {
        Ok(&self.made()?.region)
    }

    #[inline]
    fn made(&self) -> Result<&Made, SharedBuffersError> {
        if self.inner.origin.is_inherited() {
            return Err(SharedBuffersError::Forked);
        }
        self.inner.made.get().map_or_else(|| self.make(), Ok)
    }

    #[cold]
    fn make(&self) -> Result<&Made, SharedBuffersError> {
        let Inner { geometry, supply, made, .. } = &*self.inner;
        // A domain that panicked left nothing half made.
        let supply = supply.lock().ok_or(SharedBuffersError::Reentered)?;
        if let Some(made) = made.get() {
            return Ok(made);
        }
        let len = geometry.region_len;
        let region = Arc::new(supply.region::<E>(len, 1).map_err(|error| match error {
            SupplyError::Memory(cause) => SharedBuffersError::Memory { len, cause: cause.into() },
            SupplyError::Registration(cause) => {
                SharedBuffersError::Registration { len, cause: cause.into() }
            }
        })?);
        let pools = (0..2 * geometry.channels).map(|pool| Front::new(&region, geometry, pool));
        let pools = pools.collect::<Option<_>>().ok_or_else(|| SharedBuffersError::Memory {
            len,
            cause: MemoryError::OutOfMemory { len }.into(),
        })?;
        Ok(made.get_or_init(|| Made { region, pools }))
    }
}

impl SharedBuffers<Exposed> {
    /// The key with which peers reach the whole region through `domain`. A peer that has it needs
    /// only the [`offset`](super::Buffer::offset) of each run. Blocks as [`region`](Self::region).
    ///
    /// # Errors
    ///
    /// The region could not be made, or `domain` issued no key for it.
    pub fn remote_key(&self, domain: &dyn Domain) -> Result<RemoteKey, SharedBuffersError> {
        let region = self.region()?;
        region.remote_key(domain, 0..region.len()).map_err(SharedBuffersError::Key)
    }
}

impl Front {
    fn new(region: &Arc<Region>, geometry: &Geometry, number: usize) -> Option<Self> {
        let Geometry { slots, slot_size, .. } = *geometry;
        let pool = Arc::new(SlotPool { map: Bitmap::new(slots).ok()?, region: Arc::clone(region) });
        let anchor = |slot| {
            let offset = (number * slots + slot) * slot_size;
            Arc::new(Anchor { pool: Arc::clone(&pool), slot, offset })
        };
        Some(Self { anchors: (0..slots).map(anchor).collect(), pool })
    }
}

impl fmt::Debug for Front {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.pool.map.fmt(f)
    }
}

/// Why [`SharedBuffers`] gave no run. Nothing has changed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum SharedBuffersError {
    /// No run of that length is free now. Try again once one has been dropped.
    #[error("the {direction:?} pool of channel {channel} has no free run for {len} bytes")]
    Full {
        /// The channel asked.
        channel: usize,
        /// The direction asked.
        direction: Direction,
        /// The bytes asked for.
        len: usize,
    },
    /// No run is ever that long.
    #[error("{len} bytes are too many for a shared buffer: the longest run holds {limit}")]
    TooLarge {
        /// The bytes asked for.
        len: usize,
        /// [`SharedBuffers::max_len`].
        limit: usize,
    },
    /// The channel is out of range.
    #[error("there is no channel {channel}: the shared buffers have {channels}")]
    NoSuchChannel {
        /// The channel asked.
        channel: usize,
        /// How many there are.
        channels: usize,
    },
    /// The region could not be allocated.
    #[error("cannot allocate {len} bytes of shared buffers: {cause}")]
    Memory {
        /// The length of the region.
        len: usize,
        /// What the memory source said.
        cause: Box<MemoryError>,
    },
    /// A domain refused the region.
    #[error("cannot register {len} bytes of shared buffers: {cause}")]
    Registration {
        /// The length of the region.
        len: usize,
        /// What the domain said.
        cause: Box<DomainError>,
    },
    /// A domain or memory source wanted the region while it was being called to make it.
    #[error("shared buffers cannot be used from inside the making of their own region")]
    Reentered,
    /// The domain issued no key for the region.
    #[error(transparent)]
    Key(KeyError),
    /// The caller is a forked child of the process that made the shared buffers.
    #[error("the region of shared buffers {INHERITED}; make a new one")]
    Forked,
}
