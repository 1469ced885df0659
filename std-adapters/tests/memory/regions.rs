use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::{self, NonNull};
use std::sync::{Arc, Mutex};

use pinlane::buffer::{Buffer, Exposed, Local, Pool, Registered, leaked_bytes};
use pinlane::domain::{Access, Domain, DomainError, DomainInfo, Registration};
use pinlane::memory::{Backing, Memory, MemoryKind, Span};

/// Held by the tests that leak, since the count is the whole process's.
static LEAKING: Mutex<()> = Mutex::new(());

/// Records events in order, and fails or panics at the ones that it is told to.
#[derive(Clone, Default)]
struct Script {
    events: Arc<Mutex<Vec<String>>>,
    fails: &'static [&'static str],
    panics: &'static [&'static str],
}

impl Script {
    fn note(&self, event: String) -> Result<(), DomainError> {
        self.events.lock().unwrap().push(event.clone());
        assert!(!self.panics.contains(&&*event), "scripted panic");
        match self.fails.contains(&&*event) {
            true => Err(DomainError::Unsupported { domain: "script".into(), request: event }),
            false => Ok(()),
        }
    }

    fn register(&self) -> Result<Registered, pinlane::buffer::RegisterError> {
        let domain =
            |name| Arc::new(Scripted(DomainInfo::new(name), self.clone())) as Arc<dyn Domain>;
        let mut bytes = vec![7; 10];
        let start = NonNull::new(bytes.as_mut_ptr()).unwrap();
        let backing = Watched { _bytes: bytes, script: self.clone() };
        // SAFETY: the backing owns these ten bytes.
        let memory = unsafe { Memory::from_raw(start, 10, MemoryKind::Host, backing) };
        Registered::new(memory, &[domain("gpu"), domain("nic")])
    }

    fn events(&self) -> String {
        self.events.lock().unwrap().join(", ")
    }
}

struct Watched {
    _bytes: Vec<u8>,
    script: Script,
}

impl Backing for Watched {}

impl Drop for Watched {
    fn drop(&mut self) {
        self.script.note("unmap".into()).unwrap();
    }
}

struct Scripted(DomainInfo, Script);

// SAFETY: it never touches the memory.
unsafe impl Domain for Scripted {
    fn info(&self) -> &DomainInfo {
        &self.0
    }

    unsafe fn register(&self, _: Span, _: Access) -> Result<Registration, DomainError> {
        self.1.note(format!("+{}", self.0.name)).map(|()| Registration::new(ptr::null_mut()))
    }

    unsafe fn deregister(&self, _: Span, _: &Registration) -> Result<(), DomainError> {
        self.1.note(format!("-{}", self.0.name))
    }
}

impl Drop for Scripted {
    fn drop(&mut self) {
        self.1.note(format!("close {}", self.0.name)).unwrap();
    }
}

#[test]
fn teardown_deregisters_then_unmaps_then_closes() {
    let script = Script::default();
    drop(script.register().unwrap());
    assert_eq!(script.events(), "+gpu, +nic, -nic, -gpu, unmap, close gpu, close nic");
}

#[test]
fn a_refusal_undoes_the_other_domains_and_returns_the_memory() {
    let script = Script { fails: &["+nic"], ..Script::default() };
    let error = script.register().unwrap_err();
    assert_eq!(error.to_string(), "cannot register 10 bytes: script does not support +nic");
    assert_eq!(script.events(), "+gpu, +nic, -gpu, close gpu, close nic");
    assert_eq!(error.into_memory().unwrap().as_mut_slice().unwrap(), [7; 10]);
}

#[test]
fn a_panic_in_register_undoes_the_other_domains() {
    let script = Script { panics: &["+nic"], ..Script::default() };
    assert!(catch_unwind(AssertUnwindSafe(|| script.register())).is_err());
    assert_eq!(script.events(), "+gpu, +nic, -gpu, unmap, close gpu, close nic");
}

#[test]
fn a_failed_deregistration_keeps_the_memory_and_the_domain_and_is_reported() {
    let script = Script { fails: &["-nic"], ..Script::default() };
    let _leaking = LEAKING.lock();
    let before = leaked_bytes();
    assert!(script.register().unwrap().into_memory().is_err());
    drop(script.register().unwrap());
    assert_eq!(script.events(), ["+gpu, +nic, -nic, -gpu, close gpu"; 2].join(", "));
    assert_eq!(leaked_bytes() - before, 20);
}

#[test]
fn a_panic_in_deregister_is_a_failed_deregistration_too() {
    let _leaking = LEAKING.lock();
    let before = leaked_bytes();
    let script = Script { panics: &["-nic"], ..Script::default() };
    let buffer = script.register().unwrap();
    assert!(catch_unwind(AssertUnwindSafe(|| drop(buffer))).is_err());
    assert_eq!(script.events(), "+gpu, +nic, -nic, -gpu, close gpu");
    assert_eq!(leaked_bytes() - before, 10);
}

#[test]
fn a_domain_that_panics_at_every_deregistration_does_not_abort_the_process() {
    let _leaking = LEAKING.lock();
    let script = Script { panics: &["-nic"], ..Script::default() };
    let nic = Arc::new(Scripted(DomainInfo::new("nic"), script.clone()));
    let pool = Pool::builder(64).domain(nic).build().unwrap();
    (0..3).for_each(|_| pool.grow(1).unwrap());
    let (before, bytes) = (leaked_bytes(), pool.stats().reserved_bytes);
    assert!(catch_unwind(AssertUnwindSafe(|| drop(pool))).is_err());
    assert_eq!(script.events(), "+nic, +nic, +nic, -nic, -nic, -nic");
    assert_eq!(leaked_bytes() - before, bytes);
}

#[test]
fn shared_memory_cannot_become_a_local_buffer() {
    let error = Registered::<Local>::new(Memory::shared(1).unwrap(), &[]).unwrap_err();
    assert!(error.to_string().contains("give slices"), "{error}");
    Registered::<Exposed>::new(error.into_memory().unwrap(), &[]).unwrap();
}

#[test]
fn a_local_buffer_cannot_be_given_remote_rights() {
    let buffer = Registered::<Local>::with_access(vec![0].into(), &[], Access::all()).unwrap();
    assert_eq!(buffer.region().access(), Access::LOCAL);
}

#[test]
fn a_slice_is_confined_to_its_range() {
    let buffer = Registered::<Local>::new(vec![0; 10].into(), &[]).unwrap();
    let buffer = buffer.slice(5..=usize::MAX).unwrap_err().into_buffer();
    let mut part = buffer.slice(2..8).unwrap().slice(1..3).unwrap();
    assert_eq!((part.offset(), part.len()), (3, 2));
    assert!(part.copy_in(1, &[9, 9]).is_err());
    part.copy_in(0, &[1, 2]).unwrap();
    assert_eq!(part.into_inner().into_inner()[..], [0, 0, 0, 1, 2, 0, 0, 0, 0, 0]);
}

#[test]
fn a_domain_that_may_announce_keys_itself_is_always_asked_to_retire() {
    use pinlane::buffer::Exposed;
    use pinlane::domain::{KeyFamily, RemoteKey};
    use pinlane::memory::Retired;

    struct Retiring(DomainInfo, Mutex<usize>);

    // SAFETY: this domain never touches the memory.
    unsafe impl Domain for Retiring {
        fn info(&self) -> &DomainInfo {
            &self.0
        }

        unsafe fn register(&self, span: Span, access: Access) -> Result<Registration, DomainError> {
            let key = RemoteKey::new(&self.0, &[], 0, span.len() as u64, access).unwrap();
            Ok(Registration::new(ptr::null_mut()).with_key(key))
        }

        unsafe fn deregister(&self, _: Span, _: &Registration) -> Result<(), DomainError> {
            Ok(())
        }

        fn retire(&self, _: Retired) {
            *self.1.lock().unwrap() += 1;
        }
    }

    for (has_opted_in, retired) in [(false, 1), (true, 0)] {
        let mut info = DomainInfo::new("nic");
        info.key_family = Some(KeyFamily::new(*b"test"));
        info.keeps_exposed_memory = has_opted_in;
        let nic = Arc::new(Retiring(info, Mutex::new(0)));
        let domains: [Arc<dyn Domain>; 1] = [nic.clone()];
        drop(Registered::<Exposed>::new(vec![0; 8].into(), &domains).unwrap());
        assert_eq!(*nic.1.lock().unwrap(), retired);
    }
}
