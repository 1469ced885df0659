//! Registers memory the way the provider's `mr_mode` demands.

use std::ffi::c_int;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::ptr;
use std::sync::Arc;

use pinlane_core::bitmap::Id;
use pinlane_libfabric_sys as sys;

use super::keys::Keys;
use super::object::{Caller, Object, Parent};
use crate::domain::{Access, Dmabuf, DomainError, DomainInfo, Registration, RemoteKey};
use crate::memory::{MemoryKind, Span, Vendor};

/// How many keys to try when others, the host or a layered provider, turn out to hold them.
const KEY_ATTEMPTS: usize = 256;

/// The modes that we obey. Some ask nothing of us: we pass descriptors anyway, register only
/// allocated memory and never remap it, and use neither counters nor collectives.
const OBEYED_MODES: c_int = sys::FI_MR_LOCAL
    | sys::FI_MR_VIRT_ADDR
    | sys::FI_MR_ALLOCATED
    | sys::FI_MR_PROV_KEY
    | sys::FI_MR_MMU_NOTIFY
    | sys::FI_MR_RMA_EVENT
    | sys::FI_MR_ENDPOINT
    | sys::FI_MR_HMEM
    | sys::FI_MR_COLLECTIVE;

/// What a provider said about registration.
#[derive(Clone, Debug)]
pub(super) struct Rules {
    pub(super) mr_mode: c_int,
    pub(super) key_size: usize,
    /// The keys that we may request; `None` for all.
    pub(super) keys: Option<Range<u64>>,
}

#[derive(Debug)]
pub(super) struct Registrar {
    domain: Arc<Object<sys::fid_domain>>,
    /// What regions are bound to, under `FI_MR_ENDPOINT`.
    endpoint: Option<Arc<Object<sys::fid_ep>>>,
    /// `None` under `FI_MR_PROV_KEY`.
    keys: Option<Keys>,
    key_size: usize,
    virtual_addresses: bool,
}

/// What a [`Registration`]'s handle points to.
struct Registered {
    mr: Object<sys::fid_mr>,
    key: Option<Id>,
}

impl Registrar {
    pub(super) fn new(
        domain: Arc<Object<sys::fid_domain>>,
        endpoint: Option<Arc<Object<sys::fid_ep>>>,
        rules: Rules,
    ) -> Result<Self, DomainError> {
        let caller = domain.caller();
        // Before 1.5 these were the only two modes, and they were not bits.
        let mode = match rules.mr_mode {
            sys::FI_MR_BASIC => sys::FI_MR_VIRT_ADDR | sys::FI_MR_ALLOCATED | sys::FI_MR_PROV_KEY,
            sys::FI_MR_SCALABLE => 0,
            bits => bits,
        };
        if mode & sys::FI_MR_RAW != 0 || rules.key_size > size_of::<u64>() {
            return Err(caller.unsupported("raw keys (FI_MR_RAW, or more than 8 bytes)"));
        }
        if mode & !OBEYED_MODES != 0 {
            return Err(caller.unsupported(format!("mr_mode bits {:#x}", mode & !OBEYED_MODES)));
        }
        let binds = mode & sys::FI_MR_ENDPOINT != 0;
        if binds && endpoint.is_none() {
            return Err(caller.unsupported("FI_MR_ENDPOINT without `RawDomain::endpoint`"));
        }
        // A provider that states no size takes any key.
        let key_size = if rules.key_size == 0 { size_of::<u64>() } else { rules.key_size };
        let keys = match mode & sys::FI_MR_PROV_KEY {
            0 => Some(requested_keys(caller, rules.keys, key_size)?),
            _ => None,
        };
        let virtual_addresses = mode & sys::FI_MR_VIRT_ADDR != 0;
        Ok(Self { domain, endpoint: endpoint.filter(|_| binds), keys, key_size, virtual_addresses })
    }

    pub(super) fn caller(&self) -> &Arc<Caller> {
        self.domain.caller()
    }

    pub(super) fn key_size(&self) -> usize {
        self.key_size
    }

    pub(super) fn max_registrations(&self) -> Option<usize> {
        self.keys.as_ref().map(Keys::capacity)
    }

    /// # Safety
    ///
    /// As for [`Domain::register`](crate::domain::Domain::register), and `dmabuf` names the very
    /// bytes of `span`.
    pub(super) unsafe fn register(
        &self,
        issuer: &DomainInfo,
        span: Span,
        dmabuf: Option<Dmabuf<'_>>,
        access: Access,
    ) -> Result<Registration, DomainError> {
        self.caller().check_process()?;
        // SAFETY: the caller keeps the span allocated.
        let registered = unsafe { self.open_with_free_key(span, dmabuf, access)? };
        let mr = registered.mr.as_ptr();
        let key = self.enable(mr).and_then(|()| self.key(issuer, mr, span, access));
        match key {
            Ok(key) => {
                // SAFETY: the region is open, and the provider no longer writes this field.
                let descriptor = unsafe { (*mr).mem_desc };
                let handle = Box::into_raw(Box::new(registered)).cast();
                let registration = Registration::new(handle).with_descriptor(descriptor);
                Ok(key.into_iter().fold(registration, Registration::with_key))
            }
            Err(error) => {
                // Nobody has its key or descriptor, so even left open it reaches no memory.
                if let Err(error) = self.close(registered) {
                    tracing::error!(%error, "cannot close a region that was never used");
                }
                Err(error)
            }
        }
    }

    /// # Safety
    ///
    /// `register` gave the registration, and it comes here once.
    pub(super) unsafe fn deregister(&self, registration: &Registration) -> Result<(), DomainError> {
        // SAFETY: `register` made the handle from this box, which nobody has taken back yet.
        self.close(*unsafe { Box::from_raw(registration.handle().cast::<Registered>()) })
    }

    /// A region that cannot be closed keeps its key.
    fn close(&self, registered: Registered) -> Result<(), DomainError> {
        registered.mr.close()?;
        if let Some((keys, id)) = self.keys.as_ref().zip(registered.key) {
            keys.free(id);
        }
        Ok(())
    }

    /// # Safety
    ///
    /// `span` stays allocated until the result is closed, and `dmabuf` names its very bytes.
    unsafe fn open_with_free_key(
        &self,
        span: Span,
        dmabuf: Option<Dmabuf<'_>>,
        access: Access,
    ) -> Result<Registered, DomainError> {
        let Some(keys) = &self.keys else {
            // SAFETY: the caller's promise.
            let mr = unsafe { self.open(span, dmabuf, access, 0)? };
            return Ok(Registered { mr, key: None });
        };
        // Refused ids are held until the end, so that each attempt gets another.
        let mut refused = Vec::new();
        let outcome = loop {
            let Some((key, id)) = keys.take() else {
                let limit = keys.capacity() - refused.len();
                break Err(self.caller().unsupported(format!("more than {limit} registrations")));
            };
            // SAFETY: the caller's promise.
            let error = match unsafe { self.open(span, dmabuf, access, key) } {
                Ok(mr) => break Ok(Registered { mr, key: Some(id) }),
                Err(error) => error,
            };
            refused.push(id);
            let taken = matches!(error, DomainError::Call { code: sys::FI_ENOKEY, .. });
            if !taken || refused.len() == KEY_ATTEMPTS {
                break Err(error);
            }
        };
        refused.into_iter().for_each(|id| keys.free(id));
        outcome
    }

    /// # Safety
    ///
    /// `span` stays allocated until the result is closed, and `dmabuf` names its very bytes.
    unsafe fn open(
        &self,
        span: Span,
        dmabuf: Option<Dmabuf<'_>>,
        access: Access,
        requested_key: u64,
    ) -> Result<Object<sys::fid_mr>, DomainError> {
        let range = sys::iovec { iov_base: span.address().cast(), iov_len: span.len() };
        let dmabuf = dmabuf.map(|dmabuf| sys::fi_mr_dmabuf {
            fd: dmabuf.fd().as_raw_fd(),
            offset: dmabuf.offset(),
            len: span.len(),
            // Providers add the offset again, to get the address that ops and peers use.
            base_addr: span.address().wrapping_sub(dmabuf.offset() as usize).cast(),
        });
        let (mr_iov, flags) = match &dmabuf {
            Some(dmabuf) => (ptr::from_ref(dmabuf).cast(), sys::FI_MR_DMABUF),
            None => (ptr::from_ref(&range), 0),
        };
        let (iface, device) = hmem_attributes(span.kind());
        let attr = sys::fi_mr_attr {
            mr_iov,
            iov_count: 1,
            access: access_bits(access),
            requested_key,
            iface,
            device,
            ..Default::default()
        };
        let mut parents = Vec::<Parent>::from([Arc::clone(&self.domain) as _]);
        parents.extend(self.endpoint.clone().map(|endpoint| endpoint as Parent));
        // With it, shm copies from GPU to GPU, and not through the host.
        let is_device_only = matches!(span.kind(), MemoryKind::Device(_));
        let hint = if is_device_only { sys::FI_HMEM_DEVICE_ONLY } else { 0 };
        // SAFETY: the domain is open, the attributes outlive the call, and the caller keeps the
        // span allocated.
        unsafe {
            Object::open(self.caller(), "fi_mr_regattr", parents, |mr| {
                let register = |flags| sys::fi_mr_regattr(self.domain.as_ptr(), &attr, flags, mr);
                match register(flags | hint) {
                    // A provider may refuse the flags that it does not know.
                    code if is_device_only && code == -sys::FI_EBADFLAGS => register(flags),
                    code => code,
                }
            })
        }
    }

    fn enable(&self, mr: *mut sys::fid_mr) -> Result<(), DomainError> {
        if let Some(endpoint) = &self.endpoint {
            let caller = self.caller();
            // SAFETY: the region is open and new, and the endpoint is enabled.
            caller.call("fi_mr_bind", || unsafe { sys::fi_mr_bind(mr, endpoint.fid(), 0) })?;
            // SAFETY: the region is open and bound.
            caller.call("fi_mr_enable", || unsafe { sys::fi_mr_enable(mr) })?;
        }
        Ok(())
    }

    /// The key of an enabled region, if peers may reach it.
    fn key(
        &self,
        issuer: &DomainInfo,
        mr: *mut sys::fid_mr,
        span: Span,
        access: Access,
    ) -> Result<Option<RemoteKey>, DomainError> {
        if !access.intersects(Access::REMOTE) {
            return Ok(None);
        }
        // SAFETY: the region is open, and the provider no longer writes this field.
        let key = unsafe { (*mr).key };
        let bytes = key.to_le_bytes();
        // efa's keys for GPU memory that its NIC cannot reach are wider than it says.
        let fits = bytes[self.key_size..].iter().all(|&byte| byte == 0);
        let token = if fits { &bytes[..self.key_size] } else { &bytes[..] };
        let base = if self.virtual_addresses { span.address().addr() as u64 } else { 0 };
        let usable = key != sys::FI_KEY_NOTAVAIL;
        match RemoteKey::new(issuer, token, base, span.len() as u64, access) {
            Ok(key) if usable => Ok(Some(key)),
            _ => Err(self.caller().error("fi_mr_key", sys::FI_EKEYREJECTED)),
        }
    }
}

fn requested_keys(
    caller: &Caller,
    range: Option<Range<u64>>,
    key_size: usize,
) -> Result<Keys, DomainError> {
    let all = Keys::all_of_size(key_size);
    let range = range.unwrap_or(all.clone());
    if range.is_empty() || range.end > all.end {
        let request = format!("the keys {range:?}: give at least one, all below {}", all.end);
        return Err(caller.unsupported(request));
    }
    Keys::new(range).map_err(|_| caller.error("malloc", sys::FI_ENOMEM))
}

fn access_bits(access: Access) -> u64 {
    [
        (Access::LOCAL_READ, sys::FI_SEND | sys::FI_WRITE),
        (Access::LOCAL_WRITE, sys::FI_RECV | sys::FI_READ),
        (Access::REMOTE_READ, sys::FI_REMOTE_READ),
        (Access::REMOTE_WRITE, sys::FI_REMOTE_WRITE),
    ]
    .into_iter()
    .filter(|(right, _)| access.contains(*right))
    .fold(0, |all, (_, bits)| all | bits)
}

/// The `iface` and `device` of `fi_mr_attr`.
fn hmem_attributes(kind: MemoryKind) -> (c_int, u64) {
    let (MemoryKind::Device(device) | MemoryKind::Managed(device)) = kind else {
        return (sys::FI_HMEM_SYSTEM, 0);
    };
    // The field is a union, whose `int` comes first whatever the byte order.
    let mut union = [0; 8];
    union[..4].copy_from_slice(&device.ordinal.to_ne_bytes());
    let iface = match device.vendor {
        Vendor::Cuda => sys::FI_HMEM_CUDA,
        Vendor::Hip => sys::FI_HMEM_ROCR,
    };
    (iface, u64::from_ne_bytes(union))
}
