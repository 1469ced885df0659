//! One thread's way into a pool: the fast path.
//!
//! The top of a cache is a plain array, its front, which the header's inline functions use without
//! a call. It borrows its room from the Rust cache behind it, so the bounds on parking hold for both.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::sync::Arc;
use std::{mem, ptr};

use pinlane::buffer::{Cache, Exposed};

use crate::arguments::{array, create, destroy, out_array, required};
use crate::buffer::{Record, pinlane_buffer};
use crate::error::{Result, guard};
use crate::owner::{Pointer, Race, Tag};
use crate::pool::pinlane_pool;

/// Private: the length of a cache's front.
pub const PINLANE_CACHE_FRONT_SIZE: usize = 64;

/// Private: how a pinlane_cache starts, which only the inline functions may use.
#[repr(C)]
pub struct pinlane_cache_front {
    /// How many of `buffers` are set.
    pub count: usize,
    /// How many may be, for now.
    pub limit: usize,
    /// The `owner` of the pool's buffers that are out. That of the others is one more.
    pub tag: usize,
    /// A stack of free buffers.
    pub buffers: [*mut pinlane_buffer; PINLANE_CACHE_FRONT_SIZE],
}

/// A private stock of a pool's free entries, for one thread at a time. Others cannot take what is
/// parked in it. A buffer may go back through any cache of its pool, or to the pool itself.
pub struct pinlane_cache(Fronted);

/// Aligned, so that two threads' caches share no line.
#[repr(C, align(128))]
struct Fronted {
    front: pinlane_cache_front,
    behind: Cache<Exposed, Record>,
    _counted: Arc<()>,
}

const _: () = assert!(mem::offset_of!(pinlane_cache, 0.front) == 0);

/// The sanitizer must hear of every take and return, so with red zones the front stays empty.
const MAX_LIMIT: usize = if cfg!(feature = "poison") { 0 } else { PINLANE_CACHE_FRONT_SIZE };

impl pinlane_cache_front {
    #[inline(always)]
    fn pop(&mut self) -> Option<Pointer> {
        let buffer = *self.buffers.get(self.count.wrapping_sub(1))?;
        self.count -= 1;
        // SAFETY: `push` or the header put it there, so it is not null, and the cache keeps its pool.
        Some(unsafe { Pointer::new(buffer).unwrap_unchecked() })
    }

    /// The place for one more buffer, if there is room.
    #[inline(always)]
    fn vacancy(&mut self) -> Option<&mut *mut pinlane_buffer> {
        self.buffers.get_mut(self.count).filter(|_| self.count < self.limit)
    }
}

impl Fronted {
    fn tag(&self) -> Tag {
        Tag(self.front.tag)
    }

    /// Moves the front's buffers to the cache behind, which can then be used alone.
    fn close_front(&mut self) {
        self.front.limit = 0;
        let parked = &self.front.buffers[..mem::take(&mut self.front.count)];
        // SAFETY: as in `pop`. They are marked back, and the front has just given them up.
        let entry = |&buffer| unsafe { Pointer::new(buffer).unwrap_unchecked().into_entry() };
        self.behind.put_many(parked.iter().map(entry));
    }

    /// Runs `work` on the cache behind, and then moves up to `refill` of its entries to the front.
    fn with_behind<T>(
        &mut self,
        refill: usize,
        work: impl FnOnce(&mut Cache<Exposed, Record>) -> T,
    ) -> T {
        self.close_front();
        let result = work(&mut self.behind);
        let count = refill.min(MAX_LIMIT).min(self.behind.parked());
        for place in self.front.buffers[..count].iter_mut().rev() {
            *place = Pointer::of(self.behind.try_take().expect("it is parked")).get();
        }
        (self.front.count, self.front.limit) = (count, self.behind.claimed_room().min(MAX_LIMIT));
        result
    }

    #[inline]
    fn take(&mut self) -> Result<Pointer> {
        match self.front.pop() {
            Some(buffer) => Ok(buffer),
            // Half, so that a thread at this edge does not come here on every call.
            None => Ok(Pointer::of(self.with_behind(MAX_LIMIT / 2, Cache::take)?)),
        }
    }
}

impl Drop for Fronted {
    fn drop(&mut self) {
        self.close_front();
    }
}

/// Makes an empty cache. Allocates.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_cache_create(
    pool: Option<&pinlane_pool>,
    cache: Option<&mut MaybeUninit<*mut pinlane_cache>>,
) -> c_int {
    guard(|| {
        let pool = required(pool, "pool")?;
        let buffers = [ptr::null_mut(); PINLANE_CACHE_FRONT_SIZE];
        let front = pinlane_cache_front { count: 0, limit: 0, tag: pool.tag().0, buffers };
        let (behind, _counted) = (pool.entries.cache(), Arc::clone(&pool.caches));
        create(cache, "cache", || Ok(pinlane_cache(Fronted { front, behind, _counted })))
    })
}

/// Flushes and frees a cache. The buffers that it gave stay valid.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_cache_destroy(cache: *mut pinlane_cache) -> c_int {
    // SAFETY: the caller gives up the handle.
    guard(|| unsafe { destroy(cache, "cache", |_| Ok(())) })
}

/// As pinlane_pool_take, and wait-free with no atomic update while the cache has an entry.
/// pinlane_cache_take_inline does the same without a call.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_cache_take(
    mut cache: Option<&mut pinlane_cache>,
    mut buffer: Option<&mut MaybeUninit<*mut pinlane_buffer>>,
) -> c_int {
    // This part cannot panic and calls nothing, so it needs no stack frame.
    if let (Some(pinlane_cache(cache)), Some(out)) = (&mut cache, &mut buffer)
        && let Some(parked) = cache.front.pop()
    {
        out.write(cache.tag().mark_out(parked));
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
        let (cache, out) = (&mut required(cache, "cache")?.0, required(buffer, "buffer")?);
        out.write(cache.tag().mark_out(cache.take()?));
        Ok(())
    })
}

/// As pinlane_pool_put, and wait-free with no atomic update while the cache has room. It makes the
/// same checks, but cannot notice another thread that returns the same buffer at the same moment.
/// pinlane_cache_put_inline does the same without a call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_cache_put(
    mut cache: Option<&mut pinlane_cache>,
    buffer: *mut pinlane_buffer,
) -> c_int {
    // As in `pinlane_cache_take`.
    if let Some(pinlane_cache(cache)) = &mut cache
        && !buffer.is_null()
        // SAFETY: the caller's buffer is of an allocator that is alive.
        && let (Ok(returned), tag) = (unsafe { Pointer::new(buffer) }, cache.tag())
        && let Some(place) = cache.front.vacancy()
        && tag.try_mark_back(returned)
    {
        *place = buffer;
        cache.front.count += 1;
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
    // SAFETY: the same contract, for an array of one.
    unsafe { pinlane_cache_put_many(cache, &buffer, 1) }
}

/// Takes `count` buffers or none, as pinlane_cache_take does. A failure may leave nulls in the array.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_cache_take_many(
    cache: Option<&mut pinlane_cache>,
    buffers: *mut *mut pinlane_buffer,
    count: usize,
) -> c_int {
    guard(|| {
        let cache = &mut required(cache, "cache")?.0;
        // SAFETY: the caller has room for `count` pointers there.
        let (out, tag) = (unsafe { out_array(buffers, count, "buffers") }?, cache.tag());
        tag.fill(out, || cache.take())
    })
}

/// Returns `count` buffers, or none if pinlane_cache_put would refuse one of them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_cache_put_many(
    cache: Option<&mut pinlane_cache>,
    buffers: *const *mut pinlane_buffer,
    count: usize,
) -> c_int {
    guard(|| {
        let cache = &mut required(cache, "cache")?.0;
        // SAFETY: the caller vouches for the array, and its buffers are of allocators that are alive.
        let (buffers, entries) = unsafe {
            let buffers = array(buffers, count, "buffers")?;
            (buffers, cache.tag().mark_all_back(buffers, Race::Unchecked)?)
        };
        let front = &mut cache.front;
        match front.buffers[..front.limit].get_mut(front.count..front.count + count) {
            Some(room) => {
                room.copy_from_slice(buffers);
                front.count += count;
            }
            None => cache.with_behind(0, |behind| behind.put_many(entries)),
        }
        Ok(())
    })
}

/// Gives every parked entry back to the pool. Call it when a thread goes idle. Lock-free.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_cache_flush(cache: Option<&mut pinlane_cache>) -> c_int {
    guard(|| required(cache, "cache").map(|cache| cache.0.with_behind(0, Cache::flush)))
}
