//! Device memory as a [`Memory`].

use std::ptr::NonNull;
use std::sync::Arc;

use once_cell::race::OnceBox;

use super::driver::Driver;
use super::status::OUT_OF_MEMORY;
use super::stream_calls::RawStream;
use super::streams::{OwnedStream, StreamApi};
use crate::deferred::{self, OffProgressThread};
use crate::domain::DomainError;
use crate::memory::{Backing, Memory, MemoryError, MemoryKind, Span};

/// Copies through a driver, for memory that lives as long as `_owner`.
pub(super) struct OnDevice<O: Send + 'static> {
    _owner: OffProgressThread<O>,
    driver: Arc<Driver>,
    /// For the copies of a message that is passed on, and made by the first.
    private_stream: OnceBox<OffProgressThread<OwnedStream>>,
}

impl<O: Send + 'static> OnDevice<O> {
    pub(super) fn new(owner: O, driver: &Arc<Driver>) -> Self {
        let (_owner, driver) = (OffProgressThread::new(owner), Arc::clone(driver));
        Self { _owner, driver, private_stream: OnceBox::new() }
    }

    /// Copies on a stream that has no other work, so that it waits only for these bytes.
    ///
    /// # Safety
    ///
    /// The caller may read `source`, and write as many bytes at `target`.
    unsafe fn copy_privately(&self, source: Span, target: *mut u8) -> Result<(), MemoryError> {
        let make = || OwnedStream::new(&self.driver).map(OffProgressThread::new).map(Box::new);
        let stream = self.private_stream.get_or_try_init(make)?.raw;
        // A NIC may have just written these bytes. Where there is no flush, the copy must do.
        match self.driver.flush_remote_writes() {
            Ok(()) | Err(DomainError::Unsupported { .. } | DomainError::Unavailable { .. }) => {}
            Err(error) => return Err(error.into()),
        }
        // SAFETY: we keep the stream, and the caller vouches for the ranges.
        Ok(unsafe { StreamApi::enter(&self.driver)?.copy_and_wait(source, target, stream) }?)
    }
}

impl<O: Send + Sync + 'static> Backing for OnDevice<O> {
    unsafe fn copy_in(&self, target: *mut u8, source: &[u8]) -> Result<(), MemoryError> {
        if deferred::is_off_default_stream() {
            let source = Span::host(source.as_ptr().cast_mut(), source.len());
            // SAFETY: as below.
            return unsafe { self.copy_privately(source, target) };
        }
        // SAFETY: our caller checked that the range is inside the memory that we keep alive.
        Ok(unsafe { self.driver.copy_in(target, source) }?)
    }

    unsafe fn copy_out(&self, source: *const u8, target: &mut [u8]) -> Result<(), MemoryError> {
        if deferred::is_off_default_stream() {
            let source =
                Span::new(source.cast_mut(), target.len(), MemoryKind::Device(self.driver.device));
            // SAFETY: as in `copy_in`.
            return unsafe { self.copy_privately(source, target.as_mut_ptr()) };
        }
        // SAFETY: as in `copy_in`.
        Ok(unsafe { self.driver.copy_out(source, target) }?)
    }
}

/// What the driver allocated, which is freed on drop.
struct Allocation {
    span: Span,
    driver: Arc<Driver>,
}

impl Allocation {
    fn new(driver: &Arc<Driver>, len: usize, slack: usize) -> Result<Self, MemoryError> {
        // Drivers refuse 0 bytes, and an empty `Memory` still has a real address.
        let total = len.max(1).checked_add(slack).filter(|&total| isize::try_from(total).is_ok());
        let total = total.ok_or(MemoryError::OutOfMemory { len })?;
        let start = driver.allocate(total).map_err(|error| match error {
            DomainError::Call { code: OUT_OF_MEMORY, .. } => MemoryError::OutOfMemory { len },
            other => other.into(),
        })?;
        let span = Span::new(start, total, MemoryKind::Device(driver.device));
        Ok(Self { span, driver: Arc::clone(driver) })
    }

    /// The bytes before the first one that is aligned.
    fn padding(&self, align: usize) -> usize {
        self.span.address().addr().wrapping_neg() % align
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: the driver gave us this address, and the `Memory` that used it is going.
        if let Err(error) = unsafe { self.driver.free(self.span.address()) } {
            let len = self.span.len();
            tracing::error!(%error, len, "device memory is leaked, and keeps its device open");
            std::mem::forget(Arc::clone(&self.driver));
        }
    }
}

pub(super) fn allocate_zeroed(
    driver: &Arc<Driver>,
    len: usize,
    align: usize,
) -> Result<Memory, MemoryError> {
    if !align.is_power_of_two() {
        return Err(MemoryError::BadAlignment(align));
    }
    // Drivers promise 256 bytes but align large blocks much further, and round sizes up to as
    // much as 2 MiB. So slack is asked for only when it proves necessary.
    let mut allocation = Allocation::new(driver, len, 0)?;
    if allocation.padding(align) != 0 {
        drop(allocation);
        allocation = Allocation::new(driver, len, align - 1)?;
    }
    let span = allocation.span;
    let start = NonNull::new(span.address().wrapping_add(allocation.padding(align)))
        .ok_or(MemoryError::Unsuitable("the driver allocated a null address"))?;
    // On the default stream, the fill would wait for the application's kernels and spoil a capture.
    let stream = driver.stream_calls.is_ok().then(|| OwnedStream::new(driver)).transpose()?;
    let raw = stream.as_ref().map_or(RawStream::DEFAULT, |stream| stream.raw);
    // SAFETY: this is the whole of our fresh allocation, and we keep the stream.
    unsafe { driver.zero(span.address(), span.len(), raw)? };
    let backing = OnDevice::new(allocation, driver);
    // SAFETY: the padding is at most the slack, so these are zeroed bytes of the allocation, which
    // the backing owns and nobody else knows. The driver's copies work on any thread.
    Ok(unsafe { Memory::from_raw(start, len, span.kind(), backing) })
}
