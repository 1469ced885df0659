//! Domains that pinlane opens, and what all domains share.

use std::ffi::{c_char, c_int};
use std::mem::MaybeUninit;
use std::sync::Arc;

use libc::{EBUSY, ECHILD, EINVAL};
use pinlane::domain::{Accelerator, Domain, Host, Libfabric, LibfabricOptions, Ugni};
use pinlane::memory::Vendor;

use crate::arguments::{Maker, Versioned, check_flags, create, destroy, string};
use crate::error::{Result, fail, guard};

/// Domain kind: registers nothing.
pub const PINLANE_DOMAIN_HOST: u32 = 0;
/// Domain kind: locks pages with mlock.
pub const PINLANE_DOMAIN_HOST_LOCKED: u32 = 1;
/// Domain kind: a libfabric domain of pinlane's own.
pub const PINLANE_DOMAIN_LIBFABRIC: u32 = 2;
/// Domain kind: Cray's uGNI.
pub const PINLANE_DOMAIN_UGNI: u32 = 3;
/// Domain kind: pins host memory for an NVIDIA GPU, and can supply that GPU's memory.
pub const PINLANE_DOMAIN_CUDA: u32 = 4;
/// Domain kind: the same for an AMD GPU.
pub const PINLANE_DOMAIN_HIP: u32 = 5;

/// Domain flag: it is to register GPU memory too, which libfabric calls FI_HMEM.
pub const PINLANE_DOMAIN_FLAG_DEVICE_MEMORY: u32 = 1;

/// Whatever must be told about memory before a device can use it: a NIC, or a GPU.
pub struct pinlane_domain(pub(crate) Kind, Maker);

pub(crate) enum Kind {
    Borrowed(Arc<Libfabric>),
    Gpu(Arc<Accelerator>),
    Other(Arc<dyn Domain>),
}

impl pinlane_domain {
    pub(crate) fn new(kind: Kind) -> Self {
        Self(kind, Maker::current())
    }

    /// Refuses a forked child, whose calls would reach its parent's device.
    pub(crate) fn own(&self) -> Result<&Self> {
        if self.1.is_ancestor() {
            return Err(fail(ECHILD, "the domain was inherited across a fork; make a new one"));
        }
        Ok(self)
    }

    pub(crate) fn get(&self) -> &dyn Domain {
        match &self.0 {
            Kind::Borrowed(domain) => &**domain,
            Kind::Gpu(domain) => &**domain,
            Kind::Other(domain) => &**domain,
        }
    }

    pub(crate) fn share(&self) -> Arc<dyn Domain> {
        match &self.0 {
            Kind::Borrowed(domain) => domain.clone(),
            Kind::Gpu(domain) => domain.clone(),
            Kind::Other(domain) => domain.clone(),
        }
    }

    /// The GPU of a CUDA or HIP domain, which the caller passed as `name`.
    pub(crate) fn gpu(&self, name: &str) -> Result<&Arc<Accelerator>> {
        match &self.0 {
            Kind::Gpu(gpu) => Ok(gpu),
            _ => Err(fail(EINVAL, format_args!("`{name}` is no CUDA or HIP domain"))),
        }
    }

    fn check_unused(&self) -> Result {
        // One for the handle, and one for this look.
        if Arc::strong_count(&self.share()) == 2 || self.1.is_ancestor() {
            return Ok(());
        }
        let name = &self.get().info().name;
        Err(fail(
            EBUSY,
            format_args!(
                "{name} has an allocator or a stream, or memory that failed to deregister"
            ),
        ))
    }
}

/// For pinlane_domain_create.
#[repr(C)]
pub struct pinlane_domain_options {
    /// The size of this struct.
    pub struct_size: usize,
    /// One of the domain kinds.
    pub kind: u32,
    /// PINLANE_DOMAIN_FLAG_ bits. They matter only to libfabric.
    pub flags: u32,
    /// CUDA and HIP: the GPU's number.
    pub ordinal: usize,
    /// libfabric: the provider, as fi_info names it. Default "tcp;ofi_rxm".
    pub provider: *const c_char,
    /// libfabric: what fi_info calls the domain, such as "mlx5_0". Default loopback for providers
    /// over IP sockets, and the first device for others.
    pub interface: *const c_char,
}

// SAFETY: its fields are words and a pair of `u32`, and each may be zero.
unsafe impl Versioned for pinlane_domain_options {}

impl pinlane_domain_options {
    /// # Safety
    ///
    /// Its strings are null or valid.
    unsafe fn open(&self) -> Result<Kind> {
        check_flags(self.flags, PINLANE_DOMAIN_FLAG_DEVICE_MEMORY, "flags")?;
        Ok(match self.kind {
            PINLANE_DOMAIN_HOST => Kind::Other(Host::plain()),
            PINLANE_DOMAIN_HOST_LOCKED => Kind::Other(Host::locked()),
            PINLANE_DOMAIN_LIBFABRIC => {
                // SAFETY: the caller vouches for both.
                let (provider, interface) =
                    unsafe { (string(self.provider), string(self.interface)) };
                let mut options = LibfabricOptions::new()
                    .device_memory(self.flags & PINLANE_DOMAIN_FLAG_DEVICE_MEMORY != 0);
                options = provider.into_iter().fold(options, LibfabricOptions::provider);
                options = interface.into_iter().fold(options, LibfabricOptions::interface);
                Kind::Other(Libfabric::open(&options)?)
            }
            PINLANE_DOMAIN_UGNI => Kind::Other(Ugni::open()?),
            PINLANE_DOMAIN_CUDA => self.open_gpu(Vendor::Cuda)?,
            PINLANE_DOMAIN_HIP => self.open_gpu(Vendor::Hip)?,
            kind => return Err(fail(EINVAL, format_args!("{kind} is no `kind` of domain"))),
        })
    }

    fn open_gpu(&self, vendor: Vendor) -> Result<Kind> {
        let ordinal = u32::try_from(self.ordinal)
            .map_err(|_| fail(EINVAL, format_args!("no GPU has the `ordinal` {}", self.ordinal)))?;
        Ok(Kind::Gpu(Accelerator::open(vendor, ordinal)?))
    }
}

/// Opens one of pinlane's own domains, and loads its vendor's library. Blocking.
/// -ENODEV: the library, provider or device is missing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_domain_create(
    options: *const pinlane_domain_options,
    domain: Option<&mut MaybeUninit<*mut pinlane_domain>>,
) -> c_int {
    // SAFETY: the caller vouches for the options and their strings.
    let open = || unsafe { pinlane_domain_options::read(options, "options")?.open() };
    guard(|| create(domain, "domain", || open().map(pinlane_domain::new)))
}

/// Frees a domain of any kind. After a success, nothing of ours is registered there. Blocking.
/// -EBUSY: an allocator or a stream has it, or some of its memory failed to deregister.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_domain_destroy(domain: *mut pinlane_domain) -> c_int {
    // SAFETY: the caller gives up the handle.
    guard(|| unsafe { destroy(domain, "domain", pinlane_domain::check_unused) })
}

/// The bytes that this process keeps mapped for good, because deregistering them failed. Wait-free.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_leaked_bytes() -> usize {
    pinlane::buffer::leaked_bytes()
}

/// The bytes of freed memory that this process's domains keep until they close, because a key to it
/// was given out and a peer's transfer may still arrive. Wait-free.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_retired_bytes() -> usize {
    pinlane::buffer::retired_bytes()
}
