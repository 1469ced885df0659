//! What a forked child can do with the memory, allocators and domains that it inherits.

use std::fmt::Debug;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Barrier};
use std::thread;

use pinlane::buffer::{
    Buffer, Exposed, Local, Pool, Registered, SharedBuffers, Staging, leaked_bytes,
};
use pinlane::domain::{Access, Domain, DomainError, DomainInfo, Host, Registration, Ugni};
use pinlane::memory::{Backing, Memory, MemoryError, MemoryKind, MemorySource, Span};
use pinlane::progress::Direction;
use pinlane::transport::embedded::Network;
use pinlane_test_support::{StandIn, in_a_forked_child, isolated};

use crate::support::{assert_mentions, open_gpu, reports_of, with, with_each_gpu};

#[track_caller]
fn assert_names_the_fork(result: Result<impl Debug, impl ToString>) {
    assert_mentions(result.expect_err("a child should be refused"), &["fork"]);
}

fn page(domain: Arc<dyn Domain>) -> Result<Registered, impl Debug + ToString> {
    Registered::<Local>::new(Memory::host(1).unwrap(), &[domain])
}

/// Counts the calls that it gets, and can hold a registering thread at a gate.
struct Gated {
    info: DomainInfo,
    calls: AtomicUsize,
    gate: Option<Barrier>,
}

impl Gated {
    fn new(gate: Option<Barrier>) -> Arc<Self> {
        Arc::new(Self { info: DomainInfo::new("gated"), calls: AtomicUsize::new(0), gate })
    }

    fn calls(&self) -> usize {
        self.calls.load(Ordering::Relaxed)
    }

    /// Forks while another thread is inside the registration that `take` causes.
    fn fork_during<T: Debug + Send, E: Debug + ToString + Send>(
        &self,
        take: impl Fn() -> Result<T, E> + Sync,
        in_child: impl FnOnce(),
    ) {
        let gate = self.gate.as_ref().unwrap();
        thread::scope(|scope| {
            let taker = scope.spawn(&take);
            gate.wait();
            let child = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
                in_a_forked_child(|| {
                    assert_names_the_fork(take());
                    in_child();
                });
            }));
            gate.wait();
            child.unwrap();
            taker.join().unwrap().unwrap();
        });
    }
}

// SAFETY: it never touches the memory.
unsafe impl Domain for Gated {
    fn info(&self) -> &DomainInfo {
        &self.info
    }

    unsafe fn register(&self, _: Span, _: Access) -> Result<Registration, DomainError> {
        self.calls.fetch_add(1, Ordering::Relaxed);
        if let Some(gate) = &self.gate {
            gate.wait();
            gate.wait();
        }
        Ok(Registration::new(ptr::null_mut()))
    }

    unsafe fn deregister(&self, _: Span, _: &Registration) -> Result<(), DomainError> {
        self.calls.fetch_add(1, Ordering::Relaxed);
        Ok(())
    }
}

#[test]
fn a_child_does_not_wait_for_a_growth_by_a_thread_that_it_lacks() {
    let body = || {
        let domain = Gated::new(Some(Barrier::new(2)));
        for implicit in [false, true] {
            let builder = Pool::builder(64).implicit_cache(implicit).domain(domain.clone());
            let pool = builder.build().unwrap();
            let others = || {
                assert!(pool.try_take().is_none());
                assert_names_the_fork(pool.grow(1));
                assert_names_the_fork(pool.cache().take());
                assert_names_the_fork(pool.take_many(2, &mut Vec::new()));
                assert_eq!(Pool::builder(64).build().unwrap().take().unwrap().len(), 64);
            };
            domain.fork_during(|| pool.take(), others);
        }

        let staging = Staging::builder().domain(domain.clone()).build().unwrap();
        let others = || assert_eq!((staging.trim(), staging.stats().segments), (0, 0));
        domain.fork_during(|| staging.take(64), others);

        let shared = SharedBuffers::builder().domain(domain.clone()).build().unwrap();
        let others = || assert_names_the_fork(shared.region());
        domain.fork_during(|| shared.take(0, Direction::Send, 64), others);
    };
    isolated(|_| (), body);
}

#[test]
fn a_child_that_drops_everything_calls_no_domain_or_hook_and_reports_nothing() {
    static HOOKS: AtomicUsize = AtomicUsize::new(0);
    let body = || {
        let domain = Gated::new(None);
        let pool = || {
            let builder = Pool::builder(64).growth_step(4).domain(domain.clone());
            let builder = builder.on_leak(|_| _ = HOOKS.fetch_add(1, Ordering::Relaxed));
            let fini = |_: pinlane::buffer::EntryView<'_>, ()| {
                HOOKS.fetch_add(1, Ordering::Relaxed);
            };
            builder.state_with_fini(|_| Ok::<_, String>(()), fini).build().unwrap()
        };
        let staging = Staging::builder().domain(domain.clone()).build().unwrap();
        let shared = SharedBuffers::builder().domain(domain.clone()).build().unwrap();
        // The second pool has no handle, so its cache closes it and its entry tears it down.
        let (open, mut cache) = (pool(), pool().cache());
        let (entry, last) = (open.take().unwrap(), cache.take().unwrap());
        let (block, run) = (staging.take(1).unwrap(), shared.take(0, Direction::Send, 1).unwrap());
        let mut registered = page(domain.clone()).ok();
        let mut everything = Some((open, entry, cache, last, staging, block, shared, run));

        in_a_forked_child(|| {
            let before = domain.calls();
            assert_names_the_fork(registered.take().unwrap().into_memory());
            assert_eq!(reports_of(|| drop(everything.take())).1, [""; 0]);
            assert_eq!((domain.calls(), HOOKS.load(Ordering::Relaxed)), (before, 0));
            assert_eq!(leaked_bytes(), 0);
        });
        drop((everything, registered));
        assert_eq!(domain.calls(), 10);
        assert_eq!(HOOKS.load(Ordering::Relaxed), 2 + 8);
    };
    isolated(|_| (), body);
}

#[test]
fn private_memory_is_the_childs_own_copy() {
    let body = || {
        let pool = Pool::builder(4).initial(1).max_entries(1).build().unwrap();
        let mut memory = Some(Memory::host(4).unwrap());
        in_a_forked_child(|| {
            assert_eq!(pool.trim(), 0);
            pool.take().unwrap().fill(1);
            let mut own =
                Registered::<Local>::new(memory.take().unwrap(), &[Host::plain()]).unwrap();
            own.fill(1);
            assert_eq!(own.into_memory().unwrap().as_mut_slice().unwrap(), [1; 4]);
        });
        assert_eq!(pool.take().unwrap()[..], [0; 4]);
        assert_eq!(memory.unwrap().as_mut_slice().unwrap(), [0; 4]);
    };
    isolated(|_| (), body);
}

#[test]
fn a_child_reaches_its_parents_shared_memory_only_by_name() {
    struct Shared;
    impl MemorySource for Shared {
        fn allocate(&self, len: usize, _: usize) -> Result<Memory, MemoryError> {
            Memory::shared(len)
        }
    }
    let body = || {
        let pool = Pool::builder(4).exposed().memory_source(Shared).initial(1).build().unwrap();
        let memory = Memory::shared(4).unwrap();
        let name = memory.shared_name().unwrap();
        let mut memory = Some(memory);
        in_a_forked_child(|| {
            assert_names_the_fork(pool.take().unwrap().copy_in(0, b"nope"));
            let inherited = memory.take().unwrap();
            assert_names_the_fork(inherited.copy_in(0, b"nope"));
            assert_names_the_fork(inherited.copy_out(0, &mut [0]));
            assert_names_the_fork(Registered::<Exposed>::new(inherited, &[]));
            Memory::open_shared(name).unwrap().copy_in(2, b"ok").unwrap();
        });
        let mut bytes = [9; 4];
        Memory::open_shared(name).unwrap().copy_out(0, &mut bytes).unwrap();
        assert_eq!(&bytes, b"\0\0ok");
        pool.take().unwrap().copy_out(0, &mut bytes).unwrap();
        assert_eq!(bytes, [0; 4]);
    };
    isolated(|_| (), body);
}

#[test]
fn a_child_never_drops_a_backing_of_the_callers() {
    static DROPPED: AtomicBool = AtomicBool::new(false);
    struct Unlinks;
    impl Backing for Unlinks {}
    impl Drop for Unlinks {
        fn drop(&mut self) {
            DROPPED.store(true, Ordering::Relaxed);
        }
    }
    let body = || {
        // SAFETY: there are no bytes.
        let memory = unsafe { Memory::from_raw(NonNull::dangling(), 0, MemoryKind::Host, Unlinks) };
        let mut memory = Some(memory);
        in_a_forked_child(|| {
            drop(memory.take());
            assert!(!DROPPED.load(Ordering::Relaxed));
        });
        drop(memory);
        assert!(DROPPED.load(Ordering::Relaxed));
    };
    isolated(|_| (), body);
}

#[test]
fn a_child_locks_pages_though_another_thread_was_doing_so() {
    let body = || {
        let is_over = AtomicBool::new(false);
        thread::scope(|scope| {
            scope.spawn(|| {
                while !is_over.load(Ordering::Relaxed) {
                    let memory = Memory::host(32 << 10).unwrap();
                    Registered::<Local>::new(memory, &[Host::locked()]).unwrap();
                }
            });
            let fork = || in_a_forked_child(|| drop(page(Host::locked()).unwrap()));
            let children = std::panic::catch_unwind(|| (0..50).for_each(|_| fork()));
            is_over.store(true, Ordering::Relaxed);
            children.unwrap();
        });
    };
    isolated(|_| (), body);
}

#[test]
fn an_embedded_network_refuses_a_child_which_can_make_its_own() {
    let body = || {
        let network = Network::new();
        let port = network.open().unwrap();
        in_a_forked_child(|| {
            assert_names_the_fork(network.open());
            assert_names_the_fork(page(port.domain().clone()));
            page(Network::new().open().unwrap().domain().clone()).unwrap();
        });
    };
    isolated(|_| (), body);
}

#[test]
fn a_child_leaves_its_parents_ugni_domain_alone_and_opens_its_own() {
    with(&[StandIn::Ugni], || {
        let mut nic = Ugni::open().ok();
        in_a_forked_child(|| {
            let (held, inherited) = (StandIn::Ugni.held(), nic.take().unwrap());
            assert_names_the_fork(page(inherited.clone()));
            drop(page(Ugni::open().unwrap()).unwrap());
            drop(inherited);
            assert_eq!(StandIn::Ugni.held(), held);
        });
        page(nic.unwrap()).unwrap();
    });
}

#[test]
fn a_child_never_calls_its_parents_gpu() {
    with_each_gpu(|library| {
        let (gpu, idle) = (open_gpu(library, 0).unwrap(), open_gpu(library, 1).unwrap());
        let (on_device, pinned) = (gpu.allocate(8, 1).unwrap(), page(gpu.clone()).unwrap());
        let mut everything = Some((gpu, idle, on_device, pinned));
        in_a_forked_child(|| {
            library.fail(1, 999);
            let (gpu, _, on_device, _) = everything.as_ref().unwrap();
            assert_names_the_fork(gpu.allocate(8, 1));
            assert_names_the_fork(gpu.classify(on_device.address()));
            assert_names_the_fork(page(gpu.clone()));
            assert_names_the_fork(on_device.copy_in(0, b"nope"));
            assert_eq!(reports_of(|| drop(everything.take())).1, [""; 0]);
            assert_eq!(library.failed_call(), None);
        });
    });
}
