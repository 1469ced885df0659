//! The registration cache.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;

use libc::{EBUSY, EINVAL, ENOTEMPTY};
use pinlane::buffer::{RegistrationCache, RegistrationCacheBuilder as Builder, Retention};
use pinlane::memory::Span;

use crate::arguments::{Versioned, check_flags, create, destroy, given, required};
use crate::buffer::pinlane_buffer;
use crate::carriers::Carriers;
use crate::domain::pinlane_domain;
use crate::error::{Result, fail, guard};
use crate::memory::{read_domains, read_lent_access, span};
use crate::stream::pinlane_stream;

/// Retention: an entry goes with its last buffer, so nothing can be stale.
pub const PINLANE_RETAIN_WHILE_IN_USE: u32 = 0;
/// Retention: idle entries stay. Call pinlane_regcache_invalidate before you free host memory.
pub const PINLANE_RETAIN_UNTIL_INVALIDATED: u32 = 1;
/// Retention: idle entries stay while a userfaultfd shows that their memory has. It starts a thread,
/// and each hit makes a system call. Nothing is kept for a custom, locked, CUDA or HIP domain.
pub const PINLANE_RETAIN_WATCHED: u32 = 2;

/// Registers your memory when it is first asked for, and finds that again without a lock.
pub struct pinlane_regcache {
    cache: RegistrationCache,
    carriers: Carriers,
}

/// For pinlane_regcache_create.
#[repr(C)]
pub struct pinlane_regcache_options {
    /// The size of this struct.
    pub struct_size: usize,
    /// Memory is registered with all of these, in order, or with none.
    pub domains: *const *mut pinlane_domain,
    /// How many there are.
    pub domain_count: usize,
    /// One of the retentions.
    pub retention: u32,
    /// Must be 0.
    pub reserved: u32,
    /// Beyond this, the idle entry that was used least recently goes. Default none; 16384 if watched.
    pub max_entries: usize,
    /// The same for the sum of the entries' lengths. Default none.
    pub max_bytes: usize,
}

// SAFETY: its fields are words and a pair of `u32`, and each may be zero.
unsafe impl Versioned for pinlane_regcache_options {}

/// For pinlane_regcache_query.
#[repr(C)]
pub struct pinlane_regcache_stats {
    /// The size of this struct, which you set.
    pub struct_size: usize,
    /// The requests that an entry served.
    pub hits: u64,
    /// The requests that went to the domains.
    pub misses: u64,
    /// The idle entries that were deregistered to make room, or by a trim.
    pub evictions: u64,
    /// The entries that were invalidated: by you, the watcher or a GPU's buffer id.
    pub invalidations: u64,
    /// The entries that were not kept, because their memory or a domain did not allow that.
    pub unwatchable: u64,
    /// The registrations that a domain failed to undo. Their memory must never be freed.
    pub leaks: u64,
    /// The entries that are registered now.
    pub entries: usize,
    /// Those that have no buffer out.
    pub idle_entries: usize,
    /// The sum of the entries' lengths.
    pub bytes: usize,
}

// SAFETY: its fields are words, and each may be zero.
unsafe impl Versioned for pinlane_regcache_stats {}

impl pinlane_regcache_options {
    /// # Safety
    ///
    /// Its domains are null or valid.
    unsafe fn build(&self) -> Result<pinlane_regcache> {
        check_flags(self.reserved, 0, "reserved")?;
        let mut builder = RegistrationCache::builder().retention(match self.retention {
            PINLANE_RETAIN_WHILE_IN_USE => Retention::WhileInUse,
            PINLANE_RETAIN_UNTIL_INVALIDATED => Retention::UntilInvalidated,
            PINLANE_RETAIN_WATCHED => Retention::Watched,
            other => return Err(fail(EINVAL, format_args!("{other} is no `retention`"))),
        });
        // SAFETY: the caller vouches for them.
        let domains = unsafe { read_domains(self.domains, self.domain_count, "domains") }?;
        let carriers = Carriers::new("registration cache", domains.last().cloned())?;
        builder = domains.into_iter().fold(builder, Builder::domain);
        builder = given(self.max_entries).into_iter().fold(builder, Builder::max_entries);
        builder = given(self.max_bytes).into_iter().fold(builder, Builder::max_bytes);
        Ok(pinlane_regcache { cache: builder.build()?, carriers })
    }
}

/// Makes an empty cache. Blocking.
/// -EOPNOTSUPP: the kernel refuses the watcher.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_regcache_create(
    options: *const pinlane_regcache_options,
    regcache: Option<&mut MaybeUninit<*mut pinlane_regcache>>,
) -> c_int {
    // SAFETY: the caller vouches for the options and all that they name.
    let build = || unsafe { pinlane_regcache_options::read(options, "options")?.build() };
    guard(|| create(regcache, "regcache", build))
}

/// Deregisters every entry, and frees the cache. Blocking.
/// -EBUSY: buffers are out, or some memory is pinned until a thread that is no progress thread calls.
/// -ENOTEMPTY: the handle has gone, but a domain has failed to deregister some memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_regcache_destroy(regcache: *mut pinlane_regcache) -> c_int {
    guard(|| {
        let mut leaks = 0;
        let empty = |regcache: &pinlane_regcache| {
            regcache.carriers.check_all_back()?;
            regcache.cache.evict_idle();
            // Success would let the caller free memory whose unpinning has been deferred.
            if regcache.cache.has_deferred_unpins() {
                let cure =
                    "some memory is still pinned; destroy the cache on another thread, or later";
                return Err(fail(EBUSY, cure));
            }
            leaks = regcache.cache.stats().leaks;
            Ok(())
        };
        // SAFETY: the caller gives up the handle.
        unsafe { destroy(regcache, "regcache", empty) }?;
        match leaks {
            0 => Ok(()),
            _ => Err(fail(ENOTEMPTY, format_args!("{leaks} ranges failed to deregister"))),
        }
    })
}

/// Gives a buffer for a range of your memory, of any alignment, with these PINLANE_ACCESS_ bits.
/// `device` is null for host memory, or a CUDA or HIP domain, which is asked where the range is.
/// A range inside an entry with no more rights is a hit, which is lock-free unless more buffers are
/// out than ever before. A miss blocks, and registers exactly the range. Since an entry serves other
/// ranges, keep the whole allocation until every buffer of any part of it is back.
/// -EFAULT: some of it is not mapped. -EAGAIN: no idle entry can make room under a limit.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_regcache_get(
    regcache: Option<&pinlane_regcache>,
    address: *mut c_void,
    length: usize,
    access: u32,
    device: Option<&pinlane_domain>,
    buffer: Option<&mut MaybeUninit<*mut pinlane_buffer>>,
) -> c_int {
    guard(|| {
        let (regcache, out) = (required(regcache, "regcache")?, required(buffer, "buffer")?);
        let (span, access) = (span(address, length, device)?, read_lent_access(access)?);
        // SAFETY: the caller keeps the memory for as long as the retention asks.
        let view = unsafe { regcache.cache.get(span, access) }?;
        out.write(regcache.carriers.lend_view(view, 0)?);
        Ok(())
    })
}

/// Returns a buffer, with the checks of pinlane_pool_put. It is lock-free if the entry stays, and
/// otherwise deregisters. A failure to do that shows in pinlane_regcache_invalidate.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_regcache_put(
    regcache: Option<&pinlane_regcache>,
    buffer: *mut pinlane_buffer,
) -> c_int {
    // SAFETY: the caller's buffer is of an allocator that is alive.
    guard(|| unsafe { required(regcache, "regcache")?.carriers.put(buffer) })
}

/// Returns a buffer in a stream's order: see pinlane_stream.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_regcache_put_after(
    regcache: Option<&pinlane_regcache>,
    buffer: *mut pinlane_buffer,
    stream: Option<&pinlane_stream>,
) -> c_int {
    // SAFETY: the caller's buffer is of an allocator that is alive.
    guard(|| unsafe {
        required(regcache, "regcache")?.carriers.put_after(buffer, required(stream, "stream")?)
    })
}

/// Ends hits on every entry that has a byte of the range, which need not be mapped. After a success
/// none of it is registered. For a range with no entry it calls no domain, so a hook in free may
/// call it. Blocking.
/// -EBUSY: hits have ended, but an entry stays registered until its buffers are back.
/// -ENOTEMPTY: a domain has failed to deregister some of it, so never free it.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_regcache_invalidate(
    regcache: Option<&pinlane_regcache>,
    address: *const c_void,
    length: usize,
) -> c_int {
    guard(|| {
        let span = Span::host(address.cast_mut().cast(), length);
        match required(regcache, "regcache")?.cache.invalidate(span)?.is_in_use {
            false => Ok(()),
            true => Err(fail(EBUSY, "the range is invalidated, but a buffer still has some of it")),
        }
    })
}

/// Deregisters every idle entry. Blocking.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_regcache_trim(regcache: Option<&pinlane_regcache>) -> c_int {
    guard(|| required(regcache, "regcache").map(|regcache| _ = regcache.cache.evict_idle()))
}

/// Counts a cache. Blocking.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_regcache_query(
    regcache: Option<&pinlane_regcache>,
    stats: *mut pinlane_regcache_stats,
) -> c_int {
    guard(|| {
        let counts = required(regcache, "regcache")?.cache.stats();
        let ours = pinlane_regcache_stats {
            struct_size: size_of::<pinlane_regcache_stats>(),
            hits: counts.hits,
            misses: counts.misses,
            evictions: counts.evictions,
            invalidations: counts.invalidations,
            unwatchable: counts.unwatchable,
            leaks: counts.leaks,
            entries: counts.entries,
            idle_entries: counts.idle_entries,
            bytes: counts.bytes,
        };
        // SAFETY: the caller vouches for it.
        unsafe { ours.write(stats, "stats") }
    })
}
