//! The pool of registered buffers.

mod caches;
mod growth;
mod handles;
mod implicit;
mod memory;
mod nic;
mod settings;
mod teardown;
mod trim;
mod warm;

use pinlane::buffer::{Entry, Exposure, Pool};

fn take<E: Exposure, S: Send>(pool: &Pool<E, S>, count: usize) -> Vec<Entry<E, S>> {
    (0..count).map(|_| pool.take().unwrap()).collect()
}
