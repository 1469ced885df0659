//! A domain that keeps a log, and fails or stalls on request.

use std::sync::{Arc, Mutex};

use pinlane::domain::{
    Access, Domain, DomainError, DomainInfo, KeyFamily, MemoryKinds, Registration, RemoteKey,
};
use pinlane::memory::Span;

type Hook = Box<dyn FnOnce() -> Result<(), DomainError> + Send>;

#[derive(Default)]
pub(crate) struct Log {
    pub(crate) registered: Vec<(Span, Access)>,
    pub(crate) deregistered: Vec<Span>,
    pub(crate) refuse_deregistration: bool,
}

pub(crate) struct Nic {
    info: DomainInfo,
    pub(crate) log: Mutex<Log>,
    next_registration: Mutex<Option<Hook>>,
}

pub(crate) fn refusal() -> DomainError {
    DomainError::Unsupported { domain: "nic".into(), request: "this".into() }
}

impl Nic {
    pub(crate) fn new() -> Arc<Self> {
        let mut info = DomainInfo::new("nic");
        info.key_family = Some(KeyFamily::new(*b"test"));
        info.memory_kinds = MemoryKinds::all();
        Arc::new(Self { info, log: Mutex::default(), next_registration: Mutex::default() })
    }

    /// Runs `hook` inside the next registration, which fails if it does.
    pub(crate) fn on_next_registration(
        &self,
        hook: impl FnOnce() -> Result<(), DomainError> + Send + 'static,
    ) {
        *self.next_registration.lock().unwrap() = Some(Box::new(hook));
    }

    /// Registrations and deregistrations so far.
    pub(crate) fn counts(&self) -> (usize, usize) {
        let log = self.log.lock().unwrap();
        (log.registered.len(), log.deregistered.len())
    }
}

// SAFETY: it never touches the memory, and no peer can reach it.
unsafe impl Domain for Nic {
    fn info(&self) -> &DomainInfo {
        &self.info
    }

    unsafe fn register(&self, span: Span, access: Access) -> Result<Registration, DomainError> {
        let hook = self.next_registration.lock().unwrap().take();
        hook.map_or(Ok(()), |hook| hook())?;
        self.log.lock().unwrap().registered.push((span, access));
        let (base, len) = (span.address().addr() as u64, span.len() as u64);
        let key = RemoteKey::new(&self.info, b"key", base, len, access).unwrap();
        let handle = span.address().cast();
        Ok(Registration::new(handle).with_descriptor(handle).with_key(key))
    }

    unsafe fn deregister(&self, span: Span, _: &Registration) -> Result<(), DomainError> {
        let mut log = self.log.lock().unwrap();
        if log.refuse_deregistration {
            return Err(refusal());
        }
        log.deregistered.push(span);
        Ok(())
    }
}
