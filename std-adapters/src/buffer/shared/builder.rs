use std::marker::PhantomData;
use std::sync::{Arc, OnceLock};

use super::{Geometry, Inner, SharedBuffers};
use crate::buffer::reentry::CalloutLock;
use crate::buffer::supply::{Supply, supply_options, whole_pages};
use crate::buffer::{BuildError, Exposure, Local};
use crate::fork::Origin;

/// The most slots in all pools together. Each has a descriptor on the heap.
const MAX_SLOTS: usize = 1 << 20;

/// Configures [`SharedBuffers`]; start from [`SharedBuffers::builder`].
#[derive(Clone, Debug)]
#[must_use]
pub struct SharedBuffersBuilder<E: Exposure = Local> {
    config: Geometry,
    supply: Supply,
    exposure: PhantomData<E>,
}

supply_options!(SharedBuffersBuilder);

impl SharedBuffers {
    /// Starts from one channel of 64 slots of 128 KiB each way, in unregistered host memory.
    pub fn builder() -> SharedBuffersBuilder {
        SharedBuffersBuilder::new()
    }
}

impl SharedBuffersBuilder {
    fn new() -> Self {
        let config = Geometry { channels: 1, slots: 64, slot_size: 128 << 10, region_len: 0 };
        Self { config, supply: Supply::default(), exposure: PhantomData }
    }
}

impl<E: Exposure> SharedBuffersBuilder<E> {
    /// Sets the number of channels. Each has a pool for sends and one for receives.
    pub fn channels(mut self, channels: usize) -> Self {
        self.config.channels = channels;
        self
    }

    /// Sets the number of slots in each pool. All pools together may have 1,048,576.
    pub fn slots(mut self, slots: usize) -> Self {
        self.config.slots = slots;
        self
    }

    /// Sets the bytes in a slot. Slots lie end to end from the start of a page.
    pub fn slot_size(mut self, bytes: usize) -> Self {
        self.config.slot_size = bytes;
        self
    }

    /// Checks the options. The region is not made until it is first used. Allocates.
    ///
    /// # Errors
    ///
    /// An option is 0, there are too many slots, or the region's size overflows.
    pub fn build(self) -> Result<SharedBuffers<E>, BuildError> {
        let Geometry { channels, slots, slot_size, .. } = self.config;
        let options = [("channels", channels), ("slots", slots), ("slot_size", slot_size)];
        if let Some((field, _)) = options.into_iter().find(|&(_, value)| value == 0) {
            return Err(BuildError::invalid(field, "it must be at least 1"));
        }
        let all_slots = channels.saturating_mul(2).saturating_mul(slots);
        if all_slots > MAX_SLOTS {
            let field = if channels > slots { "channels" } else { "slots" };
            let problem =
                format!("{channels} channels of {slots} slots each way exceed {MAX_SLOTS}");
            return Err(BuildError::invalid(field, problem));
        }
        let Some(region_len) = all_slots.checked_mul(slot_size).and_then(whole_pages) else {
            let problem = format!("the size of {all_slots} slots of {slot_size} bytes overflows");
            return Err(BuildError::invalid("slot_size", problem));
        };
        let inner = Inner {
            geometry: Geometry { region_len, ..self.config },
            supply: CalloutLock::new(self.supply),
            made: OnceLock::new(),
            origin: Origin::current(),
        };
        Ok(SharedBuffers { inner: Arc::new(inner), exposure: PhantomData })
    }
}
