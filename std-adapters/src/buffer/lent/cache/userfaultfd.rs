//! A userfaultfd that only reports changes to mappings.
//!
//! Ranges are registered for write protection, and nothing is ever protected. So no page fault
//! comes here, and a system call that touches a discarded page works as it always does.

use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd};
use std::{io, thread};

use linux_raw_sys::general as sys;
use linux_raw_sys::ioctl::{
    UFFDIO_API, UFFDIO_CONTINUE, UFFDIO_REGISTER, UFFDIO_UNREGISTER, UFFDIO_WRITEPROTECT,
};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::mm::{UserfaultfdFlags, userfaultfd};

use crate::memory::page_size;

/// How often to ask about a range while other mappings are changing.
const ATTEMPTS: usize = 1000;

#[derive(Debug)]
pub(super) struct Userfaultfd(OwnedFd);

impl Userfaultfd {
    /// The error says what failed and what to try.
    pub(super) fn open() -> Result<Self, String> {
        // An ordinary user may have only this kind, which gets the same events.
        let user_mode_only = UserfaultfdFlags::from_bits_retain(sys::UFFD_USER_MODE_ONLY);
        let flags = UserfaultfdFlags::CLOEXEC | UserfaultfdFlags::NONBLOCK | user_mode_only;
        // SAFETY: it is used for events alone, which change no memory.
        let opened = Self(unsafe { userfaultfd(flags) }.map_err(|errno| {
            format!("userfaultfd failed: {errno}; a container may forbid it, so invalidate by hand")
        })?);
        let features = sys::UFFD_FEATURE_PAGEFAULT_FLAG_WP
            | sys::UFFD_FEATURE_EVENT_UNMAP
            | sys::UFFD_FEATURE_EVENT_REMOVE
            | sys::UFFD_FEATURE_EVENT_REMAP;
        let mut api =
            sys::uffdio_api { api: sys::UFFD_API.into(), features: features.into(), ioctls: 0 };
        // SAFETY: this is the request's type.
        unsafe { opened.ioctl(UFFDIO_API, &mut api) }.map_err(|errno| {
            format!(
                "this kernel's userfaultfd lacks write protection ({errno}), so invalidate by hand"
            )
        })?;
        Ok(opened)
    }

    /// # Safety
    ///
    /// `request` takes a `T`, and changes the contents of no memory besides.
    unsafe fn ioctl<T>(&self, request: u32, argument: &mut T) -> Result<(), Errno> {
        // SAFETY: the caller's promise.
        match unsafe { libc::ioctl(self.0.as_raw_fd(), request as _, std::ptr::from_mut(argument)) }
        {
            0 => Ok(()),
            _ => Err(Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO)),
        }
    }

    /// Asks for the events of `pages`, and says whether those tell of every change to them.
    pub(super) fn register(&self, pages: &Range<usize>) -> Result<bool, Errno> {
        // hugetlbfs has no zero page, and may be a file that another process can punch holes in.
        let is_huge = self.register_pages(pages)? & 1 << sys::_UFFDIO_ZEROPAGE == 0;
        Ok(!is_huge && self.is_anonymous(pages.clone()))
    }

    /// Gives the set of requests that work on them.
    fn register_pages(&self, pages: &Range<usize>) -> Result<u64, Errno> {
        let mode = sys::UFFDIO_REGISTER_MODE_WP.into();
        let mut request = sys::uffdio_register { range: raw(pages), mode, ioctls: 0 };
        // SAFETY: this is the request's type.
        unsafe { self.ioctl(UFFDIO_REGISTER, &mut request) }.map(|()| request.ioctls)
    }

    /// Shared memory can be registered, but loses pages without an event when its file is cut.
    /// `UFFDIO_CONTINUE` tells it apart: it refuses an anonymous mapping with `EINVAL`, and a range
    /// of more than one mapping with `ENOENT`.
    fn is_anonymous(&self, pages: Range<usize>) -> bool {
        for _ in 0..ATTEMPTS {
            let mut request = sys::uffdio_continue { range: raw(&pages), mode: 0, mapped: 0 };
            // SAFETY: this is the request's type. At most it maps pages that a read would map.
            match unsafe { self.ioctl(UFFDIO_CONTINUE, &mut request) } {
                Err(Errno::INVAL) => return true,
                Err(Errno::NOENT) if pages.len() > page_size() => {
                    let middle = pages.start + (pages.len() / 2).next_multiple_of(page_size());
                    return self.is_anonymous(pages.start..middle)
                        && self.is_anonymous(middle..pages.end);
                }
                Err(Errno::AGAIN) if request.mapped <= 0 => thread::yield_now(),
                _ => break,
            }
        }
        false
    }

    /// Ends the events of `pages`. Where that fails they go on, which costs only time.
    pub(super) fn unregister(&self, pages: &Range<usize>) {
        // The addresses may have been mapped anew, and older kernels would unregister them from
        // another library's userfaultfd. Registering fails if one has them.
        if self.register_pages(pages).is_ok() {
            // SAFETY: this is the request's type.
            let _ = unsafe { self.ioctl(UFFDIO_UNREGISTER, &mut raw(pages)) };
        }
    }

    /// Whether every change to a registered range has had its event read.
    ///
    /// `poll` cannot tell: a range is unmapped, and free for another thread to map, before its event
    /// is queued. But the kernel counts the changes from before that until after the read, and
    /// meanwhile refuses this request with `EAGAIN` before it sees that the range is empty.
    #[inline]
    pub(super) fn is_quiet(&self) -> bool {
        let mut request = sys::uffdio_writeprotect { range: raw(&(0..0)), mode: 0 };
        // SAFETY: this is the request's type.
        unsafe { self.ioctl(UFFDIO_WRITEPROTECT, &mut request) == Err(Errno::INVAL) }
    }

    /// Sleeps until there may be an event.
    pub(super) fn wait(&self) {
        let _ = poll(&mut [PollFd::new(&self.0, PollFlags::IN)], None);
    }

    /// Reads one event, which lets its thread go on, and gives the range that has changed.
    pub(super) fn read(&self) -> Result<Range<usize>, Errno> {
        let mut bytes = [0u8; size_of::<sys::uffd_msg>()];
        rustix::io::read(&self.0, &mut bytes)?;
        // SAFETY: the message is plain integers, and its `event` says which part of it is set.
        let (start, end) = unsafe {
            let sys::uffd_msg { event, arg, .. } =
                bytes.as_ptr().cast::<sys::uffd_msg>().read_unaligned();
            match event.into() {
                sys::UFFD_EVENT_UNMAP | sys::UFFD_EVENT_REMOVE => {
                    (arg.remove.start, arg.remove.end)
                }
                sys::UFFD_EVENT_REMAP => (arg.remap.from, arg.remap.from + arg.remap.len),
                _ => (0, 0),
            }
        };
        Ok(start as usize..end as usize)
    }
}

fn raw(pages: &Range<usize>) -> sys::uffdio_range {
    sys::uffdio_range { start: pages.start as u64, len: pages.len() as u64 }
}
