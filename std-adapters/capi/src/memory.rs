//! The options that pools, slots and staging share.

use std::ffi::c_void;
use std::sync::Arc;

use libc::EINVAL;
use pinlane::domain::{Accelerator, Access, Domain};
use pinlane::memory::{HostMemory, HugePages, MemoryKind, MemorySource, Span};

use crate::arguments::{Versioned, array, check_flags, required};
use crate::domain::pinlane_domain;
use crate::error::{Result, fail};

/// Access: peers that have a key may read.
pub const PINLANE_ACCESS_REMOTE_READ: u32 = 4;
/// Access: peers that have a key may write.
pub const PINLANE_ACCESS_REMOTE_WRITE: u32 = 8;
/// Access, for a loan or a registration cache: no device writes the memory, so it may be read-only.
pub const PINLANE_ACCESS_READ_ONLY: u32 = 16;

const _: () = assert!(PINLANE_ACCESS_REMOTE_READ == Access::REMOTE_READ.bits() as u32);
const _: () = assert!(PINLANE_ACCESS_REMOTE_WRITE == Access::REMOTE_WRITE.bits() as u32);

/// Memory flag: 2 MiB pages, or ordinary ones when the system has none reserved.
pub const PINLANE_MEMORY_FLAG_HUGE_PAGES: u32 = 1;

/// Where an allocator's memory comes from, and what it is registered with. The default, which a
/// null pointer also gives, is unregistered host memory.
#[repr(C)]
pub struct pinlane_memory_options {
    /// The size of this struct.
    pub struct_size: usize,
    /// Memory is registered with all of these, in order, or with none.
    pub domains: *const *mut pinlane_domain,
    /// How many there are.
    pub domain_count: usize,
    /// PINLANE_ACCESS_ bits. Without any, the memory is for local use and has no keys.
    pub access: u32,
    /// PINLANE_MEMORY_FLAG_ bits.
    pub flags: u32,
    /// A CUDA or HIP domain, to take the memory from its GPU instead of the host.
    pub device: *const pinlane_domain,
}

// SAFETY: its fields are words and a pair of `u32`, and each may be zero.
unsafe impl Versioned for pinlane_memory_options {}

/// Checked options, in the form that the builders take.
pub(crate) struct Supply {
    pub(crate) source: Arc<dyn MemorySource>,
    pub(crate) domains: Vec<Arc<dyn Domain>>,
    pub(crate) access: Access,
    pub(crate) device: Option<Arc<Accelerator>>,
    pub(crate) has_huge_pages: bool,
}

impl Supply {
    /// # Safety
    ///
    /// `options`, and each pointer that it leads to, is null or valid.
    pub(crate) unsafe fn read(options: *const pinlane_memory_options) -> Result<Self> {
        // SAFETY: the caller vouches for it.
        let options = unsafe { pinlane_memory_options::read_or_default(options, "memory") }?;
        check_flags(options.flags, PINLANE_MEMORY_FLAG_HUGE_PAGES, "memory->flags")?;
        check_flags(options.access, Access::REMOTE.bits().into(), "memory->access")?;
        let access = Access::LOCAL | Access::from_bits_truncate(options.access as u16);

        // SAFETY: the caller vouches for both.
        let (domains, device) = unsafe {
            let domains = read_domains(options.domains, options.domain_count, "memory->domains")?;
            (domains, options.device.as_ref())
        };
        let device = device.map(|device| device.gpu("memory->device").cloned()).transpose()?;
        let has_huge_pages = options.flags & PINLANE_MEMORY_FLAG_HUGE_PAGES != 0;
        let source: Arc<dyn MemorySource> = match (&device, has_huge_pages) {
            (None, false) => Arc::new(HostMemory),
            (None, true) => Arc::new(HugePages),
            (Some(gpu), false) => gpu.clone(),
            (Some(_), true) => return Err(fail(EINVAL, "a GPU has no huge pages to give")),
        };
        Ok(Self { source, domains, access, device, has_huge_pages })
    }

    /// The domain whose descriptor a buffer shows.
    pub(crate) fn last_domain(&self) -> Option<Arc<dyn Domain>> {
        self.domains.last().cloned()
    }
}

/// # Safety
///
/// `first` is null or points to `count` domains, each of which is null or alive.
pub(crate) unsafe fn read_domains(
    first: *const *mut pinlane_domain,
    count: usize,
    name: &str,
) -> Result<Vec<Arc<dyn Domain>>> {
    // SAFETY: the caller vouches for the array.
    let listed = unsafe { array(first, count, name) }?.iter().map(|&domain| {
        // SAFETY: the caller vouches for its elements.
        required(unsafe { domain.as_ref() }, &format!("{name}[i]"))?
            .own()
            .map(pinlane_domain::share)
    });
    listed.collect()
}

/// The rights for memory that the caller lends.
#[inline]
pub(crate) fn read_lent_access(bits: u32) -> Result<Access> {
    check_flags(bits, u32::from(Access::REMOTE.bits()) | PINLANE_ACCESS_READ_ONLY, "access")?;
    let remote = Access::from_bits_truncate(bits as u16) & Access::REMOTE;
    match (bits & PINLANE_ACCESS_READ_ONLY != 0, remote.contains(Access::REMOTE_WRITE)) {
        (false, _) => Ok(Access::LOCAL | remote),
        (true, false) => Ok(Access::LOCAL_READ | remote),
        (true, true) => Err(fail(EINVAL, "`access` lets peers write memory that is read-only")),
    }
}

/// A range of the caller's memory, which is the host's unless `device` says otherwise.
#[inline]
pub(crate) fn span(
    address: *mut c_void,
    length: usize,
    device: Option<&pinlane_domain>,
) -> Result<Span> {
    required((!address.is_null()).then_some(()), "address")?;
    let kind = match device {
        Some(device) => device.gpu("device")?.classify(address)?,
        None => MemoryKind::Host,
    };
    Ok(Span::new(address.cast(), length, kind))
}

/// Gives a builder its supply. The three builders have the same methods, but no trait for them.
macro_rules! supplied {
    ($builder:expr, $supply:expr) => {{
        let $crate::memory::Supply { source, domains, access, .. } = $supply;
        let builder = $builder.exposed().access(access).memory_source(source);
        domains.into_iter().fold(builder, |builder, domain| builder.domain(domain))
    }};
}

pub(crate) use supplied;
