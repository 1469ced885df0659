//! One device's memory calls. CUDA and HIP give them different names and the same signatures.

use std::ffi::{CStr, c_int, c_uint};
use std::fmt::Debug;
use std::marker::PhantomData;
use std::num::NonZeroU64;
use std::os::fd::OwnedFd;
use std::ptr;

use super::status::{check, name_of};
use super::stream_calls::{RawStream, StreamCalls};
use crate::deferred::OffProgressThread;
use crate::domain::DomainError;
use crate::domain::loader::{Function, Library};
use crate::fork::Origin;
use crate::memory::{DeviceId, MemoryKind, Span};

/// Pinned for every device, not only the current one.
const PIN_PORTABLE: c_uint = 1;
/// Kernels can use the memory directly.
const PIN_MAPPED: c_uint = 2;
const CAPTURE_MODE_RELAXED: c_int = 2;

// The numbers of the pointer attributes, which both vendors share.
pub(super) const ATTRIBUTE_SYNC_MEMOPS: c_int = 6;
pub(super) const ATTRIBUTE_BUFFER_ID: c_int = 7;

/// Tells an allocation from every other in the process, even from a later one at its address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct BufferId(NonZeroU64);

/// What the driver knows of an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Place {
    Unknown,
    Known(MemoryKind),
}

/// What a vendor does in its own way.
pub(super) trait Runtime: Debug + Send + Sync {
    /// Makes the device current on this thread, and returns what `leave` needs to undo that.
    fn enter(&self) -> Result<c_int, DomainError>;

    /// Makes current what was so before the matching `enter`.
    fn leave(&self, entered: c_int) -> Result<(), DomainError>;

    /// Says where `address` lies. Called between `enter` and `leave`.
    fn locate(&self, address: *const u8) -> Result<Place, DomainError>;

    /// The buffer id of `address`, or 0. Called between `enter` and `leave`.
    fn buffer_id(&self, address: *const u8) -> Result<u64, DomainError>;

    /// A dma-buf of these whole pages of the device's memory, if it can make them. Called between
    /// `enter` and `leave`.
    fn export_dmabuf(&self, _pages: Span) -> Result<Option<OwnedFd>, DomainError> {
        Ok(None)
    }

    /// Writes the device's name, and a zero after it if there is room.
    fn name(&self, name: &mut [u8; 256]) -> Result<(), DomainError>;

    /// Sets `SYNC_MEMOPS` for the allocation that has `address`. Called between `enter` and `leave`.
    fn sync_memops(&self, address: *const u8) -> Result<(), DomainError>;

    /// Called between `enter` and `leave`.
    fn flush_remote_writes(&self) -> Result<(), DomainError>;

    /// Follows a query that said "not ready".
    fn forget_not_ready(&self) {}
}

/// A device that is current on this thread, until this is dropped.
#[derive(Debug)]
pub(crate) struct Current<'a> {
    pub(super) driver: &'a Driver,
    entered: c_int,
    /// The thread's own stream capture mode, once a call has had to relax it.
    capture_mode: Option<c_int>,
    on_one_thread: PhantomData<*const ()>,
}

impl Current<'_> {
    /// In the default mode, a call that may wait for the device, or a query of an event, spoils any
    /// graph that a thread is capturing.
    pub(super) fn relax_capture_mode(&mut self) -> Result<(), DomainError> {
        if self.capture_mode.is_none() {
            self.capture_mode = self.exchange_capture_mode(CAPTURE_MODE_RELAXED)?;
        }
        Ok(())
    }

    /// Gives the mode before, unless the library is too old to have one.
    fn exchange_capture_mode(&self, mut mode: c_int) -> Result<Option<c_int>, DomainError> {
        let Ok(calls) = &self.driver.stream_calls else { return Ok(None) };
        let exchange = calls.exchange_capture_mode;
        // SAFETY: the call reads and writes only `mode`.
        check(self.driver.device.vendor, exchange.name, unsafe { (exchange.call)(&mut mode) })?;
        Ok(Some(mode))
    }
}

impl Drop for Current<'_> {
    fn drop(&mut self) {
        // The work is done, so an error here would lose what it allocated or pinned.
        if let Some(Err(error)) = self.capture_mode.map(|mode| self.exchange_capture_mode(mode)) {
            tracing::error!(%error, "cannot restore this thread's stream capture mode");
        }
        if let Err(error) = self.driver.runtime.leave(self.entered) {
            tracing::error!(%error, "cannot restore this thread's current device");
        }
    }
}

/// A vendor's names for the [`MemoryCalls`].
pub(super) struct Names {
    pub(super) pin: &'static str,
    pub(super) unpin: &'static str,
    pub(super) allocate: &'static str,
    pub(super) free: &'static str,
    pub(super) fill: &'static str,
    pub(super) copy_in: &'static str,
    pub(super) copy_out: &'static str,
    pub(super) synchronize: &'static str,
}

/// A `CUdeviceptr` is an integer as wide as a pointer, and is passed as one.
#[derive(Debug)]
pub(super) struct MemoryCalls {
    pin: Function<unsafe extern "C" fn(*mut u8, usize, c_uint) -> c_int>,
    unpin: Function<unsafe extern "C" fn(*mut u8) -> c_int>,
    allocate: Function<unsafe extern "C" fn(*mut *mut u8, usize) -> c_int>,
    free: Function<unsafe extern "C" fn(*mut u8) -> c_int>,
    fill: Function<unsafe extern "C" fn(*mut u8, u8, usize, RawStream) -> c_int>,
    copy_in: Function<unsafe extern "C" fn(*mut u8, *const u8, usize) -> c_int>,
    copy_out: Function<unsafe extern "C" fn(*mut u8, *const u8, usize) -> c_int>,
    pub(super) synchronize: Function<unsafe extern "C" fn(RawStream) -> c_int>,
}

impl MemoryCalls {
    /// # Safety
    ///
    /// In `library`, each of `names` has the signature and the meaning of its field.
    pub(super) unsafe fn load(library: &Library, names: &Names) -> Result<Self, DomainError> {
        // SAFETY: the caller vouches for each signature.
        unsafe {
            Ok(Self {
                pin: library.function(names.pin)?,
                unpin: library.function(names.unpin)?,
                allocate: library.function(names.allocate)?,
                free: library.function(names.free)?,
                fill: library.function(names.fill)?,
                copy_in: library.function(names.copy_in)?,
                copy_out: library.function(names.copy_out)?,
                synchronize: library.function(names.synchronize)?,
            })
        }
    }
}

/// An open device. Each method works on any thread, and leaves its current device as it was.
#[derive(Debug)]
pub(super) struct Driver {
    pub(super) device: DeviceId,
    pub(super) calls: MemoryCalls,
    /// A library without them still pins and allocates.
    pub(super) stream_calls: Result<StreamCalls, DomainError>,
    /// Letting go of the last hold on a context waits for the device.
    pub(super) runtime: OffProgressThread<Box<dyn Runtime>>,
    pub(super) origin: Origin,
}

impl Driver {
    /// A forked child shares its parent's queues to the device, and lacks the driver's threads.
    pub(super) fn check_origin(&self) -> Result<(), DomainError> {
        DomainError::check_origin(self.origin, name_of(self.device.vendor))
    }

    fn on_device<T>(
        &self,
        work: impl FnOnce() -> Result<T, DomainError>,
    ) -> Result<T, DomainError> {
        let _current = self.enter()?;
        work()
    }

    /// As `on_device`, for work that may wait for the device.
    fn blocking(&self, work: impl FnOnce() -> Result<(), DomainError>) -> Result<(), DomainError> {
        let mut current = self.enter()?;
        current.relax_capture_mode()?;
        work()
    }

    pub(super) fn enter(&self) -> Result<Current<'_>, DomainError> {
        self.check_origin()?;
        let entered = self.runtime.enter()?;
        Ok(Current { driver: self, entered, capture_mode: None, on_one_thread: PhantomData })
    }

    pub(super) fn name(&self) -> Result<String, DomainError> {
        let mut name = [0; 256];
        self.check_origin().and_then(|()| self.runtime.name(&mut name))?;
        let name = CStr::from_bytes_until_nul(&name).map_or(&name[..], CStr::to_bytes);
        Ok(String::from_utf8_lossy(name).into_owned())
    }

    pub(super) fn sync_memops(&self, address: *const u8) -> Result<(), DomainError> {
        self.blocking(|| self.runtime.sync_memops(address))
    }

    pub(super) fn flush_remote_writes(&self) -> Result<(), DomainError> {
        self.on_device(|| self.runtime.flush_remote_writes())
    }

    fn call<F: Copy>(
        &self,
        function: Function<F>,
        call: impl FnOnce(F) -> c_int,
    ) -> Result<(), DomainError> {
        self.blocking(|| check(self.device.vendor, function.name, call(function.call)))
    }

    /// As `call`, for a write to the device on `stream`. That may return with its DMA still running,
    /// and a NIC that reads the memory next would not wait for it.
    ///
    /// # Safety
    ///
    /// `stream` is live, and this device's.
    unsafe fn write<F: Copy>(
        &self,
        stream: RawStream,
        function: Function<F>,
        call: impl FnOnce(F) -> c_int,
    ) -> Result<(), DomainError> {
        let (vendor, synchronize) = (self.device.vendor, self.calls.synchronize);
        self.blocking(|| {
            check(vendor, function.name, call(function.call))?;
            // SAFETY: the caller vouches for the stream, whose device is current.
            check(vendor, synchronize.name, unsafe { (synchronize.call)(stream) })
        })
    }

    pub(super) fn export_dmabuf(&self, pages: Span) -> Result<Option<OwnedFd>, DomainError> {
        self.on_device(|| self.runtime.export_dmabuf(pages))
    }

    pub(super) fn classify(&self, address: *const u8) -> Result<MemoryKind, DomainError> {
        Ok(match self.on_device(|| self.runtime.locate(address))? {
            Place::Unknown => MemoryKind::Host,
            Place::Known(kind) => kind,
        })
    }

    /// Whether the driver knows this host address, whoever pinned it.
    pub(super) fn is_pinned(&self, address: *const u8) -> Result<bool, DomainError> {
        Ok(self.on_device(|| self.runtime.locate(address))? != Place::Unknown)
    }

    pub(super) fn buffer_id(&self, address: *const u8) -> Result<Option<BufferId>, DomainError> {
        Ok(NonZeroU64::new(self.on_device(|| self.runtime.buffer_id(address))?).map(BufferId))
    }

    /// # Safety
    ///
    /// `span` is host memory that stays allocated until it has been unpinned.
    pub(super) unsafe fn pin(&self, span: Span) -> Result<(), DomainError> {
        let flags = PIN_PORTABLE | PIN_MAPPED;
        // SAFETY: the caller vouches for the span.
        self.call(self.calls.pin, |pin| unsafe { pin(span.address(), span.len(), flags) })
    }

    /// # Safety
    ///
    /// `span` is pinned, by our `pin`.
    pub(super) unsafe fn unpin(&self, span: Span) -> Result<(), DomainError> {
        // SAFETY: the caller vouches for the span.
        self.call(self.calls.unpin, |unpin| unsafe { unpin(span.address()) })
    }

    /// Allocates `len` bytes that are not initialised.
    pub(super) fn allocate(&self, len: usize) -> Result<*mut u8, DomainError> {
        let mut start = ptr::null_mut();
        // SAFETY: the call writes only `start`.
        self.call(self.calls.allocate, |allocate| unsafe { allocate(&mut start, len) })?;
        Ok(start)
    }

    /// # Safety
    ///
    /// Our `allocate` gave `start`, which nothing uses from now on.
    pub(super) unsafe fn free(&self, start: *mut u8) -> Result<(), DomainError> {
        // SAFETY: the caller gives up the allocation.
        self.call(self.calls.free, |free| unsafe { free(start) })
    }

    /// # Safety
    ///
    /// The caller may write `len` bytes of the device's memory at `target`, and `stream` is live and
    /// this device's.
    pub(super) unsafe fn zero(
        &self,
        target: *mut u8,
        len: usize,
        stream: RawStream,
    ) -> Result<(), DomainError> {
        // SAFETY: the caller vouches for the range and the stream.
        unsafe { self.write(stream, self.calls.fill, |fill| fill(target, 0, len, stream)) }
    }

    /// # Safety
    ///
    /// The caller may write `source.len()` bytes of the device's memory at `target`.
    pub(super) unsafe fn copy_in(&self, target: *mut u8, source: &[u8]) -> Result<(), DomainError> {
        let (start, len) = (source.as_ptr(), source.len());
        // SAFETY: the caller vouches for the target, the source is read before this returns, and the
        // default stream is always live.
        unsafe {
            self.write(RawStream::DEFAULT, self.calls.copy_in, |copy| copy(target, start, len))
        }
    }

    /// # Safety
    ///
    /// The caller may read `target.len()` bytes of the device's memory at `source`.
    pub(super) unsafe fn copy_out(
        &self,
        source: *const u8,
        target: &mut [u8],
    ) -> Result<(), DomainError> {
        let (start, len) = (target.as_mut_ptr(), target.len());
        // SAFETY: the caller vouches for the source, and the target is filled before this returns.
        self.call(self.calls.copy_out, |copy| unsafe { copy(start, source, len) })
    }
}
