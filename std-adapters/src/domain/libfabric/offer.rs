//! Asks libfabric what it offers, and picks the provider and interface that the options name.

use std::borrow::Cow;
use std::ffi::{CStr, CString, c_char, c_int};
use std::ptr::{self, NonNull};
use std::{fmt, iter};

use pinlane_libfabric_sys::{self as sys, Library};

use super::error::{failed_call, unavailable};
use super::{LibfabricOptions, Medium, ProviderBehaviour, SHM_DIRECTORY};
use crate::domain::{DomainError, NicInfo};

const CAPABILITIES: u64 = sys::FI_TAGGED
    | sys::FI_SEND
    | sys::FI_RECV
    | sys::FI_RMA
    | sys::FI_READ
    | sys::FI_WRITE
    | sys::FI_REMOTE_READ
    | sys::FI_REMOTE_WRITE;

/// The registration duties that we accept. The provider answers with those that it needs.
const MR_MODES: c_int = sys::FI_MR_LOCAL
    | sys::FI_MR_VIRT_ADDR
    | sys::FI_MR_ALLOCATED
    | sys::FI_MR_PROV_KEY
    | sys::FI_MR_ENDPOINT
    | sys::FI_MR_HMEM;

const LOOPBACK: &str = "lo";

/// A list from `fi_getinfo` or `fi_dupinfo`.
struct InfoList {
    library: Library,
    first: NonNull<sys::fi_info>,
}

// SAFETY: the list is plain memory that we own, and nothing writes to it once it is shared.
unsafe impl Send for InfoList {}
// SAFETY: as for `Send`.
unsafe impl Sync for InfoList {}

impl InfoList {
    /// What can serve us, from one provider or from all. `None` if nothing can.
    fn query(
        library: Library,
        provider: Option<&CStr>,
        device_memory: bool,
    ) -> Result<Option<Self>, DomainError> {
        for threading in [sys::FI_THREAD_SAFE, sys::FI_THREAD_DOMAIN] {
            let hints = Self::hints(library, provider, device_memory, threading)?;
            let mut first = ptr::null_mut();
            // SAFETY: the hints came from this library, and `first` is writable.
            let code = unsafe {
                library.fi_getinfo(ptr::null(), ptr::null(), 0, hints.first.as_ptr(), &mut first)
            };
            match code {
                0 => return Ok(NonNull::new(first).map(|first| Self { library, first })),
                code if code == -sys::FI_ENODATA => {}
                code => return Err(failed_call("libfabric", "fi_getinfo", code)),
            }
        }
        Ok(None)
    }

    fn hints(
        library: Library,
        provider: Option<&CStr>,
        device_memory: bool,
        threading: c_int,
    ) -> Result<Self, DomainError> {
        let out_of_memory = |call| failed_call("libfabric", call, sys::FI_ENOMEM);
        // SAFETY: null asks for empty hints.
        let first = NonNull::new(unsafe { library.fi_dupinfo(ptr::null()) });
        let hints = Self { library, first: first.ok_or_else(|| out_of_memory("fi_dupinfo"))? };
        // Given virtual addresses, shm may go straight to the target's memory and check no key, so
        // a stale one could reach whatever lives there now.
        let needs_offsets =
            provider.is_some_and(|name| behaviour(library, &name.to_string_lossy()).needs_offsets);
        let unchecked = if needs_offsets { sys::FI_MR_VIRT_ADDR } else { 0 };

        // SAFETY: empty hints come with all their attributes allocated, and are ours alone.
        // `fi_freeinfo` frees the name, which is why that comes from the C allocator.
        unsafe {
            let info = &mut *hints.first.as_ptr();
            info.caps = CAPABILITIES | if device_memory { sys::FI_HMEM } else { 0 };
            info.mode = sys::FI_CONTEXT | sys::FI_CONTEXT2;
            (*info.ep_attr).r#type = sys::FI_EP_RDM;
            (*info.tx_attr).msg_order = sys::FI_ORDER_SAS;
            (*info.rx_attr).msg_order = sys::FI_ORDER_SAS;
            let domain = &mut *info.domain_attr;
            domain.threading = threading;
            domain.mr_mode = MR_MODES & !unchecked;
            domain.av_type = sys::FI_AV_TABLE;
            domain.resource_mgmt = sys::FI_RM_ENABLED;
            // The engine polls, so the provider need not start a thread to do it.
            domain.data_progress = sys::FI_PROGRESS_MANUAL;
            if let Some(provider) = provider {
                let name = NonNull::new(libc::strdup(provider.as_ptr()));
                (*info.fabric_attr).prov_name =
                    name.ok_or_else(|| out_of_memory("strdup"))?.as_ptr();
            }
        }
        Ok(hints)
    }

    fn entries(&self) -> impl Iterator<Item = Entry<'_>> {
        // SAFETY: each link is null or an entry of this list, which lives as long as `self`.
        iter::successors(Some(self.first), |info| NonNull::new(unsafe { info.as_ref() }.next))
            .map(|raw| Entry { raw, list: self })
    }
}

impl Drop for InfoList {
    fn drop(&mut self) {
        // SAFETY: this library gave us the list, and no entry outlives it.
        unsafe { self.library.fi_freeinfo(self.first.as_ptr()) };
    }
}

fn behaviour(library: Library, provider: &str) -> &'static ProviderBehaviour {
    ProviderBehaviour::of(provider, (library.version().major, library.version().minor))
}

fn is_network_interface(name: &str) -> bool {
    // SAFETY: the name is terminated.
    CString::new(name).is_ok_and(|name| unsafe { libc::if_nametoindex(name.as_ptr()) } != 0)
}

/// One way to open a domain.
#[derive(Clone, Copy)]
pub(crate) struct Entry<'a> {
    raw: NonNull<sys::fi_info>,
    list: &'a InfoList,
}

macro_rules! attributes {
    ($($name:ident: $type:ident),*) => {$(
        pub(crate) fn $name(self) -> &'a sys::$type {
            // SAFETY: `fi_getinfo` fills in every attribute, and they live as long as the list.
            unsafe { &*self.info().$name }
        }
    )*};
}

impl<'a> Entry<'a> {
    attributes!(
        tx_attr: fi_tx_attr,
        rx_attr: fi_rx_attr,
        ep_attr: fi_ep_attr,
        domain_attr: fi_domain_attr,
        fabric_attr: fi_fabric_attr
    );

    pub(super) fn as_ptr(self) -> *mut sys::fi_info {
        self.raw.as_ptr()
    }

    pub(crate) fn info(self) -> &'a sys::fi_info {
        // SAFETY: the entry lives as long as its list.
        unsafe { self.raw.as_ref() }
    }

    /// How many local and how many remote ranges one read or write can have.
    pub(crate) fn iov_limits(self) -> (usize, usize) {
        // SAFETY: `fi_getinfo` fills in the whole attribute, which lives as long as the list.
        unsafe { sys::iov_limits(self.info().tx_attr) }
    }

    pub(crate) fn provider(self) -> Cow<'a, str> {
        // SAFETY: the name lives as long as the list.
        unsafe { text(self.fabric_attr().prov_name) }
    }

    fn interface(self) -> Cow<'a, str> {
        // SAFETY: the name lives as long as the list.
        unsafe { text(self.domain_attr().name) }
    }

    pub(super) fn nic(self) -> NicInfo {
        // SAFETY: every release that we load has the field, and each of these is null or lives as
        // long as the list.
        let (bus, link) = unsafe {
            let nic = self.raw.cast::<sys::fi_info_with_nic>().as_ref().nic.as_ref();
            (nic.and_then(|nic| nic.bus_attr.as_ref()), nic.and_then(|nic| nic.link_attr.as_ref()))
        };
        let pci_address = bus.filter(|bus| bus.bus_type == sys::FI_BUS_PCI).map(|bus| {
            let sys::fi_pci_attr { domain_id, bus_id, device_id, function_id } = bus.attr;
            format!("{domain_id:04x}:{bus_id:02x}:{device_id:02x}.{function_id:x}")
        });
        let nic = NicInfo {
            provider: self.provider().into_owned(),
            interface: self.interface().into_owned(),
            pci_address,
            sysfs_path: None,
            bits_per_second: link.map(|link| link.speed as u64),
        };
        nic.completed_from("/sys".as_ref())
    }

    pub(crate) fn is_loopback(self) -> bool {
        self.interface() == LOOPBACK
    }

    pub(crate) fn behaviour(self) -> &'static ProviderBehaviour {
        behaviour(self.list.library, &self.provider())
    }

    /// Whether long messages go by our own rendezvous, which reads by offset, with keys of our choosing.
    pub(crate) fn has_own_rendezvous(self) -> bool {
        const IN_THE_WAY: c_int = sys::FI_MR_VIRT_ADDR | sys::FI_MR_PROV_KEY | sys::FI_MR_ENDPOINT;
        self.behaviour().needs_rendezvous && self.domain_attr().mr_mode & IN_THE_WAY == 0
    }

    pub(crate) fn is_shm(self) -> bool {
        self.behaviour().medium == Medium::SharedMemory
    }
}

/// # Safety
///
/// `string` is null, or is terminated and lives for `'a`.
unsafe fn text<'a>(string: *const c_char) -> Cow<'a, str> {
    if string.is_null() {
        return Cow::Borrowed("");
    }
    // SAFETY: the caller's promise.
    unsafe { CStr::from_ptr(string) }.to_string_lossy()
}

/// The entry that the options chose, with the list that holds it.
pub(crate) struct Offer {
    list: InfoList,
    position: usize,
}

impl Offer {
    pub(super) fn choose(options: &LibfabricOptions) -> Result<Self, DomainError> {
        let library = options.load()?;
        let list = match CString::new(&*options.provider) {
            Ok(name) if !name.is_empty() => {
                InfoList::query(library, Some(&name), options.device_memory)?
            }
            _ => None,
        };
        // libfabric also takes patterns, such as `^tcp`, which could bring in any provider.
        let is_named = |entry: &Entry<'_>| {
            let provider = entry.provider();
            let core = provider.split(';').next().unwrap_or_default();
            [&*provider, core].iter().any(|name| name.eq_ignore_ascii_case(&options.provider))
        };
        let Some(list) = list.filter(|list| list.entries().any(|entry| is_named(&entry))) else {
            return Err(no_such_provider(library, options));
        };

        let is_on_the_network = |entry: &Entry<'_>| match &options.interface {
            // Shared memory uses no network, so any that exists will do.
            Some(interface) if entry.is_shm() && is_network_interface(interface) => true,
            Some(interface) => entry.interface() == **interface,
            None => entry.is_loopback() || !entry.behaviour().uses_ip_sockets(),
        };
        // Of equals the first is taken, which is the one that libfabric prefers.
        let best = list
            .entries()
            .enumerate()
            .filter(|(_, entry)| is_named(entry) && is_on_the_network(entry))
            .min_by_key(|(_, entry)| {
                let layered = !entry.provider().eq_ignore_ascii_case(&options.provider);
                (layered, entry.info().addr_format == sys::FI_SOCKADDR_IN6)
            });
        match best {
            Some((position, _)) => Ok(Self { list, position }),
            None => Err(unavailable(format_args!(
                "provider {:?} has no interface {:?}; it has {}",
                options.provider,
                options.interface.as_deref().unwrap_or(LOOPBACK),
                listed(&distinct(list.entries().map(Entry::interface))),
            ))),
        }
    }

    pub(super) fn library(&self) -> Library {
        self.list.library
    }

    pub(crate) fn entry(&self) -> Entry<'_> {
        self.list.entries().nth(self.position).expect("`choose` found it in this list")
    }
}

impl fmt::Debug for Offer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} on {}", self.entry().provider(), self.entry().interface())
    }
}

/// The providers that can serve us, in libfabric's order of preference.
pub(super) fn providers(library: Library, device_memory: bool) -> Result<Vec<String>, DomainError> {
    let list = InfoList::query(library, None, device_memory)?;
    Ok(distinct(list.iter().flat_map(InfoList::entries).map(Entry::provider)))
}

fn no_such_provider(library: Library, options: &LibfabricOptions) -> DomainError {
    let hint = match behaviour(library, &options.provider).medium {
        Medium::SharedMemory => {
            format!("; it hides unless {SHM_DIRECTORY} has room for an endpoint for each processor")
        }
        Medium::IpSockets | Medium::Device => String::new(),
    };
    match providers(library, options.device_memory) {
        Ok(usable) => unavailable(format_args!(
            "version {} has no provider {:?} with tagged messages and RMA{} on this machine; \
             it has {}{hint}",
            library.version(),
            options.provider,
            if options.device_memory { " for device memory" } else { "" },
            listed(&usable),
        )),
        Err(error) => error,
    }
}

fn distinct<'a>(names: impl Iterator<Item = Cow<'a, str>>) -> Vec<String> {
    let mut seen = Vec::<String>::new();
    for name in names {
        if !seen.iter().any(|other| *other == name) {
            seen.push(name.into_owned());
        }
    }
    seen
}

fn listed(names: &[String]) -> String {
    if names.is_empty() { "none".to_owned() } else { names.join(", ") }
}
