//! Runs the pool workloads on loops that are written in C.

use std::ffi::c_void;
use std::sync::Arc;

use super::entries::{self, Loops, Shape};
use crate::harness::Case;

/// `struct pool_peer` of `c/peer.h`. Every call aborts rather than fail.
#[repr(C)]
pub(crate) struct PoolPeer {
    create: extern "C" fn(entries: usize) -> *mut c_void,
    destroy: unsafe extern "C" fn(pool: *mut c_void),
    join: unsafe extern "C" fn(pool: *mut c_void) -> *mut c_void,
    leave: unsafe extern "C" fn(way: *mut c_void),
    cycle: unsafe extern "C" fn(way: *mut c_void, count: u64),
    fill: unsafe extern "C" fn(way: *mut c_void, held: *mut Entry, count: usize),
    drain: unsafe extern "C" fn(way: *mut c_void, held: *mut Entry, count: usize),
}

pub(crate) fn enter(
    case: &mut Case<'_>,
    name: &'static str,
    peer: &'static PoolPeer,
    shape: Shape,
) {
    case.enter(name, |contender| {
        let pool = Arc::new(Pool { peer, raw: (peer.create)(shape.entries()) });
        entries::start(contender, shape, move || {
            // SAFETY: the pool is alive, and the way that this makes keeps it so.
            let raw = unsafe { (peer.join)(pool.raw) };
            Way { pool: Arc::clone(&pool), raw }
        });
    });
}

struct Pool {
    peer: &'static PoolPeer,
    raw: *mut c_void,
}

// SAFETY: these pools are thread-safe, except UCX's, which `pools` gives to one thread only.
unsafe impl Send for Pool {}
// SAFETY: as for `Send`.
unsafe impl Sync for Pool {}

impl Drop for Pool {
    fn drop(&mut self) {
        // SAFETY: every way has left, because each held a reference to this.
        unsafe { (self.peer.destroy)(self.raw) };
    }
}

/// An entry that is dropped stays out until its pool is destroyed.
#[repr(transparent)]
struct Entry(*mut c_void);

// SAFETY: an entry is plain memory with one owner.
unsafe impl Send for Entry {}

struct Way {
    pool: Arc<Pool>,
    raw: *mut c_void,
}

impl Loops for Way {
    type Entry = Entry;

    fn cycle(&mut self, count: u64) {
        // SAFETY: `raw` came from this peer's `join`, and only this thread has it.
        unsafe { (self.pool.peer.cycle)(self.raw, count) };
    }

    fn fill(&mut self, held: &mut Vec<Entry>, count: usize) {
        let room = &mut held.spare_capacity_mut()[..count];
        // SAFETY: as in `cycle`. The call initialises all `count` elements of `room`.
        unsafe {
            (self.pool.peer.fill)(self.raw, room.as_mut_ptr().cast(), count);
            held.set_len(held.len() + count);
        }
    }

    fn drain(&mut self, held: &mut Vec<Entry>) {
        // SAFETY: as in `cycle`. A workload has one pool, so the entries are from this one.
        unsafe { (self.pool.peer.drain)(self.raw, held.as_mut_ptr(), held.len()) };
        held.clear();
    }
}

impl Drop for Way {
    fn drop(&mut self) {
        // SAFETY: `raw` came from this peer's `join`, and is not used again.
        unsafe { (self.pool.peer.leave)(self.raw) };
    }
}
