//! What the checks of a GPU share.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use pinlane::buffer::{Buffer, Device, Local, Registered};
use pinlane::domain::Accelerator;
use pinlane::gpu::Copier;
use pinlane::memory::{Memory, MemorySource};
use pinlane::progress::{Lane, Op};

use super::driver::Driver;
use crate::check::transfers::{byte_at, submit};

pub(super) struct Bench {
    pub(super) gpu: Arc<Accelerator>,
    pub(super) driver: Driver,
    pub(super) copier: Copier,
    pub(super) lane: Lane,
    pub(super) timeout: Duration,
}

impl Bench {
    pub(super) fn run<O: Op>(&self, op: O) -> Result<O> {
        Ok(submit(&self.lane, op)?.wait(self.timeout)?.map_err(|failure| failure.error)?)
    }

    pub(super) fn pinned(&self, len: usize) -> Result<Registered<Local>> {
        Ok(Registered::new(Memory::host(len)?, &[self.gpu.clone() as _])?)
    }

    pub(super) fn on_device(&self, len: usize) -> Result<Registered<Device>> {
        Ok(Registered::new(self.gpu.allocate(len, 1)?, &[])?)
    }
}

/// Fills `buffer` with the bytes that `compare` expects.
pub(super) fn filled<B: Buffer>(mut buffer: B) -> Result<B> {
    let period: Vec<_> = (0..251).map(byte_at).collect();
    buffer.copy_in(0, &period.repeat(buffer.len().div_ceil(period.len()))[..buffer.len()])?;
    Ok(buffer)
}
