//! Pools of equal buffers.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::sync::Arc;

use libc::{EBUSY, ENOENT};
use pinlane::buffer::EntryIndex;

use crate::arguments::{Maker, Versioned, array, create, destroy, out_array, required};
use crate::buffer::{Entries, Entry, check_back, pinlane_buffer};
use crate::error::{Result, fail, guard};
use crate::owner::{Pointer, Race, Tag};
use crate::pool_options::pinlane_pool_options;
use crate::stream::pinlane_stream;

/// Buffers of one size, cut from chunks that are each registered once.
pub struct pinlane_pool {
    pub(crate) entries: Entries,
    /// Each cache holds a clone.
    pub(crate) caches: Arc<()>,
    maker: Maker,
}

/// For pinlane_pool_query.
#[repr(C)]
pub struct pinlane_pool_stats {
    /// The size of this struct, which you set.
    pub struct_size: usize,
    /// The entries that exist.
    pub capacity: usize,
    /// The free entries outside caches. It is exact only while no other thread uses the pool.
    pub available: usize,
    /// The chunks, each registered once with each domain.
    pub chunks: usize,
    /// The bytes in those chunks.
    pub reserved_bytes: usize,
    /// The chunks that were to be in huge pages and got ordinary ones.
    pub huge_page_fallbacks: usize,
    /// The times that growing failed, other than at the cap.
    pub failed_growths: usize,
    /// The times that the pool was at its cap.
    pub refused_at_cap: usize,
}

// SAFETY: its fields are words, and each may be zero.
unsafe impl Versioned for pinlane_pool_stats {}

impl pinlane_pool {
    #[inline]
    pub(crate) fn tag(&self) -> Tag {
        Tag::of(&self.caches)
    }

    #[inline]
    fn take(&self) -> Result<Pointer> {
        Ok(Pointer::of(self.entries.take()?))
    }

    /// Takes a buffer back once, and only if it is one of ours.
    ///
    /// # Safety
    ///
    /// `buffer` is null, or is of an allocator that is alive.
    #[inline]
    unsafe fn reclaim(&self, buffer: *mut pinlane_buffer) -> Result<Entry> {
        // SAFETY: the caller's promise, and a buffer that we have marked back is ours alone.
        unsafe {
            let buffer = Pointer::new(buffer)?;
            self.tag().mark_back(buffer, Race::Checked)?;
            Ok(buffer.into_entry())
        }
    }

    /// Refuses unless it has no cache, and at most `excused` entries are not free.
    fn check_unused(&self, excused: usize) -> Result {
        if self.maker.is_ancestor() {
            return Ok(());
        }
        let name = self.entries.name();
        match Arc::strong_count(&self.caches) - 1 {
            0 => check_back(&self.entries, excused),
            caches => Err(fail(EBUSY, format_args!("{name:?} still has {caches} caches"))),
        }
    }

    /// Takes back every buffer that C holds, and releases all that peers have had keys to.
    ///
    /// # Safety
    ///
    /// No thread, device or peer is using the pool or any of its buffers, or will.
    unsafe fn seize_all(&self) -> Result {
        if self.maker.is_ancestor() {
            return Ok(());
        }
        let all = (0..).map_while(|index| self.entries.raw_at_index(EntryIndex::new(index)));
        // SAFETY: the pool gave these, and is alive. A trimmed entry is still marked back.
        let all = all.filter_map(|record| unsafe { Pointer::new(record.as_ptr().cast()) }.ok());
        let held = all.filter(|&buffer| self.tag().is_out(buffer));
        // What is left over waits for a stream, which would return it after the callbacks had gone.
        self.check_unused(held.clone().count())?;
        // SAFETY: the caller gives up these buffers, and vouches for its peers.
        unsafe {
            held.map(Pointer::get).try_for_each(|buffer| self.reclaim(buffer).map(drop))?;
            self.entries.trim_unchecked();
        }
        Ok(())
    }
}

/// Makes a pool and its initial entries. Blocking.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_pool_create(
    options: *const pinlane_pool_options,
    pool: Option<&mut MaybeUninit<*mut pinlane_pool>>,
) -> c_int {
    let build = || {
        let caches = Arc::new(());
        // SAFETY: the caller vouches for the options and all that they name.
        let entries =
            unsafe { pinlane_pool_options::read(options, "options")?.build(Tag::of(&caches)) }?;
        Ok(pinlane_pool { entries, caches, maker: Maker::current() })
    };
    guard(|| create(pool, "pool", build))
}

/// Deregisters and frees a pool. Blocking.
/// -EBUSY: it has caches, or buffers that are out.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_pool_destroy(pool: *mut pinlane_pool) -> c_int {
    // SAFETY: the caller gives up the handle.
    guard(|| unsafe { destroy(pool, "pool", |pool| pool.check_unused(0)) })
}

/// As pinlane_pool_destroy, although buffers are out: it calls `fini` for those too, deregisters,
/// and frees their memory. You vouch that no thread, device or peer is using any buffer of the pool,
/// or will. Blocking.
/// -EBUSY: it has caches, or buffers that wait for a stream.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_pool_destroy_unchecked(pool: *mut pinlane_pool) -> c_int {
    // SAFETY: the caller gives up the handle, and vouches for its buffers.
    guard(|| unsafe { destroy(pool, "pool", |pool| pool.seize_all()) })
}

/// Takes a buffer. Lock-free while one is free; otherwise it blocks to grow the pool.
/// -EAGAIN: every entry that the cap allows is out, or parked in some cache.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_pool_take(
    pool: Option<&pinlane_pool>,
    buffer: Option<&mut MaybeUninit<*mut pinlane_buffer>>,
) -> c_int {
    guard(|| {
        let (pool, out) = (required(pool, "pool")?, required(buffer, "buffer")?);
        out.write(pool.tag().mark_out(pool.take()?));
        Ok(())
    })
}

/// Returns a buffer. Of two threads that return the same one, one succeeds. Lock-free.
/// -EALREADY: it is back already. -EXDEV: it is not this pool's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_pool_put(
    pool: Option<&pinlane_pool>,
    buffer: *mut pinlane_buffer,
) -> c_int {
    // SAFETY: the caller's buffer is of an allocator that is alive.
    guard(|| unsafe { required(pool, "pool")?.reclaim(buffer) }.map(drop))
}

/// Takes `count` buffers or none, as pinlane_pool_take does. A failure may leave nulls in the array.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_pool_take_many(
    pool: Option<&pinlane_pool>,
    buffers: *mut *mut pinlane_buffer,
    count: usize,
) -> c_int {
    guard(|| {
        let pool = required(pool, "pool")?;
        // SAFETY: the caller has room for `count` pointers there.
        pool.tag().fill(unsafe { out_array(buffers, count, "buffers") }?, || pool.take())
    })
}

/// Returns `count` buffers, or none if pinlane_pool_put would refuse one of them. Lock-free.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_pool_put_many(
    pool: Option<&pinlane_pool>,
    buffers: *const *mut pinlane_buffer,
    count: usize,
) -> c_int {
    guard(|| {
        let pool = required(pool, "pool")?;
        // SAFETY: the caller vouches for the array, and its buffers are of allocators that are alive.
        let entries =
            unsafe { pool.tag().mark_all_back(array(buffers, count, "buffers")?, Race::Checked) };
        entries.map(|entries| pool.entries.put_many(entries))
    })
}

/// Returns a buffer in a stream's order: see pinlane_stream.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_pool_put_after(
    pool: Option<&pinlane_pool>,
    buffer: *mut pinlane_buffer,
    stream: Option<&pinlane_stream>,
) -> c_int {
    guard(|| {
        let (pool, stream) = (required(pool, "pool")?, required(stream, "stream")?);
        // SAFETY: the caller's buffer is of an allocator that is alive.
        let entry = unsafe { pool.reclaim(buffer) }?;
        stream.release(entry, |entry| _ = pool.tag().mark_out(Pointer::of(entry)))
    })
}

/// Finds the buffer that has the byte at `address`, which is not read. It does not take the buffer,
/// so it is for one that you hold. Lock-free.
/// -ENOENT: no buffer of this pool has that byte.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_pool_find(
    pool: Option<&pinlane_pool>,
    address: *const c_void,
    buffer: Option<&mut MaybeUninit<*mut pinlane_buffer>>,
) -> c_int {
    guard(|| {
        let (entries, out) = (&required(pool, "pool")?.entries, required(buffer, "buffer")?);
        let missing =
            || fail(ENOENT, format_args!("no buffer of {:?} has {address:p}", entries.name()));
        out.write(entries.raw_at_address(address.addr()).ok_or_else(missing)?.as_ptr().cast());
        Ok(())
    })
}

/// Adds one chunk of `count` entries ahead of need, or as many as the cap allows. Blocking.
/// -EAGAIN: the pool is at its cap.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_pool_grow(pool: Option<&pinlane_pool>, count: usize) -> c_int {
    guard(|| Ok(required(pool, "pool")?.entries.grow(count)?))
}

/// Deregisters and frees the chunks that have no buffer out or parked in a cache, after calling
/// `fini` for their entries. The pool can grow again. Your own memory stays, and so does a chunk
/// that peers may have a key to, if a domain would have to keep it. Blocking.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_pool_trim(pool: Option<&pinlane_pool>) -> c_int {
    guard(|| required(pool, "pool").map(|pool| _ = pool.entries.trim()))
}

/// As pinlane_pool_trim, but chunks that peers have had keys to go as well. You vouch that no peer
/// is still using a buffer that is back, or will use its key again. Call it before destroying a
/// pool, to have all its memory back at once. Blocking.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_pool_trim_unchecked(pool: Option<&pinlane_pool>) -> c_int {
    // SAFETY: the caller vouches for its peers.
    guard(|| required(pool, "pool").map(|pool| _ = unsafe { pool.entries.trim_unchecked() }))
}

/// Counts a pool. Wait-free, in time that grows with the free entries.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_pool_query(
    pool: Option<&pinlane_pool>,
    stats: *mut pinlane_pool_stats,
) -> c_int {
    guard(|| {
        let counts = required(pool, "pool")?.entries.stats();
        let ours = pinlane_pool_stats {
            struct_size: size_of::<pinlane_pool_stats>(),
            capacity: counts.capacity,
            available: counts.available,
            chunks: counts.chunks,
            reserved_bytes: counts.reserved_bytes,
            huge_page_fallbacks: counts.huge_page_fallbacks,
            failed_growths: counts.failed_growths,
            refused_at_cap: counts.refused_at_cap,
        };
        // SAFETY: the caller vouches for it.
        unsafe { ours.write(stats, "stats") }
    })
}
