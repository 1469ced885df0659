//! Lent ranges that a domain has failed to deregister, and that must therefore never be freed.

use std::collections::LinkedList;
use std::iter;
use std::mem::{self, ManuallyDrop};
use std::ops::{Deref, Range};
use std::sync::{Arc, Mutex};

use pinlane_core::ranges::Backlog;
use pinlane_core::sync::{AtomicUsize, Ordering};

use crate::buffer::Region;
use crate::deferred;
use crate::domain::{Dmabuf, Domain, DomainError};
use crate::fork::Origin;
use crate::lock::lock;

/// The ranges that one loan, or one cache, has failed to deregister, or has yet to unpin.
pub(super) struct Leaks {
    /// Relaxed: whoever asks about a region has already synchronised with the end of its drop.
    count: AtomicUsize,
    /// Nothing is allocated or freed under this lock, since a hook in `free` may invalidate.
    latest: Mutex<Option<&'static Leak>>,
    /// The ranges that a progress thread has left for another to unpin. Nothing is allocated or freed
    /// under this lock either.
    deferred: Mutex<LinkedList<Range<usize>>>,
    /// Open once for each of those, so that asking takes no lock while there are none.
    backlog: Backlog,
    origin: Origin,
}

struct Leak {
    addresses: Range<usize>,
    earlier: Option<&'static Leak>,
}

impl Leaks {
    pub(super) fn new() -> Arc<Self> {
        let (count, latest) = (AtomicUsize::new(0), Mutex::new(None));
        let (deferred, backlog) = Default::default();
        Arc::new(Self { count, latest, deferred, backlog, origin: Origin::current() })
    }

    pub(super) fn count(&self) -> usize {
        self.count.load(Ordering::Relaxed)
    }

    /// Whether a leaked range has a byte of `addresses`. A forked child has none.
    pub(super) fn overlap(&self, addresses: &Range<usize>) -> bool {
        if self.count() == 0 || self.origin.is_inherited() {
            return false;
        }
        let latest = *lock(&self.latest);
        iter::successors(latest, |leak| leak.earlier).any(|leak| {
            leak.addresses.start < addresses.end && addresses.start < leak.addresses.end
        })
    }

    pub(super) fn has_deferred(&self) -> bool {
        !self.backlog.is_clear()
    }

    /// Unpins what a progress thread has left of `addresses`, and says if some is pinned still.
    pub(super) fn settle(&self, addresses: &Range<usize>) -> bool {
        let is_waiting = || {
            let deferred = lock(&self.deferred);
            deferred.iter().any(|each| each.start < addresses.end && addresses.start < each.end)
        };
        if self.backlog.is_clear() || !is_waiting() {
            return false;
        }
        deferred::run();
        is_waiting()
    }

    fn add(&self, addresses: Range<usize>) {
        if !self.origin.is_inherited() {
            let leak = Box::leak(Box::new(Leak { addresses, earlier: None }));
            let mut latest = lock(&self.latest);
            leak.earlier = *latest;
            *latest = Some(leak);
            self.count.fetch_add(1, Ordering::Relaxed);
        }
    }
}

/// A lent region that is added to some [`Leaks`] if dropping it does not deregister it.
pub(super) struct Tracked {
    region: ManuallyDrop<Region>,
    leaks: Arc<Leaks>,
    /// Until then a drop is never deferred: a lender that is refused may free its bytes at once.
    is_bound: bool,
}

impl Tracked {
    pub(super) fn new(region: Region, leaks: &Arc<Leaks>) -> Self {
        Self { region: ManuallyDrop::new(region), leaks: Arc::clone(leaks), is_bound: false }
    }

    /// # Safety
    ///
    /// As for [`Region::bind`].
    pub(super) unsafe fn bind(
        &mut self,
        domains: &[Arc<dyn Domain>],
        dmabuf: Option<Dmabuf<'_>>,
    ) -> Result<(), DomainError> {
        // SAFETY: the same contract.
        unsafe { self.region.bind(domains, dmabuf) }.map(|()| self.is_bound = true)
    }
}

impl Deref for Tracked {
    type Target = Region;

    #[inline]
    fn deref(&self) -> &Region {
        &self.region
    }
}

/// A range's place among the deferred ones of some [`Leaks`].
struct Waiting(Arc<Leaks>, Range<usize>);

impl Waiting {
    fn new(leaks: &Arc<Leaks>, addresses: Range<usize>) -> Self {
        let mut node = LinkedList::from([addresses.clone()]);
        lock(&leaks.deferred).append(&mut node);
        leaks.backlog.open();
        Self(Arc::clone(leaks), addresses)
    }
}

impl Drop for Waiting {
    fn drop(&mut self) {
        let mut all = lock(&self.0.deferred);
        let Some(position) = all.iter().position(|each| *each == self.1) else { return };
        let mut ours = all.split_off(position);
        all.append(&mut ours.split_off(1));
        drop(all);
        self.0.backlog.close();
    }
}

impl Drop for Tracked {
    fn drop(&mut self) {
        if self.is_bound && self.must_defer() && self.pinned_for().next().is_some() {
            let waiting = Waiting::new(&self.leaks, self.memory().span().addresses());
            // SAFETY: this is the field's last use.
            let region = unsafe { ManuallyDrop::take(&mut self.region) };
            return deferred::push((Self::new(region, &self.leaks), waiting));
        }

        /// A guard, because a domain may also fail by panicking.
        struct Failure<'a>(&'a Leaks, Range<usize>);

        impl Drop for Failure<'_> {
            fn drop(&mut self) {
                self.0.add(self.1.clone());
            }
        }

        let failure = Failure(&self.leaks, self.memory().span().addresses());
        // SAFETY: this is the field's last use, and a lender keeps its bytes until its peers have
        // finished.
        if unsafe { ManuallyDrop::take(&mut self.region).into_memory_unchecked() }.is_ok() {
            mem::forget(failure);
        }
    }
}

/// What keeps a loan's bytes allocated. It is forgotten if a device may still have one of them.
pub(super) struct Owner {
    pub(super) value: Option<Box<dyn Send + Sync>>,
    pub(super) addresses: Range<usize>,
    pub(super) leaks: Arc<Leaks>,
}

impl Drop for Owner {
    fn drop(&mut self) {
        // A forked child deregisters nothing.
        if self.leaks.origin.is_inherited() || self.leaks.overlap(&self.addresses) {
            mem::forget(self.value.take());
        }
    }
}
