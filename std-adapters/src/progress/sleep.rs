//! One `ppoll` over the engine's doorbell and its sources' descriptors.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::event::{EventfdFlags, eventfd};

/// Wakes a sleeping engine. A ring that comes before the sleep is remembered.
pub(crate) struct Doorbell(OwnedFd);

impl Doorbell {
    pub(super) fn new() -> io::Result<Self> {
        Ok(Self(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?))
    }

    #[cold]
    pub(super) fn ring(&self) {
        // It fails only if the count is about to overflow, and then the bell is ringing already.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }
}

/// The descriptors of the next sleep. The list is kept, so that sleeping does not allocate.
pub(crate) struct Watchlist(Vec<libc::pollfd>);

impl Watchlist {
    pub(super) fn with_room_for(sources: usize) -> Self {
        Self(Vec::with_capacity(sources + 1))
    }

    pub(super) fn clear(&mut self) {
        self.0.clear();
    }

    pub(super) fn add(&mut self, fd: &BorrowedFd<'_>) {
        self.0.push(libc::pollfd { fd: fd.as_raw_fd(), events: libc::POLLIN, revents: 0 });
    }

    /// Sleeps until the bell rings, a descriptor is ready, a signal arrives or `timeout` passes.
    pub(super) fn sleep(&mut self, doorbell: &Doorbell, timeout: Duration) -> io::Result<()> {
        self.add(&std::os::fd::AsFd::as_fd(&doorbell.0));
        let timeout = libc::timespec {
            tv_sec: timeout.as_secs().min(i32::MAX as u64) as _,
            tv_nsec: timeout.subsec_nanos() as _,
        };
        let (fds, count) = (self.0.as_mut_ptr(), self.0.len() as libc::nfds_t);
        // SAFETY: `fds` points at `count` records that we borrow exclusively, and no mask is given.
        if unsafe { libc::ppoll(fds, count, &timeout, std::ptr::null()) } < 0 {
            let error = io::Error::last_os_error();
            return if error.kind() == io::ErrorKind::Interrupted { Ok(()) } else { Err(error) };
        }
        if self.0.last().is_some_and(|bell| bell.revents != 0) {
            rustix::io::read(&doorbell.0, &mut [0; 8])?;
        }
        Ok(())
    }
}
