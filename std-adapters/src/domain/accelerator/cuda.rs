//! What is CUDA's own: contexts, and its pointer query.

use std::ffi::{c_int, c_uint, c_void};
use std::os::fd::{FromRawFd, OwnedFd};
use std::ptr;

use rustix::io::{FdFlags, fcntl_setfd};

use super::driver::{ATTRIBUTE_BUFFER_ID, Driver, MemoryCalls, Names, Place, Runtime};
use super::status::{INVALID_VALUE, check, check_ordinal, check_start, name_of};
use crate::domain::DomainError;
use crate::domain::loader::{Function, Library};
use crate::fork::Origin;
use crate::memory::Vendor::Cuda;
use crate::memory::{DeviceId, MemoryKind, Span};

const ATTRIBUTE_MEMORY_TYPE: c_int = 2;
const ATTRIBUTE_IS_MANAGED: c_int = 8;
const ATTRIBUTE_DEVICE_ORDINAL: c_int = 9;
const TYPE_UNKNOWN: c_uint = 0;
const TYPE_HOST: c_uint = 1;
const DEVICE_SUPPORTS_DMABUF: c_int = 124;
const HANDLE_DMABUF: c_int = 1;
/// Map it through PCIe, where a GPU has another way to the host too. Since CUDA 12.8.
const EXPORT_THROUGH_PCIE: u64 = 1;

const NAMES: Names = Names {
    pin: "cuMemHostRegister_v2",
    unpin: "cuMemHostUnregister",
    allocate: "cuMemAlloc_v2",
    free: "cuMemFree_v2",
    fill: "cuMemsetD8_v2",
    copy_in: "cuMemcpyHtoD_v2",
    copy_out: "cuMemcpyDtoH_v2",
    synchronize: "cuStreamSynchronize",
};

type Context = *mut c_void;

#[derive(Debug)]
struct Calls {
    init: Function<unsafe extern "C" fn(c_uint) -> c_int>,
    count_devices: Function<unsafe extern "C" fn(*mut c_int) -> c_int>,
    get_device: Function<unsafe extern "C" fn(*mut c_int, c_int) -> c_int>,
    retain: Function<unsafe extern "C" fn(*mut Context, c_int) -> c_int>,
    release: Function<unsafe extern "C" fn(c_int) -> c_int>,
    push: Function<unsafe extern "C" fn(Context) -> c_int>,
    pop: Function<unsafe extern "C" fn(*mut Context) -> c_int>,
    query: Function<unsafe extern "C" fn(c_uint, *mut c_int, *mut *mut c_uint, *const u8) -> c_int>,
    /// Since CUDA 11.7.
    dmabuf: Option<DmabufCalls>,
}

#[derive(Debug)]
struct DmabufCalls {
    ask_device: Function<unsafe extern "C" fn(*mut c_int, c_int, c_int) -> c_int>,
    export: Function<unsafe extern "C" fn(*mut c_int, *mut u8, usize, c_int, u64) -> c_int>,
}

/// A hold on a device's primary context, the one that the CUDA runtime uses too.
#[derive(Debug)]
struct PrimaryContext {
    calls: Calls,
    device: c_int,
    context: Context,
    origin: Origin,
}

// SAFETY: the driver is thread-safe, and a context may be current on many threads at once.
unsafe impl Send for PrimaryContext {}
// SAFETY: as for `Send`.
unsafe impl Sync for PrimaryContext {}

pub(super) fn open(ordinal: u32) -> Result<Driver, DomainError> {
    let library = Library::load(name_of(Cuda), "PINLANE_CUDA", &["libcuda.so.1"])?;
    // SAFETY: each function has the type that `cuda.h` declares for it.
    let (memory_calls, calls) = unsafe {
        let ask_device = library.function("cuDeviceGetAttribute").ok();
        let export = library.function("cuMemGetHandleForAddressRange").ok();
        let calls = Calls {
            dmabuf: ask_device
                .zip(export)
                .map(|(ask_device, export)| DmabufCalls { ask_device, export }),
            init: library.function("cuInit")?,
            count_devices: library.function("cuDeviceGetCount")?,
            get_device: library.function("cuDeviceGet")?,
            retain: library.function("cuDevicePrimaryCtxRetain")?,
            release: library.function("cuDevicePrimaryCtxRelease_v2")?,
            push: library.function("cuCtxPushCurrent_v2")?,
            pop: library.function("cuCtxPopCurrent_v2")?,
            query: library.function("cuPointerGetAttributes")?,
        };
        (MemoryCalls::load(&library, &NAMES)?, calls)
    };
    let (mut count, mut device, mut context) = (0, 0, ptr::null_mut());
    // SAFETY: each call follows those that it depends on, and writes only the local it is given.
    unsafe {
        check_start(Cuda, calls.init.name, (calls.init.call)(0))?;
        check(Cuda, calls.count_devices.name, (calls.count_devices.call)(&mut count))?;
        let ordinal = check_ordinal(Cuda, ordinal, count)?;
        check(Cuda, calls.get_device.name, (calls.get_device.call)(&mut device, ordinal))?;
        check(Cuda, calls.retain.name, (calls.retain.call)(&mut context, device))?;
    }
    let origin = Origin::current();
    let runtime = Box::new(PrimaryContext { calls, device, context, origin });
    Ok(Driver { device: DeviceId { vendor: Cuda, ordinal }, calls: memory_calls, runtime, origin })
}

impl Runtime for PrimaryContext {
    fn enter(&self) -> Result<c_int, DomainError> {
        // SAFETY: we hold the context until we are dropped.
        check(Cuda, self.calls.push.name, unsafe { (self.calls.push.call)(self.context) })?;
        // The driver's own stack remembers what was current.
        Ok(0)
    }

    fn leave(&self, _: c_int) -> Result<(), DomainError> {
        let mut popped = ptr::null_mut();
        // SAFETY: the call writes only `popped`.
        check(Cuda, self.calls.pop.name, unsafe { (self.calls.pop.call)(&mut popped) })
    }

    fn locate(&self, address: *const u8) -> Result<Place, DomainError> {
        let mut wanted = [ATTRIBUTE_MEMORY_TYPE, ATTRIBUTE_IS_MANAGED, ATTRIBUTE_DEVICE_ORDINAL];
        let mut answers = [0; 3];
        let mut places = answers.each_mut().map(ptr::from_mut);
        // SAFETY: each attribute has a place of four bytes, and `address` is only looked up.
        let code = unsafe {
            (self.calls.query.call)(3, wanted.as_mut_ptr(), places.as_mut_ptr(), address)
        };
        if code == INVALID_VALUE {
            return Ok(Place::Unknown);
        }
        check(Cuda, self.calls.query.name, code)?;
        let [memory_type, is_managed, ordinal] = answers;
        let device = DeviceId { vendor: Cuda, ordinal };
        Ok(match memory_type {
            _ if is_managed != 0 => Place::Known(MemoryKind::Managed(device)),
            TYPE_UNKNOWN => Place::Unknown,
            TYPE_HOST => Place::Known(MemoryKind::Host),
            _ => Place::Known(MemoryKind::Device(device)),
        })
    }

    fn buffer_id(&self, address: *const u8) -> Result<u64, DomainError> {
        let (mut wanted, mut id) = (ATTRIBUTE_BUFFER_ID, 0u64);
        let mut place = ptr::from_mut(&mut id).cast();
        // SAFETY: the attribute has a place of eight bytes, and `address` is only looked up.
        match unsafe { (self.calls.query.call)(1, &mut wanted, &mut place, address) } {
            INVALID_VALUE => Ok(0),
            code => check(Cuda, self.calls.query.name, code).map(|()| id),
        }
    }

    fn export_dmabuf(&self, pages: Span) -> Result<Option<OwnedFd>, DomainError> {
        let Some(DmabufCalls { ask_device, export }) = &self.calls.dmabuf else { return Ok(None) };
        let (mut is_supported, mut fd) = (0, -1);
        // SAFETY: the call writes only `is_supported`.
        let code =
            unsafe { (ask_device.call)(&mut is_supported, DEVICE_SUPPORTS_DMABUF, self.device) };
        check(Cuda, ask_device.name, code)?;
        if is_supported == 0 {
            return Ok(None);
        }
        let mut attempt = |flags| {
            // SAFETY: the call writes only `fd`, and the pages are only looked up.
            let code = unsafe {
                (export.call)(&mut fd, pages.address(), pages.len(), HANDLE_DMABUF, flags)
            };
            check(Cuda, export.name, code)
        };
        // In the order in which libfabric tries them when it exports for itself.
        attempt(EXPORT_THROUGH_PCIE).or_else(|_| attempt(0))?;
        // SAFETY: the driver has just opened it for us.
        let fd = unsafe { OwnedFd::from_raw_fd(fd) };
        // It fails only for a descriptor that is not open.
        let _ = fcntl_setfd(&fd, FdFlags::CLOEXEC);
        Ok(Some(fd))
    }
}

impl Drop for PrimaryContext {
    fn drop(&mut self) {
        if self.origin.is_inherited() {
            return;
        }
        // SAFETY: this undoes our one retain. Every allocation and pin of ours holds us alive.
        let code = unsafe { (self.calls.release.call)(self.device) };
        if let Err(error) = check(Cuda, self.calls.release.name, code) {
            tracing::error!(%error, "a hold on the primary context is leaked");
        }
    }
}
