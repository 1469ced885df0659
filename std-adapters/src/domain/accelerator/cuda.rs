//! What is CUDA's own: contexts, and its pointer query.

use std::ffi::{c_int, c_uint, c_void};
use std::os::fd::{FromRawFd, OwnedFd};
use std::ptr;

use rustix::io::{FdFlags, fcntl_setfd};

use super::driver::{
    ATTRIBUTE_BUFFER_ID, ATTRIBUTE_SYNC_MEMOPS, Driver, MemoryCalls, Names, Place, Runtime,
};
use super::status::{INVALID_VALUE, NOT_SUPPORTED, check, check_ordinal, check_start, name_of};
use super::stream_calls::{StreamCalls, StreamNames};
use crate::deferred::OffProgressThread;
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
const DEVICE_FLUSH_OPTIONS: c_int = 117;
const DEVICE_WRITE_ORDERING: c_int = 118;
const FLUSH_FROM_HOST: c_int = 1;
const FLUSH_CURRENT_CONTEXT: c_int = 0;
/// As an ordering and as a flush's scope: for the device that has the memory.
const SCOPE_OWNER: c_int = 100;
const CONTEXT_SYNC_MEMOPS: c_uint = 0x80;
const INVALID_CONTEXT: c_int = 201;
const HANDLE_DMABUF: c_int = 1;
/// Map it through PCIe, where a GPU has another way to the host too. Since CUDA 12.8.
const EXPORT_THROUGH_PCIE: u64 = 1;

const NAMES: Names = Names {
    pin: "cuMemHostRegister_v2",
    unpin: "cuMemHostUnregister",
    allocate: "cuMemAlloc_v2",
    free: "cuMemFree_v2",
    fill: "cuMemsetD8Async",
    copy_in: "cuMemcpyHtoD_v2",
    copy_out: "cuMemcpyDtoH_v2",
    synchronize: "cuStreamSynchronize",
};

const STREAM_NAMES: StreamNames = StreamNames {
    create: "cuStreamCreate",
    destroy: "cuStreamDestroy_v2",
    is_capturing: "cuStreamIsCapturing",
    exchange_capture_mode: "cuThreadExchangeStreamCaptureMode",
    wait: "cuStreamWaitEvent",
    copy: "cuMemcpyAsync",
    create_event: "cuEventCreate",
    destroy_event: "cuEventDestroy_v2",
    record: "cuEventRecord",
    query: "cuEventQuery",
};

/// A function that an old driver lacks, which is an error only for those who need it.
type Optional<F> = Result<Function<F>, DomainError>;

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
    name: Optional<unsafe extern "C" fn(*mut u8, c_int, c_int) -> c_int>,
    current_device: Optional<unsafe extern "C" fn(*mut c_int) -> c_int>,
    ask_device: Optional<unsafe extern "C" fn(*mut c_int, c_int, c_int) -> c_int>,
    set_attribute: Optional<unsafe extern "C" fn(*const c_uint, c_int, *const u8) -> c_int>,
    get_flags: Optional<unsafe extern "C" fn(*mut c_uint) -> c_int>,
    /// Since CUDA 12.1.
    set_flags: Optional<unsafe extern "C" fn(c_uint) -> c_int>,
    /// Since CUDA 11.3.
    flush: Optional<unsafe extern "C" fn(c_int, c_int) -> c_int>,
    /// Since CUDA 11.7.
    export: Optional<unsafe extern "C" fn(*mut c_int, *mut u8, usize, c_int, u64) -> c_int>,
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

/// With no `ordinal`, opens the current device.
pub(super) fn open(ordinal: Option<u32>) -> Result<Driver, DomainError> {
    let library = Library::load(name_of(Cuda), "PINLANE_CUDA", &["libcuda.so.1"])?;
    // SAFETY: each function has the type that `cuda.h` declares for it.
    let (memory_calls, stream_calls, calls) = unsafe {
        let calls = Calls {
            name: library.function("cuDeviceGetName"),
            current_device: library.function("cuCtxGetDevice"),
            ask_device: library.function("cuDeviceGetAttribute"),
            set_attribute: library.function("cuPointerSetAttribute"),
            get_flags: library.function("cuCtxGetFlags"),
            set_flags: library.function("cuCtxSetFlags"),
            flush: library.function("cuFlushGPUDirectRDMAWrites"),
            export: library.function("cuMemGetHandleForAddressRange"),
            init: library.function("cuInit")?,
            count_devices: library.function("cuDeviceGetCount")?,
            get_device: library.function("cuDeviceGet")?,
            retain: library.function("cuDevicePrimaryCtxRetain")?,
            release: library.function("cuDevicePrimaryCtxRelease_v2")?,
            push: library.function("cuCtxPushCurrent_v2")?,
            pop: library.function("cuCtxPopCurrent_v2")?,
            query: library.function("cuPointerGetAttributes")?,
        };
        (
            MemoryCalls::load(&library, &NAMES)?,
            StreamCalls::load(&library, Cuda, &STREAM_NAMES),
            calls,
        )
    };
    let (mut count, mut device, mut context) = (0, 0, ptr::null_mut());
    // SAFETY: each call follows those that it depends on, and writes only the local it is given.
    unsafe {
        check_start(Cuda, calls.init.name, (calls.init.call)(0))?;
        check(Cuda, calls.count_devices.name, (calls.count_devices.call)(&mut count))?;
    }
    let ordinal = ordinal.map_or_else(|| calls.current_ordinal(count), Ok)?;
    // SAFETY: as above.
    unsafe {
        let ordinal = check_ordinal(Cuda, ordinal, count)?;
        check(Cuda, calls.get_device.name, (calls.get_device.call)(&mut device, ordinal))?;
        check(Cuda, calls.retain.name, (calls.retain.call)(&mut context, device))?;
    }
    let origin = Origin::current();
    let runtime =
        OffProgressThread::new(Box::new(PrimaryContext { calls, device, context, origin }) as _);
    Ok(Driver {
        device: DeviceId { vendor: Cuda, ordinal },
        calls: memory_calls,
        stream_calls,
        runtime,
        origin,
    })
}

impl Calls {
    /// Which of the `count` devices has this thread's context, or 0 if it has none. Follows `init`.
    fn current_ordinal(&self, count: c_int) -> Result<u32, DomainError> {
        let (ask, mut current, mut device) = (self.current_device.clone()?, 0, 0);
        // SAFETY: the call writes only `current`.
        match unsafe { (ask.call)(&mut current) } {
            INVALID_CONTEXT => return Ok(0),
            code => check(Cuda, ask.name, code)?,
        }
        // The answer is a handle, which need not be the ordinal.
        for ordinal in 0..count {
            // SAFETY: the call writes only `device`.
            let code = unsafe { (self.get_device.call)(&mut device, ordinal) };
            check(Cuda, self.get_device.name, code)?;
            if device == current {
                return Ok(ordinal.cast_unsigned());
            }
        }
        Ok(0)
    }
}

impl PrimaryContext {
    fn attribute(&self, attribute: c_int) -> Result<c_int, DomainError> {
        let (ask, mut value) = (self.calls.ask_device.clone()?, 0);
        // SAFETY: the call writes only `value`.
        check(Cuda, ask.name, unsafe { (ask.call)(&mut value, attribute, self.device) })?;
        Ok(value)
    }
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
        let Ok(export) = &self.calls.export else { return Ok(None) };
        if self.attribute(DEVICE_SUPPORTS_DMABUF)? == 0 {
            return Ok(None);
        }
        let mut fd = -1;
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

    fn name(&self, name: &mut [u8; 256]) -> Result<(), DomainError> {
        let get = self.calls.name.clone()?;
        // SAFETY: the call writes at most the length that it is given.
        check(Cuda, get.name, unsafe { (get.call)(name.as_mut_ptr(), 256, self.device) })
    }

    fn sync_memops(&self, address: *const u8) -> Result<(), DomainError> {
        let set = self.calls.set_attribute.clone()?;
        // SAFETY: the call reads only the value, and `address` is only looked up.
        let code = unsafe { (set.call)(&1, ATTRIBUTE_SYNC_MEMOPS, address) };
        if code != NOT_SUPPORTED {
            return check(Cuda, set.name, code);
        }
        // Memory of the virtual-memory API has no such attribute: only the whole context has.
        let (get, set) = (self.calls.get_flags.clone()?, self.calls.set_flags.clone()?);
        let mut flags = 0;
        // SAFETY: the call writes only `flags`.
        check(Cuda, get.name, unsafe { (get.call)(&mut flags) })?;
        if flags & CONTEXT_SYNC_MEMOPS != 0 {
            return Ok(());
        }
        // SAFETY: the call takes only a number, which it checks.
        check(Cuda, set.name, unsafe { (set.call)(flags | CONTEXT_SYNC_MEMOPS) })
    }

    fn flush_remote_writes(&self) -> Result<(), DomainError> {
        let flush = self.calls.flush.clone()?;
        if self.attribute(DEVICE_WRITE_ORDERING)? >= SCOPE_OWNER {
            return Ok(());
        }
        if self.attribute(DEVICE_FLUSH_OPTIONS)? & FLUSH_FROM_HOST == 0 {
            let request = "flushing remote writes on this device; read a byte of the memory back \
                           through the NIC instead";
            let domain = name_of(Cuda).into();
            return Err(DomainError::Unsupported { domain, request: request.into() });
        }
        // SAFETY: the call takes only numbers, and the context is current.
        check(Cuda, flush.name, unsafe { (flush.call)(FLUSH_CURRENT_CONTEXT, SCOPE_OWNER) })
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
