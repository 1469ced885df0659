//! An NCCL network plugin, and an example of embedding pinlane through its public API alone.
//!
//! | NCCL's | Is | In |
//! |---|---|---|
//! | device | a provider and an interface | `device` |
//! | (nothing) | an engine, an open endpoint and a cache, which a device's comms share | `network` |
//! | comm | a peer, a range of tags, and lanes | `connection`, `tags`, `stream` |
//! | mhandle | a loan from the cache | `registration` |
//! | request | the tickets of one send, or of a group of receives | `request` |
//!
//! `entry` turns NCCL's pointers into those.

mod abi;
mod connection;
mod device;
mod entry;
mod error;
mod handle;
mod log;
mod network;
mod registration;
mod request;
mod stream;
mod tags;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// What NCCL looks up.
#[unsafe(export_name = "ncclNetPlugin_v8")]
static PLUGIN: abi::Plugin = abi::Plugin {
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

/// NCCL has been told of any panic, and must still be able to deregister and close.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
