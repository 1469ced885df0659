//! What is HIP's own: the current device, and a pointer query whose answers changed in version 6.

use std::ffi::{c_int, c_uint};
use std::ptr;

use static_assertions::const_assert_eq;

use super::driver::{
    ATTRIBUTE_BUFFER_ID, ATTRIBUTE_SYNC_MEMOPS, Driver, MemoryCalls, Names, Place, Runtime,
};
use super::status::{INVALID_VALUE, check, check_ordinal, check_start, name_of};
use super::stream_calls::{StreamCalls, StreamNames};
use crate::deferred::OffProgressThread;
use crate::domain::DomainError;
use crate::domain::loader::{Function, Library, unavailable};
use crate::fork::Origin;
use crate::memory::Vendor::Hip;
use crate::memory::{DeviceId, MemoryKind};

const SONAMES: [&str; 3] = ["libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so.5"];
const OLDEST_MAJOR: c_int = 5;
const VERSIONS_PER_MAJOR: c_int = 10_000_000;

/// `hipDeviceAttributeHdpMemFlushCntl`.
const DEVICE_FLUSH_REGISTER: c_int = 10_005;

const NAMES: Names = Names {
    pin: "hipHostRegister",
    unpin: "hipHostUnregister",
    allocate: "hipMalloc",
    free: "hipFree",
    fill: "hipMemsetD8Async",
    copy_in: "hipMemcpyHtoD",
    copy_out: "hipMemcpyDtoH",
    synchronize: "hipStreamSynchronize",
};

const STREAM_NAMES: StreamNames = StreamNames {
    create: "hipStreamCreateWithFlags",
    destroy: "hipStreamDestroy",
    is_capturing: "hipStreamIsCapturing",
    exchange_capture_mode: "hipThreadExchangeStreamCaptureMode",
    wait: "hipStreamWaitEvent",
    copy: "hipMemcpyAsync",
    create_event: "hipEventCreateWithFlags",
    destroy_event: "hipEventDestroy",
    record: "hipEventRecord",
    query: "hipEventQuery",
};

/// A `hipPointerAttribute_t`.
#[derive(Default)]
#[repr(C)]
struct Attributes {
    memory_type: c_int,
    device: c_int,
    device_address: usize,
    host_address: usize,
    is_managed: c_int,
    allocation_flags: c_uint,
}

const_assert_eq!(size_of::<Attributes>(), 16 + 2 * size_of::<usize>());

type AskDevice = unsafe extern "C" fn(*mut *mut c_uint, c_int, c_int) -> c_int;
type Getter = Function<unsafe extern "C" fn(*mut c_int) -> c_int>;

#[derive(Debug)]
struct Calls {
    count_devices: Getter,
    version: Getter,
    get_device: Getter,
    set_device: Function<unsafe extern "C" fn(c_int) -> c_int>,
    query: Function<unsafe extern "C" fn(*mut Attributes, *const u8) -> c_int>,
    /// Without it, device memory is not kept in a cache.
    query_one: Option<Function<unsafe extern "C" fn(*mut u64, c_int, *const u8) -> c_int>>,
    take_last_error: Function<unsafe extern "C" fn() -> c_int>,
    name: Result<Function<unsafe extern "C" fn(*mut u8, c_int, c_int) -> c_int>, DomainError>,
    /// Declared with an `int *`, through which it writes a pointer for a register's attribute.
    ask_device: Result<Function<AskDevice>, DomainError>,
    /// Early releases of version 5 lack it.
    set_attribute: Option<Function<unsafe extern "C" fn(*const c_uint, c_int, *const u8) -> c_int>>,
}

#[derive(Debug)]
struct Device {
    calls: Calls,
    ordinal: c_int,
    major: c_int,
}

/// With no `ordinal`, opens the current device.
pub(super) fn open(ordinal: Option<u32>) -> Result<Driver, DomainError> {
    let library = Library::load(name_of(Hip), "PINLANE_HIP", &SONAMES)?;
    // SAFETY: each function has the type that `hip_runtime_api.h` declares for it.
    let (memory_calls, stream_calls, calls) = unsafe {
        let calls = Calls {
            count_devices: library.function("hipGetDeviceCount")?,
            version: library.function("hipRuntimeGetVersion")?,
            get_device: library.function("hipGetDevice")?,
            set_device: library.function("hipSetDevice")?,
            query: library.function("hipPointerGetAttributes")?,
            query_one: library.function("hipPointerGetAttribute").ok(),
            take_last_error: library.function("hipGetLastError")?,
            name: library.function("hipDeviceGetName"),
            ask_device: library.function("hipDeviceGetAttribute"),
            set_attribute: library.function("hipPointerSetAttribute").ok(),
        };
        (
            MemoryCalls::load(&library, &NAMES)?,
            StreamCalls::load(&library, Hip, &STREAM_NAMES),
            calls,
        )
    };
    let (mut count, mut version) = (0, 0);
    // SAFETY: each call writes only the local that it is given.
    unsafe {
        check_start(Hip, calls.count_devices.name, (calls.count_devices.call)(&mut count))?;
        check(Hip, calls.version.name, (calls.version.call)(&mut version))?;
    }
    let major = version / VERSIONS_PER_MAJOR;
    if major < OLDEST_MAJOR {
        let reason = format!("its library has version {version}, and {OLDEST_MAJOR}.0 is needed");
        return Err(unavailable(name_of(Hip), reason));
    }
    let mut current = 0;
    if ordinal.is_none() {
        // SAFETY: the call writes only `current`.
        check(Hip, calls.get_device.name, unsafe { (calls.get_device.call)(&mut current) })?;
    }
    let ordinal = ordinal.unwrap_or(current.cast_unsigned());
    let runtime = Box::new(Device { calls, ordinal: check_ordinal(Hip, ordinal, count)?, major });
    let (device, runtime) =
        (DeviceId { vendor: Hip, ordinal }, OffProgressThread::new(runtime as _));
    Ok(Driver { device, calls: memory_calls, stream_calls, runtime, origin: Origin::current() })
}

impl Device {
    fn switch(&self, from: c_int, to: c_int) -> Result<(), DomainError> {
        if from == to {
            return Ok(());
        }
        // SAFETY: the call takes only a number, which it checks.
        check(Hip, self.calls.set_device.name, unsafe { (self.calls.set_device.call)(to) })
    }
}

impl Runtime for Device {
    fn enter(&self) -> Result<c_int, DomainError> {
        let (get_device, mut previous) = (self.calls.get_device, 0);
        // SAFETY: the call writes only `previous`.
        check(Hip, get_device.name, unsafe { (get_device.call)(&mut previous) })?;
        self.switch(previous, self.ordinal)?;
        Ok(previous)
    }

    fn leave(&self, previous: c_int) -> Result<(), DomainError> {
        self.switch(self.ordinal, previous)
    }

    fn locate(&self, address: *const u8) -> Result<Place, DomainError> {
        let mut found = Attributes::default();
        // SAFETY: the call writes only `found`, and `address` is only looked up.
        let code = unsafe { (self.calls.query.call)(&mut found, address) };
        if code == INVALID_VALUE {
            // That is how some versions say "host". Left in place, the error would be blamed on
            // the application's next kernel launch.
            // SAFETY: the call takes nothing, and resets only this thread's last error.
            unsafe { (self.calls.take_last_error.call)() };
            return Ok(Place::Unknown);
        }
        check(Hip, self.calls.query.name, code)?;
        let device = DeviceId { vendor: Hip, ordinal: found.device.cast_unsigned() };
        // Version 5: host 0, device 1. Later: unregistered 0, host 1, device 2, managed 3.
        Ok(match (self.major, found.memory_type) {
            _ if found.is_managed != 0 => Place::Known(MemoryKind::Managed(device)),
            (6.., 3) => Place::Known(MemoryKind::Managed(device)),
            (6.., 0) => Place::Unknown,
            (_, 0) | (6.., 1) => Place::Known(MemoryKind::Host),
            _ => Place::Known(MemoryKind::Device(device)),
        })
    }

    fn buffer_id(&self, address: *const u8) -> Result<u64, DomainError> {
        let (Some(query), mut id) = (self.calls.query_one, 0) else { return Ok(0) };
        // SAFETY: the call writes at most the eight bytes of `id`, and `address` is only looked up.
        let code = unsafe { (query.call)(&mut id, ATTRIBUTE_BUFFER_ID, address) };
        if code == INVALID_VALUE {
            // SAFETY: as in `locate`.
            unsafe { (self.calls.take_last_error.call)() };
            return Ok(0);
        }
        check(Hip, query.name, code).map(|()| id)
    }

    fn name(&self, name: &mut [u8; 256]) -> Result<(), DomainError> {
        let get = self.calls.name.clone()?;
        // SAFETY: the call writes at most the length that it is given.
        check(Hip, get.name, unsafe { (get.call)(name.as_mut_ptr(), 256, self.ordinal) })
    }

    fn sync_memops(&self, address: *const u8) -> Result<(), DomainError> {
        let Some(set) = self.calls.set_attribute else { return Ok(()) };
        // SAFETY: the call reads only the value, and `address` is only looked up.
        check(Hip, set.name, unsafe { (set.call)(&1, ATTRIBUTE_SYNC_MEMOPS, address) })
    }

    /// HIP has no call for this. Writes from PCIe wait in the host data path, which its runtime
    /// flushes through this register. A device that has none to flush gives null.
    fn flush_remote_writes(&self) -> Result<(), DomainError> {
        let (ask, mut register) = (self.calls.ask_device.clone()?, ptr::null_mut());
        // SAFETY: the call writes only `register`.
        let code = unsafe { (ask.call)(&mut register, DEVICE_FLUSH_REGISTER, self.ordinal) };
        check(Hip, ask.name, code)?;
        if !register.is_null() {
            // SAFETY: the runtime keeps the register mapped for the life of the process, for any
            // thread to write. The read returns only once the write has reached the device.
            unsafe {
                register.write_volatile(1);
                register.read_volatile();
            }
        }
        Ok(())
    }

    fn forget_not_ready(&self) {
        // Before version 7 it counts as an error, which the next kernel launch would be blamed for.
        if self.major < 7 {
            // SAFETY: as in `locate`.
            unsafe { (self.calls.take_last_error.call)() };
        }
    }
}
