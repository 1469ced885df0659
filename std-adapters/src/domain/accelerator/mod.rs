//! GPUs, through CUDA or HIP.

mod allocation;
mod cuda;
mod driver;
mod events;
mod hip;
mod pins;
mod status;
mod stream_calls;
mod streams;

use std::os::fd::OwnedFd;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use once_cell::race::OnceBox;

use self::allocation::{OnDevice, allocate_zeroed};
use self::driver::Driver;
pub(crate) use self::driver::{BufferId, Current};

pub(crate) use self::events::{Event, EventPool, Parcel};
pub(crate) use self::stream_calls::{RawEvent, RawStream};
pub(crate) use self::streams::{OwnedStream, StreamApi};
use super::{Access, Domain, DomainError, DomainInfo, MemoryKinds, Registration};
use crate::deferred;
use crate::memory::{
    Backing, DeviceId, Memory, MemoryError, MemoryKind, MemorySource, Span, Vendor, page_size,
};

/// Its address is the handle of a registration that has pages in another's pin.
static IN_WIDER_PIN: u8 = 0;

/// One GPU. As a [`Domain`] it pins host memory; as a [`MemorySource`] it gives its own, zeroed.
///
/// It pins the pages that a span touches, for all of its vendor's devices at once, and has no keys.
/// Registering the vendor's own memory does nothing. Every call blocks, works on any thread, and
/// leaves that thread's current context or device as it was. A copy has finished when it returns:
/// for copies that do not block, see [`gpu`](crate::gpu).
///
/// Pages that are pinned already, by another registration or by the application, are left so, and
/// the application must keep its own pinned meanwhile. A span that shares only some of its pages is
/// then in several pins, and CUDA refuses a single copy that crosses from one to the next. When a
/// registration ends, the pages that it pinned and that others still need are pinned anew, and no
/// kernel or copy may use them meanwhile. Whole pages of your own avoid both.
///
/// ```
/// use pinlane::buffer::{Local, Registered};
/// use pinlane::domain::{Accelerator, DomainError};
/// use pinlane::memory::{Memory, MemoryKind, MemorySource, Vendor};
///
/// match Accelerator::open(Vendor::Cuda, 0) {
///     Ok(gpu) => {
///         let on_device = gpu.allocate(4096, 256)?;
///         assert_eq!(gpu.classify(on_device.address())?, MemoryKind::Device(gpu.device()));
///
///         let mut pinned = Registered::<Local>::new(Memory::host(4096)?, &[gpu])?;
///         on_device.copy_out(0, &mut pinned)?;
///     }
///     Err(missing @ DomainError::Unavailable { .. }) => println!("{missing}"),
///     Err(error) => return Err(error.into()),
/// }
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct Accelerator {
    info: DomainInfo,
    driver: Arc<Driver>,
    /// Made on first use.
    events: OnceBox<EventPool>,
}

impl Accelerator {
    /// Opens the device that `vendor` numbers `ordinal`. It stays open until its last handle,
    /// allocation and registration have gone. Blocking.
    ///
    /// | Vendor | Library | Or the path in |
    /// |---|---|---|
    /// | CUDA | `libcuda.so.1`; the device's primary context is used | `PINLANE_CUDA` |
    /// | HIP | `libamdhip64.so.7`, `.6` or `.5`; one that is already loaded wins | `PINLANE_HIP` |
    ///
    /// # Errors
    ///
    /// [`DomainError::Unavailable`] names the library, driver or device that is missing.
    pub fn open(vendor: Vendor, ordinal: u32) -> Result<Arc<Self>, DomainError> {
        Self::open_or_current(vendor, Some(ordinal))
    }

    /// [Opens](Self::open) the device that is current on this thread, or else device 0, as the
    /// vendor's runtime would. A plugin can so avoid making a context on another rank's GPU.
    ///
    /// # Errors
    ///
    /// As for `open`.
    pub fn current(vendor: Vendor) -> Result<Arc<Self>, DomainError> {
        Self::open_or_current(vendor, None)
    }

    fn open_or_current(vendor: Vendor, ordinal: Option<u32>) -> Result<Arc<Self>, DomainError> {
        let driver = match vendor {
            Vendor::Cuda => cuda::open(ordinal)?,
            Vendor::Hip => hip::open(ordinal)?,
        };
        let mut info = DomainInfo::new(status::name_of(vendor));
        info.memory_kinds = MemoryKinds::HOST | MemoryKind::Device(driver.device).into();
        // A pin of host memory goes by address, so it would serve the next memory there.
        info.may_outlive = info.memory_kinds - MemoryKinds::HOST;
        info.pins_for = Some(vendor);
        Ok(Arc::new(Self { info, driver: Arc::new(driver), events: OnceBox::new() }))
    }

    /// Which device this is.
    pub fn device(&self) -> DeviceId {
        self.driver.device
    }

    /// The device's product name, as its driver gives it. Blocking.
    pub fn name(&self) -> Result<String, DomainError> {
        self.driver.name()
    }

    /// Makes what peers have written into this device's memory visible to its kernels and copies.
    ///
    /// A NIC's completion says only that it has sent the bytes on. So call this after learning of a
    /// write or a receive that went straight to the device, and before queueing work that reads
    /// them. It does nothing on a device that orders such writes itself. It blocks for about one
    /// round trip to the device, and waits for no stream.
    ///
    /// # Errors
    ///
    /// [`DomainError::Unsupported`] if the device needs a flush and its driver has none.
    pub fn flush_remote_writes(&self) -> Result<(), DomainError> {
        self.driver.flush_remote_writes()
    }

    /// Makes the device current on this thread until the result is dropped.
    pub(crate) fn enter(&self) -> Result<Current<'_>, DomainError> {
        self.driver.enter()
    }

    /// As [`enter`](Self::enter), for calls on streams and events.
    pub(crate) fn streams(&self) -> Result<StreamApi<'_>, DomainError> {
        StreamApi::enter(&self.driver)
    }

    pub(crate) fn create_stream(&self) -> Result<OwnedStream, DomainError> {
        OwnedStream::new(&self.driver)
    }

    pub(crate) fn events(&self) -> Result<&EventPool, DomainError> {
        self.driver.check_origin()?;
        Ok(self.events.get_or_init(|| Box::new(EventPool::new(&self.driver))))
    }

    /// Whether the driver knows this host address, whoever pinned it.
    pub(crate) fn is_pinned(&self, address: *const u8) -> Result<bool, DomainError> {
        self.driver.is_pinned(address)
    }

    /// Whether some of its pages are in a pin that another registration's end would make anew.
    pub(crate) fn is_in_wider_pin(registration: &Registration) -> bool {
        ptr::addr_eq(registration.handle(), &raw const IN_WIDER_PIN)
    }

    /// Makes the driver's synchronous copies of `span` return only once they have ended.
    pub(crate) fn sync_memops(&self, span: Span) -> Result<(), DomainError> {
        self.driver.sync_memops(span.address())
    }

    /// Says whether `address` is in host, device or managed memory, and of which of the vendor's
    /// devices. It is not dereferenced; one that the vendor does not know counts as host memory.
    /// Blocking.
    pub fn classify<T>(&self, address: *const T) -> Result<MemoryKind, DomainError> {
        self.driver.classify(address.cast())
    }

    /// Which allocation has `address`; `None` if none has, or the library cannot say.
    pub(crate) fn buffer_id(&self, address: *const u8) -> Result<Option<BufferId>, DomainError> {
        self.driver.buffer_id(address)
    }

    /// Copies for memory of this device that `owner` keeps allocated.
    pub(crate) fn backing<O: Send + Sync + 'static>(&self, owner: O) -> impl Backing + use<O> {
        OnDevice::new(owner, &self.driver)
    }

    /// A dma-buf that covers `span`, and how far into it that starts, if the device can make one.
    pub(crate) fn export_dmabuf(&self, span: Span) -> Result<Option<(OwnedFd, u64)>, DomainError> {
        // The host's pages, and no wider: the driver knows only one piece of a virtual allocation.
        let offset = span.address().addr() % page_size();
        let len = (offset + span.len()).next_multiple_of(page_size());
        let pages = Span::new(span.address().wrapping_sub(offset), len, span.kind());
        Ok(self.driver.export_dmabuf(pages)?.map(|fd| (fd, offset as u64)))
    }

    /// Takes over device or managed memory that the application allocated, such as a tensor, so
    /// that it can be registered and copied. The result holds a clone of `owner` for as long as
    /// anything may use the bytes. Blocking.
    ///
    /// # Errors
    ///
    /// [`MemoryError::Unsuitable`] if the first or the last byte is not this device's.
    ///
    /// # Safety
    ///
    /// The `len` bytes at `start` are initialised, lie in one allocation, and stay allocated while
    /// `owner` lives. Until the result is dropped, nothing touches them except through it.
    pub unsafe fn adopt<O: Send + Sync + 'static>(
        &self,
        start: NonNull<u8>,
        len: usize,
        owner: &Arc<O>,
    ) -> Result<Memory, MemoryError> {
        let kind = self.classify(start.as_ptr())?;
        let ours = [MemoryKind::Device(self.device()), MemoryKind::Managed(self.device())];
        let last = start.as_ptr().wrapping_add(len.saturating_sub(1));
        if !ours.contains(&kind) || isize::try_from(len).is_err() || self.classify(last)? != kind {
            return Err(MemoryError::Unsuitable("the range is not in this device's memory"));
        }
        let backing = self.backing(Arc::clone(owner));
        // SAFETY: the driver gave the kind, our caller vouches for the bytes while the backing
        // holds `owner`, and the driver's copies work on any thread.
        Ok(unsafe { Memory::from_raw(start, len, kind, backing) })
    }
}

impl MemorySource for Accelerator {
    fn allocate(&self, len: usize, align: usize) -> Result<Memory, MemoryError> {
        // Buffers that were released, or left by a progress thread, may hold the room that we need.
        deferred::poll_streams();
        deferred::run();
        allocate_zeroed(&self.driver, len, align)
    }
}

// SAFETY: pinning changes no contents, starts no transfer, and involves no peer.
unsafe impl Domain for Accelerator {
    fn info(&self) -> &DomainInfo {
        &self.info
    }

    unsafe fn register(&self, span: Span, _: Access) -> Result<Registration, DomainError> {
        self.driver.check_origin()?;
        // SAFETY: our caller keeps the span allocated until `deregister` succeeds.
        if span.kind() == MemoryKind::Host && unsafe { pins::pin(&self.driver, span)? } {
            return Ok(Registration::new((&raw const IN_WIDER_PIN).cast_mut().cast()));
        }
        Ok(Registration::new(ptr::null_mut()))
    }

    unsafe fn deregister(&self, span: Span, _: &Registration) -> Result<(), DomainError> {
        self.driver.check_origin()?;
        if span.kind() == MemoryKind::Host {
            // SAFETY: `register` pinned this span, and our caller brings each registration once.
            unsafe { pins::unpin(&self.driver, span)? };
        }
        Ok(())
    }
}
