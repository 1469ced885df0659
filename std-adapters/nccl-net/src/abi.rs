//! Version 8 of NCCL's network interface, with our own types behind its `void *`s.

use std::ffi::{c_char, c_int, c_ulong, c_void};

use crate::connection::{Connection, Listener};
use crate::handle::Handle;
use crate::registration::Registration;
use crate::request::Request;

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

/// Where a call stores a new object, or null for "not yet".
pub(crate) type Out<T> = *mut *const T;

type Comm = *const Connection;
type Mhandle = *const Registration;
type Unused = *mut c_void;

/// An `ncclNet_v8_t`.
#[repr(C)]
pub(crate) struct Plugin {
    pub(crate) name: *const c_char,
    pub(crate) init: extern "C" fn(Option<Logger>) -> Status,
    pub(crate) devices: unsafe extern "C" fn(*mut c_int) -> Status,
    pub(crate) get_properties: unsafe extern "C" fn(c_int, *mut Properties) -> Status,
    pub(crate) listen: unsafe extern "C" fn(c_int, *mut Handle, Out<Listener>) -> Status,
    pub(crate) connect:
        unsafe extern "C" fn(c_int, *const Handle, Out<Connection>, Unused) -> Status,
    pub(crate) accept: unsafe extern "C" fn(*mut Listener, Out<Connection>, Unused) -> Status,
    pub(crate) reg_mr:
        unsafe extern "C" fn(Comm, *mut u8, usize, c_int, Out<Registration>) -> Status,
    pub(crate) reg_mr_dma_buf:
        unsafe extern "C" fn(Comm, *mut u8, usize, c_int, u64, c_int, Out<Registration>) -> Status,
    pub(crate) dereg_mr: unsafe extern "C" fn(Comm, Mhandle) -> Status,
    pub(crate) isend:
        unsafe extern "C" fn(Comm, *mut u8, c_int, c_int, Mhandle, Out<Request>) -> Status,
    pub(crate) irecv: unsafe extern "C" fn(
        Comm,
        c_int,
        *const *mut u8,
        *const c_int,
        *const c_int,
        *const Mhandle,
        Out<Request>,
    ) -> Status,
    pub(crate) iflush: unsafe extern "C" fn(
        Comm,
        c_int,
        *const *mut u8,
        *const c_int,
        *const Mhandle,
        Out<Request>,
    ) -> Status,
    pub(crate) test: unsafe extern "C" fn(*const Request, *mut c_int, *mut c_int) -> Status,
    pub(crate) close_send: unsafe extern "C" fn(Comm) -> Status,
    pub(crate) close_recv: unsafe extern "C" fn(Comm) -> Status,
    pub(crate) close_listen: unsafe extern "C" fn(*mut Listener) -> Status,
    pub(crate) get_device_mr: Option<extern "C" fn()>,
    pub(crate) irecv_consumed: Option<extern "C" fn()>,
}

// SAFETY: nothing writes to it, or to the string that it points to.
unsafe impl Sync for Plugin {}

const _: () = assert!(size_of::<Properties>() == 64 && size_of::<Plugin>() == 152);
