//! A domain that shows what it was asked, and memory that a test can unmap.

use std::collections::BTreeMap;
use std::ops::Range;
use std::ptr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use pinlane::buffer::{LendError, RegistrationCache, RegistrationCacheBuilder, Retention, View};
use pinlane::domain::{
    Access, Domain, DomainError, DomainInfo, KeyFamily, MemoryKinds, Registration, RemoteKey,
};
use pinlane::memory::{MemoryKind, Span, page_size};
use rustix::mm::{self, MapFlags, ProtFlags};

/// Only a hang takes this long.
pub(crate) const PATIENCE: Duration = Duration::from_secs(120);

type Hook = Arc<dyn Fn(Span) -> Result<(), i32> + Send + Sync>;

/// Numbers its registrations from 1, and gives that number as the descriptor.
pub(crate) struct Nic {
    info: DomainInfo,
    /// How many it has made, and those that are live.
    table: Mutex<(usize, BTreeMap<usize, Span>)>,
    hooks: Mutex<[Hook; 2]>,
}

impl Nic {
    pub(crate) fn new() -> Arc<Self> {
        Self::outliving(MemoryKinds::all())
    }

    pub(crate) fn outliving(kinds: MemoryKinds) -> Arc<Self> {
        let mut info = DomainInfo::new("nic");
        info.may_outlive = kinds;
        (info.key_family, info.memory_kinds) = (Some(KeyFamily::new(*b"test")), MemoryKinds::all());
        let accept: Hook = Arc::new(|_| Ok(()));
        Arc::new(Self {
            info,
            table: Mutex::default(),
            hooks: Mutex::new([accept.clone(), accept]),
        })
    }

    /// Runs `hook` first in each `register`. Its error is an `errno`.
    pub(crate) fn on_register(
        &self,
        hook: impl Fn(Span) -> Result<(), i32> + Send + Sync + 'static,
    ) {
        self.hooks.lock().unwrap()[0] = Arc::new(hook);
    }

    pub(crate) fn on_deregister(
        &self,
        hook: impl Fn(Span) -> Result<(), i32> + Send + Sync + 'static,
    ) {
        self.hooks.lock().unwrap()[1] = Arc::new(hook);
    }

    fn run_hook(&self, which: usize, span: Span) -> Result<(), DomainError> {
        let hook = self.hooks.lock().unwrap()[which].clone();
        let (domain, meaning) = ("nic".into(), "a refusal".into());
        hook(span).map_err(|code| DomainError::Call {
            domain,
            call: "hook",
            code,
            meaning,
            cure: None,
        })
    }

    /// How many registrations it has made.
    pub(crate) fn made(&self) -> usize {
        self.table.lock().unwrap().0
    }

    /// Those that are live, oldest first.
    pub(crate) fn live(&self) -> Vec<Span> {
        self.table.lock().unwrap().1.values().copied().collect()
    }

    /// The number of the registration that serves `view`.
    pub(crate) fn number(&self, view: &View) -> usize {
        view.descriptor(self).unwrap().addr()
    }

    pub(crate) fn alone(self: &Arc<Self>) -> [Arc<dyn Domain>; 1] {
        [self.clone()]
    }

    pub(crate) fn cache(self: &Arc<Self>, retention: Retention) -> RegistrationCacheBuilder {
        RegistrationCache::builder().domain(self.clone()).retention(retention)
    }
}

// SAFETY: this domain never touches the memory.
unsafe impl Domain for Nic {
    fn info(&self) -> &DomainInfo {
        &self.info
    }

    unsafe fn register(&self, span: Span, access: Access) -> Result<Registration, DomainError> {
        self.run_hook(0, span)?;
        let (made, live) = &mut *self.table.lock().unwrap();
        *made += 1;
        live.insert(*made, span);
        let number = ptr::without_provenance_mut(*made);
        let registration = Registration::new(number).with_descriptor(number);
        let key = RemoteKey::new(
            &self.info,
            &[],
            span.address().addr() as u64,
            span.len() as u64,
            access,
        );
        Ok(if access.intersects(Access::REMOTE) {
            registration.with_key(key.unwrap())
        } else {
            registration
        })
    }

    unsafe fn deregister(
        &self,
        span: Span,
        registration: &Registration,
    ) -> Result<(), DomainError> {
        self.run_hook(1, span)?;
        assert_eq!(self.table.lock().unwrap().1.remove(&registration.handle().addr()), Some(span));
        Ok(())
    }
}

/// Private, anonymous pages.
pub(crate) struct Pages(pub(crate) Span);

pub(crate) const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

impl Pages {
    pub(crate) fn new(count: usize) -> Self {
        let len = count * page_size();
        // SAFETY: the kernel chooses the address.
        let start =
            unsafe { mm::mmap_anonymous(ptr::null_mut(), len, READ_WRITE, MapFlags::PRIVATE) };
        Self(Span::new(start.unwrap().cast(), len, MemoryKind::Host))
    }

    pub(crate) fn bytes(&self, range: Range<usize>) -> Span {
        part(self.0, range)
    }

    pub(crate) fn page(&self, number: usize) -> Span {
        self.bytes(number * page_size()..(number + 1) * page_size())
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: the pages are ours.
        unsafe { mm::munmap(self.0.address().cast(), self.0.len()) }.unwrap();
    }
}

pub(crate) fn part(span: Span, range: Range<usize>) -> Span {
    Span::new(span.address().wrapping_add(range.start), range.len(), span.kind())
}

/// For tests whose domains never touch the memory, or that keep it while it is in use.
pub(crate) fn try_get(
    cache: &RegistrationCache,
    span: Span,
    access: Access,
) -> Result<View, LendError> {
    // SAFETY: as above.
    unsafe { cache.get(span, access) }
}

#[track_caller]
pub(crate) fn get(cache: &RegistrationCache, span: Span) -> View {
    try_get(cache, span, Access::LOCAL).unwrap()
}

/// How many entries that invalidates.
pub(crate) fn invalidate(cache: &RegistrationCache, span: Span) -> Result<usize, LendError> {
    cache.invalidate(span).map(|invalidation| invalidation.entries)
}

#[track_caller]
pub(crate) fn assert_mentions(error: impl ToString, words: &[&str]) {
    let text = error.to_string();
    assert!(words.iter().all(|word| text.contains(word)), "{text:?} lacks one of {words:?}");
}

/// A way for a page to be replaced by another, of zeros, at the same address.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Change {
    UnmapAndMap,
    MapOver,
    Discard,
    MoveAway,
    MoveAwayAndLeaveEmpty,
    MoveOver,
}

impl Change {
    pub(crate) const ALL: [Self; 6] = [
        Self::UnmapAndMap,
        Self::MapOver,
        Self::Discard,
        Self::MoveAway,
        Self::MoveAwayAndLeaveEmpty,
        Self::MoveOver,
    ];

    /// Some leave a hole for a moment, so no other thread of the process may be mapping memory.
    pub(crate) fn apply(self, pages: Span) {
        let (start, len) = (pages.address().cast(), pages.len());
        let other = Pages::new(len / page_size());
        let elsewhere = other.0.address().cast();
        let fixed = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED;
        // SAFETY: the pages are the test's own, and it has no reference to them.
        unsafe {
            let map = || {
                mm::mmap_anonymous(start, len, READ_WRITE, MapFlags::PRIVATE | MapFlags::FIXED)
                    .unwrap()
            };
            let remap = |from, flags, to: *mut libc::c_void| {
                assert_eq!(libc::mremap(from, len, len, flags, to), to)
            };
            match self {
                Self::UnmapAndMap => {
                    // Not through the C library, where hooks would see it.
                    assert_eq!(libc::syscall(libc::SYS_munmap, start, len), 0);
                    map();
                }
                Self::MapOver => _ = map(),
                Self::Discard => assert_eq!(libc::madvise(start, len, libc::MADV_DONTNEED), 0),
                Self::MoveAway => {
                    remap(start, fixed, elsewhere);
                    map();
                }
                Self::MoveAwayAndLeaveEmpty => {
                    remap(start, fixed | libc::MREMAP_DONTUNMAP, elsewhere)
                }
                Self::MoveOver => remap(elsewhere, fixed | libc::MREMAP_DONTUNMAP, start),
            }
        }
    }
}
