//! How the process ends.

use std::process::ExitCode;
use std::{error, fmt};

use nix::sys::signal::{SigSet, Signal, raise};

use crate::output;

/// The end of a command whose result or message has been printed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Exit {
    Success,
    Failure,
    BadUsage,
    Interrupted(Signal),
}

impl Exit {
    pub(crate) fn explain(error: &anyhow::Error) -> Self {
        output::complain(output::describe(error));
        if error.is::<BadUsage>() { Self::BadUsage } else { Self::Failure }
    }

    pub(crate) fn leave(self) -> ExitCode {
        match self {
            Self::Success => ExitCode::SUCCESS,
            Self::BadUsage => ExitCode::from(2),
            Self::Failure => leave_at_once(1),
            Self::Interrupted(signal) => {
                // Dying of the signal lets a calling shell stop its loop. It may be ignored.
                let _ = raise(signal).and_then(|()| SigSet::from(signal).thread_unblock());
                leave_at_once(128 + signal as i32)
            }
        }
    }
}

/// Skips the exit handlers. After a failure a rank's thread may still be inside libfabric, whose
/// handler would free the provider under it.
#[allow(unsafe_code)]
fn leave_at_once(code: i32) -> ! {
    // SAFETY: `_exit` has no precondition: it ends every thread and runs none of our code.
    unsafe { nix::libc::_exit(code) }
}

/// A command line that could not work on any machine.
#[derive(Debug)]
pub(crate) struct BadUsage(pub String);

impl fmt::Display for BadUsage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl error::Error for BadUsage {}

/// Returns a [`BadUsage`] error unless the condition holds.
macro_rules! ensure_usage {
    ($condition:expr, $($message:tt)+) => {
        anyhow::ensure!($condition, $crate::exit::BadUsage(format!($($message)+)))
    };
}

pub(crate) use ensure_usage;
