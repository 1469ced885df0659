//! A domain written as a user would, on the public API alone.

use std::collections::HashMap;
use std::ptr;
use std::sync::{Arc, Mutex};

use pinlane::domain::{
    Access, Domain, DomainError, DomainInfo, KeyFamily, Registration, RemoteKey,
};
use pinlane::memory::Span;

use crate::conformance;

/// A NIC with numbered keys, whose peers use offsets.
pub(crate) struct UserNic {
    info: DomainInfo,
    table: Mutex<Table>,
}

#[derive(Default)]
struct Table {
    issued: usize,
    live: HashMap<usize, Span>,
}

impl UserNic {
    /// One with room for `capacity` registrations of a mebibyte or less.
    pub(crate) fn new(capacity: usize) -> Arc<Self> {
        let mut info = DomainInfo::new("user-nic");
        info.key_family = Some(KeyFamily::new(*b"user"));
        info.key_size = size_of::<usize>();
        info.max_registration_len = 1 << 20;
        info.max_registrations = Some(capacity);
        Arc::new(Self { info, table: Mutex::default() })
    }

    pub(crate) fn live(&self) -> usize {
        self.table.lock().unwrap().live.len()
    }
}

// SAFETY: this domain never touches the memory.
unsafe impl Domain for UserNic {
    fn info(&self) -> &DomainInfo {
        &self.info
    }

    unsafe fn register(&self, span: Span, access: Access) -> Result<Registration, DomainError> {
        let mut table = self.table.lock().unwrap();
        if Some(table.live.len()) == self.info.max_registrations {
            let (domain, request) = (self.info.name.clone(), "another registration".into());
            return Err(DomainError::Unsupported { domain, request });
        }
        table.issued += 1;
        let number = table.issued;
        table.live.insert(number, span);
        let registration = Registration::new(ptr::without_provenance_mut(number));
        if !access.intersects(Access::REMOTE) {
            return Ok(registration);
        }
        let key = RemoteKey::new(&self.info, &number.to_le_bytes(), 0, span.len() as u64, access);
        Ok(registration.with_key(key.unwrap()))
    }

    unsafe fn deregister(
        &self,
        span: Span,
        registration: &Registration,
    ) -> Result<(), DomainError> {
        let registered = self.table.lock().unwrap().live.remove(&registration.handle().addr());
        assert_eq!(registered, Some(span));
        Ok(())
    }
}

#[test]
fn a_users_domain_conforms() {
    let nic = UserNic::new(100);
    conformance::check(&[nic.clone()]);
    assert_eq!(nic.live(), 0);
}

#[test]
fn two_domains_of_one_kind_conform_together() {
    let rails = [UserNic::new(100), UserNic::new(100)];
    conformance::check(&[rails[0].clone(), rails[1].clone()]);
    assert_eq!(rails.map(|rail| rail.live()), [0, 0]);
}
