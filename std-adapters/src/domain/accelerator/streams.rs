//! One device's calls on streams and events. Only `copy_and_wait` waits for the device.

use std::ffi::{c_int, c_uint};
use std::ptr;
use std::sync::Arc;

use super::driver::{Current, Driver};
use super::status::{NOT_READY, check};
use super::stream_calls::{CopyCall, RawEvent, RawStream, StreamCalls};
use crate::domain::DomainError;
use crate::domain::loader::Function;
use crate::memory::Span;

// Both vendors number these alike.
/// The stream neither waits for the default stream nor holds it up.
const STREAM_NON_BLOCKING: c_uint = 1;
const EVENT_DISABLE_TIMING: c_uint = 2;
const NOT_CAPTURING: c_int = 0;
/// `hipMemcpyDefault`: the addresses say which way the copy goes.
const HIP_COPY_DEFAULT: c_int = 4;

/// The calls, while their device is current on this thread.
///
/// Every handle that a method is given must be live, and of this device unless it says otherwise.
pub(crate) struct StreamApi<'a> {
    calls: &'a StreamCalls,
    current: Current<'a>,
}

impl<'a> StreamApi<'a> {
    pub(super) fn enter(driver: &'a Driver) -> Result<Self, DomainError> {
        let calls = driver.stream_calls.as_ref().map_err(Clone::clone)?;
        Ok(Self { calls, current: driver.enter()? })
    }

    fn call<F: Copy>(
        &self,
        function: Function<F>,
        call: impl FnOnce(F) -> c_int,
    ) -> Result<(), DomainError> {
        check(self.current.driver.device.vendor, function.name, call(function.call))
    }

    /// Whether work on `stream` would go into a graph, and not run.
    ///
    /// # Safety
    ///
    /// See [`StreamApi`].
    pub(crate) unsafe fn is_capturing(&self, stream: RawStream) -> Result<bool, DomainError> {
        let mut status = NOT_CAPTURING;
        // SAFETY: the caller vouches for the handle, and the call writes only `status`.
        self.call(self.calls.is_capturing, |ask| unsafe { ask(stream, &mut status) })?;
        Ok(status != NOT_CAPTURING)
    }

    /// Queues a copy of `source` to `target`.
    ///
    /// # Safety
    ///
    /// See [`StreamApi`]. The ranges do not overlap, and are the device's to read and to write
    /// until the stream has passed the copy. Host memory is pinned.
    pub(crate) unsafe fn copy(
        &self,
        source: Span,
        target: *mut u8,
        stream: RawStream,
    ) -> Result<(), DomainError> {
        let (from, len) = (source.address(), source.len());
        // SAFETY: the caller vouches for the handle and the ranges.
        unsafe {
            match self.calls.copy {
                CopyCall::Cuda(copy) => self.call(copy, |copy| copy(target, from, len, stream)),
                CopyCall::Hip(copy) => {
                    self.call(copy, |copy| copy(target, from, len, HIP_COPY_DEFAULT, stream))
                }
            }
        }
    }

    /// As [`copy`](Self::copy), of pageable memory too, and returns once the stream has passed it.
    ///
    /// # Safety
    ///
    /// See [`StreamApi`]. The caller may read `source`, and write as many other bytes at `target`.
    pub(super) unsafe fn copy_and_wait(
        &mut self,
        source: Span,
        target: *mut u8,
        stream: RawStream,
    ) -> Result<(), DomainError> {
        self.current.relax_capture_mode()?;
        // SAFETY: the caller vouches for the handle and the ranges, and we wait for the copy.
        unsafe {
            self.copy(source, target, stream)?;
            self.call(self.current.driver.calls.synchronize, |wait| wait(stream))
        }
    }

    /// Makes `event` stand for all that is queued on `stream` now.
    ///
    /// # Safety
    ///
    /// See [`StreamApi`].
    pub(crate) unsafe fn record(
        &self,
        event: RawEvent,
        stream: RawStream,
    ) -> Result<(), DomainError> {
        // SAFETY: the caller vouches for the handles.
        self.call(self.calls.record, |record| unsafe { record(event, stream) })
    }

    /// Makes what is queued on `stream` from now on wait for what `event` stands for now.
    ///
    /// # Safety
    ///
    /// See [`StreamApi`]. The event may be of another of the vendor's devices.
    pub(crate) unsafe fn wait(
        &self,
        stream: RawStream,
        event: RawEvent,
    ) -> Result<(), DomainError> {
        // SAFETY: the caller vouches for the handles.
        self.call(self.calls.wait, |wait| unsafe { wait(stream, event, 0) })
    }

    /// Whether the work that `event` stands for has ended.
    ///
    /// # Safety
    ///
    /// See [`StreamApi`].
    pub(crate) unsafe fn has_fired(&mut self, event: RawEvent) -> Result<bool, DomainError> {
        self.current.relax_capture_mode()?;
        // SAFETY: the caller vouches for the handle.
        match unsafe { (self.calls.query.call)(event) } {
            NOT_READY => {
                self.current.driver.runtime.forget_not_ready();
                Ok(false)
            }
            code => self.call(self.calls.query, |_| code).map(|()| true),
        }
    }
}

/// Undoes the making of a stream or an event, or says that it could not.
fn destroy(
    driver: &Arc<Driver>,
    what: &str,
    call: impl FnOnce(&StreamApi<'_>) -> Result<(), DomainError>,
) {
    if driver.origin.is_inherited() {
        return;
    }
    if let Err(error) = StreamApi::enter(driver).and_then(|api| call(&api)) {
        tracing::error!(%error, "{what} is leaked, and keeps its device open");
        std::mem::forget(Arc::clone(driver));
    }
}

/// A non-blocking stream of ours. What is queued on it runs even if it is dropped.
#[derive(Debug)]
pub(crate) struct OwnedStream {
    pub(crate) raw: RawStream,
    driver: Arc<Driver>,
}

impl OwnedStream {
    pub(super) fn new(driver: &Arc<Driver>) -> Result<Self, DomainError> {
        let (api, mut raw) = (StreamApi::enter(driver)?, RawStream(ptr::null_mut()));
        // SAFETY: the call writes only `raw`.
        api.call(api.calls.create, |create| unsafe { create(&mut raw, STREAM_NON_BLOCKING) })?;
        Ok(Self { raw, driver: Arc::clone(driver) })
    }
}

impl Drop for OwnedStream {
    fn drop(&mut self) {
        destroy(&self.driver, "a stream", |api| {
            // SAFETY: we made the stream, and this is its last use.
            api.call(api.calls.destroy, |destroy| unsafe { destroy(self.raw) })
        });
    }
}

/// An event of ours, which keeps no time.
#[derive(Debug)]
pub(super) struct OwnedEvent {
    pub(super) raw: RawEvent,
    driver: Arc<Driver>,
}

impl OwnedEvent {
    pub(super) fn new(driver: &Arc<Driver>) -> Result<Self, DomainError> {
        let (api, mut raw) = (StreamApi::enter(driver)?, RawEvent(ptr::null_mut()));
        // SAFETY: the call writes only `raw`.
        api.call(api.calls.create_event, |create| unsafe {
            create(&mut raw, EVENT_DISABLE_TIMING)
        })?;
        Ok(Self { raw, driver: Arc::clone(driver) })
    }
}

impl Drop for OwnedEvent {
    fn drop(&mut self) {
        destroy(&self.driver, "an event", |api| {
            // SAFETY: we made the event, and this is its last use.
            api.call(api.calls.destroy_event, |destroy| unsafe { destroy(self.raw) })
        });
    }
}
