//! Memory that a descriptor names, so that a NIC reaches a GPU with no peer-memory module.

use std::os::fd::{AsRawFd, BorrowedFd};

use rustix::fs::{SeekFrom, seek};

use super::DomainError;

/// Where some memory lies in a Linux dma-buf.
///
/// The descriptor is only borrowed while the memory is being registered, and can then be closed.
/// See [`Registered::with_dmabuf`](crate::buffer::Registered::with_dmabuf).
#[derive(Clone, Copy, Debug)]
pub struct Dmabuf<'fd> {
    fd: BorrowedFd<'fd>,
    offset: u64,
}

impl<'fd> Dmabuf<'fd> {
    /// For memory whose first byte is `offset` bytes into the dma-buf `fd`.
    pub fn new(fd: BorrowedFd<'fd>, offset: u64) -> Self {
        Self { fd, offset }
    }

    /// The dma-buf.
    pub fn fd(self) -> BorrowedFd<'fd> {
        self.fd
    }

    /// How far into it the memory starts.
    pub fn offset(self) -> u64 {
        self.offset
    }

    /// Refuses `len` bytes that do not fit, which a fallback to their address would otherwise hide.
    pub(crate) fn check_fit(self, len: usize) -> Result<(), DomainError> {
        // Seeking to the end is how a dma-buf tells its size.
        let problem = match seek(self.fd, SeekFrom::End(0)) {
            Ok(size) if self.offset.checked_add(len as u64).is_some_and(|end| end <= size) => {
                return Ok(());
            }
            Ok(size) => format!("it has {size} bytes"),
            Err(errno) => format!("it is not a dma-buf: {errno}"),
        };
        Err(DomainError::Unsupported {
            domain: format!("descriptor {}", self.fd.as_raw_fd()),
            request: format!("registering {len} bytes at offset {}, since {problem}", self.offset),
        })
    }
}
