use std::{error, fmt};

use crate::domain::DomainError;
use crate::fork::INHERITED;
use crate::memory::{MemoryKind, Span};

/// Why memory could not be lent, or invalidated.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum LendError {
    /// The span has no bytes, and no device registers that.
    #[error("the range is empty")]
    Empty,
    /// The span cannot exist.
    #[error("{} bytes at {:p} overflow the address space", .0.len(), .0.address())]
    Overflow(Span),
    /// Some of the span is not mapped, or not memory of the kind that it says.
    #[error("{} bytes at {:p} are not all mapped {}", .0.len(), .0.address(), kind_of(.0))]
    Unmapped(Span),
    /// A cache has no room within a limit, even without its idle entries.
    #[error(
        "the registration cache has no room for {len} bytes within its `{setting}` of {limit}, \
         even without its idle entries; drop some views, or raise that"
    )]
    #[non_exhaustive]
    Full {
        /// The bytes asked for.
        len: usize,
        /// The limit, by the name of its builder method.
        setting: &'static str,
        /// Its value.
        limit: usize,
    },
    /// A domain refused, or the device that has the memory could not be opened.
    #[error(transparent)]
    Domain(#[from] DomainError),
    /// A domain has failed to deregister an entry that has some of the span.
    #[error(
        "a domain failed to deregister some of the {} bytes at {:p}, so they must never be freed",
        .0.len(), .0.address()
    )]
    Leaked(Span),
    /// The caller is a forked child of the process that built the cache.
    #[error("the registration cache {INHERITED}")]
    Forked,
}

/// Why no [`Loan`](super::Loan) was made. It carries the owner back.
pub struct LoanError<O> {
    pub(super) cause: LendError,
    pub(super) owner: Option<O>,
}

impl<O> LoanError<O> {
    /// What was wrong.
    pub fn cause(&self) -> &LendError {
        &self.cause
    }

    /// Gives back the owner, unless a domain has failed to deregister some of its memory.
    pub fn into_owner(self) -> Option<O> {
        self.owner
    }
}

impl<O> fmt::Debug for LoanError<O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LoanError").field("cause", &self.cause).finish_non_exhaustive()
    }
}

impl<O> fmt::Display for LoanError<O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.cause, f)
    }
}

impl<O> error::Error for LoanError<O> {}

/// Drops the owner.
impl<O> From<LoanError<O>> for LendError {
    fn from(error: LoanError<O>) -> Self {
        error.cause
    }
}

/// A wait for a [`Loan`](super::Loan)'s views to go has timed out. Ops may still be using them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the wait timed out with {views} of the loan's views still in use")]
pub struct StillInUse {
    pub(super) views: usize,
}

fn kind_of(span: &Span) -> String {
    match span.kind() {
        MemoryKind::Host => "in this process".to_owned(),
        kind => format!("as {kind}"),
    }
}
