//! What an engine polls even when it has no ops.

use std::ffi::{c_int, c_void};
use std::os::fd::BorrowedFd;

use pinlane::progress::{Activity, OpError, Refusal, Sleep, Source, Wakeups};

use crate::arguments::{UserData, Versioned, required};
use crate::engine::pinlane_engine;
use crate::errno::CallbackError;
use crate::error::guard;
use crate::op::{PINLANE_STEP_DONE, PINLANE_STEP_IDLE, PINLANE_STEP_PROGRESSED};

/// Something that needs progress whether or not any op is running, such as a completion queue.
#[repr(C)]
pub struct pinlane_source {
    /// The size of this struct.
    pub struct_size: usize,
    /// Required. Makes progress, and wakes the ops that it has news for. Returns PINLANE_STEP_IDLE,
    /// PINLANE_STEP_PROGRESSED, PINLANE_STEP_DONE to be closed, or a negative errno, which stops
    /// the engine.
    pub poll: Option<unsafe extern "C" fn(context: *mut c_void) -> c_int>,
    /// Passed to each callback.
    pub context: *mut c_void,
    /// Called before the engine sleeps. As fi_trywait does, it returns 0 if that is safe and
    /// anything else if there is work. If it sets `*fd`, the engine sleeps until that is readable,
    /// so it must stay open until the next callback. Otherwise the engine naps and polls again.
    pub prepare_sleep: Option<unsafe extern "C" fn(context: *mut c_void, fd: *mut c_int) -> c_int>,
    /// The last callback. It should make the device let go of every buffer that it can.
    pub close: Option<unsafe extern "C" fn(context: *mut c_void)>,
}

// SAFETY: its fields are words, and each may be zero.
unsafe impl Versioned for pinlane_source {}

struct ForeignSource {
    poll: unsafe extern "C" fn(*mut c_void) -> c_int,
    prepare_sleep: Option<unsafe extern "C" fn(*mut c_void, *mut c_int) -> c_int>,
    close: Option<unsafe extern "C" fn(*mut c_void)>,
    context: UserData,
}

impl Source for ForeignSource {
    fn poll(&mut self, _: &mut Wakeups<'_>) -> Activity {
        // SAFETY: the caller gave us this function for this context.
        match unsafe { (self.poll)(self.context.get()) } {
            PINLANE_STEP_IDLE => Activity::Idle,
            PINLANE_STEP_PROGRESSED => Activity::Progressed,
            PINLANE_STEP_DONE => Activity::Finished,
            code => Activity::Fatal(OpError::new(CallbackError { callback: "poll", code })),
        }
    }

    fn prepare_sleep(&mut self) -> Sleep<'_> {
        let mut fd = -1;
        let Some(prepare) = self.prepare_sleep else { return Sleep::Backoff };
        // SAFETY: the caller gave us this function for this context.
        match unsafe { prepare(self.context.get(), &mut fd) } {
            0 if fd < 0 => Sleep::Backoff,
            // SAFETY: the caller keeps it open until the next callback, which ends this borrow.
            0 => Sleep::Until(unsafe { BorrowedFd::borrow_raw(fd) }),
            _ => Sleep::Busy,
        }
    }

    fn close(&mut self) {
        if let Some(close) = self.close {
            // SAFETY: the caller gave us this function for this context.
            unsafe { close(self.context.get()) };
        }
    }
}

/// Gives an engine a source to poll, until that is done or the engine stops. Allocates.
/// -ESHUTDOWN: the engine is stopping, and calls none of the callbacks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_engine_attach(
    engine: Option<&pinlane_engine>,
    source: *const pinlane_source,
) -> c_int {
    guard(|| {
        let engine = required(engine, "engine")?;
        // SAFETY: the caller vouches for it.
        let pinlane_source { poll, context, prepare_sleep, close, .. } =
            unsafe { pinlane_source::read(source, "source") }?;
        let (poll, context) = (required(poll, "source->poll")?, UserData::new(context));
        let source = ForeignSource { poll, prepare_sleep, close, context };
        engine.handle.attach(source).map_err(Refusal::from)?;
        Ok(())
    })
}
