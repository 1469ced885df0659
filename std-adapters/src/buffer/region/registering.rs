//! Making a region, and registering it with its domains.

use std::mem::ManuallyDrop;
use std::ptr;
use std::sync::Arc;

use super::{Region, Tenure};
use crate::buffer::bindings::{Binding, Bindings, check_fit};
use crate::buffer::{Exposure, RegisterError};
use crate::deferred;
use crate::domain::{Accelerator, Access, Dmabuf, Domain, DomainError, Registration, RemoteKey};
use crate::fork::Origin;
use crate::memory::{Backing, Memory, MemoryError, Span};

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
    pub(in crate::buffer) unsafe fn with_dmabuf<E: Exposure>(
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
    /// As for [`Loan::new`](crate::buffer::Loan::new), and the span is not null or empty.
    pub(in crate::buffer) unsafe fn lent(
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
    pub(in crate::buffer) unsafe fn bind(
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
}
