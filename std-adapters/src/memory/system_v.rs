//! Shared segments for a process that is not dumpable, whose `/proc` entries others cannot open.
//!
//! A System V segment is opened by number, and needs only its creator's user. It is marked for
//! removal as soon as it is attached, so it goes with the last process that has it; Linux lets
//! others attach until then. Numbers are reused, so a last page beyond the bytes holds the id.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::ptr;

use rustix::io::Errno;

use super::pages::{last_errno, whole_pages};
use super::shared_name::{GONE, MISSHAPEN};
use super::{Backing, MemoryError, MemoryKind, Span, page_size, racy};

/// An attached segment, which is detached on drop.
pub(super) struct Attachment {
    /// With the page that holds the id.
    whole: Span,
}

impl Backing for Attachment {}

impl Attachment {
    /// Makes a segment of `len` zeroed bytes, and gives its number.
    pub(super) fn create(len: usize, id: u64) -> Result<(Self, u32), MemoryError> {
        let size = size_for(len)?;
        // SAFETY: the call takes no pointer.
        let number = unsafe { libc::shmget(libc::IPC_PRIVATE, size, 0o600) };
        if number < 0 {
            return Err(match last_errno() {
                Errno::INVAL | Errno::NOSPC => MemoryError::Unsuitable(
                    "a process that is not dumpable shares System V memory, which is at its \
                     limit, so raise the sysctls kernel.shmmax, kernel.shmall or kernel.shmmni",
                ),
                errno => MemoryError::os("shmget", len)(errno),
            });
        }
        let attached = Self::attach(number, size);
        // SAFETY: this command takes no buffer.
        if unsafe { libc::shmctl(number, libc::IPC_RMID, ptr::null_mut()) } < 0 {
            return Err(MemoryError::os("shmctl(IPC_RMID)", len)(last_errno()));
        }
        let attached = attached.map_err(MemoryError::os("shmat", len))?;
        // SAFETY: the last page is mapped, and only this module accesses it.
        unsafe { racy::store(attached.whole, attached.span().len(), &id.to_le_bytes()) };
        Ok((attached, number.unsigned_abs()))
    }

    /// Attaches the segment with this `number`, if it is the one that was made with `len` and `id`.
    pub(super) fn open(number: u32, len: usize, id: u64) -> Result<Self, MemoryError> {
        let number = c_int::try_from(number).map_err(|_| GONE)?;
        let size = size_for(len).map_err(|_| MISSHAPEN)?;
        let refusal = |call| {
            move |errno| match errno {
                Errno::INVAL | Errno::IDRM => GONE,
                errno => MemoryError::os(call, len)(errno),
            }
        };
        let attached = Self::attach(number, size).map_err(refusal("shmat"))?;
        // Only now, because the number cannot pass to another segment while this one is attached.
        if size_of_segment(number).map_err(refusal("shmctl(IPC_STAT)"))? != size {
            return Err(MISSHAPEN);
        }
        let mut found = [0; size_of::<u64>()];
        // SAFETY: the segment has the size that we took it for, so its last page is mapped.
        unsafe { racy::load(attached.whole, attached.span().len(), &mut found) };
        if found == id.to_le_bytes() { Ok(attached) } else { Err(GONE) }
    }

    fn attach(number: c_int, size: usize) -> Result<Self, Errno> {
        // SAFETY: with no address given, the kernel picks a range that holds nothing.
        let start = unsafe { libc::shmat(number, ptr::null(), 0) };
        if start == libc::MAP_FAILED {
            return Err(last_errno());
        }
        Ok(Self { whole: Span::new(start.cast(), size, MemoryKind::Host) })
    }

    /// The whole pages that are the user's.
    pub(super) fn span(&self) -> Span {
        Span::new(self.whole.address(), self.whole.len() - page_size(), MemoryKind::Host)
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        // SAFETY: `shmat` gave this address, and the `Memory` that was its only user is going.
        if unsafe { libc::shmdt(self.whole.address().cast()) } != 0 {
            let errno = last_errno();
            tracing::error!(%errno, len = self.whole.len(), "shmdt failed; the pages are leaked");
        }
    }
}

fn size_for(len: usize) -> Result<usize, MemoryError> {
    Ok(whole_pages(len, page_size())? + page_size())
}

fn size_of_segment(number: c_int) -> Result<usize, Errno> {
    let mut status = MaybeUninit::<libc::shmid_ds>::uninit();
    // SAFETY: the call writes only `status`, and all of it if it succeeds.
    unsafe {
        if libc::shmctl(number, libc::IPC_STAT, status.as_mut_ptr()) < 0 {
            return Err(last_errno());
        }
        Ok(status.assume_init().shm_segsz)
    }
}
