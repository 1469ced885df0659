//! A domain that keeps a ledger, and device memory that faults if the host touches it.

use std::collections::BTreeMap;
use std::ptr::{self, NonNull};
use std::sync::{Arc, Mutex};

use pinlane::domain::{
    Access, Domain, DomainError, DomainInfo, KeyFamily, MemoryKinds, Registration, RemoteKey,
};
use pinlane::memory::{
    Backing, DeviceId, HostMemory, Memory, MemoryError, MemoryKind, MemorySource, Span, Vendor,
    page_size,
};
use rustix::mm::{MprotectFlags, mprotect};

pub(crate) const KIB: usize = 1 << 10;
pub(crate) const MIB: usize = 1 << 20;

type Hook = Box<dyn FnOnce() -> Result<(), DomainError> + Send>;

/// Accepts only whole pages, and only the deregistration of what it registered.
pub(crate) struct Ledger {
    info: DomainInfo,
    books: Mutex<Books>,
    before_next: Mutex<Option<Hook>>,
    before_next_deregistration: Mutex<Option<Hook>>,
}

#[derive(Default)]
struct Books {
    live: BTreeMap<usize, usize>,
    registrations: usize,
    peak_bytes: usize,
}

impl Ledger {
    pub(crate) fn new() -> Arc<Self> {
        let mut info = DomainInfo::new("ledger");
        info.key_family = Some(KeyFamily::new(*b"ledg"));
        info.memory_kinds = MemoryKinds::all();
        let (books, before_next, before_next_deregistration) = Default::default();
        Arc::new(Self { info, books, before_next, before_next_deregistration })
    }

    /// Runs `hook` at the start of the next registration, which fails if the hook does.
    pub(crate) fn before_next(
        &self,
        hook: impl FnOnce() -> Result<(), DomainError> + Send + 'static,
    ) {
        *self.before_next.lock().unwrap() = Some(Box::new(hook));
    }

    pub(crate) fn before_next_deregistration(
        &self,
        hook: impl FnOnce() -> Result<(), DomainError> + Send + 'static,
    ) {
        *self.before_next_deregistration.lock().unwrap() = Some(Box::new(hook));
    }

    pub(crate) fn refuse_next(&self) {
        self.before_next(|| Err(refusal()));
    }

    pub(crate) fn registrations(&self) -> usize {
        self.books.lock().unwrap().registrations
    }

    pub(crate) fn bytes(&self) -> usize {
        self.books.lock().unwrap().live.values().sum()
    }

    pub(crate) fn peak_bytes(&self) -> usize {
        self.books.lock().unwrap().peak_bytes
    }
}

pub(crate) fn refusal() -> DomainError {
    DomainError::Unsupported { domain: "ledger".into(), request: "this registration".into() }
}

// SAFETY: it never touches the memory.
unsafe impl Domain for Ledger {
    fn info(&self) -> &DomainInfo {
        &self.info
    }

    unsafe fn register(&self, span: Span, access: Access) -> Result<Registration, DomainError> {
        let hook = self.before_next.lock().unwrap().take();
        hook.map_or(Ok(()), |hook| hook())?;
        let (start, len) = (span.address().addr(), span.len());
        assert_eq!((start % page_size(), len % page_size()), (0, 0), "not whole pages");
        let mut books = self.books.lock().unwrap();
        assert_eq!(books.live.insert(start, len), None, "registered twice");
        books.registrations += 1;
        books.peak_bytes = books.peak_bytes.max(books.live.values().sum());
        let key = RemoteKey::new(&self.info, &[], start as u64, len as u64, access).unwrap();
        Ok(Registration::new(ptr::null_mut()).with_descriptor(span.address().cast()).with_key(key))
    }

    unsafe fn deregister(&self, span: Span, _: &Registration) -> Result<(), DomainError> {
        let hook = self.before_next_deregistration.lock().unwrap().take();
        hook.map_or(Ok(()), |hook| hook())?;
        let registered = self.books.lock().unwrap().live.remove(&span.address().addr());
        assert_eq!(registered, Some(span.len()));
        Ok(())
    }
}

/// Gives addresses that the host may not touch, and keeps their bytes elsewhere.
pub(crate) struct FakeDevice;

struct Mirror {
    addresses: Memory,
    bytes: Memory,
}

impl MemorySource for FakeDevice {
    fn allocate(&self, len: usize, align: usize) -> Result<Memory, MemoryError> {
        let addresses = HostMemory.allocate(len, align)?;
        let start = NonNull::new(addresses.address()).unwrap();
        let kind = MemoryKind::Device(DeviceId { vendor: Vendor::Cuda, ordinal: 0 });
        // SAFETY: the pages are our own, nothing reads them, and the mirror keeps them mapped.
        unsafe {
            mprotect(start.as_ptr().cast(), len, MprotectFlags::empty()).unwrap();
            Ok(Memory::from_raw(start, len, kind, Mirror { addresses, bytes: Memory::host(len)? }))
        }
    }
}

impl Backing for Mirror {
    unsafe fn copy_in(&self, target: *mut u8, source: &[u8]) -> Result<(), MemoryError> {
        self.bytes.copy_in(target.addr() - self.addresses.address().addr(), source)
    }

    unsafe fn copy_out(&self, source: *const u8, target: &mut [u8]) -> Result<(), MemoryError> {
        self.bytes.copy_out(source.addr() - self.addresses.address().addr(), target)
    }
}

/// Has no memory to give.
pub(crate) struct Exhausted;

impl MemorySource for Exhausted {
    fn allocate(&self, len: usize, _: usize) -> Result<Memory, MemoryError> {
        Err(MemoryError::OutOfMemory { len })
    }
}
