//! Returning a buffer in the order of a GPU's stream.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;

use pinlane::buffer::Buffer;
use pinlane::gpu::{self, Stream};

use crate::arguments::{create, destroy, required};
use crate::domain::pinlane_domain;
use crate::errno::Errno;
use crate::error::{Failed, Result, fail, guard, guard_value};

/// One of your GPU streams, for the put_after calls. Each of those checks a buffer as a put does,
/// and returns it once all that is queued on the stream now has ended. It does not wait. Until then
/// the buffer counts as out, and you must not pass it to pinlane again.
/// They give -EBUSY while the stream is being captured, and after any error the buffer is yours.
pub struct pinlane_stream(Stream);

impl pinlane_stream {
    /// Drops `buffer` in the stream's order, or gives it to `refused`.
    pub(crate) fn release<B: Buffer>(&self, buffer: B, refused: impl FnOnce(B)) -> Result {
        self.0.release(buffer).map_err(|error| -> Failed {
            let failure = fail(error.cause().errno(), error.cause());
            refused(error.into_buffer());
            failure
        })
    }
}

/// Wraps a CUstream, cudaStream_t or hipStream_t of the GPU of a CUDA or HIP domain. Null is the
/// default stream; the per-thread one is refused. For CUDA it must be of the primary context, as
/// all of the CUDA runtime's are. pinlane never destroys it. Allocates.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_stream_create(
    device: Option<&pinlane_domain>,
    handle: *mut c_void,
    stream: Option<&mut MaybeUninit<*mut pinlane_stream>>,
) -> c_int {
    guard(|| {
        let gpu = required(device, "device")?.own()?.gpu("device")?;
        // SAFETY: the caller vouches for its stream, until it destroys this handle.
        let wrap = || Ok(pinlane_stream(unsafe { Stream::from_raw(gpu, handle, ()) }?));
        create(stream, "stream", wrap)
    })
}

/// Frees the wrapper, after which you may destroy your stream. Buffers that wait for it go on waiting.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_stream_destroy(stream: *mut pinlane_stream) -> c_int {
    // SAFETY: the caller gives up the handle.
    guard(|| unsafe { destroy(stream, "stream", |_| Ok(())) })
}

/// Returns each buffer whose stream has finished with it, and gives the number that still wait. A
/// pool, slots or staging allocator does this before it grows, refuses or trims, and so does a destroy
/// that finds buffers out. It waits for no stream, but may deregister. Blocking.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_stream_reclaim() -> c_int {
    guard_value(|| Ok(c_int::try_from(gpu::reclaim()).unwrap_or(c_int::MAX)))
}
