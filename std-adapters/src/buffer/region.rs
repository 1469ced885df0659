//! Memory together with its registrations.

use std::mem::ManuallyDrop;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::{ptr, thread};

use pinlane_core::sync::{AtomicUsize, Ordering};

use super::{Exposure, RegisterError};
use crate::domain::{Access, Domain, DomainError, KeyError, Registration, RemoteKey};
use crate::fork::Origin;
use crate::memory::{Memory, MemoryError, MemoryKind, PageKind, Retired, check_range};

static LEAKED_BYTES: AtomicUsize = AtomicUsize::new(0);

/// The bytes that this process keeps mapped for good because deregistering them failed. Each such
/// failure is also a `tracing` error. Wait-free.
pub fn leaked_bytes() -> usize {
    LEAKED_BYTES.load(Ordering::Relaxed)
}

/// One range of memory, registered once with each of its domains: a pool's chunk, a staging
/// segment, or the caller's own memory. Buffers are parts of a region; it gives no access itself.
///
/// Its methods are wait-free, and do not allocate.
#[derive(Debug)]
pub struct Region {
    /// Released by hand, and only once every domain has let go of it.
    memory: ManuallyDrop<Memory>,
    bindings: Vec<Binding>,
    access: Access,
    origin: Origin,
}

#[derive(Debug)]
struct Binding {
    domain: Arc<dyn Domain>,
    registration: Registration,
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
        if E::GIVES_SLICES && !memory.is_private_host() {
            let cause = MemoryError::Unsuitable(
                "`Local` buffers give slices, so device or shared memory needs `Device` or `Exposed`",
            );
            return Err(RegisterError::unsuitable(cause, memory));
        }
        if let Err(cause) = memory.check_origin() {
            return Err(RegisterError::unsuitable(cause, memory));
        }
        let mut region = Self {
            memory: ManuallyDrop::new(memory),
            bindings: Vec::with_capacity(domains.len()),
            access: access & E::ACCESS,
            origin: Origin::current(),
        };
        for domain in domains {
            if let Err(cause) = region.bind(domain) {
                let len = region.len();
                // SAFETY: no key has left this function.
                let memory = unsafe { region.into_memory_unchecked() };
                return Err(RegisterError::refused(cause, len, memory.ok()));
            }
        }
        Ok(region)
    }

    fn bind(&mut self, domain: &Arc<dyn Domain>) -> Result<(), DomainError> {
        if self.registration(&**domain).is_some() {
            return Ok(());
        }
        let (info, span) = (domain.info(), self.memory.span());
        let unsupported = |request| DomainError::Unsupported { domain: info.name.clone(), request };
        if !info.memory_kinds.contains(span.kind().into()) {
            return Err(unsupported(format!("registering {}", span.kind())));
        }
        if span.len() > info.max_registration_len {
            let limit = info.max_registration_len;
            return Err(unsupported(format!("registering more than {limit} bytes at once")));
        }
        let registration = if span.is_empty() {
            // Devices refuse an empty range, and nothing can be transferred through one.
            let registration = Registration::new(ptr::null_mut());
            match RemoteKey::new(info, &[], 0, 0, self.access) {
                Ok(key) if self.is_exposed() => registration.with_key(key),
                _ => registration,
            }
        } else {
            // SAFETY: we own the span and release it only after `unbind` succeeds. Only `Exposed`
            // lets a remote right through, and it gives no slices.
            unsafe { domain.register(span, self.access)? }
        };
        self.bindings.push(Binding { domain: Arc::clone(domain), registration });
        Ok(())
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
        let mut bindings = ManuallyDrop::new(std::mem::take(&mut self.bindings));
        if let Some(Binding { domain, .. }) = bindings.first() {
            DomainError::check_origin(self.origin, &domain.info().name)?;
        }
        let (mut outcome, mut first_panic) = (Ok(()), None);
        for Binding { domain, registration } in bindings.iter().rev().filter(|_| !span.is_empty()) {
            let deregister = || {
                // SAFETY: `bind` got this registration for this span, and we took it out of `self`,
                // so it comes here once. An op owns its buffer, which keeps the region alive.
                unsafe { domain.deregister(span, registration)? };
                if may_linger {
                    domain.retire(Retired::new(&memory));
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
        let found = self.bindings.iter().find(|each| Arc::as_ptr(&each.domain).addr() == domain);
        found.map(|binding| &binding.registration)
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

    fn is_exposed(&self) -> bool {
        self.access.intersects(Access::REMOTE)
    }

    /// Whether the owner of a part is the only one who can touch it, so that `memcpy` will do.
    pub(crate) fn is_exclusive(&self) -> bool {
        self.memory.is_private_host() && !self.is_exposed()
    }

    /// Copies `source` in at `offset`.
    ///
    /// # Safety
    ///
    /// The caller has the buffer that owns those bytes, exclusively.
    pub(crate) unsafe fn copy_in(&self, offset: usize, source: &[u8]) -> Result<(), MemoryError> {
        if !self.is_exclusive() {
            return self.memory.copy_in(offset, source);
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
    /// The caller has the buffer that owns those bytes, at least by shared reference.
    pub(crate) unsafe fn copy_out(
        &self,
        offset: usize,
        target: &mut [u8],
    ) -> Result<(), MemoryError> {
        if !self.is_exclusive() {
            return self.memory.copy_out(offset, target);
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
        // SAFETY: this is the last use, and it claims nothing about the peers.
        let unbound = unsafe { self.unbind(Peers::MayLinger) };
        // `unbind` has reported any failure.
        if let Ok(Unbound { memory, bindings: _domains }) = unbound {
            drop(release(memory, |_| ()));
        }
    }
}
