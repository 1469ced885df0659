use std::marker::PhantomData;
use std::sync::Arc;

use super::Staging;
use super::store::{Limits, Store};
use crate::buffer::supply::{Supply, supply_options, whole_pages};
use crate::buffer::{BuildError, Exposure, Local};
use crate::memory::page_size;

/// Configures a [`Staging`] allocator; start from [`Staging::builder`].
#[derive(Clone, Debug)]
#[must_use]
pub struct StagingBuilder<E: Exposure = Local> {
    config: Limits,
    supply: Supply,
    exposure: PhantomData<E>,
}

supply_options!(StagingBuilder);

impl StagingBuilder {
    pub(super) fn new() -> Self {
        let config = Limits { segment_size: 4 << 20, max_bytes: isize::MAX as usize };
        Self { config, supply: Supply::default(), exposure: PhantomData }
    }
}

impl<E: Exposure> StagingBuilder<E> {
    /// Sets the bytes that are reserved at a time, rounded up to whole pages. A larger block gets a
    /// segment of its own size, and later segments are cut short for blocks that would pack badly.
    /// Several times the largest common block packs best.
    pub fn segment_size(mut self, bytes: usize) -> Self {
        self.config.segment_size = bytes;
        self
    }

    /// Caps the bytes in all segments together, rounded down to whole pages. The last segment is
    /// made smaller to fit, and empty ones are released to make way for a larger one.
    ///
    /// It counts what is asked of the memory source. With one that rounds up further, as
    /// [`HugePages`](crate::memory::HugePages) does, more than this can be mapped and registered.
    pub fn max_bytes(mut self, bytes: usize) -> Self {
        self.config.max_bytes = bytes;
        self
    }

    /// Makes the allocator, which reserves no segment until it is first used. Allocates.
    ///
    /// # Errors
    ///
    /// The segment size is 0 or overflows, or the cap is less than a page.
    pub fn build(self) -> Result<Staging<E>, BuildError> {
        let (Limits { segment_size, max_bytes }, page) = (self.config, page_size());
        if segment_size == 0 {
            return Err(BuildError::invalid("segment_size", "it must be at least 1"));
        }
        let Some(segment_size) = whole_pages(segment_size) else {
            let problem = format!("{segment_size} bytes overflow when rounded to pages");
            return Err(BuildError::invalid("segment_size", problem));
        };
        if max_bytes < page {
            let problem = format!("{max_bytes} bytes are less than a page of {page}");
            return Err(BuildError::invalid("max_bytes", problem));
        }
        let max_bytes = max_bytes.min(isize::MAX as usize) / page * page;
        let store = Store::new(Limits { segment_size, max_bytes }, self.supply);
        Ok(Staging { store: Arc::new(store) })
    }
}
