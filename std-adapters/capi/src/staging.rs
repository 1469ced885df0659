//! Blocks of any size.

use std::ffi::c_int;
use std::mem::MaybeUninit;

use pinlane::buffer::{Exposed, Staging, StagingBuilder as Builder};

use crate::arguments::{Versioned, create, destroy, given, required};
use crate::buffer::{Rider, pinlane_buffer};
use crate::carriers::Carriers;
use crate::error::{Result, guard};
use crate::memory::{Supply, pinlane_memory_options, supplied};
use crate::stream::pinlane_stream;

/// Buffers of any size, from segments that are registered once and then reused.
pub struct pinlane_staging {
    blocks: Staging<Exposed>,
    carriers: Carriers,
}

/// For pinlane_staging_create.
#[repr(C)]
pub struct pinlane_staging_options {
    /// The size of this struct.
    pub struct_size: usize,
    /// Where the memory comes from, and what it is registered with.
    pub memory: *const pinlane_memory_options,
    /// The bytes to reserve at a time. Default 4 MiB. A larger buffer gets a segment to itself.
    pub segment_size: usize,
    /// The cap on all segments together. Default none.
    pub max_bytes: usize,
}

// SAFETY: its fields are words, and each may be zero.
unsafe impl Versioned for pinlane_staging_options {}

/// For pinlane_staging_query.
#[repr(C)]
pub struct pinlane_staging_stats {
    /// The size of this struct, which you set.
    pub struct_size: usize,
    /// The bytes in all segments.
    pub reserved_bytes: usize,
    /// The bytes in buffers that are out. It is exact only while no other thread takes or puts.
    pub live_bytes: usize,
    /// The segments, each registered once with each domain.
    pub segments: usize,
}

// SAFETY: its fields are words, and each may be zero.
unsafe impl Versioned for pinlane_staging_stats {}

impl pinlane_staging_options {
    fn build(&self, supply: Supply) -> Result<pinlane_staging> {
        let carriers = Carriers::new("staging", supply.last_domain())?;
        let mut builder = supplied!(Staging::builder(), supply);
        builder = given(self.segment_size).into_iter().fold(builder, Builder::segment_size);
        builder = given(self.max_bytes).into_iter().fold(builder, Builder::max_bytes);
        Ok(pinlane_staging { blocks: builder.build()?, carriers })
    }
}

/// Makes a staging allocator, which reserves nothing until the first take. Allocates.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_staging_create(
    options: *const pinlane_staging_options,
    staging: Option<&mut MaybeUninit<*mut pinlane_staging>>,
) -> c_int {
    // SAFETY: the caller vouches for the options and all that they name.
    let build = || unsafe {
        let options = pinlane_staging_options::read(options, "options")?;
        options.build(Supply::read(options.memory)?)
    };
    guard(|| create(staging, "staging", build))
}

/// Deregisters and frees every segment. Blocking.
/// -EBUSY: buffers are out.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_staging_destroy(staging: *mut pinlane_staging) -> c_int {
    // SAFETY: the caller gives up the handle.
    guard(|| unsafe { destroy(staging, "staging", |staging| staging.carriers.check_all_back()) })
}

/// Takes `length` bytes, aligned to a power of two, or to 64 if `alignment` is 0. Up to 4 MiB and
/// an alignment of 4096, it is lock-free when a buffer of about that size is free, unless more are
/// out than ever before. Otherwise it blocks.
/// -EAGAIN: there is no room under the cap now. -EMSGSIZE: there never will be.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_staging_take(
    staging: Option<&pinlane_staging>,
    length: usize,
    alignment: usize,
    buffer: Option<&mut MaybeUninit<*mut pinlane_buffer>>,
) -> c_int {
    guard(|| {
        let (staging, out) = (required(staging, "staging")?, required(buffer, "buffer")?);
        let block = match given(alignment) {
            Some(alignment) => staging.blocks.take_aligned(length, alignment),
            None => staging.blocks.take(length),
        };
        out.write(staging.carriers.lend(block?, Rider::Block)?);
        Ok(())
    })
}

/// Returns a buffer, with the checks and guarantees of pinlane_pool_put.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_staging_put(
    staging: Option<&pinlane_staging>,
    buffer: *mut pinlane_buffer,
) -> c_int {
    // SAFETY: the caller's buffer is of an allocator that is alive.
    guard(|| unsafe { required(staging, "staging")?.carriers.put(buffer) })
}

/// Returns a buffer in a stream's order: see pinlane_stream.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_staging_put_after(
    staging: Option<&pinlane_staging>,
    buffer: *mut pinlane_buffer,
    stream: Option<&pinlane_stream>,
) -> c_int {
    // SAFETY: the caller's buffer is of an allocator that is alive.
    guard(|| unsafe {
        required(staging, "staging")?.carriers.put_after(buffer, required(stream, "stream")?)
    })
}

/// Deregisters and frees the segments that have no buffer out. One that peers may have a key to
/// stays, if a domain would have to keep it. Blocking.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_staging_trim(staging: Option<&pinlane_staging>) -> c_int {
    guard(|| required(staging, "staging").map(|staging| _ = staging.blocks.trim()))
}

/// As pinlane_staging_trim, but segments that peers have had keys to go as well. You vouch that no
/// peer is still using a buffer that is back, or will use its key again. Blocking.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_staging_trim_unchecked(
    staging: Option<&pinlane_staging>,
) -> c_int {
    // SAFETY: the caller vouches for its peers.
    guard(|| required(staging, "staging").map(|each| _ = unsafe { each.blocks.trim_unchecked() }))
}

/// Counts the memory. Blocking.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_staging_query(
    staging: Option<&pinlane_staging>,
    stats: *mut pinlane_staging_stats,
) -> c_int {
    guard(|| {
        let counts = required(staging, "staging")?.blocks.stats();
        let ours = pinlane_staging_stats {
            struct_size: size_of::<pinlane_staging_stats>(),
            reserved_bytes: counts.reserved_bytes,
            live_bytes: counts.live_bytes,
            segments: counts.segments,
        };
        // SAFETY: the caller vouches for it.
        unsafe { ours.write(stats, "stats") }
    })
}
