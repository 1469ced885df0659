//! The driver's own calls, made as an application would make them, with none of the library's code.
//! They stand for the application's kernels, and are what its copies are timed beside.

#![allow(unsafe_code)]

use std::env;
use std::ffi::{OsString, c_int, c_void};
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ptr;

use anyhow::{Context, Result, ensure};
use libloading::os::unix::{Library, RTLD_NOW};
use nix::libc::RTLD_NOLOAD;
use pinlane::buffer::Buffer;
use pinlane::gpu::Stream;
use pinlane::memory::{DeviceId, Vendor};

type Handle = *mut c_void;

const HIP_COPY_DEFAULT: c_int = 4;

enum Copy {
    Cuda(unsafe extern "C" fn(*mut u8, *const u8, usize, Handle) -> c_int),
    Hip(unsafe extern "C" fn(*mut u8, *const u8, usize, c_int, Handle) -> c_int),
}

/// The vendor's library, with a device current on the thread that opened it.
pub(super) struct Driver {
    library: ManuallyDrop<Library>,
    copy: Copy,
    synchronize: unsafe extern "C" fn(Handle) -> c_int,
    /// The CUDA device whose primary context has been retained and pushed.
    pushed: Option<c_int>,
    on_one_thread: PhantomData<Handle>,
}

/// Calls a function by name, with these types.
macro_rules! call {
    ($library:expr, $name:literal($($argument:expr => $type:ty),*)) => {
        function::<unsafe extern "C" fn($($type),*) -> c_int>($library, $name)
            .and_then(|function| check($name, function($($argument),*)))
    };
}

/// # Safety
///
/// `F` is the type of the function.
unsafe fn function<F: std::marker::Copy>(library: &Library, name: &str) -> Result<F> {
    // SAFETY: the caller's promise, and the library is never unloaded.
    Ok(*unsafe { library.get::<F>(name.as_bytes()) }?)
}

fn check(name: &str, code: c_int) -> Result<()> {
    ensure!(code == 0, "{name} returned {code}");
    Ok(())
}

impl Driver {
    /// Finds the library that an open `Accelerator` for `device` has loaded.
    pub(super) fn open(device: DeviceId) -> Result<Self> {
        let (variable, names): (_, &[_]) = match device.vendor {
            Vendor::Cuda => ("PINLANE_CUDA", &["libcuda.so.1"]),
            _ => ("PINLANE_HIP", &["libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so.5"]),
        };
        let chosen = env::var_os(variable).filter(|path| !path.is_empty());
        let mut names = chosen.into_iter().chain(names.iter().map(OsString::from));
        // SAFETY: it loads nothing, and so runs no initialiser.
        let loaded = names
            .find_map(|name| unsafe { Library::open(Some(name), RTLD_NOW | RTLD_NOLOAD) }.ok());
        let library = ManuallyDrop::new(loaded.context("the driver's library is not loaded")?);
        let ordinal = c_int::try_from(device.ordinal)?;
        // SAFETY: the types are those of `cuda.h` and `hip_runtime_api.h`, the accelerator has
        // initialised the driver, and each call writes only the local that it is given.
        let (copy, synchronize, pushed) = unsafe {
            if device.vendor == Vendor::Cuda {
                let (mut handle, mut context) = (0, ptr::null_mut());
                call!(&library, "cuDeviceGet"(&mut handle => *mut c_int, ordinal => c_int))?;
                call!(&library, "cuDevicePrimaryCtxRetain"(&mut context => *mut Handle, handle => c_int))?;
                call!(&library, "cuCtxPushCurrent_v2"(context => Handle))?;
                let copy = Copy::Cuda(function(&library, "cuMemcpyAsync")?);
                (copy, function(&library, "cuStreamSynchronize")?, Some(handle))
            } else {
                call!(&library, "hipSetDevice"(ordinal => c_int))?;
                let copy = Copy::Hip(function(&library, "hipMemcpyAsync")?);
                (copy, function(&library, "hipStreamSynchronize")?, None)
            }
        };
        Ok(Self { library, copy, synchronize, pushed, on_one_thread: PhantomData })
    }

    /// Queues a copy between two places that were made for it.
    pub(super) fn copy(&self, from: Place, to: Place, stream: &Stream) -> Result<()> {
        let (len, stream) = (from.len.min(to.len), stream.as_raw());
        // SAFETY: whoever made the places vouched for them, and the stream is open.
        check("the driver's asynchronous copy", unsafe {
            match self.copy {
                Copy::Cuda(copy) => copy(to.start, from.start, len, stream),
                Copy::Hip(copy) => copy(to.start, from.start, len, HIP_COPY_DEFAULT, stream),
            }
        })
    }

    pub(super) fn synchronize(&self, stream: &Stream) -> Result<()> {
        // SAFETY: the stream is open.
        check("the driver's wait for a stream", unsafe { (self.synchronize)(stream.as_raw()) })
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        let Some(handle) = self.pushed else { return };
        // SAFETY: this undoes `open`, on the same thread.
        let undone = unsafe {
            call!(&self.library, "cuCtxPopCurrent_v2"(&mut ptr::null_mut() => *mut Handle))
                .and_then(
                    |()| call!(&self.library, "cuDevicePrimaryCtxRelease_v2"(handle => c_int)),
                )
        };
        if let Err(error) = undone {
            tracing::error!(%error, "cannot let go of the primary context");
        }
    }
}

/// Bytes that a stream may use behind their buffer's back.
#[derive(Clone, Copy)]
pub(super) struct Place {
    start: *mut u8,
    len: usize,
}

impl Place {
    /// # Safety
    ///
    /// The buffer is pinned or on the device. It stays allocated until every copy of this place has
    /// ended, or the process is about to, and the host keeps away from it meanwhile.
    pub(super) unsafe fn of(buffer: &impl Buffer) -> Self {
        Self { start: buffer.address(), len: buffer.len() }
    }
}
