//! The libfabric domain.

mod behaviour;
mod error;
mod fabric;
mod faults;
mod gpus;
mod keys;
#[cfg(test)]
mod manual;
mod object;
mod offer;
mod options;
mod placeholder;
mod raw;
mod registrar;
mod setup;
mod shm_files;

use std::io;
use std::os::fd::AsFd;
use std::ptr::NonNull;
use std::sync::Arc;

use pinlane_libfabric_sys as sys;

pub use self::behaviour::ProviderBehaviour;
pub(crate) use self::behaviour::{Arrival, Closing, DeviceCodes, Medium, SignOfLife};
pub(crate) use self::fabric::{EndpointObjects, Fabric};
pub use self::faults::ProviderFault;
pub(crate) use self::object::{Caller, Object};
pub(crate) use self::offer::Entry;
pub use self::options::LibfabricOptions;
pub use self::raw::RawDomain;
use self::registrar::{Registrar, Rules};
pub(crate) use self::setup::Setup;
pub(crate) use self::shm_files::{SHM_DIRECTORY, is_of_this_process};
use super::{
    Access, Dmabuf, Domain, DomainError, DomainInfo, KeyFamily, MemoryKinds, Registration,
    RegistrationCost,
};
use crate::memory::{Retired, Span};

/// Software providers pin nothing: they enter the key in a table, whatever the size.
const SOFTWARE_COST: RegistrationCost = RegistrationCost::new(400.0, 0.0);

/// The first version that has `FI_MR_DMABUF`.
const DMABUF_SINCE: sys::Version = sys::Version { major: 1, minor: 20 };

/// A libfabric domain: registers memory with one NIC, or with a software provider.
///
/// It obeys whichever `mr_mode` and threading level the provider has, so the same code serves tcp,
/// verbs, EFA and Slingshot. To move data, open a transport with
/// [`Transport::libfabric`](crate::transport::Transport::libfabric), which has such a domain.
///
/// ```
/// use std::sync::Arc;
/// use pinlane::buffer::{Exposed, Registered};
/// use pinlane::domain::{Domain, Libfabric, LibfabricOptions};
/// use pinlane::memory::Memory;
///
/// let nic: Arc<dyn Domain> = Libfabric::open(&LibfabricOptions::new())?;
/// let buffer = Registered::<Exposed>::new(Memory::host(4096)?, &[nic.clone()])?;
/// assert_eq!(buffer.remote_key(&*nic)?.len(), 4096);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// Deregistering does not stop a peer's read or write that is under way, and a provider with a
/// registration cache may go on honouring the key. So exposed memory that is dropped after its key
/// was given out keeps its addresses until the domain and its endpoint have closed, and gives back
/// only its pages. [`retired_bytes`](crate::buffer::retired_bytes) counts it. To reuse it sooner,
/// see [`into_memory_unchecked`](crate::buffer::Registered::into_memory_unchecked) and
/// [`trim_unchecked`](crate::buffer::Pool::trim_unchecked).
#[derive(Debug)]
pub struct Libfabric {
    info: DomainInfo,
    registrar: Registrar,
}

impl Libfabric {
    /// Loads libfabric and opens a domain. Blocking; signal handlers are left as they were.
    ///
    /// # Errors
    ///
    /// [`DomainError::Unavailable`] if the library, provider or interface is missing. It lists the
    /// providers or interfaces that there are.
    pub fn open(options: &LibfabricOptions) -> Result<Arc<Self>, DomainError> {
        let fabric = Fabric::open(options)?;
        // Under `FI_MR_ENDPOINT` nothing can be registered without an endpoint to bind it to.
        let binds = fabric.offer.entry().domain_attr().mr_mode & sys::FI_MR_ENDPOINT != 0;
        let endpoint = binds.then(|| fabric.open_endpoint()).transpose()?;
        Self::on(&fabric, endpoint.as_ref())
    }

    /// Registers through a domain that the host runtime opened, and never closes it. It does not
    /// load libfabric. Blocking.
    ///
    /// # Errors
    ///
    /// If the pointer is null, the domain has raw keys or a mode that is unknown here, or the
    /// description lacks what its modes need.
    ///
    /// # Safety
    ///
    /// - The description is true, and its domain and endpoint stay open until the result is
    ///   dropped. Pools and buffers keep it alive, and so does a failed deregistration.
    /// - By then, no peer is still accessing memory that was exposed through it.
    /// - Below `FI_THREAD_SAFE`, the host makes its own calls on the domain inside
    ///   [`exclusively`](Self::exclusively), or while no thread registers or deregisters.
    pub unsafe fn from_raw(raw: RawDomain) -> Result<Arc<Self>, DomainError> {
        let caller = Caller::new("borrowed libfabric domain".to_owned(), raw.threading);
        let domain = NonNull::new(raw.domain.cast());
        let domain = domain.ok_or_else(|| caller.unsupported("a null `fid_domain`"))?;
        // SAFETY: the caller keeps both open.
        let (domain, endpoint) = unsafe {
            let endpoint = NonNull::new(raw.endpoint.cast());
            (Object::borrowed(&caller, domain), endpoint.map(|ep| Object::borrowed(&caller, ep)))
        };
        let registrar = Registrar::new(Arc::new(domain), endpoint.map(Arc::new), raw.rules)?;
        Ok(Arc::new(Self::new(registrar, raw.device_memory)))
    }

    /// The domain of `fabric`, which binds regions to `endpoint` if the provider needs that.
    pub(crate) fn on(
        fabric: &Fabric,
        endpoint: Option<&EndpointObjects>,
    ) -> Result<Arc<Self>, DomainError> {
        let entry = fabric.offer.entry();
        let attr = entry.domain_attr();
        let rules = Rules { mr_mode: attr.mr_mode, key_size: attr.mr_key_size, keys: None };
        let endpoint = endpoint.map(|objects| Arc::clone(&objects.ep));
        let registrar = Registrar::new(Arc::clone(&fabric.domain), endpoint, rules)?;
        let device_memory = entry.info().caps & sys::FI_HMEM != 0;
        let mut domain = Self::new(registrar, device_memory);
        let is_offered = device_memory
            && !entry.behaviour().is_software()
            && fabric.offer.library().version() >= DMABUF_SINCE;
        domain.info.takes_dmabuf = is_offered && fabric.wants_dmabuf;
        if entry.has_own_rendezvous() {
            domain.info.id = domain.info.id.with_rendezvous();
        }
        domain.info.nic = Some(entry.nic());
        if entry.behaviour().is_software() {
            domain.info.registration_cost = Some(SOFTWARE_COST);
        }
        Ok(Arc::new(domain))
    }

    fn new(registrar: Registrar, device_memory: bool) -> Self {
        let mut info = DomainInfo::new(registrar.caller().name());
        info.key_family = Some(KeyFamily::new(*b"lfab"));
        info.keeps_exposed_memory = true;
        info.may_outlive = super::MemoryKinds::all();
        info.key_size = registrar.key_size();
        info.max_registrations = registrar.max_registrations();
        if device_memory {
            info.memory_kinds |= MemoryKinds::CUDA | MemoryKinds::HIP;
        }
        Self { info, registrar }
    }

    /// # Safety
    ///
    /// As for [`Domain::register`], and `dmabuf` names the very bytes of `span`.
    unsafe fn register_either_way(
        &self,
        span: Span,
        dmabuf: Option<Dmabuf<'_>>,
        access: Access,
    ) -> Result<Registration, DomainError> {
        if !self.info.memory_kinds.contains(span.kind().into()) {
            let request = format!("registering {} without `device_memory`", span.kind());
            return Err(self.registrar.caller().unsupported(request));
        }
        // SAFETY: the same contract, and CUDA exports the bytes that it is asked for.
        let register =
            |dmabuf| unsafe { self.registrar.register(&self.info, span, dmabuf, access) };
        self.registrar.caller().check_process()?;
        let gpus = &self.registrar.caller().gpus;
        gpus.add(span.kind())?;
        let exported =
            (self.info.takes_dmabuf && dmabuf.is_none()).then(|| gpus.export(span)).flatten();
        gpus.sync_memops(span)?;
        let _gpu = gpus.enter(span.kind())?;
        let exported = exported.as_ref().map(|(fd, offset)| Dmabuf::new(fd.as_fd(), *offset));
        // libfabric has no way to ask whether the provider, the NIC and the kernel all take one.
        if let Some(dmabuf) = dmabuf.or(exported).filter(|_| self.info.takes_dmabuf) {
            match register(Some(dmabuf)) {
                Ok(registration) => return Ok(registration),
                Err(error) => tracing::debug!(%error, "a dma-buf was refused; trying the address"),
            }
        }
        register(None)
    }

    /// Runs the host's own `calls` on a borrowed domain while pinlane makes none.
    ///
    /// Below `FI_THREAD_SAFE` it is blocking, and `calls` must not register or deregister through
    /// this domain, which growing or dropping a pool does. Otherwise it only runs them, as it does
    /// in a forked child, where pinlane makes no calls on an inherited domain.
    pub fn exclusively<T>(&self, calls: impl FnOnce() -> T) -> T {
        let caller = self.registrar.caller();
        let _turn = (!caller.is_inherited()).then(|| caller.lock());
        calls()
    }

    /// The major and minor version of the library that `options` would load. Blocking.
    ///
    /// # Errors
    ///
    /// If the library is missing or too old.
    pub fn version(options: &LibfabricOptions) -> Result<(u16, u16), DomainError> {
        let version = options.load()?.version();
        Ok((version.major, version.minor))
    }

    /// The providers that could be named in `options` on this machine, best first. Blocking.
    ///
    /// # Errors
    ///
    /// If the library is missing or too old.
    pub fn providers(options: &LibfabricOptions) -> Result<Vec<String>, DomainError> {
        let _setup = Setup::begin()?;
        offer::providers(options.load()?, options.device_memory)
    }

    /// Removes what the shm endpoints of process `pid` left in `/dev/shm`, and counts the files.
    ///
    /// Closing an endpoint removes its file, but a killed process closes nothing. A launcher calls
    /// this after waiting for a rank; so may a process that is about to exit, with its own id. It
    /// does not load libfabric. Blocking.
    ///
    /// # Errors
    ///
    /// If `pid` is another process that still exists, or a file cannot be removed.
    pub fn remove_files_of(pid: u32) -> io::Result<usize> {
        shm_files::remove_files_of(pid)
    }
}

// SAFETY: libfabric leaves registered bytes alone. A region gets a key only with a remote right,
// and no remote access bit without one. `deregister` succeeds only if the region has closed.
// A peer's access may outlast that, so `retire` keeps the memory until the domain has closed.
unsafe impl Domain for Libfabric {
    fn info(&self) -> &DomainInfo {
        &self.info
    }

    unsafe fn register(&self, span: Span, access: Access) -> Result<Registration, DomainError> {
        // SAFETY: the same contract.
        unsafe { self.register_either_way(span, None, access) }
    }

    unsafe fn register_dmabuf(
        &self,
        span: Span,
        dmabuf: Dmabuf<'_>,
        access: Access,
    ) -> Result<Registration, DomainError> {
        // SAFETY: the same contract.
        unsafe { self.register_either_way(span, Some(dmabuf), access) }
    }

    unsafe fn deregister(
        &self,
        span: Span,
        registration: &Registration,
    ) -> Result<(), DomainError> {
        self.registrar.caller().check_process()?;
        let _gpu = self.registrar.caller().enter(span.kind())?;
        // SAFETY: the same contract.
        unsafe { self.registrar.deregister(registration) }
    }

    fn retire(&self, memory: Retired) {
        self.registrar.caller().keep(memory);
    }
}
