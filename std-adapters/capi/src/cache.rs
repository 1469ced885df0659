//! One thread's way into a pool: the fast path.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::ptr::NonNull;
use std::sync::Arc;

use pinlane::buffer::{Cache, Exposed};

use crate::arguments::{create, destroy, required};
use crate::buffer::{Record, lend, pinlane_buffer, record};
use crate::error::guard;
use crate::pool::pinlane_pool;

/// A private stock of a pool's free entries, for one thread at a time. Others cannot take what is
/// parked in it. A buffer may go back through any cache of its pool, or to the pool itself.
pub struct pinlane_cache {
    entries: Cache<Exposed, Record>,
    _counted: Arc<()>,
}

/// Makes an empty cache. Allocates.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_cache_create(
    pool: Option<&pinlane_pool>,
    cache: Option<&mut MaybeUninit<*mut pinlane_cache>>,
) -> c_int {
    guard(|| {
        let pinlane_pool { entries, caches, .. } = required(pool, "pool")?;
        let make = || Ok(pinlane_cache { entries: entries.cache(), _counted: Arc::clone(caches) });
        create(cache, "cache", make)
    })
}

/// Flushes and frees a cache. The buffers that it gave stay valid.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_cache_destroy(cache: *mut pinlane_cache) -> c_int {
    // SAFETY: the caller gives up the handle.
    guard(|| unsafe { destroy(cache, "cache", |_| Ok(())) })
}

/// As pinlane_pool_take, and wait-free with no atomic update while the cache has an entry.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_cache_take(
    mut cache: Option<&mut pinlane_cache>,
    mut buffer: Option<&mut MaybeUninit<*mut pinlane_buffer>>,
) -> c_int {
    // This part cannot panic and calls nothing, so it needs no stack frame.
    if let (Some(cache), Some(out)) = (&mut cache, &mut buffer)
        && cache.entries.parked() > 0
        && let Some(entry) = cache.entries.try_take()
    {
        out.write(lend(entry));
        return 0;
    }
    take_slowly(cache, buffer)
}

/// `extern "C"` tells the compiler that it does not unwind, which allows a jump to it.
#[cold]
#[inline(never)]
extern "C" fn take_slowly(
    cache: Option<&mut pinlane_cache>,
    buffer: Option<&mut MaybeUninit<*mut pinlane_buffer>>,
) -> c_int {
    guard(|| {
        let (cache, out) = (required(cache, "cache")?, required(buffer, "buffer")?);
        out.write(lend(cache.entries.take()?));
        Ok(())
    })
}

/// As pinlane_pool_put, and wait-free with no atomic update while the cache has room. It makes the
/// same checks, but cannot notice another thread that returns the same buffer at the same moment.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_cache_put(
    mut cache: Option<&mut pinlane_cache>,
    buffer: *mut pinlane_buffer,
) -> c_int {
    // As in `pinlane_cache_take`.
    if let (Some(cache), Some(record)) = (&mut cache, NonNull::new(buffer.cast()))
        && cache.entries.room() > 0
        // SAFETY: the caller's buffer is of an allocator that is alive, and no other thread has it.
        && let Ok(entry) = unsafe { cache.entries.from_raw(record) }
    {
        cache.entries.put(entry);
        return 0;
    }
    // SAFETY: the same contract.
    unsafe { put_slowly(cache, buffer) }
}

/// As [`take_slowly`].
#[cold]
#[inline(never)]
unsafe extern "C" fn put_slowly(
    cache: Option<&mut pinlane_cache>,
    buffer: *mut pinlane_buffer,
) -> c_int {
    guard(|| {
        let entries = &mut required(cache, "cache")?.entries;
        // SAFETY: as in `pinlane_cache_put`.
        let entry = unsafe { entries.from_raw(record(buffer)?) }?;
        entries.put(entry);
        Ok(())
    })
}

/// Gives every parked entry back to the pool. Call it when a thread goes idle. Lock-free.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_cache_flush(cache: Option<&mut pinlane_cache>) -> c_int {
    guard(|| required(cache, "cache").map(|cache| cache.entries.flush()))
}
