//! The embedded device's table of registrations.

use std::collections::HashMap;
use std::ptr;
use std::sync::{PoisonError, RwLock, TryLockError};

use super::Faults;
use super::bytes::Bytes;
use super::faults::Fault;
use crate::domain::{Access, Domain, DomainError, DomainInfo, KeyFamily, Registration, RemoteKey};
use crate::fork::Origin;
use crate::memory::{MemoryKind, Span};
use crate::transport::TransportError;

pub(super) const NAME: &str = "embedded";

pub(super) struct EmbeddedDomain {
    info: DomainInfo,
    faults: Faults,
    /// Held for reading during a peer's access, so that deregistering waits for it.
    table: RwLock<Table>,
    origin: Origin,
}

#[derive(Default)]
struct Table {
    /// Keys are never reused, so a stale one is always refused.
    last_key: usize,
    spans: HashMap<u64, (Span, Access)>,
}

impl EmbeddedDomain {
    pub(super) fn new(faults: Faults) -> Self {
        let mut info = DomainInfo::new(NAME);
        info.key_family = Some(KeyFamily::new(*b"embd"));
        info.key_size = size_of::<u64>();
        info.may_outlive = info.memory_kinds;
        Self { info, faults, table: RwLock::default(), origin: Origin::current() }
    }

    /// Lends a peer the bytes that it names, if it has the right. It never waits: `None` means that
    /// the table is being changed.
    pub(super) fn serve(
        &self,
        (key, address, len): (u64, u64, usize),
        right: Access,
        copy: impl FnOnce(&mut Bytes),
    ) -> Option<Result<(), TransportError>> {
        let table = match self.table.try_read() {
            Ok(table) => table,
            Err(TryLockError::Poisoned(table)) => table.into_inner(),
            Err(TryLockError::WouldBlock) => return None,
        };
        let span = table.spans.get(&key).filter(|(_, access)| access.contains(right));
        // SAFETY: `register` admits only host memory, and our guard holds `deregister` back.
        let bytes = span.and_then(|&(span, _)| unsafe { Bytes::exposed(span, address, len) });
        Some(bytes.map(|mut bytes| copy(&mut bytes)).ok_or(TransportError::RemoteAccess))
    }
}

fn injected(call: &'static str) -> DomainError {
    let meaning = "an injected failure".into();
    DomainError::Call { domain: NAME.into(), call, code: libc::EIO, meaning, cure: None }
}

// SAFETY: peers reach memory only through `serve`, which needs a remote right and a table entry.
unsafe impl Domain for EmbeddedDomain {
    fn info(&self) -> &DomainInfo {
        &self.info
    }

    unsafe fn register(&self, span: Span, access: Access) -> Result<Registration, DomainError> {
        DomainError::check_origin(self.origin, NAME)?;
        let unsupported = |request| DomainError::Unsupported { domain: NAME.into(), request };
        if span.kind() != MemoryKind::Host {
            return Err(unsupported(format!("registering {}", span.kind())));
        }
        if self.faults.strikes(Fault::Registration) {
            return Err(injected("register"));
        }
        let mut table = self.table.write().unwrap_or_else(PoisonError::into_inner);
        table.last_key += 1;
        let (number, handle) = (table.last_key as u64, ptr::without_provenance_mut(table.last_key));
        let mut registration = Registration::new(handle).with_descriptor(handle);
        if access.intersects(Access::REMOTE) {
            let (base, len) = (span.address().addr() as u64, span.len() as u64);
            let key = RemoteKey::new(&self.info, &number.to_le_bytes(), base, len, access);
            registration =
                registration.with_key(key.map_err(|error| unsupported(error.to_string()))?);
            table.spans.insert(number, (span, access));
        }
        Ok(registration)
    }

    unsafe fn deregister(&self, _: Span, registration: &Registration) -> Result<(), DomainError> {
        DomainError::check_origin(self.origin, NAME)?;
        if self.faults.strikes(Fault::Deregistration) {
            return Err(injected("deregister"));
        }
        let mut table = self.table.write().unwrap_or_else(PoisonError::into_inner);
        table.spans.remove(&(registration.handle().addr() as u64));
        Ok(())
    }
}
