//! Turns libfabric's codes into errors that say what to try.

use std::borrow::Cow;
use std::ffi::c_int;
use std::{fmt, io};

use pinlane_libfabric_sys as sys;

use crate::domain::DomainError;
use crate::domain::host::lock_limit_cure;

pub(super) fn unavailable(reason: impl fmt::Display) -> DomainError {
    DomainError::Unavailable { domain: "libfabric".to_owned(), reason: reason.to_string() }
}

/// The error for a call that gave `code`, with either sign.
#[cold]
pub(super) fn failed_call(domain: &str, call: &'static str, code: c_int) -> DomainError {
    let code = code.saturating_abs();
    let meaning = sys::error_name(code).map_or_else(
        || io::Error::from_raw_os_error(code).kind().to_string().into(),
        Cow::Borrowed,
    );
    DomainError::Call { domain: domain.to_owned(), call, code, meaning, cure: cure(call, code) }
}

fn cure(call: &str, code: c_int) -> Option<String> {
    let registering = call.starts_with("fi_mr_");
    let makes_queues = matches!(call, "fi_cq_open" | "fi_endpoint" | "fi_enable");
    let transmits =
        matches!(call, "fi_tinject" | "fi_tsend" | "fi_read" | "fi_readmsg" | "fi_writemsg");
    let cure = match code {
        sys::FI_EPERM | sys::FI_EAGAIN if registering => return lock_limit_cure(),
        // Hardware queues are locked memory too, and a first transmit makes a connection's.
        sys::FI_ENOMEM if registering || makes_queues || transmits => return lock_limit_cure(),
        sys::FI_EINVAL if call == "fi_enable" => {
            "a queue may be too large for the device; ofi_rxm sizes one for FI_UNIVERSE_SIZE \
             peers, so set that to the number of ranks"
        }
        sys::FI_EFAULT if registering => {
            "the device cannot reach that memory; for GPU memory, check that the peer-memory \
             driver is loaded"
        }
        sys::FI_ENOSPC if registering => {
            "the device has no room for another registration, so register fewer, larger regions"
        }
        sys::FI_ENOKEY | sys::FI_EKEYREJECTED if registering => {
            "the key is taken or too wide; give a borrowed domain keys of its own with \
             `RawDomain::keys`"
        }
        sys::FI_ENOSPC if matches!(call, "fi_enable" | "fallocate") => {
            "for shm, make room in /dev/shm"
        }
        sys::FI_EMFILE => "the process is out of file descriptors, so raise `ulimit -n`",
        sys::FI_EADDRNOTAVAIL | sys::FI_ENETDOWN | sys::FI_ENETUNREACH => {
            "check that the interface is up, and that every rank names one on the same network"
        }
        sys::FI_EBUSY if call == "fi_close" => "something that was opened on it is still open",
        sys::FI_ECANCELED => "the connection was dropped: the peer died, or refused a key",
        sys::FI_EOVERRUN => "completions were lost, so keep fewer operations in flight",
        _ => "run with FI_LOG_LEVEL=warn for the provider's own account",
    };
    Some(cure.to_owned())
}
