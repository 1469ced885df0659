//! Cray's uGNI, for Gemini and Aries NICs.

mod job;
mod nic;

use std::sync::{Arc, Weak};

use self::job::Credentials;
use self::nic::{Calls, MemoryHandle, NAME, Nic};
use super::loader::unavailable;
use super::{
    Access, Domain, DomainError, DomainInfo, KeyError, KeyFamily, Registration, RegistrationCost,
    RemoteKey,
};
use crate::fork::PerProcess;
use crate::memory::Span;

const FAMILY: KeyFamily = KeyFamily::new(*b"ugni");
const UCX_MAGIC: u64 = 0xdead_beef;
/// UCX's estimate for an Aries NIC.
const COST: RegistrationCost = RegistrationCost::new(1000.0, 0.007);

/// The process's domain while anyone holds it, and how many there have been.
static SHARED: PerProcess<(Weak<Ugni>, u32)> = PerProcess::new();

/// The process's uGNI communication domain, through `libugni.so.0`.
///
/// A registration's descriptor points to its `gni_mem_handle_t`, and a key's token is that
/// handle's two words, little-endian. Peers use virtual addresses.
///
/// uGNI has one right, to write, which memory gets if it has either of ours. It cannot tell local
/// use from remote, so only the lack of a key keeps peers out of memory with no remote right.
///
/// ```
/// use pinlane::buffer::{Exposed, Registered};
/// use pinlane::domain::{DomainError, Ugni};
/// use pinlane::memory::Memory;
///
/// match Ugni::open() {
///     Ok(nic) => {
///         let buffer = Registered::<Exposed>::new(Memory::host(4096)?, &[nic.clone()])?;
///         let for_ucx = Ugni::pack_ucx_key(&buffer.remote_key(&*nic)?)?;
///         println!("NIC {} serves {for_ucx:x?}", nic.address());
///     }
///     Err(missing @ DomainError::Unavailable { .. }) => println!("{missing}"),
///     Err(error) => return Err(error.into()),
/// }
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct Ugni {
    info: DomainInfo,
    nic: Nic,
}

impl Ugni {
    /// The length of a key in UCX's form.
    pub const UCX_KEY_LEN: usize = 24;

    /// Gives the domain that is already open, or opens one on the node's first NIC with the job's
    /// `PMI_GNI_PTAG` and `PMI_GNI_COOKIE`. It closes with its last handle and registration, and
    /// can then be opened again. `PINLANE_UGNI`, if set, is the library's path. Blocking.
    ///
    /// # Errors
    ///
    /// [`DomainError::Unavailable`] names the library, variable or device that is missing.
    pub fn open() -> Result<Arc<Self>, DomainError> {
        let mut shared = SHARED.lock();
        let (current, serial) = &mut *shared;
        if let Some(open) = current.upgrade() {
            return Ok(open);
        }
        let (credentials, calls) = match (Credentials::from_environment(), Calls::load()) {
            (Ok(credentials), calls) => (credentials, calls?),
            (Err(unset), Err(DomainError::Unavailable { reason, .. })) => {
                return Err(unavailable(NAME, format!("{unset}; {reason}")));
            }
            (Err(unset), _) => return Err(unavailable(NAME, unset)),
        };
        // The last domain may still be closing on another thread, so its id is not reused.
        *serial = serial.wrapping_add(1);
        let nic = Nic::open(calls, credentials, job::instance_id(*serial))?;
        let mut info = DomainInfo::new(NAME);
        info.key_family = Some(FAMILY);
        info.may_outlive = info.memory_kinds;
        info.key_size = size_of::<MemoryHandle>();
        info.registration_cost = Some(COST);
        let opened = Arc::new(Self { info, nic });
        *current = Arc::downgrade(&opened);
        Ok(opened)
    }

    /// The NIC's address, by which peers reach this node.
    pub fn address(&self) -> u32 {
        self.nic.address
    }

    /// A key as UCX's uGNI transport packs it: `0xdeadbeef` and the memory handle, as three words
    /// in native byte order. That form has no bounds, rights or checksum. Wait-free; allocates
    /// nothing.
    pub fn pack_ucx_key(key: &RemoteKey) -> Result<[u8; Self::UCX_KEY_LEN], KeyError> {
        if key.family() != FAMILY {
            return Err(KeyError::ForeignDomain { expected: Some(FAMILY), found: key.family() });
        }
        // Empty memory is never registered, so its key has no handle.
        let (&[first, second], []) = key.token().as_chunks() else { return Err(KeyError::NoKey) };
        Ok(bytemuck::cast([UCX_MAGIC, u64::from_le_bytes(first), u64::from_le_bytes(second)]))
    }

    /// Reads a key in UCX's form. The peer must say by other means which `len` bytes at `base` it
    /// covers, and with which rights. Wait-free; allocates nothing.
    pub fn unpack_ucx_key(
        &self,
        bytes: &[u8],
        base: u64,
        len: u64,
        access: Access,
    ) -> Result<RemoteKey, KeyError> {
        key(&self.info, ucx_handle(bytes)?, base, len, access)
    }

    /// As [`unpack_ucx_key`](Self::unpack_ucx_key), for a fuzzer that has no NIC.
    #[cfg(feature = "unstable-fuzzing")]
    #[doc(hidden)]
    pub fn unpack_ucx_key_as(issuer: &DomainInfo, bytes: &[u8]) -> Result<RemoteKey, KeyError> {
        key(issuer, ucx_handle(bytes)?, 0, 0, Access::REMOTE)
    }
}

fn ucx_handle(bytes: &[u8]) -> Result<MemoryHandle, KeyError> {
    match bytemuck::try_pod_read_unaligned::<[u64; 3]>(bytes) {
        Ok([UCX_MAGIC, handle @ ..]) => Ok(handle),
        Ok(_) => Err(KeyError::NotAKey),
        Err(_) => Err(KeyError::WrongLength { expected: Ugni::UCX_KEY_LEN, found: bytes.len() }),
    }
}

fn key(
    issuer: &DomainInfo,
    handle: MemoryHandle,
    base: u64,
    len: u64,
    access: Access,
) -> Result<RemoteKey, KeyError> {
    RemoteKey::new(issuer, handle.map(u64::to_le_bytes).as_flattened(), base, len, access)
}

// SAFETY: uGNI leaves the contents alone, and lets go of memory once it is deregistered. A peer
// needs the memory handle, which leaves us in a key only when there is a remote right.
unsafe impl Domain for Ugni {
    fn info(&self) -> &DomainInfo {
        &self.info
    }

    unsafe fn register(&self, span: Span, access: Access) -> Result<Registration, DomainError> {
        let is_writable = access.intersects(Access::LOCAL_WRITE | Access::REMOTE_WRITE);
        let mut handle = Box::new(MemoryHandle::default());
        // SAFETY: our caller keeps the span allocated until `deregister` succeeds.
        unsafe { self.nic.register(span, is_writable, &mut handle)? };
        let key = access.intersects(Access::REMOTE).then(|| {
            key(&self.info, *handle, span.address().addr() as u64, span.len() as u64, access)
                .expect("the token fits, and allocated memory does not wrap around")
        });
        let handle = Box::into_raw(handle).cast();
        let registration = Registration::new(handle).with_descriptor(handle);
        Ok(key.into_iter().fold(registration, Registration::with_key))
    }

    unsafe fn deregister(&self, _: Span, registration: &Registration) -> Result<(), DomainError> {
        // SAFETY: `register` boxed this handle, and our caller brings each registration once.
        let mut handle = unsafe { Box::from_raw(registration.handle().cast::<MemoryHandle>()) };
        // SAFETY: for the same reason, the handle is ours and still registered.
        unsafe { self.nic.deregister(&raw mut *handle) }
    }
}
