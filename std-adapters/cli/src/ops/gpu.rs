//! The GPU that has a rank's vectors.

use std::sync::Arc;

use anyhow::Result;
use pinlane::buffer::{Exposure, Registered};
use pinlane::domain::Accelerator;
use pinlane::memory::MemorySource;
use pinlane::transport::DeviceEndpoint;

use crate::control::GpuUse;
use crate::session::Session;

#[derive(Clone)]
pub(super) struct Gpu {
    accelerator: Arc<Accelerator>,
    pub(super) endpoint: DeviceEndpoint,
}

impl Gpu {
    pub(super) fn new(session: &Session<'_>, accelerator: &Arc<Accelerator>) -> Result<Self> {
        let endpoint = DeviceEndpoint::new(&session.endpoint, accelerator)?;
        Ok(Self { accelerator: Arc::clone(accelerator), endpoint })
    }

    pub(super) fn usage(&self) -> Result<GpuUse> {
        Ok(GpuUse { name: self.accelerator.name()?, is_staged: !self.endpoint.is_direct() })
    }

    pub(super) fn buffer<E: Exposure>(&self, len: usize) -> Result<Registered<E>> {
        Ok(Registered::new(self.accelerator.allocate(len, 1)?, self.endpoint.domains())?)
    }

    /// Makes what a NIC has put in the GPU's memory visible there.
    pub(super) fn flush(&self) -> Result<()> {
        if self.endpoint.is_direct() {
            self.accelerator.flush_remote_writes()?;
        }
        Ok(())
    }
}
