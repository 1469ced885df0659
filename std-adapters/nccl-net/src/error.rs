//! Errors as NCCL wants them: a status to return, and a reason for its log.

use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};

use pinlane::buffer::{self, LendError, LoanError};
use pinlane::domain::DomainError;
use pinlane::memory::MemoryError;
use pinlane::progress::{self, OpError, Refusal, Refused};
use pinlane::transport::TransportError;

use crate::abi::Status;

pub(crate) type Result<T = ()> = std::result::Result<T, Error>;

#[derive(Clone, Debug)]
pub(crate) struct Error {
    pub(crate) status: Status,
    pub(crate) reason: String,
}

impl Status {
    pub(crate) fn because(self, reason: impl Display) -> Error {
        Error { status: self, reason: reason.to_string() }
    }
}

/// Runs the body of NCCL's `call`, and logs its error. No panic gets past this.
pub(crate) fn guarded(call: &str, body: impl FnOnce() -> Result) -> Status {
    let outcome = catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|panic| {
        let message = panic_message::panic_message(&panic);
        Err(Status::InternalError.because(format_args!("panicked: {message}")))
    });
    let Err(Error { status, reason }) = outcome else { return Status::Success };
    let _ = catch_unwind(|| tracing::warn!("{call}: {reason}"));
    status
}

fn status_of(error: &TransportError) -> Status {
    use TransportError::*;
    match error {
        PeerLost | NoSuchPeer(_) | Interrupted => Status::RemoteError,
        Truncated { .. } => Status::InvalidUsage,
        BadAddress(_) | NotRegistered | MessageTooLong { .. } => Status::InvalidArgument,
        _ => Status::SystemError,
    }
}

/// Each arm is a type of error, and its status.
macro_rules! statuses {
    ($($error:ident: $type:ty => $status:expr,)*) => {$(
        impl From<$type> for Error {
            fn from($error: $type) -> Self {
                $status.because($error)
            }
        }
    )*};
}

statuses! {
    error: buffer::BuildError => Status::SystemError,
    error: progress::BuildError => Status::SystemError,
    error: DomainError => Status::SystemError,
    error: MemoryError => Status::SystemError,
    error: Refusal => Status::SystemError,
    error: TransportError => status_of(&error),
    error: OpError => error.downcast_ref().map_or(Status::SystemError, status_of),
    error: LendError => match error {
        LendError::Overflow(_) | LendError::Unmapped(_) => Status::InvalidArgument,
        _ => Status::SystemError,
    },
}

impl<T> From<Refused<T>> for Error {
    fn from(refused: Refused<T>) -> Self {
        refused.reason.into()
    }
}

impl<O> From<LoanError<O>> for Error {
    fn from(error: LoanError<O>) -> Self {
        LendError::from(error).into()
    }
}

#[test]
fn a_panic_is_an_internal_error() {
    assert_eq!(guarded("isend", || panic!("a fault of ours")), Status::InternalError);
}
