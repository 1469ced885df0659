//! DPDK's mempool, UCX's mpool, Concurrency Kit's stack, and our own C API beside mimalloc's.

use std::ffi::{CStr, CString, c_char};
use std::os::unix::ffi::OsStrExt;
use std::sync::Once;

use crate::harness::{Case, OURS};
use crate::workloads::c_loops::{PoolPeer, enter};
use crate::workloads::entries::Shape;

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
