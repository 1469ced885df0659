//! Tells a refusal for lack of resources from any other.

use super::{DomainError, DomainInfo};

impl DomainError {
    /// Whether the domain of `info` refused a span that suits it for lack of something that
    /// deregistering gives back. [`Domain::register`](super::Domain::register) states the rule.
    pub(crate) fn is_exhaustion_of(&self, info: &DomainInfo) -> bool {
        match self {
            Self::Unsupported { .. } => info.max_registrations.is_some(),
            Self::Call { call: "GNI_MemRegister", meaning, .. } => {
                ["GNI_RC_ERROR_RESOURCE", "GNI_RC_ERROR_NOMEM"].contains(&&**meaning)
            }
            Self::Call { call: "cuMemHostRegister_v2" | "hipHostRegister", meaning, .. } => {
                meaning == "out of memory"
            }
            Self::Call { code, .. } => {
                [libc::ENOMEM, libc::ENOSPC, libc::EAGAIN].contains(&code.saturating_abs())
            }
            Self::Unavailable { .. } | Self::Forked { .. } => false,
        }
    }
}
