//! Finds the GPU that has an address.

use std::sync::{Arc, Mutex};

use pinlane::domain::Accelerator;
use pinlane::memory::{MemoryKind, Vendor};

use crate::error::Result;
use crate::lock;

/// The GPUs whose memory has been registered. Opening any other would make a context on it.
#[derive(Default)]
pub(crate) struct Gpus(Mutex<Vec<Arc<Accelerator>>>);

impl Gpus {
    /// What is at `address`, and on which GPU. Host memory has none.
    pub(crate) fn locate(
        &self,
        address: *mut u8,
    ) -> Result<(MemoryKind, Option<Arc<Accelerator>>)> {
        let mut open = lock(&self.0);
        if open.is_empty() {
            open.push(Accelerator::current(Vendor::Cuda)?);
        }
        let kind = open[0].classify(address)?;
        let Some(device) = kind.device() else { return Ok((kind, None)) };
        if !open.iter().any(|gpu| gpu.device() == device) {
            open.push(Accelerator::open(device.vendor, device.ordinal)?);
        }
        Ok((kind, open.iter().find(|gpu| gpu.device() == device).cloned()))
    }
}
