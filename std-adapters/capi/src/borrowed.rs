//! The host runtime's own libfabric domain.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::sync::Arc;

use libc::EINVAL;
use pinlane::domain::{Libfabric, RawDomain};

use crate::arguments::{Versioned, check_flags, create, required};
use crate::domain::{Kind, PINLANE_DOMAIN_FLAG_DEVICE_MEMORY, pinlane_domain};
use crate::error::{Result, fail, guard};

/// libfabric's, which the header declares without including it.
///
/// cbindgen:no-export
pub struct fid_domain;

/// As `fid_domain`.
///
/// cbindgen:no-export
pub struct fid_ep;

/// For pinlane_domain_create_borrowed.
#[repr(C)]
pub struct pinlane_borrowed_options {
    /// The size of this struct.
    pub struct_size: usize,
    /// Required: your open domain.
    pub domain: *mut fid_domain,
    /// The enabled endpoint to bind regions to. FI_MR_ENDPOINT needs one; other modes ignore it.
    pub endpoint: *mut fid_ep,
    /// From the domain_attr that the domain was opened with.
    pub mr_key_size: usize,
    /// From the same domain_attr.
    pub mr_mode: c_int,
    /// From the same domain_attr.
    pub threading: c_int,
    /// With key_count, the only keys that pinlane may request. FI_MR_PROV_KEY makes this needless.
    pub first_key: u64,
    /// By default pinlane skips keys that are in use, but may take one that you want later.
    pub key_count: u64,
    /// PINLANE_DOMAIN_FLAG_ bits.
    pub flags: u32,
    /// Must be 0.
    pub reserved: u32,
}

// SAFETY: its fields are words and pairs of 32 bits, and each may be zero.
unsafe impl Versioned for pinlane_borrowed_options {}

impl pinlane_borrowed_options {
    fn describe(&self) -> Result<RawDomain> {
        check_flags(self.flags, PINLANE_DOMAIN_FLAG_DEVICE_MEMORY, "flags")?;
        check_flags(self.reserved, 0, "reserved")?;
        required((!self.domain.is_null()).then_some(()), "options->domain")?;
        let raw =
            RawDomain::new(self.domain.cast(), self.mr_mode, self.mr_key_size, self.threading)
                .endpoint(self.endpoint.cast())
                .device_memory(self.flags & PINLANE_DOMAIN_FLAG_DEVICE_MEMORY != 0);
        match (self.first_key, self.first_key.checked_add(self.key_count)) {
            (0, Some(0)) => Ok(raw),
            (first, Some(end)) if first < end => Ok(raw.keys(first..end)),
            _ => Err(fail(EINVAL, "`key_count` is 0, or overflows when added to `first_key`")),
        }
    }
}

/// Registers through a libfabric domain of yours, and obeys its mr_mode. Keep it and the endpoint
/// open until pinlane_domain_destroy succeeds; pinlane closes neither. Blocking.
/// That call frees the memory that was exposed through it, so let peers finish with that first.
/// -EOPNOTSUPP: the domain has raw keys, or the options lack what its modes need.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_domain_create_borrowed(
    options: *const pinlane_borrowed_options,
    domain: Option<&mut MaybeUninit<*mut pinlane_domain>>,
) -> c_int {
    // SAFETY: the caller vouches for the options, and keeps what they name open.
    let borrow = || unsafe {
        let raw = pinlane_borrowed_options::read(options, "options")?.describe()?;
        Ok(pinlane_domain::new(Kind::Borrowed(Libfabric::from_raw(raw)?)))
    };
    guard(|| create(domain, "domain", borrow))
}

/// Runs `calls` while pinlane makes no call on a borrowed domain. Below FI_THREAD_SAFE, make your
/// own libfabric calls in here if another thread may be growing or destroying an allocator. `calls`
/// must do neither itself. Blocking.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_domain_exclusively(
    domain: Option<&pinlane_domain>,
    calls: Option<unsafe extern "C" fn(context: *mut c_void)>,
    context: *mut c_void,
) -> c_int {
    guard(|| {
        let (domain, calls) = (required(domain, "domain")?, required(calls, "calls")?);
        let Kind::Borrowed(domain) = &domain.own()?.0 else {
            return Err(fail(EINVAL, "`domain` is not a borrowed libfabric domain"));
        };
        // With this count, a destroy from inside `calls` is refused.
        let domain = Arc::clone(domain);
        // SAFETY: the caller gave us this function for this context.
        domain.exclusively(|| unsafe { calls(context) });
        Ok(())
    })
}
