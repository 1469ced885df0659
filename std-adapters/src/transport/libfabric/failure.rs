//! What a provider's error codes mean for a transfer.

use std::ffi::c_int;

use pinlane_libfabric_sys as sys;

use crate::domain::DomainError;
use crate::domain::libfabric::{Caller, DeviceCodes, ProviderBehaviour};
use crate::transport::TransportError;

// `enum ibv_wc_status`.
const VERBS_REMOTE_ACCESS: c_int = 10;
const VERBS_RETRIES_EXCEEDED: c_int = 12;

// `enum efa_errno`.
const EFA_BAD_REMOTE_ADDRESS: c_int = 7;
const EFA_RESET_BY_PEER: c_int = 8;
const EFA_NO_SUCH_QUEUE_PAIR: c_int = 9;
const EFA_UNRESPONSIVE: c_int = 13;
const EFA_UNREACHABLE: c_int = 15;

// Cassini's `enum c_return_code`.
const CXI_PERMISSION_VIOLATION: c_int = 5;
const CXI_OPERATION_VIOLATION: c_int = 6;
const CXI_ENTRY_NOT_FOUND: c_int = 18;
const CXI_PORTAL_NOT_FOUND: c_int = 26;

/// A post or a completion that failed.
#[derive(Clone, Copy, Debug)]
pub(super) struct Failure {
    /// The call that posted the transfer.
    pub(super) call: &'static str,
    /// Positive.
    pub(super) code: c_int,
    /// 0 if the device gave none.
    pub(super) device_code: c_int,
}

impl Failure {
    /// `code` has either sign.
    pub(super) fn of_post(call: &'static str, code: c_int) -> Self {
        Self { call, code: code.saturating_abs(), device_code: 0 }
    }

    pub(super) fn of_completion(entry: &sys::fi_cq_err_entry) -> Self {
        let calls = [
            (sys::FI_RECV, "fi_trecv"),
            (sys::FI_SEND, "fi_tsend"),
            (sys::FI_READ, "fi_read"),
            (sys::FI_WRITE, "fi_writemsg"),
        ];
        let call = calls.into_iter().find(|(flag, _)| entry.flags & flag != 0);
        Self {
            call: call.map_or("a transfer", |(_, call)| call),
            code: entry.err.saturating_abs(),
            device_code: entry.prov_errno,
        }
    }

    #[cold]
    pub(super) fn into_error(
        self,
        caller: &Caller,
        provider: &ProviderBehaviour,
    ) -> TransportError {
        match self.code {
            sys::FI_ETRUNC => TransportError::Truncated { capacity: 0 },
            // Providers also say this of transmits that they flush from a broken connection.
            sys::FI_ECANCELED if self.call == "fi_trecv" => TransportError::Cancelled,
            sys::FI_EACCES | sys::FI_EKEYREJECTED | sys::FI_ENOKEY if self.uses_key() => {
                TransportError::RemoteAccess
            }
            sys::FI_ENOTCONN
            | sys::FI_ECONNABORTED
            | sys::FI_ECONNREFUSED
            | sys::FI_ECONNRESET
            | sys::FI_EHOSTDOWN
            | sys::FI_EHOSTUNREACH
            | sys::FI_ESHUTDOWN => TransportError::PeerLost,
            // The receive matched a long message whose connection has gone.
            sys::FI_EOTHER if self.call == "fi_trecv" && provider.needs_a_connection => {
                TransportError::PeerLost
            }
            // Hardware gives these two for nearly everything.
            sys::FI_EIO | sys::FI_EINVAL => self
                .by_device_code(provider.device_codes)
                .unwrap_or_else(|| self.unexplained(caller)),
            _ => self.unexplained(caller),
        }
    }

    fn uses_key(self) -> bool {
        matches!(self.call, "fi_read" | "fi_readmsg" | "fi_writemsg")
    }

    fn by_device_code(self, device: DeviceCodes) -> Option<TransportError> {
        use DeviceCodes::{Cxi, Efa, Verbs};
        match (device, self.device_code) {
            (Verbs, VERBS_REMOTE_ACCESS)
            | (Efa, EFA_BAD_REMOTE_ADDRESS)
            // Some regions have a portal of their own, so a missing one may be only a stale key.
            | (
                Cxi,
                CXI_PERMISSION_VIOLATION
                | CXI_OPERATION_VIOLATION
                | CXI_ENTRY_NOT_FOUND
                | CXI_PORTAL_NOT_FOUND,
            ) if self.uses_key() => Some(TransportError::RemoteAccess),
            (Verbs, VERBS_RETRIES_EXCEEDED)
            | (Efa, EFA_RESET_BY_PEER | EFA_NO_SUCH_QUEUE_PAIR | EFA_UNRESPONSIVE | EFA_UNREACHABLE)
            | (Cxi, CXI_PORTAL_NOT_FOUND) => Some(TransportError::PeerLost),
            _ => None,
        }
    }

    fn unexplained(self, caller: &Caller) -> TransportError {
        let mut error = caller.error(self.call, self.code);
        if let DomainError::Call { meaning, .. } = &mut error
            && ![0, self.code].contains(&self.device_code.saturating_abs())
        {
            *meaning = format!("the device's code {} as {meaning}", self.device_code).into();
        }
        error.into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_device_code_is_read_by_its_own_devices_numbers() {
        use DeviceCodes::{Cxi, Efa, Unknown, Verbs};
        use TransportError::{PeerLost, RemoteAccess};
        for (device, call, device_code, meaning) in [
            (Verbs, "fi_tsend", 12, Some(PeerLost)),
            (Verbs, "fi_read", 10, Some(RemoteAccess)),
            (Verbs, "fi_tsend", 10, None),
            (Efa, "fi_read", 12, None),
            (Efa, "fi_read", 13, Some(PeerLost)),
            (Cxi, "fi_tsend", 26, Some(PeerLost)),
            (Cxi, "fi_writemsg", 26, Some(RemoteAccess)),
            (Unknown, "fi_read", 10, None),
        ] {
            let failure = Failure { call, code: sys::FI_EIO, device_code };
            assert_eq!(failure.by_device_code(device), meaning, "{device:?} {failure:?}");
        }
    }
}
