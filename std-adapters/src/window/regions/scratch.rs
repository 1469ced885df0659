//! Registered buffers for the window's own records and messages.

use std::sync::Arc;

use crate::buffer::{Buffer, Entry, Pool, Slice, TakeError};
use crate::domain::Domain;
use crate::memory::MemoryError;
use crate::window::WindowError;
use crate::window::wire::frame::SHORT_LEN;

pub(crate) type ScratchBuffer = Slice<Entry>;

/// Two pools, each empty until it is first needed.
pub(crate) struct Scratch {
    short: Pool,
    long: Pool,
}

impl Scratch {
    /// Buffers of up to `longest` bytes.
    pub(crate) fn new(domains: &[Arc<dyn Domain>], longest: usize) -> Result<Self, WindowError> {
        let pool = |len, step| {
            let builder = Pool::builder(len).name("window records").growth_step(step);
            let builder =
                domains.iter().cloned().fold(builder, |builder, each| builder.domain(each));
            builder.build().map_err(WindowError::invalid)
        };
        Ok(Self { short: pool(SHORT_LEN, 64)?, long: pool(longest.max(SHORT_LEN), 2)? })
    }

    #[inline]
    pub(crate) fn take(&self, len: usize) -> Result<ScratchBuffer, WindowError> {
        let pool = if len <= SHORT_LEN { &self.short } else { &self.long };
        let entry = pool.take().map_err(|error| match error {
            TakeError::Registration { cause, .. } => WindowError::Domain(cause),
            TakeError::Memory { cause, .. } => WindowError::Memory(cause),
            _ => MemoryError::OutOfMemory { len }.into(),
        })?;
        entry.slice(..len).map_err(WindowError::invalid)
    }
}
