//! The driver's handles and entry points for streams and events.

use std::ffi::{c_int, c_uint, c_void};
use std::ptr;

use crate::domain::DomainError;
use crate::domain::loader::{Function, Library};
use crate::memory::Vendor;

/// A `CUstream` or a `hipStream_t`. It owns nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub(crate) struct RawStream(pub(crate) *mut c_void);

impl RawStream {
    /// The default stream of whichever device is current.
    pub(super) const DEFAULT: Self = Self(ptr::null_mut());
}

/// A `CUevent` or a `hipEvent_t`. It owns nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub(crate) struct RawEvent(pub(super) *mut c_void);

// SAFETY: only the driver follows these handles, and it is thread-safe.
unsafe impl Send for RawStream {}
// SAFETY: as for `Send`.
unsafe impl Sync for RawStream {}
// SAFETY: as for `RawStream`.
unsafe impl Send for RawEvent {}
// SAFETY: as for `Send`.
unsafe impl Sync for RawEvent {}

/// A vendor's names for the [`StreamCalls`].
pub(super) struct StreamNames {
    pub(super) create: &'static str,
    pub(super) destroy: &'static str,
    pub(super) is_capturing: &'static str,
    pub(super) exchange_capture_mode: &'static str,
    pub(super) wait: &'static str,
    pub(super) copy: &'static str,
    pub(super) create_event: &'static str,
    pub(super) destroy_event: &'static str,
    pub(super) record: &'static str,
    pub(super) query: &'static str,
}

#[derive(Debug)]
pub(super) struct StreamCalls {
    pub(super) create: Function<unsafe extern "C" fn(*mut RawStream, c_uint) -> c_int>,
    pub(super) destroy: Function<unsafe extern "C" fn(RawStream) -> c_int>,
    pub(super) is_capturing: Function<unsafe extern "C" fn(RawStream, *mut c_int) -> c_int>,
    pub(super) exchange_capture_mode: Function<unsafe extern "C" fn(*mut c_int) -> c_int>,
    pub(super) wait: Function<unsafe extern "C" fn(RawStream, RawEvent, c_uint) -> c_int>,
    pub(super) copy: CopyCall,
    pub(super) create_event: Function<unsafe extern "C" fn(*mut RawEvent, c_uint) -> c_int>,
    pub(super) destroy_event: Function<unsafe extern "C" fn(RawEvent) -> c_int>,
    pub(super) record: Function<unsafe extern "C" fn(RawEvent, RawStream) -> c_int>,
    pub(super) query: Function<unsafe extern "C" fn(RawEvent) -> c_int>,
}

/// The one call whose signature differs.
#[derive(Debug)]
pub(super) enum CopyCall {
    Cuda(Function<unsafe extern "C" fn(*mut u8, *const u8, usize, RawStream) -> c_int>),
    Hip(Function<unsafe extern "C" fn(*mut u8, *const u8, usize, c_int, RawStream) -> c_int>),
}

impl StreamCalls {
    /// # Safety
    ///
    /// In `library`, which is `vendor`'s, each of `names` has the signature and the meaning of its
    /// field.
    pub(super) unsafe fn load(
        library: &Library,
        vendor: Vendor,
        names: &StreamNames,
    ) -> Result<Self, DomainError> {
        // SAFETY: the caller vouches for each signature.
        unsafe {
            Ok(Self {
                create: library.function(names.create)?,
                destroy: library.function(names.destroy)?,
                is_capturing: library.function(names.is_capturing)?,
                exchange_capture_mode: library.function(names.exchange_capture_mode)?,
                wait: library.function(names.wait)?,
                copy: match vendor {
                    Vendor::Cuda => CopyCall::Cuda(library.function(names.copy)?),
                    Vendor::Hip => CopyCall::Hip(library.function(names.copy)?),
                },
                create_event: library.function(names.create_event)?,
                destroy_event: library.function(names.destroy_event)?,
                record: library.function(names.record)?,
                query: library.function(names.query)?,
            })
        }
    }
}
