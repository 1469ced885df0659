//! Memory together with its registrations.

use std::mem::ManuallyDrop;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::{ptr, thread};

use pinlane_core::sync::{AtomicUsize, Ordering};

use super::bindings::{Binding, Bindings, check_fit};
use super::{Exposure, RegisterError};
use crate::deferred;
use crate::domain::{
    Accelerator, Access, Dmabuf, Domain, DomainError, KeyError, Registration, RemoteKey,
};
use crate::fork::Origin;
use crate::memory::{
    Backing, Memory, MemoryError, MemoryKind, PageKind, Retired, Span, Vendor, check_range, racy,
};

static LEAKED_BYTES: AtomicUsize = AtomicUsize::new(0);

/// The bytes that this process keeps mapped for good because deregistering them failed. Each such
/// failure is also a `tracing` error. Wait-free.
pub fn leaked_bytes() -> usize {
    LEAKED_BYTES.load(Ordering::Relaxed)
}

/// One range of memory, registered once with each of its domains: a pool's chunk, a staging
/// segment, or the caller's own memory. Buffers are parts of a region; it gives no access itself.
///
/// Its methods are wait-free and do not allocate, except [`add_domain`](Self::add_domain).
#[derive(Debug)]
pub struct Region {
    /// Released by hand, and only once every domain has let go of it.
    memory: ManuallyDrop<Memory>,
    bindings: Bindings,
    access: Access,
    tenure: Tenure,
    origin: Origin,
}

/// Whose bytes a region's are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Tenure {
    /// Its buffers'.
    Owned,
    /// The application's, which goes on using them, and answers for its peers.
    Lent,
    /// As `Lent`, and they may be freed before they are deregistered.
    Revocable,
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
    /// Registers `memory` with every domain or none, for those rights of `access` that `E` allows.
    pub(crate) fn with_access<E: Exposure>(
        memory: Memory,
        domains: &[Arc<dyn Domain>],
        access: Access,
    ) -> Result<Self, RegisterError> {
        // SAFETY: there is no dma-buf.
        unsafe { Self::with_dmabuf::<E>(memory, None, domains, access) }
    }

    /// # Safety
    ///
    /// `dmabuf` names the very bytes of `memory`.
    pub(super) unsafe fn with_dmabuf<E: Exposure>(
        memory: Memory,
        dmabuf: Option<Dmabuf<'_>>,
        domains: &[Arc<dyn Domain>],
        access: Access,
    ) -> Result<Self, RegisterError> {
        if E::GIVES_SLICES && !memory.is_private_host() {
            let cause = MemoryError::Unsuitable(
                "`Local` buffers give slices, so device or shared memory needs `Device` or `Exposed`",
            );
            return Err(RegisterError::unsuitable(cause, memory));
        }
        if let Err(cause) = memory.check_origin() {
            return Err(RegisterError::unsuitable(cause, memory));
        }
        let mut region = Self::unbound(memory, access & E::ACCESS, Tenure::Owned);
        // SAFETY: the caller's promise.
        if let Err(cause) = unsafe { region.bind(domains, dmabuf) } {
            let len = region.len();
            // SAFETY: no key has left this function.
            let memory = unsafe { region.into_memory_unchecked() };
            return Err(RegisterError::refused(cause, len, memory.ok()));
        }
        Ok(region)
    }

    /// Bytes that the application lends, not registered yet: those of `span`, which are `device`'s
    /// if they are not the host's.
    ///
    /// # Safety
    ///
    /// As for [`Loan::new`](super::Loan::new), and the span is not null or empty.
    pub(super) unsafe fn lent(
        span: Span,
        device: Option<&Accelerator>,
        access: Access,
        tenure: Tenure,
    ) -> Self {
        let backing: Box<dyn Backing> = match device {
            Some(device) => Box::new(device.backing(())),
            None => Box::new(()),
        };
        // SAFETY: the caller keeps the bytes, and a lent region gives no slice of its memory.
        Self::unbound(unsafe { Memory::lent(span, backing) }, access, tenure)
    }

    fn unbound(memory: Memory, access: Access, tenure: Tenure) -> Self {
        let (memory, bindings) = (ManuallyDrop::new(memory), Bindings::default());
        Self { memory, bindings, access, tenure, origin: Origin::current() }
    }

    /// Registers with each of `domains`, until one refuses.
    ///
    /// # Safety
    ///
    /// `dmabuf` names the very bytes of the region.
    pub(super) unsafe fn bind(
        &mut self,
        domains: &[Arc<dyn Domain>],
        dmabuf: Option<Dmabuf<'_>>,
    ) -> Result<(), DomainError> {
        // What waits there may hold these very pages, or the room for them.
        deferred::run();
        dmabuf.map_or(Ok(()), |dmabuf| dmabuf.check_fit(self.memory.span().len()))?;
        for domain in domains {
            if self.registration(&**domain).is_none() {
                // SAFETY: the caller's promise.
                let binding = unsafe { self.register(domain, dmabuf)? };
                self.bindings.push(binding);
            }
        }
        Ok(())
    }

    /// Registers the region with `domain` too, with the same rights, for as long as it lasts. Ops
    /// may be using it meanwhile. It does nothing if it already is. Blocking; allocates.
    ///
    /// For a pool's entry, say, this registers its chunk, and none of the pool's others.
    ///
    /// ```
    /// use pinlane::buffer::{Buffer, Local, Registered};
    /// use pinlane::domain::{Domain, Host};
    /// use std::sync::Arc;
    ///
    /// let buffer = Registered::<Local>::new(vec![0; 4].into(), &[])?;
    /// let later: Arc<dyn Domain> = Host::plain();
    /// buffer.region().add_domain(&later)?;
    /// assert!(buffer.descriptor(&*later).is_some());
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn add_domain(&self, domain: &Arc<dyn Domain>) -> Result<(), DomainError> {
        let info = domain.info();
        DomainError::check_origin(self.origin, &info.name)?;
        if self.tenure == Tenure::Revocable && !info.may_outlive.contains(self.kind().into()) {
            let request = "memory that a cache watches, or checks by buffer id, since the \
                           registration could outlive it; give the domain to the cache's builder";
            return Err(DomainError::Unsupported {
                domain: info.name.clone(),
                request: request.into(),
            });
        }
        // SAFETY: there is no dma-buf.
        self.bindings.add(domain, || unsafe { self.register(domain, None) })
    }

    /// The result must go into `bindings`.
    ///
    /// # Safety
    ///
    /// As for [`bind`](Self::bind).
    unsafe fn register(
        &self,
        domain: &Arc<dyn Domain>,
        dmabuf: Option<Dmabuf<'_>>,
    ) -> Result<Binding, DomainError> {
        let (info, span) = (domain.info(), self.memory.span());
        check_fit(info, span)?;
        let registration = if span.is_empty() {
            // Devices refuse an empty range, and nothing can be transferred through one.
            let registration = Registration::new(ptr::null_mut());
            match RemoteKey::new(info, &[], 0, 0, self.access) {
                Ok(key) if self.is_exposed() => registration.with_key(key),
                _ => registration,
            }
        } else {
            // SAFETY: we own the span and release it only after `unbind` succeeds, or its lender
            // answers for it. Only memory that gives no slices has a remote right.
            unsafe {
                match dmabuf {
                    Some(dmabuf) => domain.register_dmabuf(span, dmabuf, self.access)?,
                    None => domain.register(span, self.access)?,
                }
            }
        };
        Ok(Binding { domain: Arc::clone(domain), registration })
    }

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

    /// The length in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.memory.len()
    }

    /// Whether there are no bytes.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.memory.is_empty()
    }

    /// The first byte, which the host can dereference only in host memory.
    #[inline]
    pub fn address(&self) -> *mut u8 {
        self.memory.address()
    }

    /// Where the bytes live.
    #[inline]
    pub fn kind(&self) -> MemoryKind {
        self.memory.kind()
    }

    /// Which pages were obtained: this is how to tell that huge pages fell back.
    pub fn page_kind(&self) -> PageKind {
        self.memory.page_kind()
    }

    /// The rights that it was registered with.
    #[inline]
    pub fn access(&self) -> Access {
        self.access
    }

    /// Its registration with `domain`, if it has one. Wait-free.
    #[inline]
    pub fn registration(&self, domain: &dyn Domain) -> Option<&Registration> {
        self.registration_at(ptr::from_ref(domain).addr())
    }

    /// Its registration with the domain that lives at this address.
    #[inline]
    pub(crate) fn registration_at(&self, domain: usize) -> Option<&Registration> {
        self.bindings.find(domain)
    }

    /// The key that `domain` issued, narrowed to `range`.
    pub(crate) fn remote_key(
        &self,
        domain: &dyn Domain,
        range: Range<usize>,
    ) -> Result<RemoteKey, KeyError> {
        let key = self.registration(domain).and_then(Registration::key).ok_or(KeyError::NoKey)?;
        key.slice(range.start as u64, range.len() as u64)
    }

    /// The memory, whose copies must not meet a slice: use it only where `E` gave none.
    pub(crate) fn memory(&self) -> &Memory {
        &self.memory
    }

    /// The vendors whose accelerators it is registered with.
    pub(crate) fn pinned_for(&self) -> impl Iterator<Item = Vendor> {
        self.bindings.iter().filter_map(|each| each.domain.info().pins_for)
    }

    /// Whether safe code, by dropping another buffer, can make its pages be unpinned for a moment.
    /// A lender answers for that itself.
    pub(crate) fn relies_on_anothers_pin(&self) -> bool {
        let relies = |each: &Binding| {
            each.domain.info().pins_for.is_some()
                && Accelerator::is_in_wider_pin(&each.registration)
        };
        self.tenure == Tenure::Owned && self.bindings.iter().any(relies)
    }

    /// Whether releasing it may wait for a GPU, and so must be left for another thread than this.
    pub(super) fn must_defer(&self) -> bool {
        deferred::must_not_wait()
            && (self.kind() != MemoryKind::Host || self.pinned_for().next().is_some())
    }

    fn is_exposed(&self) -> bool {
        self.access.intersects(Access::REMOTE)
    }

    /// Whether the owner of a part is the only one who can touch it, so that `memcpy` will do.
    pub(crate) fn is_exclusive(&self) -> bool {
        self.memory.is_private_host() && !self.is_exposed() && self.tenure == Tenure::Owned
    }

    /// What a racing copy of `bytes` may touch: the whole words around them, unless those may be
    /// in the application's use.
    #[inline]
    pub(crate) fn reach_of(&self, bytes: Span) -> Span {
        if self.tenure == Tenure::Owned { self.memory.span() } else { bytes }
    }

    /// The bytes of a copy, if they are host memory that the application has lent.
    fn lent_host_bytes(&self, offset: usize, len: usize) -> Result<Option<Span>, MemoryError> {
        check_range(offset, len, self.len())?;
        let is_lent_host = self.tenure != Tenure::Owned && self.kind() == MemoryKind::Host;
        Ok(is_lent_host.then(|| Span::new(self.address().wrapping_add(offset), len, self.kind())))
    }

    /// Copies `source` in at `offset`.
    ///
    /// # Safety
    ///
    /// The caller has the buffer that owns those bytes, exclusively, or a view that may write them.
    pub(crate) unsafe fn copy_in(&self, offset: usize, source: &[u8]) -> Result<(), MemoryError> {
        if !self.is_exclusive() {
            return match self.lent_host_bytes(offset, source.len())? {
                // SAFETY: the lender keeps away from these bytes, and so do other views that could conflict.
                Some(bytes) => unsafe {
                    racy::store(bytes, 0, source);
                    Ok(())
                },
                None => self.memory.copy_in(offset, source),
            };
        }
        check_range(offset, source.len(), self.len())?;
        // SAFETY: the range is inside private host memory, and is the caller's alone.
        unsafe {
            self.address().add(offset).copy_from_nonoverlapping(source.as_ptr(), source.len())
        };
        Ok(())
    }

    /// Fills `target` from `offset`.
    ///
    /// # Safety
    ///
    /// The caller has a buffer or a view with those bytes, at least by shared reference.
    pub(crate) unsafe fn copy_out(
        &self,
        offset: usize,
        target: &mut [u8],
    ) -> Result<(), MemoryError> {
        if !self.is_exclusive() {
            return match self.lent_host_bytes(offset, target.len())? {
                // SAFETY: the lender does not write these bytes, and so do other views that could conflict.
                Some(bytes) => unsafe {
                    racy::load(bytes, 0, target);
                    Ok(())
                },
                None => self.memory.copy_out(offset, target),
            };
        }
        check_range(offset, target.len(), self.len())?;
        // SAFETY: the range is inside private host memory, and the caller's hold keeps writers out.
        unsafe {
            self.address().add(offset).copy_to_nonoverlapping(target.as_mut_ptr(), target.len())
        };
        Ok(())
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
