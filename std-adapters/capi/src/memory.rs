//! The options that pools, slots and staging share.

use std::sync::Arc;

use libc::EINVAL;
use pinlane::domain::{Access, Domain};
use pinlane::memory::{HostMemory, HugePages, MemorySource};

use crate::arguments::{Versioned, array, check_flags, required};
use crate::domain::{Kind, pinlane_domain};
use crate::error::{Result, fail};

/// Access: peers that have a key may read.
pub const PINLANE_ACCESS_REMOTE_READ: u32 = 4;
/// Access: peers that have a key may write.
pub const PINLANE_ACCESS_REMOTE_WRITE: u32 = 8;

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

        // SAFETY: the caller vouches for the array.
        let listed = unsafe { array(options.domains, options.domain_count, "memory->domains") }?;
        let domains = listed.iter().map(|&domain| {
            // SAFETY: the caller vouches for its elements.
            required(unsafe { domain.as_ref() }, "memory->domains[i]")?
                .own()
                .map(pinlane_domain::share)
        });
        let domains = domains.collect::<Result<_>>()?;

        // SAFETY: the caller vouches for it.
        let device = unsafe { options.device.as_ref() }.map(|domain| &domain.0);
        let wants_huge_pages = options.flags & PINLANE_MEMORY_FLAG_HUGE_PAGES != 0;
        let source: Arc<dyn MemorySource> = match (device, wants_huge_pages) {
            (None, false) => Arc::new(HostMemory),
            (None, true) => Arc::new(HugePages),
            (Some(Kind::Gpu(gpu)), false) => gpu.clone(),
            (Some(Kind::Gpu(_)), true) => {
                return Err(fail(EINVAL, "a GPU has no huge pages to give"));
            }
            (Some(_), _) => return Err(fail(EINVAL, "`memory->device` is no CUDA or HIP domain")),
        };
        Ok(Self { source, domains, access })
    }

    /// The domain whose descriptor a buffer shows.
    pub(crate) fn last_domain(&self) -> Option<Arc<dyn Domain>> {
        self.domains.last().cloned()
    }
}

/// Gives a builder its supply. The three builders have the same methods, but no trait for them.
macro_rules! supplied {
    ($builder:expr, $supply:expr) => {{
        let $crate::memory::Supply { source, domains, access } = $supply;
        let builder = $builder.exposed().access(access).memory_source(source);
        domains.into_iter().fold(builder, |builder, domain| builder.domain(domain))
    }};
}

pub(crate) use supplied;
