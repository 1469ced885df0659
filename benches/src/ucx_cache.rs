//! UCX's registration cache. Its timed loop is in `c/ucx_cache.c`.

use std::ffi::c_void;

use crate::harness::Contender;
use crate::workloads::ranges::{Extent, Ranges};

// SAFETY: these match the definitions in `c/ucx_cache.c`.
unsafe extern "C" {
    fn ucx_cache_create(ranges: *const Extent, count: usize) -> *mut c_void;
    fn ucx_cache_destroy(cache: *mut c_void);
    fn ucx_cache_look_up(cache: *mut c_void, state: &mut u64, count: u64);
}

struct Cache {
    raw: *mut c_void,
    _ranges: Ranges,
}

// SAFETY: UCX's cache takes its own lock.
unsafe impl Send for Cache {}
// SAFETY: as for `Send`.
unsafe impl Sync for Cache {}

impl Drop for Cache {
    fn drop(&mut self) {
        // SAFETY: every thread that used it has ended.
        unsafe { ucx_cache_destroy(self.raw) };
    }
}

pub(crate) fn enter(contender: &mut Contender, ranges: Ranges, threads: usize) {
    // SAFETY: the array is that long, and is kept with the cache.
    let raw = unsafe { ucx_cache_create(ranges.extents.as_ptr(), ranges.extents.len()) };
    let cache = Cache { raw, _ranges: ranges };
    contender.threads(threads, move |worker| {
        let (cache, mut state) = (&cache, worker.index() as u64);
        // SAFETY: the cache is alive.
        worker.repeat(|count| unsafe { ucx_cache_look_up(cache.raw, &mut state, count) });
    });
}
