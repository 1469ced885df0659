//! The error of a domain. It lies below both `domain` and `memory`, whose own error carries it when
//! a device refuses an allocation or a copy.

use std::borrow::Cow;

use crate::fork::{INHERITED, Origin};

/// Why a domain could not be opened, or refused a request.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum DomainError {
    /// The library, device, provider or environment that the domain needs is missing.
    #[error("{domain} is not available: {reason}")]
    Unavailable {
        /// The domain's name.
        domain: String,
        /// What is missing.
        reason: String,
    },
    /// The request is beyond the domain's abilities or limits.
    #[error("{domain} does not support {request}")]
    Unsupported {
        /// The domain's name.
        domain: String,
        /// What was asked.
        request: String,
    },
    /// A call into the device's library, or the kernel, failed.
    #[error("{domain}: {call} returned {meaning} ({code}){}", cure_clause(cure.as_deref()))]
    Call {
        /// The domain's name.
        domain: String,
        /// The function that failed.
        call: &'static str,
        /// Its code, as that library numbers them.
        code: i32,
        /// The code's name or text.
        meaning: Cow<'static, str>,
        /// What to try, where the cause is a common one.
        cure: Option<String>,
    },
    /// The caller is a forked child of the process that opened the domain or made the registration.
    #[error("domain {domain} {INHERITED}")]
    #[non_exhaustive]
    Forked {
        /// The domain's name.
        domain: String,
    },
}

impl DomainError {
    /// Refuses a forked child of the process that opened `domain`.
    pub(crate) fn check_origin(origin: Origin, domain: &str) -> Result<(), Self> {
        if origin.is_inherited() { Err(Self::Forked { domain: domain.to_owned() }) } else { Ok(()) }
    }
}

fn cure_clause(cure: Option<&str>) -> String {
    cure.map(|cure| format!("; {cure}")).unwrap_or_default()
}
