//! Tells the supervisor where a rank crashed.

use std::backtrace::Backtrace;
use std::ffi::c_int;

use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};

use super::report;
use crate::protocol::Report;

pub(crate) fn report_crashes() -> nix::Result<()> {
    /// Returning repeats the fault, which then ends the process.
    extern "C" fn on_fault(_: c_int) {
        let _ = report(&Report::Crashed(Backtrace::force_capture().to_string()));
    }
    let action =
        SigAction::new(SigHandler::Handler(on_fault), SaFlags::SA_RESETHAND, SigSet::empty());
    // SAFETY: the handler is not async-signal-safe, but it runs only in a process that is already
    // dying. If it faults or blocks, the supervisor fails the round.
    unsafe { sigaction(Signal::SIGSEGV, &action) }.map(drop)
}
