//! Describes a domain that the host runtime opened.

use std::ffi::{c_int, c_void};
use std::ops::Range;

use super::registrar::Rules;

/// A `fid_domain` of the host runtime's, for [`Libfabric::from_raw`](super::Libfabric::from_raw).
#[derive(Clone, Debug)]
#[must_use]
pub struct RawDomain {
    pub(super) domain: *mut c_void,
    pub(super) endpoint: *mut c_void,
    pub(super) threading: c_int,
    pub(super) device_memory: bool,
    pub(super) rules: Rules,
}

impl RawDomain {
    /// Takes a `struct fid_domain *`, and the fields of these names from the `domain_attr` that it
    /// was opened with.
    pub fn new(domain: *mut c_void, mr_mode: c_int, mr_key_size: usize, threading: c_int) -> Self {
        Self {
            domain,
            endpoint: std::ptr::null_mut(),
            threading,
            device_memory: false,
            rules: Rules { mr_mode, key_size: mr_key_size, keys: None },
        }
    }

    /// Names the enabled `struct fid_ep *` to bind regions to. `FI_MR_ENDPOINT` needs one, and
    /// other modes ignore it.
    pub fn endpoint(self, endpoint: *mut c_void) -> Self {
        Self { endpoint, ..self }
    }

    /// Confines the keys that pinlane requests, so that the host can keep the rest. Without this,
    /// pinlane skips keys that are in use, but may take one that the host will ask for later.
    /// `FI_MR_PROV_KEY` makes it needless.
    pub fn keys(mut self, keys: Range<u64>) -> Self {
        self.rules.keys = Some(keys);
        self
    }

    /// Says that the domain has `FI_HMEM`, and so can register CUDA and HIP memory.
    pub fn device_memory(self, capable: bool) -> Self {
        Self { device_memory: capable, ..self }
    }
}
