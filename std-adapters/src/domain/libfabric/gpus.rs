//! The GPUs whose memory a domain has been given.
//!
//! libfabric never makes a context current, but calls the driver as it registers, posts and polls.
//! So each call into such a domain is made with a GPU current: that of the memory, if it names any,
//! and otherwise the first of each vendor. A copy by address works from any of a vendor's contexts.

use std::cell::Cell;
use std::iter;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, OnceLock};

use crate::domain::accelerator::Current;
use crate::domain::{Accelerator, DomainError};
use crate::lock::lock;
use crate::memory::{DeviceId, MemoryKind, Span, Vendor};

// Whether an `Entered` of this thread has made a GPU current.
thread_local!(static IS_ENTERED: Cell<bool> = const { Cell::new(false) });

/// They stay open, since opening one can mean making its primary context. Reading is wait-free.
#[derive(Debug, Default)]
pub(super) struct Gpus {
    first: OnceLock<Box<Gpu>>,
    /// Those that the machine lacks. It is held while one is added.
    missing: Mutex<Vec<DeviceId>>,
    /// Set once a failure to make one current has been reported.
    has_complained: OnceLock<()>,
}

#[derive(Debug)]
struct Gpu {
    accelerator: Arc<Accelerator>,
    next: OnceLock<Box<Gpu>>,
}

/// GPUs that are current on this thread until it is dropped.
pub(crate) struct Entered<'a> {
    _current: [Option<Current<'a>>; 2],
    was_entered: bool,
}

impl<'a> Entered<'a> {
    fn new(_current: [Option<Current<'a>>; 2]) -> Self {
        Self { _current, was_entered: IS_ENTERED.replace(true) }
    }
}

impl Drop for Entered<'_> {
    fn drop(&mut self) {
        IS_ENTERED.set(self.was_entered);
    }
}

impl Gpus {
    fn iter(&self) -> impl Iterator<Item = &Gpu> {
        iter::successors(self.first.get(), |gpu| gpu.next.get()).map(|gpu| &**gpu)
    }

    fn find(&self, is_wanted: impl Fn(DeviceId) -> bool) -> Option<&Accelerator> {
        self.iter().map(|gpu| &*gpu.accelerator).find(|gpu| is_wanted(gpu.device()))
    }

    fn of(&self, kind: MemoryKind) -> Option<&Accelerator> {
        self.find(|device| kind.device() == Some(device))
    }

    /// Opens the GPU of memory that is about to be registered. Without its driver there is no
    /// context to make current, and the provider has the last word.
    pub(super) fn add(&self, kind: MemoryKind) -> Result<(), DomainError> {
        let Some(device) = kind.device() else { return Ok(()) };
        let mut missing = lock(&self.missing);
        if self.of(kind).is_some() || missing.contains(&device) {
            return Ok(());
        }
        match Accelerator::open(device.vendor, device.ordinal) {
            Ok(accelerator) => {
                let end = self.iter().last().map_or(&self.first, |last| &last.next);
                end.get_or_init(|| Box::new(Gpu { accelerator, next: OnceLock::new() }));
            }
            Err(error @ DomainError::Unavailable { .. }) => {
                tracing::warn!(%error, "GPU memory is registered with no context current");
                missing.push(device);
            }
            Err(error) => return Err(error),
        }
        Ok(())
    }

    /// Makes the GPU that has this memory current.
    #[inline]
    pub(super) fn enter(&self, kind: MemoryKind) -> Result<Option<Entered<'_>>, DomainError> {
        if kind == MemoryKind::Host {
            return Ok(None);
        }
        self.of(kind).map(|gpu| Ok(Entered::new([Some(gpu.enter()?), None]))).transpose()
    }

    /// Makes the first GPU of each vendor current, unless the caller has chosen one.
    #[inline]
    pub(super) fn enter_any(&self) -> Option<Entered<'_>> {
        self.first.get().and_then(|_| self.enter_firsts())
    }

    #[inline(never)]
    fn enter_firsts(&self) -> Option<Entered<'_>> {
        let enter = |vendor| {
            let entered = self.find(|device| device.vendor == vendor)?.enter();
            // Host transfers must go on, and the provider fails those that needed the context.
            if let (Err(error), true) = (&entered, self.has_complained.get().is_none()) {
                let _ = self.has_complained.set(());
                tracing::error!(%error, "libfabric is called with no context current");
            }
            entered.ok()
        };
        (!IS_ENTERED.get()).then(|| Entered::new([Vendor::Cuda, Vendor::Hip].map(enter)))
    }

    /// Without this, a provider's own `cudaMemcpy` may return, and a receive complete, before the
    /// bytes have landed. Some providers set it themselves, but shm and `ofi_rxm` do not.
    pub(super) fn sync_memops(&self, span: Span) -> Result<(), DomainError> {
        let Some(gpu) = self.of(span.kind()) else { return Ok(()) };
        // What the driver does not know is the provider's to refuse.
        if gpu.classify(span.address())? != span.kind() {
            return Ok(());
        }
        match (gpu.sync_memops(span), span.kind()) {
            (Err(error @ DomainError::Unavailable { .. }), _)
            | (Err(error), MemoryKind::Managed(_)) => {
                tracing::warn!(%error, "GPU memory is registered without SYNC_MEMOPS");
                Ok(())
            }
            (outcome, _) => outcome,
        }
    }

    /// A dma-buf that covers `span`, and how far into it that starts, if its driver will give one.
    pub(super) fn export(&self, span: Span) -> Option<(OwnedFd, u64)> {
        let MemoryKind::Device(DeviceId { vendor: Vendor::Cuda, .. }) = span.kind() else {
            return None;
        };
        let note = |error: &_| tracing::debug!(%error, "GPU memory is registered with no dma-buf");
        self.of(span.kind())?.export_dmabuf(span).inspect_err(note).ok()?
    }
}
