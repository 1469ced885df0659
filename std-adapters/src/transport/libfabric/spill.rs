//! Somewhere for the excess of a message that is longer than its receive.
//!
//! Left to truncate, tcp drops the connection, shm never completes the receive, and `ofi_rxm` takes
//! a message's remaining segments for new messages. So each receive on such a provider is followed
//! by a spill area, and they never have to.

use std::ffi::c_void;
use std::sync::{Arc, OnceLock};
use std::{ptr, slice};

use pinlane_libfabric_sys as sys;
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use super::rxm;
use crate::buffer::{Buffer, Local, Registered};
use crate::domain::libfabric::Entry;
use crate::domain::{Access, Domain, DomainError};
use crate::memory::Memory;

/// The most excess that is absorbed where nothing need be registered. It is only address space
/// until a message overflows.
const UNREGISTERED_LEN: usize = 1 << 30;

/// Bytes that providers write and nobody reads.
#[derive(Debug)]
pub(super) struct Spill {
    start: *mut c_void,
    len: usize,
    descriptor: *mut c_void,
    /// Without it, the bytes are the one mapping that the whole process shares.
    registered: Option<Registered>,
}

// SAFETY: Rust never accesses the bytes, and a descriptor belongs to no thread.
unsafe impl Send for Spill {}
// SAFETY: as for `Send`.
unsafe impl Sync for Spill {}

/// The ranges of a vectored receive, their descriptors, and how many of them count.
type Ranges = ([sys::iovec; 2], [*mut c_void; 2], usize);

impl Spill {
    /// `None` if the provider needs none, or can be given none. Keep it until the endpoint closes.
    pub(super) fn for_endpoint(
        entry: Entry<'_>,
        domain: &Arc<dyn Domain>,
    ) -> Result<Option<Self>, DomainError> {
        let behaviour = entry.behaviour();
        if behaviour.truncates || entry.rx_attr().iov_limit < 2 {
            Ok(None)
        } else if behaviour.registers_rxm_pools {
            Self::registered(domain).map(Some)
        } else if entry.domain_attr().mr_mode & sys::FI_MR_LOCAL == 0 {
            Ok(Self::unregistered())
        } else {
            Ok(None)
        }
    }

    /// Locked memory is scarce, so this holds only what is sent in segments. `ofi_rxm` truncates a
    /// longer message properly, if there is room for one byte of it.
    fn registered(domain: &Arc<dyn Domain>) -> Result<Self, DomainError> {
        let len = rxm::segmented_limit();
        let refused = |reason: String| DomainError::Unavailable {
            domain: domain.info().name.clone(),
            reason: format!("there is no room for a message of FI_OFI_RXM_SAR_LIMIT: {reason}"),
        };
        let memory = Memory::host(len).map_err(|error| refused(error.to_string()))?;
        let buffer =
            Registered::<Local>::with_access(memory, slice::from_ref(domain), Access::LOCAL_WRITE)
                .map_err(|error| {
                    error.domain_error().cloned().unwrap_or_else(|| refused(error.to_string()))
                })?;
        let start = buffer.region().address().cast();
        let descriptor = buffer.descriptor(&**domain).expect("it is registered with this domain");
        Ok(Self { start, len, descriptor, registered: Some(buffer) })
    }

    /// `None` if the process may not have that much address space.
    fn unregistered() -> Option<Self> {
        static SHARED: OnceLock<Option<Spill>> = OnceLock::new();
        let shared = SHARED.get_or_init(|| {
            let (rights, flags) =
                (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE | MapFlags::NORESERVE);
            let len = UNREGISTERED_LEN;
            // SAFETY: the kernel picks the address, so nothing is replaced.
            let start = unsafe { mm::mmap_anonymous(ptr::null_mut(), len, rights, flags) }
                .inspect_err(|error| tracing::warn!(%error, "truncation is left to the provider"))
                .ok()?;
            // SAFETY: this changes no contents. If it is refused, core dumps are only larger.
            let _ = unsafe { mm::madvise(start, len, Advice::LinuxDontDump) };
            Some(Self { start, len, descriptor: ptr::null_mut(), registered: None })
        });
        shared.as_ref().map(|shared| Self { registered: None, ..*shared })
    }

    /// A receive's own range, and then this one.
    #[inline]
    pub(super) fn after(&self, own: sys::iovec, descriptor: *mut c_void) -> Ranges {
        let spill = || sys::iovec { iov_base: self.start, iov_len: self.len };
        if self.registered.is_none() {
            ([own, spill()], [ptr::null_mut(); 2], 2)
        } else if own.iov_len == 0 {
            // An empty buffer may have no descriptor, and some NICs take a length of 0 for 2 GiB.
            ([spill(), spill()], [self.descriptor; 2], 1)
        } else {
            ([own, spill()], [descriptor, self.descriptor], 2)
        }
    }

    /// Gives back the pages that an excess has filled, unless they are locked.
    #[cold]
    pub(super) fn empty(&self) {
        if self.registered.is_none() {
            // SAFETY: nobody reads the bytes, and a provider that is writing just gets fresh pages.
            // If it is refused, the pages are reused next time.
            let _ = unsafe { mm::madvise(self.start, self.len, Advice::LinuxDontNeed) };
        }
    }
}
