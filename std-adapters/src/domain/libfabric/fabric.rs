//! Opens a fabric, its domain and an endpoint on it.

use std::ffi::c_int;
use std::os::fd::RawFd;
use std::ptr;
use std::sync::Arc;

use pinlane_libfabric_sys::{self as sys, preserving_signal_handlers};

use super::object::{Caller, Object, Parent};
use super::offer::Offer;
use super::shm_files::ShmFile;
use super::{LibfabricOptions, ProviderBehaviour, Setup, placeholder};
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
    pub(super) wants_dmabuf: bool,
    wait_descriptor: bool,
}

/// An enabled endpoint, with one completion queue for everything.
#[derive(Debug)]
pub(crate) struct EndpointObjects {
    pub(crate) ep: Arc<Object<sys::fid_ep>>,
    pub(crate) cq: Queue,
    pub(crate) av: Arc<Object<sys::fid_av>>,
    pub(crate) domain: Arc<Object<sys::fid_domain>>,
    pub(crate) fabric: Arc<Object<sys::fid_fabric>>,
    /// Only where the provider needs one.
    pub(crate) events: Option<Arc<Object<sys::fid_eq>>>,
    /// Counts the peers' reads and writes, where nothing else would keep the engine awake for them.
    pub(crate) served: Option<Arc<Object<sys::fid_cntr>>>,
    /// Belongs to `cq`.
    pub(crate) wait_descriptor: Option<RawFd>,
    pub(crate) behaviour: &'static ProviderBehaviour,
}

impl Fabric {
    pub(crate) fn open(options: &LibfabricOptions) -> Result<Self, DomainError> {
        let _setup = Setup::begin()?;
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
        Ok(Self {
            offer,
            domain,
            fabric,
            wants_dmabuf: options.dmabuf,
            wait_descriptor: options.wait_descriptor,
        })
    }

    /// Fails unless one registration can serve several endpoints.
    pub(crate) fn check_sharing(&self) -> Result<(), DomainError> {
        let caller = self.domain.caller();
        caller.check_process()?;
        match self.offer.entry().domain_attr().mr_mode & sys::FI_MR_ENDPOINT {
            0 => Ok(()),
            _ => Err(caller.unsupported(
                "a second endpoint on one domain: FI_MR_ENDPOINT binds each registration to the \
                 first; open another transport, and give pools both domains",
            )),
        }
    }

    pub(crate) fn open_endpoint(&self) -> Result<EndpointObjects, DomainError> {
        let (caller, domain) = (self.domain.caller(), self.domain.as_ptr());
        let (entry, behaviour) = (self.offer.entry(), self.offer.entry().behaviour());
        let _setup = Setup::begin()?;
        let (cq, wait_descriptor) = self.open_queue()?;
        let events = behaviour.needs_event_queue.then(|| self.open_event_queue()).transpose()?;
        let mut attr = sys::fi_av_attr { r#type: sys::FI_AV_TABLE, ..Default::default() };
        // SAFETY: the domain is open, and the attributes outlive the call.
        let av = Arc::new(unsafe {
            Object::open(caller, "fi_av_open", vec![self.domain.clone()], |av| {
                sys::fi_av_open(domain, &mut attr, av)
            })?
        });
        let mut parents = Vec::<Parent>::from([cq.clone() as _, av.clone() as _]);
        parents.extend(events.clone().map(|events| events as Parent));
        let served = entry.is_shm().then(|| self.open_counter()).transpose()?;
        parents.extend(served.clone().map(|served| served as Parent));
        let file = entry.is_shm().then(ShmFile::unique);
        // shm installs handlers for SIGINT, SIGTERM, SIGSEGV and SIGBUS here.
        // SAFETY: all the objects are open and of one fabric, and the endpoint holds the others.
        // The provider copies the name and the option, whose lengths it is told.
        let ep = preserving_signal_handlers(|| unsafe {
            let object = Object::open(caller, "fi_endpoint", parents, |ep| {
                sys::fi_endpoint(domain, entry.as_ptr(), ep)
            })?;
            let (ep, both_ways) = (object.as_ptr(), sys::FI_TRANSMIT | sys::FI_RECV);
            caller.call("fi_ep_bind", || sys::fi_ep_bind(ep, av.fid(), 0))?;
            caller.call("fi_ep_bind", || sys::fi_ep_bind(ep, cq.fid(), both_ways))?;
            if let Some(events) = &events {
                caller.call("fi_ep_bind", || sys::fi_ep_bind(ep, events.fid(), 0))?;
            }
            if let Some(served) = &served {
                let accesses = sys::FI_REMOTE_READ | sys::FI_REMOTE_WRITE;
                caller.call("fi_ep_bind", || sys::fi_ep_bind(ep, served.fid(), accesses))?;
            }
            if let Some(file) = &file {
                let mut name = file.address().into_bytes_with_nul();
                let (len, name) = (name.len(), name.as_mut_ptr().cast());
                caller.call("fi_setname", || sys::fi_setname(ep, name, len))?;
            }
            // What works round shm's faults cannot reach an shm inside another provider.
            if behaviour.optional_inner_shm {
                let (option, no) = (sys::FI_OPT_SHARED_MEMORY_PERMITTED, ptr::from_ref(&false));
                caller.call("fi_setopt", || {
                    sys::fi_setopt(ep, sys::FI_OPT_ENDPOINT, option, no.cast(), size_of::<bool>())
                })?;
            }
            caller.call("fi_enable", || sys::fi_enable(ep))?;
            Ok(Arc::new(object))
        })?;
        file.map(|file| file.reserve(caller)).transpose()?;
        let (domain, fabric) = (Arc::clone(&self.domain), Arc::clone(&self.fabric));
        let objects = EndpointObjects {
            ep,
            cq,
            av,
            domain,
            fabric,
            events,
            served,
            wait_descriptor,
            behaviour,
        };
        if behaviour.needs_a_connection {
            placeholder::add_connection(&objects.ep, &objects.av, entry.info().addr_format)?;
        }
        Ok(objects)
    }

    fn open_counter(&self) -> Result<Arc<Object<sys::fid_cntr>>, DomainError> {
        let mut attr = sys::fi_cntr_attr { wait_obj: sys::FI_WAIT_NONE, ..Default::default() };
        // SAFETY: the domain is open, and the attributes outlive the call.
        let counter = unsafe {
            Object::open(self.domain.caller(), "fi_cntr_open", vec![self.domain.clone()], |raw| {
                sys::fi_cntr_open(self.domain.as_ptr(), &mut attr, raw)
            })
        };
        counter.map(Arc::new)
    }

    fn open_event_queue(&self) -> Result<Arc<Object<sys::fid_eq>>, DomainError> {
        let mut attr = sys::fi_eq_attr { wait_obj: sys::FI_WAIT_NONE, ..Default::default() };
        // SAFETY: the fabric is open, and the attributes outlive the call.
        let eq = unsafe {
            Object::open(self.fabric.caller(), "fi_eq_open", vec![self.fabric.clone()], |eq| {
                sys::fi_eq_open(self.fabric.as_ptr(), &mut attr, eq)
            })
        };
        eq.map(Arc::new)
    }

    /// A completion queue, and its descriptor if that is wanted and the provider has one.
    fn open_queue(&self) -> Result<(Queue, Option<RawFd>), DomainError> {
        if self.wait_descriptor && self.offer.entry().behaviour().wakes_sleepers {
            match self.open_queue_with_descriptor() {
                // Some refuse to open such a queue, and some to give its descriptor.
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
        let size = if entry.behaviour().sizes_own_queues {
            0
        } else {
            entry.tx_attr().size.saturating_add(entry.rx_attr().size).min(MAX_COMPLETIONS)
        };
        let format = sys::FI_CQ_FORMAT_TAGGED;
        let mut attr = sys::fi_cq_attr { size, format, wait_obj, ..Default::default() };
        // SAFETY: the domain is open, and the attributes outlive the call.
        let cq = unsafe {
            Object::open(self.domain.caller(), "fi_cq_open", vec![self.domain.clone()], |cq| {
                sys::fi_cq_open(self.domain.as_ptr(), &mut attr, cq)
            })
        };
        cq.map(Arc::new)
    }
}
