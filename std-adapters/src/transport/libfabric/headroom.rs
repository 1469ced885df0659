//! Whether the locked-memory limit leaves room for the provider's own buffers.
//!
//! Over a NIC, `ofi_rxm` registers two pools at an endpoint's first connection. If the limit refuses
//! the second, it reports nothing, and every transmit says "try again" for ever. So we register as
//! much ourselves, and let it go again. Arithmetic would not do: it cannot tell who is exempt.

use std::sync::Arc;
use std::time::{Duration, Instant};

use pinlane_libfabric_sys as sys;

use super::rxm;
use crate::buffer::{Local, Registered};
use crate::domain::libfabric::Entry;
use crate::domain::{Access, Domain, DomainError, Host};
use crate::memory::Memory;

/// Transmits are also refused while a connection is being made, but not for this long.
const STALL: Duration = Duration::from_secs(2);

/// Watches an endpoint until it has moved its first bytes. The program may use up the limit between
/// opening the endpoint and then.
pub(super) struct Headroom {
    domain: Arc<dyn Domain>,
    first_refusal: Option<Instant>,
    /// Making room afterwards is no cure: the connection may have lost its flow-control credits.
    stalled: Option<DomainError>,
}

impl Headroom {
    /// Fails if there is no room for both pools. `None` without pools or a limit. Blocking.
    pub(super) fn check(
        entry: Entry<'_>,
        domain: &Arc<dyn Domain>,
    ) -> Result<Option<Self>, DomainError> {
        if !entry.behaviour().registers_rxm_pools || Host::lock_limit().is_none() {
            return Ok(None);
        }
        let headroom = Self { domain: Arc::clone(domain), first_refusal: None, stalled: None };
        headroom.try_registering(rxm::pool_len().saturating_mul(2))?;
        Ok(Some(headroom))
    }

    /// Takes the code that posting a transmit gave. It fails if the limit has stalled the provider,
    /// and ends the watch once that is ruled out.
    #[cold]
    pub(super) fn note_transmit(watch: &mut Option<Self>, code: isize) -> Result<(), DomainError> {
        if code == 0 {
            *watch = None;
        } else if let Some(headroom) = watch
            && code == -(sys::FI_EAGAIN as isize)
            && headroom.first_refusal.get_or_insert_with(Instant::now).elapsed() >= STALL
        {
            if headroom.stalled.is_none() {
                headroom.stalled = headroom.try_registering(rxm::pool_len()).err();
            }
            match &headroom.stalled {
                Some(error) => return Err(error.clone()),
                None => *watch = None,
            }
        }
        Ok(())
    }

    fn try_registering(&self, len: usize) -> Result<(), DomainError> {
        // Any other failure says nothing of the limit, and is the provider's to report.
        let Ok(memory) = Memory::host(len) else { return Ok(()) };
        let domains = std::slice::from_ref(&self.domain);
        let refusal = Registered::<Local>::with_access(memory, domains, Access::LOCAL_WRITE).err();
        match refusal.as_ref().and_then(|refusal| refusal.domain_error()).cloned() {
            Some(DomainError::Call {
                domain,
                call,
                code: code @ (sys::FI_ENOMEM | sys::FI_EPERM | sys::FI_EAGAIN),
                meaning,
                cure: Some(cure),
            }) => {
                let mebibytes = rxm::pool_len().saturating_mul(2).div_ceil(1 << 20);
                let cure = format!("each endpoint locks {mebibytes} MiB for itself, and {cure}");
                Err(DomainError::Call { domain, call, code, meaning, cure: Some(cure) })
            }
            _ => Ok(()),
        }
    }
}
