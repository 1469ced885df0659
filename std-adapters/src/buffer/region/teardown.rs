//! Deregistering a region, and what then becomes of its memory.

use std::mem::ManuallyDrop;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::thread;

use pinlane_core::sync::{AtomicUsize, Ordering};

use super::{Region, Tenure};
use crate::buffer::bindings::Binding;
use crate::deferred;
use crate::domain::DomainError;
use crate::memory::{Memory, MemoryKind, Retired};

static LEAKED_BYTES: AtomicUsize = AtomicUsize::new(0);

/// The bytes that this process keeps mapped for good because deregistering them failed. Each such
/// failure is also a `tracing` error. Wait-free.
pub fn leaked_bytes() -> usize {
    LEAKED_BYTES.load(Ordering::Relaxed)
}

/// What is known about the peers' accesses to a region that is being released.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Peers {
    Finished,
    MayLinger,
}

/// What is left of a region. Its domains must outlive the memory.
struct Unbound {
    /// Shared with the domains that have retired it.
    memory: Arc<Memory>,
    bindings: Vec<Binding>,
}

/// A former region's `memory` if no domain has kept it, and otherwise what `salvage` makes of it.
fn release<T>(memory: Arc<Memory>, salvage: impl FnOnce(&Memory) -> T) -> Result<Memory, T> {
    Arc::try_unwrap(memory).map_err(|kept| {
        let salvaged = salvage(&kept);
        // SAFETY: the region has gone, and `Retired` gives no access to the bytes.
        unsafe { kept.discard_pages() };
        salvaged
    })
}

impl Region {
    /// Deregisters from every domain, last first. On success the domains are still to be dropped.
    /// A domain that fails or panics is leaked, because its registration lives on.
    ///
    /// A forked child leaks both: the registrations are its parent's, and a driver may have kept
    /// the pages from it, so that their addresses now belong to something else.
    ///
    /// A panic goes on once every domain has been asked, unless that would abort the process.
    ///
    /// # Safety
    ///
    /// This is the region's last use, apart from dropping its fields, and `peers` is true.
    unsafe fn unbind(&mut self, peers: Peers) -> Result<Unbound, DomainError> {
        let (span, may_linger) =
            (self.memory.span(), peers == Peers::MayLinger && self.is_exposed());
        // SAFETY: this is the field's last use. Unless every domain lets go, it is never dropped.
        let memory = ManuallyDrop::new(Arc::new(unsafe { ManuallyDrop::take(&mut self.memory) }));
        let mut bindings = ManuallyDrop::new(std::mem::take(&mut self.bindings).into_vec());
        if let Some(Binding { domain, .. }) = bindings.first() {
            DomainError::check_origin(self.origin, &domain.info().name)?;
        }
        let (mut outcome, mut first_panic, mut retired) = (Ok(()), None, None);
        for Binding { domain, registration } in bindings.iter().rev().filter(|_| !span.is_empty()) {
            // Asked first, because the domain looks at its own handle.
            let may_linger =
                may_linger && (registration.is_given_out() || !domain.info().keeps_exposed_memory);
            let deregister = || {
                // SAFETY: `bind` got this registration for this span, and we took it out of `self`,
                // so it comes here once. An op owns its buffer, which keeps the region alive.
                unsafe { domain.deregister(span, registration)? };
                if may_linger {
                    domain.retire(retired.get_or_insert_with(|| Retired::new(&memory)).share());
                }
                Ok(())
            };
            let answer = catch_unwind(AssertUnwindSafe(deregister)).unwrap_or_else(|panic| {
                first_panic.get_or_insert(panic);
                let (domain, reason) = (domain.info().name.clone(), "it panicked".into());
                Err(DomainError::Unavailable { domain, reason })
            });
            if let Err(error) = answer {
                tracing::error!(%error, len = span.len(), "cannot deregister; memory stays mapped");
                std::mem::forget(Arc::clone(domain));
                outcome = outcome.and(Err(error));
            }
        }
        let bindings = std::mem::take(&mut *bindings);
        if outcome.is_err() {
            LEAKED_BYTES.fetch_add(span.len(), Ordering::Relaxed);
        }
        match first_panic {
            Some(panic) if !thread::panicking() => resume_unwind(panic),
            _ => outcome.map(|()| Unbound { memory: ManuallyDrop::into_inner(memory), bindings }),
        }
    }

    /// Deregisters, and gives the memory back, or a copy if a domain keeps it for its peers' sake.
    /// After a failure to deregister it stays mapped for good.
    pub(crate) fn into_memory(self) -> Result<Memory, DomainError> {
        // SAFETY: this claims nothing about the peers.
        unsafe { self.give_back(Peers::MayLinger) }
    }

    /// As [`into_memory`](Self::into_memory), but never a copy.
    ///
    /// # Safety
    ///
    /// No peer is accessing the memory, or will.
    pub(crate) unsafe fn into_memory_unchecked(self) -> Result<Memory, DomainError> {
        // SAFETY: the caller's promise.
        unsafe { self.give_back(Peers::Finished) }
    }

    /// # Safety
    ///
    /// `peers` is true.
    unsafe fn give_back(self, peers: Peers) -> Result<Memory, DomainError> {
        // SAFETY: the region is never dropped or used again, and `unbind` empties its fields.
        let Unbound { memory, bindings } = unsafe { ManuallyDrop::new(self).unbind(peers)? };
        release(memory, Memory::duplicate).or_else(|copy| copy).map_err(|cause| {
            let names: Vec<_> = bindings.iter().map(|each| &*each.domain.info().name).collect();
            let request = format!(
                "giving back memory that peers may be using and that cannot be copied ({cause}); \
                 once they have finished, use `into_memory_unchecked`"
            );
            DomainError::Unsupported { domain: names.join(" and "), request }
        })
    }

    /// Whether dropping it now would free it, with no domain keeping it for its peers' sake.
    pub(crate) fn would_go_back(&self) -> bool {
        let would_keep = |Binding { domain, registration }: &Binding| {
            domain.info().keeps_exposed_memory && registration.is_given_out()
        };
        !self.is_exposed() || !self.bindings.iter().any(would_keep)
    }

    /// Makes it as if no key had been given out so far.
    ///
    /// # Safety
    ///
    /// No peer is using one of those keys, or will.
    pub(crate) unsafe fn forget_keys(&self) {
        // SAFETY: the caller's promise.
        self.bindings.iter().for_each(|each| unsafe { each.registration.forget_given_out() });
    }

    /// Whether releasing it may wait for a GPU, and so must be left for another thread than this.
    pub(in crate::buffer) fn must_defer(&self) -> bool {
        deferred::must_not_wait()
            && (self.kind() != MemoryKind::Host || self.pinned_for().next().is_some())
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        if self.must_defer() {
            // SAFETY: this is the field's last use.
            let memory = ManuallyDrop::new(unsafe { ManuallyDrop::take(&mut self.memory) });
            let bindings = std::mem::take(&mut self.bindings);
            return deferred::push(Self { memory, bindings, ..*self });
        }
        let peers = if self.tenure == Tenure::Owned { Peers::MayLinger } else { Peers::Finished };
        // SAFETY: this is the last use, and a lender keeps its bytes until its peers have finished.
        let unbound = unsafe { self.unbind(peers) };
        // `unbind` has reported any failure.
        if let Ok(Unbound { memory, bindings: _domains }) = unbound {
            drop(release(memory, |_| ()));
        }
    }
}
