//! NCCL's memory, lent through the registration cache.

use std::ffi::c_int;
use std::sync::Arc;
use std::time::Duration;

use pinlane::buffer::{Loan, View};
use pinlane::domain::{Accelerator, Access, Dmabuf, MemoryKinds};
use pinlane::memory::{MemoryKind, Span};

use crate::abi::{PTR_CUDA, PTR_HOST, Status};
use crate::error::Result;
use crate::network::Network;

/// What NCCL calls an mhandle.
pub(crate) struct Registration {
    /// `None` if there are no bytes.
    loan: Option<Loan>,
    /// The loan owns a clone, which it drops only if the provider has deregistered.
    lent: Arc<()>,
    gpu: Option<Arc<Accelerator>>,
}

impl Registration {
    /// # Safety
    ///
    /// The bytes stay allocated until [`end`](Self::end) succeeds, nothing else touches those that a
    /// request is using, and `dmabuf` names the same bytes.
    pub(crate) unsafe fn new(
        network: &Network,
        (address, len): (*mut u8, usize),
        kind: c_int,
        dmabuf: Option<Dmabuf<'_>>,
    ) -> Result<Self> {
        let lent = Arc::new(());
        let has_cuda = network.endpoint.domain().info().memory_kinds.contains(MemoryKinds::CUDA);
        let (kind, gpu) = match kind {
            _ if len == 0 => return Ok(Self { loan: None, lent, gpu: None }),
            PTR_HOST => (MemoryKind::Host, None),
            PTR_CUDA if has_cuda => network.gpus.locate(address)?,
            _ => {
                let reason = format!("the device does not take memory of type {kind}");
                return Err(Status::InvalidArgument.because(reason));
            }
        };
        let (span, owner) = (Span::new(address, len, kind), Arc::clone(&lent));
        // SAFETY: our caller's promise, and the cache keeps no entry beyond its last loan.
        let loan = unsafe {
            match dmabuf {
                Some(dmabuf) => network.cache.lend_with_dmabuf(span, dmabuf, Access::LOCAL, owner),
                None => network.cache.lend(span, Access::LOCAL, owner),
            }
        };
        Ok(Self { loan: Some(loan?), lent, gpu })
    }

    /// `None` unless all of the bytes are inside it.
    pub(crate) fn view(&self, address: *mut u8, len: usize) -> Option<View> {
        let loan = self.loan.as_ref()?;
        let start = address.addr().checked_sub(loan.address().addr())?;
        loan.view(start..start.checked_add(len)?).ok()
    }

    /// Makes what has been received into it visible to kernels.
    pub(crate) fn flush(&self) -> Result {
        Ok(self.gpu.as_ref().map_or(Ok(()), |gpu| gpu.flush_remote_writes())?)
    }

    /// Succeeds only if no transfer will touch the memory through this registration again.
    pub(crate) fn end(self, patience: Duration) -> Result {
        let Some(mut loan) = self.loan else { return Ok(()) };
        let (address, len, idle) = (loan.address(), loan.len(), loan.wait_idle(patience));
        drop(loan);
        let problem = match idle {
            Err(_) => {
                format!("still holds them after {patience:?}, for a transfer that was aborted")
            }
            Ok(()) if Arc::strong_count(&self.lent) > 1 => "failed to deregister them".to_owned(),
            Ok(()) => return Ok(()),
        };
        let reason = format!("do not free the {len} bytes at {address:p}: the provider {problem}");
        Err(Status::SystemError.because(reason))
    }
}
