//! The domain for a machine with no device to tell.

use std::sync::Arc;
use std::{io, ptr};

use rustix::io::Errno;
use rustix::mm;
use rustix::process::{Resource, getrlimit};

use super::{Access, Domain, DomainError, DomainInfo, MemoryKinds, Registration};
use crate::fork::PerProcess;
use crate::memory::{Coverage, Span};

/// The pages of each locked span in this process. The kernel does not count locks, so a page that
/// two spans share must stay locked until both have gone.
static LOCKED: PerProcess<Coverage> = PerProcess::new();

/// Host memory, left as it is or locked into RAM. It has no keys.
///
/// ```
/// use pinlane::buffer::{Local, Registered};
/// use pinlane::domain::Host;
/// use pinlane::memory::Memory;
///
/// let mut buffer = Registered::<Local>::new(Memory::host(4096)?, &[Host::locked()])?;
/// buffer.fill(1); // cannot fault or be swapped out
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct Host {
    info: DomainInfo,
    locks: bool,
}

impl Host {
    /// A domain whose registration does nothing, and never fails.
    pub fn plain() -> Arc<Self> {
        let info = DomainInfo { may_outlive: MemoryKinds::HOST, ..DomainInfo::new("host") };
        Arc::new(Self { info, locks: false })
    }

    /// A domain that registers with `mlock`, within the [locked-memory limit](Self::lock_limit).
    ///
    /// Deregistering unlocks the pages even if the application has locked them too, so use
    /// [`plain`](Self::plain) after `mlockall`.
    pub fn locked() -> Arc<Self> {
        Arc::new(Self { info: DomainInfo::new("host (locked)"), locks: true })
    }

    /// How many bytes this process may lock (`ulimit -l`); `None` if there is no limit. The kernel
    /// does not hold a process with `CAP_IPC_LOCK` to it.
    pub fn lock_limit() -> Option<u64> {
        getrlimit(Resource::Memlock).current
    }

    fn refusal(&self, call: &'static str, errno: Errno, cure: Option<String>) -> DomainError {
        let meaning = match errno {
            Errno::NOMEM => "ENOMEM".into(),
            Errno::PERM => "EPERM".into(),
            Errno::AGAIN => "EAGAIN".into(),
            _ => io::Error::from(errno).kind().to_string().into(),
        };
        let (domain, code) = (self.info.name.clone(), errno.raw_os_error());
        DomainError::Call { domain, call, code, meaning, cure }
    }
}

// SAFETY: locking changes no contents, and there is no device or peer.
unsafe impl Domain for Host {
    fn info(&self) -> &DomainInfo {
        &self.info
    }

    unsafe fn register(&self, span: Span, _: Access) -> Result<Registration, DomainError> {
        if self.locks {
            let mut locked = LOCKED.lock();
            // SAFETY: the caller keeps the span allocated, and `mlock` only faults it in.
            if let Err(errno) = unsafe { mm::mlock(span.address().cast(), span.len()) } {
                // It may have locked a part. The first error is the one that says why.
                let _ = unlock_unshared(span, &locked);
                return Err(self.refusal("mlock", errno, lock_limit_cure()));
            }
            locked.add(span.pages());
        }
        Ok(Registration::new(ptr::null_mut()))
    }

    unsafe fn deregister(&self, span: Span, _: &Registration) -> Result<(), DomainError> {
        if !self.locks {
            return Ok(());
        }
        let mut locked = LOCKED.lock();
        locked.remove(span.pages());
        unlock_unshared(span, &locked).map_err(|errno| self.refusal("munlock", errno, None))
    }
}

/// What to try when pages could not be locked or pinned, if the limit may be the cause.
pub(super) fn lock_limit_cure() -> Option<String> {
    let kib = Host::lock_limit()? / 1024;
    Some(format!("the locked-memory limit is {kib} KiB, so raise `ulimit -l` or register less"))
}

/// Unlocks those pages of `span` that `others` does not cover.
fn unlock_unshared(span: Span, others: &Coverage) -> Result<(), Errno> {
    others.gaps(span.pages()).into_iter().try_for_each(|pages| {
        // SAFETY: it accesses no memory.
        unsafe { mm::munlock(span.address().with_addr(pages.start).cast(), pages.len()) }
    })
}
