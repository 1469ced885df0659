//! Runs of slots in one shared region.

use std::ffi::c_int;
use std::mem::MaybeUninit;

use pinlane::buffer::{
    Exposed, SharedBuffers, SharedBuffersBuilder as Builder, SharedBuffersError,
};
use pinlane_core::sync::{AtomicBool, Ordering};

use crate::arguments::{Versioned, create, destroy, given, required};
use crate::buffer::{Rider, pinlane_buffer};
use crate::carriers::Carriers;
use crate::error::{Result, guard};
use crate::lane::read_direction;
use crate::memory::{Supply, pinlane_memory_options, supplied};
use crate::stream::pinlane_stream;

/// One registered region that all peers share, cut into equal slots for each channel and direction.
pub struct pinlane_slots {
    shared: SharedBuffers<Exposed>,
    carriers: Carriers,
    /// Set by the first put_after, so that other programs' takes stay lock-free when they fail.
    waits_for_streams: AtomicBool,
}

/// For pinlane_slots_create.
#[repr(C)]
pub struct pinlane_slots_options {
    /// The size of this struct.
    pub struct_size: usize,
    /// Where the memory comes from, and what it is registered with.
    pub memory: *const pinlane_memory_options,
    /// Default 1.
    pub channels: usize,
    /// For each channel and direction. Default 64; the limit is 2^20 in all.
    pub slots: usize,
    /// The bytes in a slot. Default 128 KiB.
    pub slot_size: usize,
}

// SAFETY: its fields are words, and each may be zero.
unsafe impl Versioned for pinlane_slots_options {}

impl pinlane_slots_options {
    fn build(&self, supply: Supply) -> Result<pinlane_slots> {
        let carriers = Carriers::new("slots", supply.last_domain())?;
        let mut builder = supplied!(SharedBuffers::builder(), supply);
        builder = given(self.channels).into_iter().fold(builder, Builder::channels);
        builder = given(self.slots).into_iter().fold(builder, Builder::slots);
        builder = given(self.slot_size).into_iter().fold(builder, Builder::slot_size);
        Ok(pinlane_slots { shared: builder.build()?, carriers, waits_for_streams: false.into() })
    }
}

/// Makes the slots. Their region is allocated and registered by the first take. Allocates.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_slots_create(
    options: *const pinlane_slots_options,
    slots: Option<&mut MaybeUninit<*mut pinlane_slots>>,
) -> c_int {
    // SAFETY: the caller vouches for the options and all that they name.
    let build = || unsafe {
        let options = pinlane_slots_options::read(options, "options")?;
        options.build(Supply::read(options.memory)?)
    };
    guard(|| create(slots, "slots", build))
}

/// Deregisters and frees the region. Blocking.
/// -EBUSY: buffers are out.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_slots_destroy(slots: *mut pinlane_slots) -> c_int {
    // SAFETY: the caller gives up the handle.
    guard(|| unsafe { destroy(slots, "slots", |slots| slots.carriers.check_all_back()) })
}

/// Takes the shortest run of 1, 2, 4, ... slots that holds `length` bytes. `direction` is
/// PINLANE_SEND or PINLANE_RECEIVE. Lock-free, unless more buffers are out than ever before.
/// -EAGAIN: no such run is free now. -EMSGSIZE: no run is ever that long.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_slots_take(
    slots: Option<&pinlane_slots>,
    channel: usize,
    direction: u32,
    length: usize,
    buffer: Option<&mut MaybeUninit<*mut pinlane_buffer>>,
) -> c_int {
    guard(|| {
        let (slots, out) = (required(slots, "slots")?, required(buffer, "buffer")?);
        let direction = read_direction(direction)?;
        let run = match slots.shared.take(channel, direction, length) {
            Err(SharedBuffersError::Full { .. })
                if slots.waits_for_streams.load(Ordering::Relaxed) =>
            {
                pinlane::gpu::reclaim();
                slots.shared.take(channel, direction, length)
            }
            outcome => outcome,
        }?;
        out.write(slots.carriers.lend(run, Rider::Run)?);
        Ok(())
    })
}

/// Returns a run, with the checks and guarantees of pinlane_pool_put.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_slots_put(
    slots: Option<&pinlane_slots>,
    buffer: *mut pinlane_buffer,
) -> c_int {
    // SAFETY: the caller's buffer is of an allocator that is alive.
    guard(|| unsafe { required(slots, "slots")?.carriers.put(buffer) })
}

/// Returns a buffer in a stream's order: see pinlane_stream.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_slots_put_after(
    slots: Option<&pinlane_slots>,
    buffer: *mut pinlane_buffer,
    stream: Option<&pinlane_stream>,
) -> c_int {
    guard(|| {
        let (slots, stream) = (required(slots, "slots")?, required(stream, "stream")?);
        slots.waits_for_streams.store(true, Ordering::Relaxed);
        // SAFETY: the caller's buffer is of an allocator that is alive.
        unsafe { slots.carriers.put_after(buffer, stream) }
    })
}
