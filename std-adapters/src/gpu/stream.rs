//! A stream of ours, or of the caller's.

use std::ffi::c_void;
use std::fmt;
use std::sync::Arc;

use super::{GpuError, ReleaseError, release};
use crate::deferred::OffProgressThread;
use crate::domain::Accelerator;
use crate::domain::accelerator::{Event, Parcel, RawStream, StreamApi};
use crate::memory::DeviceId;

/// `CU_STREAM_PER_THREAD` and `hipStreamPerThread`.
const PER_THREAD: usize = 2;

/// A CUDA or HIP stream. Clones are the same stream, and any thread may use it.
///
/// ```no_run
/// use pinlane::buffer::{Buffer, Staging};
/// use pinlane::domain::Accelerator;
/// use pinlane::gpu::Stream;
/// use pinlane::memory::Vendor;
///
/// # fn launch_kernel(_: *mut std::ffi::c_void, _: *mut u8) {}
/// let gpu = Accelerator::open(Vendor::Cuda, 0)?;
/// let (stream, staging) = (Stream::new(&gpu)?, Staging::builder().domain(gpu).build()?);
/// let block = staging.take(100_000)?;
/// launch_kernel(stream.as_raw(), block.address());
/// stream.release(block)?; // No take gets these bytes until the kernel has ended.
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct Stream(Arc<Inner>);

struct Inner {
    raw: RawStream,
    /// Whether others know the handle, and so could begin to capture it.
    is_shared: bool,
    /// Destroying a stream waits for its work on HIP.
    _owner: OffProgressThread<Box<dyn Send + Sync>>,
    gpu: Arc<Accelerator>,
}

impl Stream {
    /// Makes a stream that neither waits for the default stream nor holds it up. Blocking.
    pub fn new(gpu: &Arc<Accelerator>) -> Result<Self, GpuError> {
        Self::create(gpu, true)
    }

    /// As [`new`](Self::new), for one whose handle is never given out.
    pub(super) fn private(gpu: &Arc<Accelerator>) -> Result<Self, GpuError> {
        Self::create(gpu, false)
    }

    fn create(gpu: &Arc<Accelerator>, is_shared: bool) -> Result<Self, GpuError> {
        let stream = gpu.create_stream()?;
        Ok(Self::of(gpu, stream.raw, is_shared, stream))
    }

    /// Wraps a `CUstream`, `cudaStream_t` or `hipStream_t` of your own; null is the default stream.
    /// It makes no call into the driver, and never destroys the stream. Allocates.
    ///
    /// `owner` is whatever keeps the stream, or `()`. It is dropped once the last clone, and the
    /// last copy that was told of the stream, have gone. Released buffers do not need it.
    ///
    /// # Errors
    ///
    /// [`GpuError::PerThreadStream`] for the per-thread default stream.
    ///
    /// # Safety
    ///
    /// `raw` is a stream of `gpu`'s device, and for CUDA of its primary context, as all of the CUDA
    /// runtime's are. It is not destroyed until `owner` is dropped.
    pub unsafe fn from_raw(
        gpu: &Arc<Accelerator>,
        raw: *mut c_void,
        owner: impl Send + Sync + 'static,
    ) -> Result<Self, GpuError> {
        if raw.addr() == PER_THREAD {
            return Err(GpuError::PerThreadStream);
        }
        Ok(Self::of(gpu, RawStream(raw), true, owner))
    }

    fn of(
        gpu: &Arc<Accelerator>,
        raw: RawStream,
        is_shared: bool,
        owner: impl Send + Sync + 'static,
    ) -> Self {
        let _owner = OffProgressThread::new(Box::new(owner) as _);
        Self(Arc::new(Inner { raw, is_shared, _owner, gpu: Arc::clone(gpu) }))
    }

    /// The `CUstream` or `hipStream_t`, to launch kernels on. It is valid while this lives.
    #[inline]
    pub fn as_raw(&self) -> *mut c_void {
        self.0.raw.0
    }

    /// The device that it runs on.
    #[inline]
    pub fn device(&self) -> DeviceId {
        self.0.gpu.device()
    }

    /// Drops `buffer` once all that is queued on the stream now has ended. It does not wait.
    /// It may also be whatever owns buffers, such as a [`QueuedCopy`](super::QueuedCopy) or a tuple.
    ///
    /// A pool or staging allocator that has nothing free looks at the streams before it grows,
    /// refuses or trims, and so does [`reclaim`](super::reclaim). A slow stream holds back only what
    /// was released on it.
    ///
    /// Apart from the driver's calls it is lock-free and does not allocate, unless more releases
    /// and copies are pending on the device than ever before, or `buffer` is larger than the
    /// library's own.
    ///
    /// # Errors
    ///
    /// The stream is being captured, or the driver refuses. The error has the buffer.
    pub fn release<B: Send + 'static>(&self, buffer: B) -> Result<(), ReleaseError<B>> {
        match self.record() {
            Ok(event) => {
                release::after(event, self.raw(), Parcel::new(buffer));
                Ok(())
            }
            Err(cause) => Err(ReleaseError::new(cause, buffer)),
        }
    }

    pub(super) fn check_vendor(&self, expected: DeviceId) -> Result<(), GpuError> {
        match self.device() {
            found if found.vendor != expected.vendor => {
                Err(GpuError::WrongDevice { expected, found })
            }
            _ => Ok(()),
        }
    }

    #[inline]
    pub(super) fn raw(&self) -> RawStream {
        self.0.raw
    }

    #[inline]
    pub(super) fn gpu(&self) -> &Arc<Accelerator> {
        &self.0.gpu
    }

    /// Makes its device current, to queue work on it.
    pub(super) fn enter(&self) -> Result<StreamApi<'_>, GpuError> {
        let api = self.0.gpu.streams()?;
        // SAFETY: we keep the stream, which is of that device.
        if self.0.is_shared && unsafe { api.is_capturing(self.raw()) }? {
            return Err(GpuError::Capturing);
        }
        Ok(api)
    }

    /// An event of its device. Those of finished releases are reused before more are made.
    pub(super) fn take_event(&self) -> Result<Event, GpuError> {
        let events = self.0.gpu.events()?;
        let reused = events.try_take().or_else(|| release::poll().then(|| events.try_take())?);
        Ok(reused.map_or_else(|| events.take(), Ok)?)
    }

    /// An event that stands for all that is queued now.
    pub(super) fn record(&self) -> Result<Event, GpuError> {
        let event = self.take_event()?;
        // SAFETY: we keep the stream and the event, which are of one device.
        unsafe { self.enter()?.record(event.raw(), self.raw()) }?;
        Ok(event)
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stream")
            .field("device", &self.device())
            .field("raw", &self.as_raw())
            .finish()
    }
}
