//! Gets a dma-buf for CUDA memory that came without one.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, PoisonError};

use crate::domain::Accelerator;
use crate::memory::{DeviceId, MemoryKind, Span, Vendor};

/// The GPUs whose memory a domain has been given, by ordinal; `None` for one that did not open.
///
/// They stay open, since opening one can mean making its primary context.
#[derive(Debug, Default)]
pub(super) struct Exports(Mutex<BTreeMap<u32, Option<Arc<Accelerator>>>>);

impl Exports {
    /// A dma-buf that covers `span`, and how far into it that starts, if its driver will give one.
    pub(super) fn export(&self, span: Span) -> Option<(OwnedFd, u64)> {
        let MemoryKind::Device(DeviceId { vendor: Vendor::Cuda, ordinal }) = span.kind() else {
            return None;
        };
        let note = |error: &_| tracing::debug!(%error, "GPU memory is registered with no dma-buf");
        let open = || Accelerator::open(Vendor::Cuda, ordinal).inspect_err(note).ok();
        let mut gpus = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let gpu = gpus.entry(ordinal).or_insert_with(open).clone()?;
        drop(gpus);
        gpu.export_dmabuf(span).inspect_err(note).ok()?
    }
}
