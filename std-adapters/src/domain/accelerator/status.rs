//! Return codes, which CUDA and HIP number alike.

use std::ffi::c_int;

use crate::domain::DomainError;
use crate::domain::host::lock_limit_cure;
use crate::domain::loader::unavailable;
use crate::memory::Vendor;

const SUCCESS: c_int = 0;
pub(super) const INVALID_VALUE: c_int = 1;
pub(super) const OUT_OF_MEMORY: c_int = 2;
const STUB_LIBRARY: c_int = 34;
const INSUFFICIENT_DRIVER: c_int = 35;
const NO_DEVICE: c_int = 100;
const INVALID_DEVICE: c_int = 101;
pub(super) const NOT_READY: c_int = 600;
pub(super) const ALREADY_REGISTERED: c_int = 712;
pub(super) const NOT_SUPPORTED: c_int = 801;
const DRIVER_MISMATCH: c_int = 803;

/// The domain's name in errors.
pub(super) const fn name_of(vendor: Vendor) -> &'static str {
    match vendor {
        Vendor::Cuda => "cuda",
        Vendor::Hip => "hip",
    }
}

fn meaning(code: c_int) -> &'static str {
    match code {
        INVALID_VALUE => "invalid value",
        OUT_OF_MEMORY => "out of memory",
        3 => "not initialised",
        4 => "shutting down",
        STUB_LIBRARY => "stub library",
        INSUFFICIENT_DRIVER => "driver too old",
        NO_DEVICE => "no device",
        INVALID_DEVICE => "invalid device",
        201 => "invalid context",
        400 => "invalid handle",
        700 => "illegal address",
        ALREADY_REGISTERED => "already pinned",
        713 => "not pinned",
        719 => "a kernel failed",
        800 => "not permitted",
        NOT_SUPPORTED => "not supported",
        DRIVER_MISMATCH => "driver mismatch",
        900..=908 => "not allowed during a stream capture",
        _ => "an error",
    }
}

pub(super) fn check(vendor: Vendor, call: &'static str, code: c_int) -> Result<(), DomainError> {
    let cure = match code {
        SUCCESS => return Ok(()),
        OUT_OF_MEMORY if call.contains("HostRegister") => lock_limit_cure(),
        ALREADY_REGISTERED => Some(
            "the application has pinned other bytes of these pages, so give it whole ones".into(),
        ),
        INVALID_VALUE if call.ends_with("MemcpyAsync") => {
            Some("a copy cannot run from one pin into the next, so give it pages of its own".into())
        }
        _ => None,
    };
    let (domain, meaning) = (name_of(vendor).into(), meaning(code).into());
    Err(DomainError::Call { domain, call, code, meaning, cure })
}

/// As [`check`], for the first call, which is where a missing device or driver shows.
pub(super) fn check_start(
    vendor: Vendor,
    call: &'static str,
    code: c_int,
) -> Result<(), DomainError> {
    let missing = match code {
        NO_DEVICE | INVALID_DEVICE => "no device was found",
        STUB_LIBRARY => "its library is the stub for linking, not the driver",
        INSUFFICIENT_DRIVER | DRIVER_MISMATCH => "the kernel's driver does not match its library",
        _ => return check(vendor, call, code),
    };
    Err(unavailable(name_of(vendor), format!("{missing} ({call} returned {code})")))
}

/// `ordinal` as the library takes it, if there is such a device among `count`.
pub(super) fn check_ordinal(
    vendor: Vendor,
    ordinal: u32,
    count: c_int,
) -> Result<c_int, DomainError> {
    c_int::try_from(ordinal).ok().filter(|&ordinal| ordinal < count).ok_or_else(|| {
        unavailable(name_of(vendor), format!("there is no device {ordinal}: {count} were found"))
    })
}
