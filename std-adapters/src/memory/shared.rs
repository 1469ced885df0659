//! Segments that the processes of one host share.
//!
//! A segment is a sealed `memfd`, which peers open through `/proc`. It has no name in any file
//! system, so a killed process leaves nothing behind. A process that is not dumpable makes a
//! [System V segment](super::system_v) instead.

use std::any::Any;
use std::os::fd::{AsRawFd, OwnedFd};

use rustix::fs::{self, MemfdFlags, Mode, OFlags, SealFlags};
use rustix::io::Errno;
use rustix::process::{DumpableBehavior, Resource, dumpable_behavior, getrlimit};

use super::pages::{Mapping, map_shared, whole_pages};
use super::shared_name::{GONE, Kind, MISSHAPEN, SharedName};
use super::system_v::Attachment;
use super::{HostMemory, Memory, MemoryError, MemorySource, page_size};
use crate::wire::unique_id;

fn label(id: u64) -> String {
    format!("pinlane-{id:016x}")
}

impl Memory {
    /// Makes a zeroed segment that other processes can open while this `Memory` lives. Shared
    /// memory gives copies, never slices. Blocking.
    pub fn shared(len: usize) -> Result<Self, MemoryError> {
        // The kernel admits a `memfd` of any size and kills whoever fills it, so first ask whether
        // it would grant this much private memory.
        drop(HostMemory.allocate(len, 1)?);
        let (process, id) = (std::process::id(), unique_id());
        let name = |kind, handle| SharedName { kind, process, handle, id, len: len as u64 };
        if dumpable_behavior().is_ok_and(|behavior| behavior != DumpableBehavior::Dumpable) {
            let (attachment, number) = Attachment::create(len, id)?;
            return Ok(Self::attached(attachment, len, name(Kind::SystemV, number)));
        }
        // Beyond this limit `ftruncate` raises SIGXFSZ, which ends the process.
        let size = whole_pages(len, page_size())? as u64;
        if getrlimit(Resource::Fsize).current.is_some_and(|limit| size > limit) {
            return Err(MemoryError::Unsuitable(
                "a shared segment this large is above the file size limit, so raise `ulimit -f`",
            ));
        }
        let file = fs::memfd_create(label(id), MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)
            .map_err(MemoryError::os("memfd_create", len))?;
        fs::ftruncate(&file, size).map_err(MemoryError::os("ftruncate", len))?;
        fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)
            .map_err(MemoryError::os("fcntl(F_ADD_SEALS)", len))?;
        let name = name(Kind::Memfd, file.as_raw_fd().unsigned_abs());
        map_shared(file, len, name, true)
    }

    /// Maps the segment that another process or thread made with [`shared`](Self::shared).
    /// Blocking.
    pub fn open_shared(name: SharedName) -> Result<Self, MemoryError> {
        let len = usize::try_from(name.len).map_err(|_| MISSHAPEN)?;
        if name.kind == Kind::SystemV {
            return Ok(Self::attached(Attachment::open(name.handle, len, name.id)?, len, name));
        }
        let is_ours = |path: &str| match fs::readlink(path, Vec::new()) {
            Ok(target)
                if target.to_bytes()
                    == format!("/memfd:{} (deleted)", label(name.id)).as_bytes() =>
            {
                Ok(())
            }
            Ok(_) | Err(Errno::NOENT) => Err(GONE),
            Err(Errno::ACCESS) => Err(MemoryError::BadSharedName(
                "its creator has another user, group or more capabilities, or has since ceased \
                 to be dumpable",
            )),
            Err(errno) => Err(MemoryError::os("readlink", len)(errno)),
        };
        // Descriptor numbers are reused, so look both before opening, which could block on a pipe,
        // and after.
        let path = format!("/proc/{}/fd/{}", name.process, name.handle);
        is_ours(&path)?;
        let file = fs::open(&path, OFlags::RDWR | OFlags::CLOEXEC, Mode::empty())
            .map_err(MemoryError::os("open", len))?;
        is_ours(&format!("/proc/self/fd/{}", file.as_raw_fd()))?;

        let seals = fs::fcntl_get_seals(&file).map_err(MemoryError::os("fcntl", len))?;
        let size = fs::fstat(&file).map_err(MemoryError::os("fstat", len))?.st_size;
        let expected = whole_pages(len, page_size()).map_err(|_| MISSHAPEN)?;
        if !seals.contains(SealFlags::SHRINK) || usize::try_from(size) != Ok(expected) {
            return Err(MISSHAPEN);
        }
        map_shared(file, len, name, false)
    }

    fn attached(attachment: Attachment, len: usize, name: SharedName) -> Self {
        // SAFETY: only `attachment` detaches the span. Its name marks it as shared, so it gives no slice.
        let mut memory = unsafe { Self::with_own_backing(attachment.span(), len, attachment) };
        memory.shared = Some(name);
        memory
    }

    /// Takes the descriptor through which others open a segment that we made. They can do so only
    /// until it is closed, and the memory no longer needs it.
    pub(crate) fn take_descriptor(&mut self) -> Option<OwnedFd> {
        (&mut *self.backing as &mut dyn Any).downcast_mut::<Mapping>()?.file.take()
    }

    /// The name that opens this segment, if it is a shared one.
    pub fn shared_name(&self) -> Option<SharedName> {
        self.shared
    }
}
