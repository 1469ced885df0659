//! The calls into `libugni`, one at a time.

use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::MutexGuard;

use super::job::Credentials;
use crate::domain::DomainError;
use crate::domain::loader::{Function, Library, unavailable};
use crate::fork::{Origin, PerProcess};
use crate::memory::Span;

/// The domain's name, in its errors too.
pub(super) const NAME: &str = "ugni";

const SUCCESS: c_int = 0;
const NOT_DONE: c_int = 1;
const ERROR_RESOURCE: c_int = 3;
const PERMISSION_ERROR: c_int = 5;
/// The names of the return codes, from 0.
const CODES: [&str; 14] = [
    "SUCCESS",
    "NOT_DONE",
    "INVALID_PARAM",
    "ERROR_RESOURCE",
    "TIMEOUT",
    "PERMISSION_ERROR",
    "DESCRIPTOR_ERROR",
    "ALIGNMENT_ERROR",
    "INVALID_STATE",
    "NO_MATCH",
    "SIZE_ERROR",
    "TRANSACTION_ERROR",
    "ILLEGAL_OP",
    "ERROR_NOMEM",
];

const MODE_FORK_FULLCOPY: u32 = 0x2;
/// Without this, some errors kill the process.
const MODE_ERR_NO_KILL: u32 = 0x8;
const MODE_FAST_DATAGRAM_POLL: u32 = 0x20;
const MODE_FMA_SHARED: u32 = 0x2_0000;
const MODE_CACHED_AMO_ENABLED: u32 = 0x4_0000;
const MODES: u32 = MODE_FORK_FULLCOPY
    | MODE_ERR_NO_KILL
    | MODE_FAST_DATAGRAM_POLL
    | MODE_FMA_SHARED
    | MODE_CACHED_AMO_ENABLED;

const MEM_READ_ONLY: u32 = 0x1;
const MEM_RELAXED_PI_ORDERING: u32 = 0x100;
const NO_VMDH_INDEX: u32 = u32::MAX;

/// A signal interrupts attaching, which is then tried again.
const ATTACH_ATTEMPTS: usize = 8;

/// A `gni_mem_handle_t`.
pub(super) type MemoryHandle = [u64; 2];
type Handle = *mut c_void;
type MemRegister =
    unsafe extern "C" fn(Handle, u64, u64, Handle, u32, u32, *mut MemoryHandle) -> c_int;

/// The library is not thread-safe, and Cray does not promise that two handles are independent.
fn take_turn() -> MutexGuard<'static, ()> {
    static TURN: PerProcess<()> = PerProcess::new();
    TURN.lock()
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Calls {
    count_devices: Function<unsafe extern "C" fn(*mut c_int) -> c_int>,
    list_devices: Function<unsafe extern "C" fn(c_int, *mut c_int) -> c_int>,
    create: Function<unsafe extern "C" fn(u32, u8, u32, u32, *mut Handle) -> c_int>,
    attach: Function<unsafe extern "C" fn(Handle, u32, *mut u32, *mut Handle) -> c_int>,
    destroy: Function<unsafe extern "C" fn(Handle) -> c_int>,
    register: Function<MemRegister>,
    deregister: Function<unsafe extern "C" fn(Handle, *mut MemoryHandle) -> c_int>,
}

impl Calls {
    pub(super) fn load() -> Result<Self, DomainError> {
        let library = Library::load(NAME, "PINLANE_UGNI", &["libugni.so.0"])?;
        // SAFETY: each field has the type that `gni_pub.h` declares for its function.
        unsafe {
            Ok(Self {
                count_devices: library.function("GNI_GetNumLocalDevices")?,
                list_devices: library.function("GNI_GetLocalDeviceIds")?,
                create: library.function("GNI_CdmCreate")?,
                attach: library.function("GNI_CdmAttach")?,
                destroy: library.function("GNI_CdmDestroy")?,
                register: library.function("GNI_MemRegister")?,
                deregister: library.function("GNI_MemDeregister")?,
            })
        }
    }

    fn first_device(&self) -> Result<u32, DomainError> {
        let _turn = take_turn();
        let mut count = 0;
        // SAFETY: it is our turn, and the call writes only `count`.
        let code = unsafe { (self.count_devices.call)(&mut count) };
        if code == ERROR_RESOURCE || (code == SUCCESS && count < 1) {
            let reason = "GNI_GetNumLocalDevices found no Gemini or Aries device on this node";
            return Err(unavailable(NAME, reason));
        }
        check(self.count_devices.name, code)?;
        let mut ids = vec![0; count as usize];
        // SAFETY: it is our turn, and `ids` has room for `count` entries.
        check(self.list_devices.name, unsafe {
            (self.list_devices.call)(count, ids.as_mut_ptr())
        })?;
        Ok(ids[0].cast_unsigned())
    }
}

/// A communication domain, attached to the node's first NIC. Dropping it destroys the domain.
#[derive(Debug)]
pub(super) struct Nic {
    calls: Calls,
    domain: Handle,
    nic: Handle,
    pub(super) address: u32,
    origin: Origin,
}

// SAFETY: the handles belong to no thread, and are used only during a turn.
unsafe impl Send for Nic {}
// SAFETY: as for `Send`.
unsafe impl Sync for Nic {}

impl Nic {
    pub(super) fn open(calls: Calls, job: Credentials, instance: u32) -> Result<Self, DomainError> {
        let device = calls.first_device()?;
        let mut domain = ptr::null_mut();
        check(calls.create.name, {
            let _turn = take_turn();
            // SAFETY: it is our turn, and the call writes only `domain`.
            unsafe { (calls.create.call)(instance, job.ptag, job.cookie, MODES, &mut domain) }
        })?;
        let mut opened =
            Self { calls, domain, nic: ptr::null_mut(), address: 0, origin: Origin::current() };
        let mut attempts = (0..ATTACH_ATTEMPTS).map(|_| {
            let _turn = take_turn();
            // SAFETY: it is our turn, `domain` is live, and the call writes only the two results.
            unsafe { (calls.attach.call)(domain, device, &mut opened.address, &mut opened.nic) }
        });
        check(calls.attach.name, attempts.find(|&code| code != NOT_DONE).unwrap_or(NOT_DONE))?;
        Ok(opened)
    }

    /// # Safety
    ///
    /// `span` is host memory that stays allocated until it has been deregistered.
    pub(super) unsafe fn register(
        &self,
        span: Span,
        is_writable: bool,
        handle: &mut MemoryHandle,
    ) -> Result<(), DomainError> {
        DomainError::check_origin(self.origin, NAME)?;
        let flags = MEM_RELAXED_PI_ORDERING | if is_writable { 0 } else { MEM_READ_ONLY };
        let (address, len) = (span.address().expose_provenance() as u64, span.len() as u64);
        let (register, no_queue) = (self.calls.register, ptr::null_mut());
        let _turn = take_turn();
        // SAFETY: it is our turn, `nic` is attached while we live, and the caller keeps the span.
        check(register.name, unsafe {
            (register.call)(self.nic, address, len, no_queue, flags, NO_VMDH_INDEX, handle)
        })
    }

    /// # Safety
    ///
    /// Our `register` filled `handle`, which has not been deregistered since.
    pub(super) unsafe fn deregister(&self, handle: *mut MemoryHandle) -> Result<(), DomainError> {
        DomainError::check_origin(self.origin, NAME)?;
        let deregister = self.calls.deregister;
        let _turn = take_turn();
        // SAFETY: it is our turn, `nic` is attached while we live, and the caller has the handle.
        check(deregister.name, unsafe { (deregister.call)(self.nic, handle) })
    }
}

impl Drop for Nic {
    fn drop(&mut self) {
        if self.origin.is_inherited() {
            return;
        }
        let code = {
            let _turn = take_turn();
            // SAFETY: it is our turn, and this is the handle's last use.
            unsafe { (self.calls.destroy.call)(self.domain) }
        };
        if let Err(error) = check(self.calls.destroy.name, code) {
            tracing::error!(%error, "the communication domain is leaked");
        }
    }
}

fn check(call: &'static str, code: c_int) -> Result<(), DomainError> {
    let cure = match (call, code) {
        (_, SUCCESS) => return Ok(()),
        ("GNI_MemRegister", ERROR_RESOURCE) => {
            Some("a node has only about a thousand registrations, so make fewer and larger ones")
        }
        ("GNI_CdmAttach", PERMISSION_ERROR) => {
            Some("check that PMI_GNI_PTAG and PMI_GNI_COOKIE are this job's")
        }
        _ => None,
    };
    let name = usize::try_from(code).ok().and_then(|code| CODES.get(code));
    let meaning = name.map_or("an unknown code".into(), |name| format!("GNI_RC_{name}").into());
    Err(DomainError::Call { domain: NAME.into(), call, code, meaning, cure: cure.map(Into::into) })
}
