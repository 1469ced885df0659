//! Keeping the panics of users' code from reaching the engine.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};

use super::OpError;

/// Runs users' code, and turns its panic into an error.
#[inline]
pub(super) fn attempt<R>(run: impl FnOnce() -> R) -> Result<R, OpError> {
    catch_unwind(AssertUnwindSafe(run)).map_err(describe)
}

/// Runs users' code whose panic has nobody to go to.
#[inline]
pub(super) fn contain(run: impl FnOnce()) {
    if let Err(panic) = attempt(run) {
        log(&panic);
    }
}

#[cold]
fn log(panic: &OpError) {
    let _ = attempt(|| tracing::error!(%panic, "contained a panic"));
}

#[cold]
fn describe(payload: Box<dyn Any + Send>) -> OpError {
    let message = panic_message::get_panic_message(&payload);
    let error = OpError::Panicked(message.unwrap_or("with a value that is not a message").into());
    // Dropping the payload can panic too.
    std::mem::forget(catch_unwind(AssertUnwindSafe(|| drop(payload))));
    error
}
