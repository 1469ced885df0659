//! GPUs, through CUDA or HIP.

mod allocation;
mod cuda;
mod driver;
mod hip;
mod pins;
mod status;

use std::ptr::{self, NonNull};
use std::sync::Arc;

use self::allocation::{OnDevice, allocate_zeroed};
use self::driver::Driver;
use super::{Access, Domain, DomainError, DomainInfo, MemoryKinds, Registration};
use crate::memory::{DeviceId, Memory, MemoryError, MemoryKind, MemorySource, Span, Vendor};

/// One GPU. As a [`Domain`] it pins host memory; as a [`MemorySource`] it gives its own, zeroed.
///
/// It pins only whole pages, for all of its vendor's devices at once, and has no keys. Registering
/// the vendor's own memory does nothing. Every call blocks, works on any thread, and leaves that
/// thread's current context or device as it was. A copy has finished when it returns.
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
        let driver = match vendor {
            Vendor::Cuda => cuda::open(ordinal)?,
            Vendor::Hip => hip::open(ordinal)?,
        };
        let mut info = DomainInfo::new(status::name_of(vendor));
        info.memory_kinds = MemoryKinds::HOST | MemoryKind::Device(driver.device).into();
        Ok(Arc::new(Self { info, driver: Arc::new(driver) }))
    }

    /// Which device this is.
    pub fn device(&self) -> DeviceId {
        self.driver.device
    }

    /// Says whether `address` is in host, device or managed memory, and of which of the vendor's
    /// devices. It is not dereferenced; one that the vendor does not know counts as host memory.
    /// Blocking.
    pub fn classify<T>(&self, address: *const T) -> Result<MemoryKind, DomainError> {
        self.driver.classify(address.cast())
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
        let backing = OnDevice { _owner: Arc::clone(owner), driver: Arc::clone(&self.driver) };
        // SAFETY: the driver gave the kind, our caller vouches for the bytes while the backing
        // holds `owner`, and the driver's copies work on any thread.
        Ok(unsafe { Memory::from_raw(start, len, kind, backing) })
    }
}

impl MemorySource for Accelerator {
    fn allocate(&self, len: usize, align: usize) -> Result<Memory, MemoryError> {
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
        if span.kind() == MemoryKind::Host {
            // SAFETY: our caller keeps the span allocated until `deregister` succeeds.
            unsafe { pins::pin(&self.driver, span)? };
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
