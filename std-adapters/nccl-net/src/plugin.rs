//! The table of functions that NCCL looks up, with our own types behind its `void *`s.

use std::ffi::{c_char, c_int, c_void};

use crate::abi::{Logger, Out, Properties, Status};
use crate::connection::{Connection, Listener};
use crate::entry;
use crate::handle::Handle;
use crate::registration::Registration;
use crate::request::Request;

type Comm = *const Connection;
type Mhandle = *const Registration;
type Unused = *mut c_void;

/// An `ncclNet_v8_t`.
#[repr(C)]
struct Plugin {
    name: *const c_char,
    init: extern "C" fn(Option<Logger>) -> Status,
    devices: unsafe extern "C" fn(*mut c_int) -> Status,
    get_properties: unsafe extern "C" fn(c_int, *mut Properties) -> Status,
    listen: unsafe extern "C" fn(c_int, *mut Handle, Out<Listener>) -> Status,
    connect: unsafe extern "C" fn(c_int, *const Handle, Out<Connection>, Unused) -> Status,
    accept: unsafe extern "C" fn(*mut Listener, Out<Connection>, Unused) -> Status,
    reg_mr: unsafe extern "C" fn(Comm, *mut u8, usize, c_int, Out<Registration>) -> Status,
    reg_mr_dma_buf:
        unsafe extern "C" fn(Comm, *mut u8, usize, c_int, u64, c_int, Out<Registration>) -> Status,
    dereg_mr: unsafe extern "C" fn(Comm, Mhandle) -> Status,
    isend: unsafe extern "C" fn(Comm, *mut u8, c_int, c_int, Mhandle, Out<Request>) -> Status,
    irecv: unsafe extern "C" fn(
        Comm,
        c_int,
        *const *mut u8,
        *const c_int,
        *const c_int,
        *const Mhandle,
        Out<Request>,
    ) -> Status,
    iflush: unsafe extern "C" fn(
        Comm,
        c_int,
        *const *mut u8,
        *const c_int,
        *const Mhandle,
        Out<Request>,
    ) -> Status,
    test: unsafe extern "C" fn(*const Request, *mut c_int, *mut c_int) -> Status,
    close_send: unsafe extern "C" fn(Comm) -> Status,
    close_recv: unsafe extern "C" fn(Comm) -> Status,
    close_listen: unsafe extern "C" fn(*mut Listener) -> Status,
    get_device_mr: Option<extern "C" fn()>,
    irecv_consumed: Option<extern "C" fn()>,
}

// SAFETY: nothing writes to it, or to the string that it points to.
unsafe impl Sync for Plugin {}

const _: () = assert!(size_of::<Plugin>() == 152);

#[unsafe(export_name = "ncclNetPlugin_v8")]
static PLUGIN: Plugin = Plugin {
    name: c"pinlane".as_ptr(),
    init: entry::init,
    devices: entry::devices,
    get_properties: entry::get_properties,
    listen: entry::listen,
    connect: entry::connect,
    accept: entry::accept,
    reg_mr: entry::reg_mr,
    reg_mr_dma_buf: entry::reg_mr_dma_buf,
    dereg_mr: entry::dereg_mr,
    isend: entry::isend,
    irecv: entry::irecv,
    iflush: entry::iflush,
    test: entry::test,
    close_send: entry::close,
    close_recv: entry::close,
    close_listen: entry::close_listen,
    get_device_mr: None,
    irecv_consumed: None,
};
