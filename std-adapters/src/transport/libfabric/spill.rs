//! Somewhere for the excess of a message that is longer than its receive.
//!
//! Left to truncate, tcp drops the connection and shm never completes the receive. So each receive
//! on a software provider is followed by this area, and they never have to.

use std::ffi::c_void;
use std::ptr;
use std::sync::OnceLock;

use pinlane_libfabric_sys as sys;
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

/// The most excess that is absorbed. It is only address space until a message overflows.
const LEN: usize = 1 << 30;

/// One mapping for the whole process, which providers write and nobody reads.
#[derive(Clone, Copy, Debug)]
pub(super) struct Spill(*mut c_void);

// SAFETY: Rust never accesses the bytes, and they stay mapped for good.
unsafe impl Send for Spill {}
// SAFETY: as for `Send`.
unsafe impl Sync for Spill {}

impl Spill {
    /// `None` if the process may not have that much address space.
    pub(super) fn get() -> Option<Self> {
        static SPILL: OnceLock<Option<Spill>> = OnceLock::new();
        *SPILL.get_or_init(|| {
            let (rights, flags) =
                (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE | MapFlags::NORESERVE);
            // SAFETY: the kernel picks the address, so nothing is replaced.
            let start = unsafe { mm::mmap_anonymous(ptr::null_mut(), LEN, rights, flags) }
                .inspect_err(|error| tracing::warn!(%error, "truncation is left to the provider"))
                .ok()?;
            // SAFETY: this changes no contents. If it is refused, core dumps are only larger.
            let _ = unsafe { mm::madvise(start, LEN, Advice::LinuxDontDump) };
            Some(Self(start))
        })
    }

    #[inline]
    pub(super) fn range(self) -> sys::iovec {
        sys::iovec { iov_base: self.0, iov_len: LEN }
    }

    /// Gives back the pages that an excess has filled.
    #[cold]
    pub(super) fn empty(self) {
        // SAFETY: nobody reads the bytes, and a provider that is writing just gets fresh pages. If
        // it is refused, the pages are reused next time.
        let _ = unsafe { mm::madvise(self.0, LEN, Advice::LinuxDontNeed) };
    }
}
