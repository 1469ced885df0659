//! Drives the streams of a GPU's stand-in; `stand-ins/streams.h` says how they behave.

use std::ffi::{c_int, c_long, c_void};
use std::ptr;

use crate::StandIn;

/// Calls one of the `stand_in_*` functions of `streams.h`.
macro_rules! control {
    ($library:expr, $name:ident($($argument:expr => $type:ty),*) -> $result:ty) => {{
        // SAFETY: each use repeats the C prototype.
        let function = unsafe { $library.function::<extern "C" fn($($type),*) -> $result>(stringify!($name)) };
        function($($argument),*)
    }};
}

impl StandIn {
    /// Stops or restarts every stream that was made through the driver's own call.
    pub fn pause_streams(self, is_paused: bool) {
        control!(self, stand_in_pause(0 => usize, is_paused => bool) -> ());
    }

    /// Restarts those streams, and waits for all that is queued on any.
    pub fn finish_streams(self) {
        self.pause_streams(false);
        control!(self, stand_in_finish(0 => usize) -> ());
    }

    /// The ordinal that is current on this thread, or -1.
    pub fn current_device(self) -> c_int {
        control!(self, stand_in_current_device() -> c_int)
    }

    /// How many asynchronous copies have been queued.
    pub fn copies(self) -> usize {
        control!(self, stand_in_copies() -> c_long) as usize
    }

    /// How often an event has been queried.
    pub fn queries(self) -> usize {
        control!(self, stand_in_queries() -> c_long) as usize
    }

    /// This thread's stream capture mode, which starts at 0.
    pub fn capture_mode(self) -> c_int {
        control!(self, stand_in_capture_mode() -> c_int)
    }
}

/// A stream that an application beside pinlane has made.
#[derive(Debug)]
pub struct ApplicationStream {
    library: StandIn,
    handle: usize,
}

impl ApplicationStream {
    /// A stream of the device with this ordinal.
    pub fn new(library: StandIn, ordinal: u32) -> Self {
        let handle = control!(library, stand_in_create_stream(ordinal as _ => c_int) -> usize);
        Self { library, handle }
    }

    /// Its `CUstream` or `hipStream_t`.
    pub fn as_raw(&self) -> *mut c_void {
        ptr::with_exposed_provenance_mut(self.handle)
    }

    /// Stops or restarts it, as a long kernel would.
    pub fn pause(&self, is_paused: bool) {
        control!(self.library, stand_in_pause(self.handle => usize, is_paused => bool) -> ());
    }

    /// Begins or ends capturing it into a graph, in the global mode.
    pub fn capture(&self, is_on: bool) {
        control!(self.library, stand_in_capture(self.handle => usize, is_on => bool) -> ());
    }

    /// Queues a kernel that copies `len` bytes.
    ///
    /// # Safety
    ///
    /// Both ranges stay allocated until it has run, and the host keeps away from them meanwhile.
    pub unsafe fn launch_copy(&self, to: *mut u8, from: *const u8, len: usize) {
        control!(self.library, stand_in_launch(
            self.handle => usize, to => *mut u8, from => *const u8, len => usize
        ) -> ());
    }

    /// Restarts it, and waits for all that is queued on it.
    pub fn finish(&self) {
        self.pause(false);
        control!(self.library, stand_in_finish(self.handle => usize) -> ());
    }
}

impl Drop for ApplicationStream {
    fn drop(&mut self) {
        control!(self.library, stand_in_destroy_stream(self.handle => usize) -> ());
    }
}
