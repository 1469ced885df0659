//! Which errno stands for each of the Rust library's errors.

use std::ffi::c_int;
use std::fmt::Display;
use std::io;

use libc::{
    EAGAIN, EALREADY, EBUSY, ECANCELED, ECHILD, EDEADLK, EFAULT, EINVAL, EIO, EMSGSIZE, ENODEV,
    ENOKEY, ENOMEM, ENOTEMPTY, ENOTRECOVERABLE, EOPNOTSUPP, EPIPE, ERANGE, ESHUTDOWN, ETIMEDOUT,
    EXDEV,
};
use pinlane::buffer::{self, LendError, ReclaimError, SharedBuffersError, StagingError, TakeError};
use pinlane::domain::{DomainError, KeyError};
use pinlane::gpu::GpuError;
use pinlane::memory::MemoryError;
use pinlane::progress::{self, OpError, Refusal, WaitError};
use pinlane_core::bitmap::{CapacityError, FreeError};

use crate::error::{Failed, fail};

pub(crate) const REGISTER_CALLBACK: &str = "register_region";

/// Where libfabric's own codes start. Those below are the system's.
const FI_ERRNO_OFFSET: c_int = 256;

pub(crate) trait Errno: Display {
    /// The code, which is positive.
    fn errno(&self) -> c_int;
}

impl<E: Errno> From<E> for Failed {
    #[cold]
    fn from(error: E) -> Self {
        fail(error.errno(), error)
    }
}

/// What one of the caller's callbacks returned, when that was not an answer that it may give.
#[derive(Debug, thiserror::Error)]
#[error("the `{callback}` callback returned {code}")]
pub(crate) struct CallbackError {
    pub(crate) callback: &'static str,
    pub(crate) code: c_int,
}

impl Errno for CallbackError {
    fn errno(&self) -> c_int {
        self.code.checked_neg().filter(|&errno| errno > 0).unwrap_or(EINVAL)
    }
}

impl Errno for DomainError {
    fn errno(&self) -> c_int {
        let gives_errno = |call: &str| call.starts_with("fi_") || call.ends_with("lock");
        match *self {
            Self::Unavailable { .. } => ENODEV,
            Self::Unsupported { .. } => EOPNOTSUPP,
            Self::Forked { .. } => ECHILD,
            Self::Call { call: callback @ REGISTER_CALLBACK, code, .. } => {
                CallbackError { callback, code }.errno()
            }
            Self::Call { call, code: code @ 1..FI_ERRNO_OFFSET, .. } if gives_errno(call) => code,
            _ => EIO,
        }
    }
}

impl Errno for MemoryError {
    fn errno(&self) -> c_int {
        match self {
            Self::OutOfMemory { .. } => ENOMEM,
            Self::Os { errno, .. } => *errno,
            Self::Device(cause) => cause.errno(),
            Self::Forked => ECHILD,
            _ => EINVAL,
        }
    }
}

impl Errno for KeyError {
    fn errno(&self) -> c_int {
        match self {
            Self::NoKey => ENOKEY,
            Self::OutOfRange { .. } => ERANGE,
            Self::ForeignDomain { .. } => EXDEV,
            _ => EINVAL,
        }
    }
}

impl Errno for TakeError {
    fn errno(&self) -> c_int {
        match self {
            Self::AtCap { .. } => EAGAIN,
            Self::OutOfMemory { .. } => ENOMEM,
            Self::Memory { cause, .. } => cause.errno(),
            Self::Registration { cause, .. } => cause.errno(),
            Self::Init { cause, .. } => cause.downcast_ref().map_or(EIO, CallbackError::errno),
            Self::Reentered { .. } => EDEADLK,
            Self::Forked { .. } => ECHILD,
            _ => EIO,
        }
    }
}

impl Errno for buffer::BuildError {
    fn errno(&self) -> c_int {
        match self.field() {
            Some("retention") => EOPNOTSUPP,
            _ => self.growth_error().map_or(EINVAL, Errno::errno),
        }
    }
}

impl Errno for LendError {
    fn errno(&self) -> c_int {
        match self {
            Self::Unmapped(_) => EFAULT,
            Self::Full { .. } => EAGAIN,
            Self::Domain(cause) => cause.errno(),
            Self::Leaked(_) => ENOTEMPTY,
            Self::Forked => ECHILD,
            _ => EINVAL,
        }
    }
}

impl Errno for GpuError {
    fn errno(&self) -> c_int {
        match self {
            Self::Capturing => EBUSY,
            Self::Driver(cause) => cause.errno(),
            _ => EINVAL,
        }
    }
}

impl Errno for ReclaimError {
    fn errno(&self) -> c_int {
        if *self == Self::NotOut { EALREADY } else { EXDEV }
    }
}

impl Errno for SharedBuffersError {
    fn errno(&self) -> c_int {
        match self {
            Self::Full { .. } => EAGAIN,
            Self::Reentered => EDEADLK,
            Self::Forked => ECHILD,
            Self::TooLarge { .. } => EMSGSIZE,
            Self::Memory { cause, .. } => cause.errno(),
            Self::Registration { cause, .. } => cause.errno(),
            _ => EINVAL,
        }
    }
}

impl Errno for StagingError {
    fn errno(&self) -> c_int {
        match self {
            Self::AtCap { .. } => EAGAIN,
            Self::Reentered { .. } => EDEADLK,
            Self::Forked => ECHILD,
            Self::TooLarge { .. } => EMSGSIZE,
            Self::Memory { cause, .. } => cause.errno(),
            Self::Registration { cause, .. } => cause.errno(),
            _ => EINVAL,
        }
    }
}

impl Errno for CapacityError {
    fn errno(&self) -> c_int {
        if matches!(self, Self::TooLarge { .. }) { EINVAL } else { ENOMEM }
    }
}

impl Errno for FreeError {
    fn errno(&self) -> c_int {
        if matches!(self, Self::AlreadyFree { .. }) { EALREADY } else { ERANGE }
    }
}

impl Errno for io::Error {
    fn errno(&self) -> c_int {
        self.raw_os_error().unwrap_or(EIO)
    }
}

impl Errno for progress::BuildError {
    fn errno(&self) -> c_int {
        match self {
            Self::OutOfMemory(_) => ENOMEM,
            Self::System { cause, .. } => cause.errno(),
            _ => EINVAL,
        }
    }
}

impl Errno for Refusal {
    fn errno(&self) -> c_int {
        match self {
            Self::Full { .. } => EAGAIN,
            Self::OutOfMemory => ENOMEM,
            Self::ShuttingDown | Self::Stopped(_) => ESHUTDOWN,
            Self::Forked => ECHILD,
            _ => EXDEV,
        }
    }
}

impl Errno for WaitError {
    fn errno(&self) -> c_int {
        match self {
            Self::TimedOut => ETIMEDOUT,
            Self::OnProgressThread => EDEADLK,
            Self::Forked => ECHILD,
            _ => EALREADY,
        }
    }
}

impl Errno for OpError {
    fn errno(&self) -> c_int {
        match self {
            Self::Failed(cause) => cause.downcast_ref().map_or(EIO, CallbackError::errno),
            Self::Cancelled => ECANCELED,
            Self::TimedOut => ETIMEDOUT,
            Self::LaneFailed(_) | Self::DependencyFailed(_) => EPIPE,
            Self::Forked => ECHILD,
            Self::Aborted | Self::Fatal(_) => ESHUTDOWN,
            _ => ENOTRECOVERABLE,
        }
    }
}
