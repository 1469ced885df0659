use crate::domain::DomainError;
use crate::fork::INHERITED;
use crate::memory::{MemoryKind, Span};

/// Why memory could not be lent. Nothing of it stays registered.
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
    /// The caller is a forked child of the process that built the cache.
    #[error("the registration cache {INHERITED}")]
    Forked,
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
