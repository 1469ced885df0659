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
//! NCCL finds the table in `plugin`, whose functions, in `entry`, turn its pointers into those.

mod abi;
mod connection;
mod device;
mod entry;
mod error;
mod gpus;
mod handle;
mod log;
mod network;
mod plugin;
mod registration;
mod request;
mod stream;
mod tags;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// NCCL has been told of any panic, and must still be able to deregister and close.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
