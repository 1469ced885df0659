//! Pools of equal buffers.

use std::ffi::{c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::sync::Arc;

use libc::EBUSY;
use pinlane::buffer::{EntryView, Pool, PoolBuilder};

use crate::arguments::{Maker, UserData, Versioned, create, destroy, given, required, string};
use crate::buffer::{Entries, Record, check_all_back, lend, pinlane_buffer, reclaim};
use crate::errno::CallbackError;
use crate::error::{Result, fail, guard};
use crate::memory::{Supply, pinlane_memory_options, supplied};

/// Buffers of one size, cut from chunks that are each registered once.
pub struct pinlane_pool {
    pub(crate) entries: Entries,
    /// Each cache holds a clone.
    pub(crate) caches: Arc<()>,
    maker: Maker,
}

/// For pinlane_pool_create.
#[repr(C)]
pub struct pinlane_pool_options {
    /// The size of this struct.
    pub struct_size: usize,
    /// Required: the bytes in each buffer.
    pub entry_size: usize,
    /// Where the memory comes from, and what it is registered with.
    pub memory: *const pinlane_memory_options,
    /// The name in errors.
    pub name: *const c_char,
    /// A power of two. Default 64.
    pub alignment: usize,
    /// The entries to make at once, as one chunk.
    pub initial: usize,
    /// The entries that a take adds to an empty pool. Default 2 MiB of them, from 1 to 1024.
    pub growth_step: usize,
    /// The exact cap. Default 2^28 - 2, which is also the limit.
    pub max_entries: usize,
    /// The entries that move between a cache and the pool at once, up to 256. A cache parks twice
    /// as many at most. Default 256 KiB of them, but at most a sixteenth of the cap; all caches
    /// together then park at most half of the cap.
    pub magazine_size: usize,
    /// Called once for each new entry, after it is registered, on the thread that grows the pool.
    /// It may set `user`, but this `buffer` pointer lasts only for the call, and is not for passing
    /// to pinlane. It returns 0, or a negative errno to undo that growth.
    pub init:
        Option<unsafe extern "C" fn(context: *mut c_void, buffer: *mut pinlane_buffer) -> c_int>,
    /// Called in the same way, before deregistering, for each entry that `init` did not refuse.
    pub fini: Option<unsafe extern "C" fn(context: *mut c_void, buffer: *mut pinlane_buffer)>,
    /// Passed to both.
    pub context: *mut c_void,
}

// SAFETY: its fields are words, and each may be zero.
unsafe impl Versioned for pinlane_pool_options {}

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

impl pinlane_pool_options {
    /// # Safety
    ///
    /// Its pointers are null or valid, and its callbacks take its context.
    unsafe fn build(self) -> Result<Entries> {
        // SAFETY: the caller vouches for both.
        let (supply, name) = unsafe { (Supply::read(self.memory)?, string(self.name)) };
        let Self { entry_size, init, fini, .. } = self;
        let (context, last_domain) = (UserData::new(self.context), supply.last_domain());

        let mut builder = supplied!(Pool::builder(entry_size), supply).initial(self.initial);
        builder = name.into_iter().fold(builder, PoolBuilder::name);
        builder = given(self.alignment).into_iter().fold(builder, PoolBuilder::alignment);
        builder = given(self.growth_step).into_iter().fold(builder, PoolBuilder::growth_step);
        builder = given(self.max_entries).into_iter().fold(builder, PoolBuilder::max_entries);
        builder = given(self.magazine_size).into_iter().fold(builder, PoolBuilder::magazine_size);

        let make = move |entry: EntryView<'_>| {
            let last = last_domain.as_deref();
            let mut shown = pinlane_buffer::new(entry.region(), entry.offset(), entry_size, last);
            // SAFETY: the caller gave us this function for this context.
            match init.map_or(0, |init| unsafe { init(context.get(), &mut shown) }) {
                0 => Ok(Record::new(shown)),
                code => Err(CallbackError { callback: "init", code }),
            }
        };
        let unmake = move |_: EntryView<'_>, mut record: Record| {
            if let Some(fini) = fini {
                // SAFETY: the caller gave us this function for this context.
                unsafe { fini(context.get(), &mut record.shown) };
            }
        };
        Ok(builder.state_with_fini(make, unmake).build()?)
    }
}

impl pinlane_pool {
    fn check_unused(&self) -> Result {
        if self.maker.is_ancestor() {
            return Ok(());
        }
        let name = self.entries.name();
        match Arc::strong_count(&self.caches) - 1 {
            0 => check_all_back(&self.entries),
            caches => Err(fail(EBUSY, format_args!("{name:?} still has {caches} caches"))),
        }
    }
}

/// Makes a pool and its initial entries. Blocking.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_pool_create(
    options: *const pinlane_pool_options,
    pool: Option<&mut MaybeUninit<*mut pinlane_pool>>,
) -> c_int {
    // SAFETY: the caller vouches for the options and all that they name.
    let build = || unsafe { pinlane_pool_options::read(options, "options")?.build() };
    let wrap = |entries| pinlane_pool { entries, caches: Arc::new(()), maker: Maker::current() };
    guard(|| create(pool, "pool", || build().map(wrap)))
}

/// Deregisters and frees a pool. Blocking.
/// -EBUSY: it has caches, or buffers that are out.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_pool_destroy(pool: *mut pinlane_pool) -> c_int {
    // SAFETY: the caller gives up the handle.
    guard(|| unsafe { destroy(pool, "pool", pinlane_pool::check_unused) })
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
        out.write(lend(pool.entries.take()?));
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
    guard(|| unsafe { reclaim(&required(pool, "pool")?.entries, buffer) }.map(drop))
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
