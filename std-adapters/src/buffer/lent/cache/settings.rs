//! A registration cache's settings.

use std::sync::Arc;

use crate::domain::Domain;

/// How long a [`RegistrationCache`](super::RegistrationCache) keeps an entry, and so who tells it that host memory has changed.
///
/// Nobody has to tell it about device memory: each hit checks its allocation's buffer id. It is kept only if
/// every domain's registrations [may outlive it](crate::domain::DomainInfo::may_outlive).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Retention {
    /// An entry goes with its last view. Nothing can be stale, and nobody has to tell.
    #[default]
    WhileInUse,
    /// Idle entries stay. The application calls [`invalidate`](super::RegistrationCache::invalidate)
    /// before it frees, remaps or discards host memory that it has lent.
    UntilInvalidated,
    /// Idle entries stay, and the kernel tells: `munmap`, `mremap`, `brk`, a new mapping in its
    /// place and `MADV_DONTNEED`, `MADV_FREE` or `MADV_REMOVE` each invalidate a range. A hit then
    /// costs a system call.
    ///
    /// Only private, anonymous memory of ordinary or transparent huge pages can be watched. Other
    /// host memory is not kept, nor is any unless every domain's registrations
    /// [may outlive it](crate::domain::DomainInfo::may_outlive), which pins and locks may not.
    ///
    /// It needs Linux 5.15 and no privilege. The first such cache starts a thread, which serves
    /// them all and lasts as long as the process.
    Watched,
}

#[derive(Debug)]
pub(super) struct Settings {
    pub(super) domains: Vec<Arc<dyn Domain>>,
    pub(super) retention: Retention,
    pub(super) max_entries: usize,
    pub(super) max_bytes: usize,
}
