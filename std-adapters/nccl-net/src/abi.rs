//! The types and constants of version 8 of NCCL's network interface.

use std::ffi::{c_char, c_int, c_ulong};

/// The requests that NCCL may have on one comm. A sender may have this many for each of a group.
pub(crate) const MAX_REQUESTS: usize = 32;

pub(crate) const PTR_HOST: c_int = 1;
pub(crate) const PTR_CUDA: c_int = 2;
pub(crate) const PTR_DMABUF: c_int = 4;

pub(crate) const LOG_WARN: c_int = 2;
pub(crate) const LOG_INFO: c_int = 3;
pub(crate) const LOG_INIT_AND_NET: c_ulong = 0x1 | 0x10;

/// Takes a level, subsystems, a file, a line, and the arguments of `printf`.
pub(crate) type Logger =
    unsafe extern "C" fn(c_int, c_ulong, *const c_char, c_int, *const c_char, ...);

/// An `ncclResult_t`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub(crate) enum Status {
    Success = 0,
    SystemError = 2,
    InternalError = 3,
    InvalidArgument = 4,
    InvalidUsage = 5,
    RemoteError = 6,
}

/// An `ncclNetProperties_v8_t`.
#[repr(C)]
pub(crate) struct Properties {
    pub(crate) name: *const c_char,
    pub(crate) pci_path: *const c_char,
    pub(crate) guid: u64,
    pub(crate) ptr_support: c_int,
    pub(crate) reg_is_global: c_int,
    /// In Mbit/s.
    pub(crate) speed: c_int,
    pub(crate) port: c_int,
    pub(crate) latency: f32,
    pub(crate) max_comms: c_int,
    pub(crate) max_recvs: c_int,
    pub(crate) net_device_type: c_int,
    pub(crate) net_device_version: c_int,
}

const _: () = assert!(size_of::<Properties>() == 64);

/// Where a call stores a new object, or null for "not yet".
pub(crate) type Out<T> = *mut *const T;
