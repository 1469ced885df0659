//! Ops made of the caller's callbacks.

use std::ffi::{c_int, c_void};
use std::time::{Duration, Instant};

use libc::ESHUTDOWN;
use pinlane::progress::{Context, Custody, Op, OpError, Options, Step};

use crate::arguments::{UserData, Versioned, given, required};
use crate::errno::{CallbackError, Errno};
use crate::error::Result;
use crate::lane::pinlane_counter;

/// Step: finished, and no device has its buffers.
pub const PINLANE_STEP_DONE: c_int = 0;
/// Step: nothing happened. Poll again, less often the longer the engine is idle.
pub const PINLANE_STEP_IDLE: c_int = 1;
/// Step: something happened. Poll again at once.
pub const PINLANE_STEP_PROGRESSED: c_int = 2;
/// Step: no need to poll again until the op's token is woken.
pub const PINLANE_STEP_PARKED: c_int = 3;
/// Or this into a step to say that the op is posted, so that the next on its lane may start.
pub const PINLANE_STEP_FLAG_POSTED: c_int = 256;

/// A state machine for an engine to run. Its state is whatever `context` points to.
#[repr(C)]
pub struct pinlane_op {
    /// The size of this struct.
    pub struct_size: usize,
    /// Required. Does what can be done without waiting, and returns a step or a negative errno. The
    /// first call starts the op, and any call may be spurious. `token` is for pinlane_engine_wake.
    pub poll: Option<unsafe extern "C" fn(context: *mut c_void, token: u64) -> c_int>,
    /// Passed to each callback.
    pub context: *mut c_void,
    /// The last callback, made once for each accepted op that is not retained for good, when no
    /// device has its buffers. It may free the context, return buffers and submit. `status` is 0,
    /// the error from `poll`, -ECANCELED, -ETIMEDOUT, -EPIPE (the lane has failed) or -ESHUTDOWN.
    pub complete: Option<unsafe extern "C" fn(context: *mut c_void, status: c_int)>,
    /// Called when a started op ends with any status but 0. It returns 0 if no device has the
    /// buffers. Anything else retains the op: it is asked again, when its token is woken and now
    /// and then besides, and completes when it says 0. Without this, an op is never retained.
    pub stop: Option<unsafe extern "C" fn(context: *mut c_void, status: c_int) -> c_int>,
    /// Ends the op with -ETIMEDOUT this long after it was submitted. Default never.
    pub timeout_ns: u64,
    /// Neighbours on a lane with the same number, other than 0, run together, and the next op waits
    /// for all of them. Hold the first for a counter to keep them from starting one by one.
    pub group: u64,
    /// Holds the op, and all behind it, until this counter is released to `count`.
    pub counter: *const pinlane_counter,
    /// See `counter`.
    pub count: usize,
}

// SAFETY: its fields are words, and each may be zero.
unsafe impl Versioned for pinlane_op {}

pub(crate) struct ForeignOp {
    poll: unsafe extern "C" fn(*mut c_void, u64) -> c_int,
    stop: Option<unsafe extern "C" fn(*mut c_void, c_int) -> c_int>,
    /// `None` once it has been called.
    complete: Option<unsafe extern "C" fn(*mut c_void, c_int)>,
    context: UserData,
    /// The engine says why an op is ending only the first time that it asks.
    status: c_int,
}

impl ForeignOp {
    /// # Safety
    ///
    /// `op` is null or valid, and its counter outlives the options.
    #[inline]
    pub(crate) unsafe fn read<'counter>(
        op: *const pinlane_op,
    ) -> Result<(Self, Options<'counter>)> {
        // SAFETY: the caller vouches for it.
        let op = unsafe { pinlane_op::read(op, "op") }?;
        let mut options = Options::new();
        // It counts from now, and not from when a busy engine takes the op.
        let deadline = |ns| Instant::now().checked_add(Duration::from_nanos(ns));
        options =
            given(op.timeout_ns).and_then(deadline).into_iter().fold(options, Options::deadline);
        options = given(op.group).into_iter().fold(options, Options::group);
        // SAFETY: the caller vouches for it.
        if let Some(counter) = unsafe { op.counter.as_ref() } {
            options = options.hold(&counter.0, op.count);
        }
        let op = Self {
            poll: required(op.poll, "op->poll")?,
            stop: op.stop,
            complete: op.complete,
            context: UserData::new(op.context),
            status: -ESHUTDOWN,
        };
        Ok((op, options))
    }

    fn note_reason(&mut self, cx: &Context<'_>) {
        if let Some(reason) = cx.stop_reason() {
            self.status = -reason.errno();
        }
    }

    #[inline]
    fn complete(&mut self, status: c_int) {
        if let Some(complete) = self.complete.take() {
            // SAFETY: the caller gave us this function for this context.
            unsafe { complete(self.context.get(), status) };
        }
    }
}

impl Op for ForeignOp {
    #[inline]
    fn poll(&mut self, cx: &mut Context<'_>) -> Step {
        // SAFETY: the caller gave us this function for this context.
        let code = unsafe { (self.poll)(self.context.get(), cx.token().to_bits()) };
        let step = match code & !PINLANE_STEP_FLAG_POSTED {
            PINLANE_STEP_DONE => {
                self.complete(0);
                Step::Done
            }
            PINLANE_STEP_IDLE => Step::Idle,
            PINLANE_STEP_PROGRESSED => Step::Progressed,
            PINLANE_STEP_PARKED => Step::Parked,
            _ => return Step::Failed(OpError::new(CallbackError { callback: "poll", code })),
        };
        if code & PINLANE_STEP_FLAG_POSTED != 0 {
            cx.mark_posted();
        }
        step
    }

    fn stop(&mut self, cx: &mut Context<'_>) -> Custody {
        self.note_reason(cx);
        // SAFETY: the caller gave us this function for this context.
        if self.stop.is_some_and(|stop| unsafe { stop(self.context.get(), self.status) } != 0) {
            return Custody::Retained;
        }
        self.complete(self.status);
        Custody::Released
    }

    fn abandon(&mut self, cx: &mut Context<'_>) {
        self.note_reason(cx);
        self.complete(self.status);
    }
}
