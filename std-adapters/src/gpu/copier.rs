//! The streams that copies run on, and the checks that one must pass.

use std::fmt;
use std::sync::Arc;

use once_cell::race::OnceBox;

use super::fence::Fence;
use super::watcher::Watcher;
use super::{GpuError, Stream};
use crate::buffer::{Extent, Readable};
use crate::domain::{Accelerator, Access};
use crate::memory::{MemoryKind, Span};
use crate::progress::{Handle, SourceKey};

/// Makes ops that copy to, from and within one GPU, for the lanes of one engine.
///
/// It has a non-blocking stream for each of the three directions, so that they overlap. Clones share
/// those, and its ops keep it alive. See the [module](super) for an example.
#[derive(Clone)]
pub struct Copier(Arc<Inner>);

struct Inner {
    to_device: Stream,
    to_host: Stream,
    between_devices: Stream,
    /// Set once the watcher, which is told of this value first, has been attached.
    watcher: OnceBox<SourceKey<Watcher>>,
}

impl Copier {
    /// Makes the streams, and has `engine` watch them. Blocking; allocates.
    ///
    /// # Errors
    ///
    /// The driver refuses, or the engine has stopped.
    pub fn new(engine: &Handle, gpu: &Arc<Accelerator>) -> Result<Self, GpuError> {
        let inner = Arc::new(Inner {
            to_device: Stream::private(gpu)?,
            to_host: Stream::private(gpu)?,
            between_devices: Stream::private(gpu)?,
            watcher: OnceBox::new(),
        });
        let watcher = Watcher::new(Arc::downgrade(&inner) as _);
        let key = engine.attach(watcher).map_err(|_| GpuError::Closed)?;
        inner.watcher.get_or_init(|| Box::new(key));
        Ok(Self(inner))
    }

    /// The device that it copies for.
    #[inline]
    pub fn accelerator(&self) -> &Arc<Accelerator> {
        self.0.to_device.gpu()
    }

    #[inline]
    pub(crate) fn watcher(&self) -> SourceKey<Watcher> {
        *self.0.watcher.get().expect("`new` set it")
    }

    /// A fence on the stream for this direction.
    pub(crate) fn fence(&self, from: MemoryKind, to: MemoryKind) -> Result<Fence, GpuError> {
        Fence::new(match (from, to) {
            (MemoryKind::Host, _) => &self.0.to_device,
            (_, MemoryKind::Host) => &self.0.to_host,
            _ => &self.0.between_devices,
        })
    }

    /// Checks a copy, and gives its source and the start of its target.
    pub(super) fn check(
        &self,
        source: &impl Readable,
        target: &impl Readable,
    ) -> Result<(Span, *mut u8), GpuError> {
        let (from, to) = (Readable::span_of(source), Readable::span_of(target));
        if from.len() > to.len() {
            return Err(GpuError::TooLong { len: from.len(), capacity: to.len() });
        }
        let device = self.accelerator().device();
        let devices = [from, to].map(|span| span.kind().device());
        if !devices.contains(&Some(device))
            || devices.iter().flatten().any(|each| each.vendor != device.vendor)
        {
            return Err(GpuError::WrongMemory { device, from: from.kind(), to: to.kind() });
        }
        if from.address().addr().abs_diff(to.address().addr()) < from.len() {
            return Err(GpuError::Overlap);
        }
        self.check_side(source.extent(), from.len(), Access::LOCAL_READ)?;
        self.check_side(target.extent(), from.len(), Access::LOCAL_WRITE)?;
        Ok((from, to.address()))
    }

    fn check_side(&self, side: Extent<'_>, len: usize, needed: Access) -> Result<(), GpuError> {
        let (Extent { region, range, access, .. }, gpu) = (side, self.accelerator());
        if !access.contains(needed) {
            return Err(GpuError::AccessDenied(needed));
        }
        if len > 0 && region.relies_on_anothers_pin() {
            return Err(GpuError::SharedPage);
        }
        if len == 0
            || region.kind() != MemoryKind::Host
            || region.pinned_for().any(|vendor| vendor == gpu.device().vendor)
        {
            return Ok(());
        }
        let first = region.address().wrapping_add(range.start);
        let is_pinned = gpu.is_pinned(first)? && gpu.is_pinned(first.wrapping_add(len - 1))?;
        if is_pinned { Ok(()) } else { Err(GpuError::NotPinned) }
    }
}

impl fmt::Debug for Copier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Copier")
            .field("device", &self.accelerator().device())
            .finish_non_exhaustive()
    }
}
