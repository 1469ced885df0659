//! DPDK's mempool, UCX's mpool, Concurrency Kit's stack, and our own C API beside mimalloc's.

use std::ffi::{CStr, CString, c_char, c_void};
use std::os::unix::ffi::OsStrExt;
use std::sync::{Arc, Once};

use crate::harness::{Case, OURS};
use crate::workloads::entries::{self, Loops, Shape};

/// `struct pool_peer` of `c/peer.h`. Every call aborts rather than fail.
#[repr(C)]
struct PoolPeer {
    create: extern "C" fn(entries: usize) -> *mut c_void,
    destroy: unsafe extern "C" fn(pool: *mut c_void),
    join: unsafe extern "C" fn(pool: *mut c_void) -> *mut c_void,
    leave: unsafe extern "C" fn(way: *mut c_void),
    cycle: unsafe extern "C" fn(way: *mut c_void, count: u64),
    fill: unsafe extern "C" fn(way: *mut c_void, held: *mut Entry, count: usize),
    drain: unsafe extern "C" fn(way: *mut c_void, held: *mut Entry, count: usize),
}

// SAFETY: the files in `c/` define each of these as a constant `struct pool_peer`.
unsafe extern "C" {
    safe static peer_ck: PoolPeer;
    safe static peer_ck_backoff: PoolPeer;
    safe static peer_dpdk: PoolPeer;
    safe static peer_dpdk_bulk: PoolPeer;
    safe static peer_mimalloc: PoolPeer;
    safe static peer_pinlane: PoolPeer;
    safe static peer_pinlane_shared: PoolPeer;
    safe static peer_ucx: PoolPeer;
    safe static peer_ucx_inlined: PoolPeer;
}

pub(crate) fn pools(case: &mut Case<'_>, shape: Shape) {
    let dpdk = if matches!(shape, Shape::Bulk) { &peer_dpdk_bulk } else { &peer_dpdk };
    enter(case, "DPDK", dpdk, shape);
    if matches!(shape, Shape::Cycle { threads: 1 } | Shape::Bulk | Shape::Sweep { .. }) {
        enter(case, "UCX", &peer_ucx, shape);
        enter(case, "UCX-inlined", &peer_ucx_inlined, shape);
    }
}

pub(crate) fn from_c(case: &mut Case<'_>, shape: Shape) {
    static LOADED: Once = Once::new();
    LOADED.call_once(load_our_c_library);
    enter(case, OURS, &peer_pinlane, shape);
    enter(case, "pinlane-shared", &peer_pinlane_shared, shape);
    enter(case, "mimalloc", &peer_mimalloc, shape);
}

fn load_our_c_library() {
    unsafe extern "C" {
        fn peer_pinlane_load(path: *const c_char) -> *const c_char;
    }

    let path = std::env::current_exe().expect("our own path").with_file_name("libpinlane.so");
    let path = CString::new(path.as_os_str().as_bytes()).expect("a path has no zero byte");
    // SAFETY: `c/pinlane.c` takes a C string, and gives null or another.
    let cause = unsafe {
        let cause = peer_pinlane_load(path.as_ptr());
        (!cause.is_null()).then(|| CStr::from_ptr(cause))
    };
    assert_eq!(
        cause, None,
        "run `cargo build -p pinlane-capi` with this profile, or scripts/bench"
    );
}

pub(crate) fn freelists(case: &mut Case<'_>, shape: Shape) {
    enter(case, "ck_stack", &peer_ck, shape);
    enter(case, "ck_stack-backoff", &peer_ck_backoff, shape);
}

fn enter(case: &mut Case<'_>, name: &'static str, peer: &'static PoolPeer, shape: Shape) {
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
