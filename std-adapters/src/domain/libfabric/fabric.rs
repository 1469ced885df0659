//! Opens a fabric, its domain and an endpoint on it.

use std::ffi::c_int;
use std::os::fd::RawFd;
use std::sync::Arc;

use pinlane_libfabric_sys::{self as sys, preserving_signal_handlers};

use super::LibfabricOptions;
use super::object::{Caller, Object};
use super::offer::Offer;
use crate::domain::DomainError;

/// The longest completion queue that we ask for. Providers that claim deeper queues than this keep
/// completions in software, where they cannot overrun, and a long ring only spoils the cache.
const MAX_COMPLETIONS: usize = 8192;

type Queue = Arc<Object<sys::fid_cq>>;

/// An open domain, with what it was opened from.
#[derive(Debug)]
pub(crate) struct Fabric {
    pub(crate) offer: Arc<Offer>,
    pub(super) domain: Arc<Object<sys::fid_domain>>,
    fabric: Arc<Object<sys::fid_fabric>>,
    wait_descriptor: bool,
}

/// An enabled endpoint, with one completion queue for everything.
#[derive(Debug)]
pub(crate) struct EndpointObjects {
    pub(crate) ep: Arc<Object<sys::fid_ep>>,
    pub(crate) cq: Queue,
    pub(crate) av: Arc<Object<sys::fid_av>>,
    pub(crate) fabric: Arc<Object<sys::fid_fabric>>,
    /// Belongs to `cq`.
    pub(crate) wait_descriptor: Option<RawFd>,
}

impl Fabric {
    pub(crate) fn open(options: &LibfabricOptions) -> Result<Self, DomainError> {
        let offer = Arc::new(Offer::choose(options)?);
        let entry = offer.entry();
        let name = format!("libfabric provider {}", entry.provider());
        let caller = Caller::new(name, entry.domain_attr().threading);
        let (fabric, domain) = preserving_signal_handlers(|| {
            // SAFETY: the attributes came from this library. Some providers keep pointers into
            // them, so the fabric holds the offer.
            let fabric = Arc::new(unsafe {
                Object::open(&caller, "fi_fabric", vec![offer.clone()], |fabric| {
                    offer.library().fi_fabric(entry.info().fabric_attr, fabric)
                })?
            });
            // SAFETY: the fabric is open, and came from this entry.
            let domain = Arc::new(unsafe {
                Object::open(&caller, "fi_domain", vec![fabric.clone()], |domain| {
                    sys::fi_domain(fabric.as_ptr(), entry.as_ptr(), domain)
                })?
            });
            Ok((fabric, domain))
        })?;
        Ok(Self { offer, domain, fabric, wait_descriptor: options.wait_descriptor })
    }

    pub(crate) fn open_endpoint(&self) -> Result<EndpointObjects, DomainError> {
        let (caller, domain) = (self.domain.caller(), self.domain.as_ptr());
        let (cq, wait_descriptor) = self.open_queue()?;
        let mut attr = sys::fi_av_attr { r#type: sys::FI_AV_TABLE, ..Default::default() };
        // SAFETY: the domain is open, and the attributes outlive the call.
        let av = Arc::new(unsafe {
            Object::open(caller, "fi_av_open", vec![self.domain.clone()], |av| {
                sys::fi_av_open(domain, &mut attr, av)
            })?
        });
        // shm installs handlers for SIGINT, SIGTERM, SIGSEGV and SIGBUS here.
        // SAFETY: all three objects are open and of one domain, and the endpoint holds the others.
        let ep = preserving_signal_handlers(|| unsafe {
            let ep = Object::open(caller, "fi_endpoint", vec![cq.clone(), av.clone()], |ep| {
                sys::fi_endpoint(domain, self.offer.entry().as_ptr(), ep)
            })?;
            let both_ways = sys::FI_TRANSMIT | sys::FI_RECV;
            caller.call("fi_ep_bind", || sys::fi_ep_bind(ep.as_ptr(), av.fid(), 0))?;
            caller.call("fi_ep_bind", || sys::fi_ep_bind(ep.as_ptr(), cq.fid(), both_ways))?;
            caller.call("fi_enable", || sys::fi_enable(ep.as_ptr()))?;
            Ok(Arc::new(ep))
        })?;
        Ok(EndpointObjects { ep, cq, av, fabric: Arc::clone(&self.fabric), wait_descriptor })
    }

    /// A completion queue, and its descriptor if that is wanted and the provider has one.
    fn open_queue(&self) -> Result<(Queue, Option<RawFd>), DomainError> {
        if self.wait_descriptor {
            match self.open_queue_with_descriptor() {
                // shm refuses to open such a queue, and sockets to give its descriptor.
                Err(DomainError::Call {
                    code: sys::FI_ENOSYS | sys::FI_EOPNOTSUPP | sys::FI_EINVAL,
                    ..
                }) => {}
                opened => return opened,
            }
        }
        Ok((self.open_queue_with(sys::FI_WAIT_NONE)?, None))
    }

    fn open_queue_with_descriptor(&self) -> Result<(Queue, Option<RawFd>), DomainError> {
        let cq = self.open_queue_with(sys::FI_WAIT_FD)?;
        let mut descriptor: RawFd = -1;
        // SAFETY: the queue is open with `FI_WAIT_FD`, so the command writes one `int`.
        cq.caller().call("fi_control", || unsafe {
            sys::fi_control(cq.fid(), sys::FI_GETWAIT, (&raw mut descriptor).cast())
        })?;
        Ok((cq, (descriptor >= 0).then_some(descriptor)))
    }

    fn open_queue_with(&self, wait_obj: c_int) -> Result<Queue, DomainError> {
        let entry = self.offer.entry();
        let size = entry.tx_attr().size.saturating_add(entry.rx_attr().size).min(MAX_COMPLETIONS);
        let mut attr =
            sys::fi_cq_attr { size, format: sys::FI_CQ_FORMAT_MSG, wait_obj, ..Default::default() };
        // SAFETY: the domain is open, and the attributes outlive the call.
        let cq = unsafe {
            Object::open(self.domain.caller(), "fi_cq_open", vec![self.domain.clone()], |cq| {
                sys::fi_cq_open(self.domain.as_ptr(), &mut attr, cq)
            })
        };
        cq.map(Arc::new)
    }
}
