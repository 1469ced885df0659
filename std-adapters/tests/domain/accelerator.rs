//! CUDA, and each version of HIP, on their stand-ins.

use std::ffi::c_int;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::thread;

use pinlane::buffer::{Buffer, Device, Local, Registered};
use pinlane::domain::{Accelerator, Access, Domain, Ugni};
use pinlane::memory::{
    DeviceId, Memory, MemoryError, MemoryKind, MemorySource, Span, Vendor, page_size,
};
use pinlane_test_support::{StandIn, isolated, isolated_rounds};

use crate::conformance;
use crate::support::{assert_mentions, assert_missing, open_gpu, pattern, with, with_each_gpu};

/// Managed memory of the application's own.
struct Managed {
    library: StandIn,
    ordinal: c_int,
    start: usize,
}

impl Managed {
    const LEN: usize = 1000;

    fn new(library: StandIn, ordinal: c_int) -> Self {
        type Allocate = extern "C" fn(c_int, usize) -> usize;
        // SAFETY: this is the type in `gpu.h`.
        let allocate = unsafe { library.function::<Allocate>("stand_in_allocate_managed") };
        Self { library, ordinal, start: allocate(ordinal, Self::LEN) }
    }

    fn start(&self) -> NonNull<u8> {
        NonNull::new(ptr::with_exposed_provenance_mut(self.start)).unwrap()
    }
}

impl Drop for Managed {
    fn drop(&mut self) {
        type Free = extern "C" fn(c_int, usize);
        // SAFETY: this is the type in `gpu.h`.
        unsafe { self.library.function::<Free>("stand_in_free_managed")(self.ordinal, self.start) }
    }
}

fn current_device(library: StandIn) -> c_int {
    // SAFETY: this is the type in `cuda.c` and `hip.c`.
    unsafe { library.function::<extern "C" fn() -> c_int>("stand_in_current_device")() }
}

#[test]
fn each_gpu_conforms() {
    with_each_gpu(|library| conformance::check(&[open_gpu(library, 1).unwrap()]));
}

#[test]
fn each_gpu_conforms_together_with_a_nic() {
    with_each_gpu(|library| {
        conformance::check(&[open_gpu(library, 0).unwrap(), Ugni::open().unwrap()]);
    });
}

#[test]
fn two_devices_conform_together() {
    with_each_gpu(|library| {
        conformance::check(&[open_gpu(library, 0).unwrap(), open_gpu(library, 1).unwrap()]);
    });
}

#[test]
fn two_vendors_each_pin_the_same_memory_and_refuse_each_others() {
    let libraries = [StandIn::Cuda, StandIn::Hip(6)];
    with(&libraries, || {
        let [cuda, hip] = libraries.map(|library| open_gpu(library, 0).unwrap());
        let both: [Arc<dyn Domain>; 2] = [cuda.clone(), hip];
        let _pinned = Registered::<Local>::new(Memory::host(1).unwrap(), &both).unwrap();
        assert_eq!(libraries.map(StandIn::held), [2, 1], "a pin each, and CUDA's context");

        let error = Registered::<Device>::new(cuda.allocate(1, 1).unwrap(), &both).unwrap_err();
        assert_mentions(error, &["hip does not support", "CUDA device 0"]);
    });
}

#[test]
fn pointers_are_classified_as_host_device_or_managed() {
    with_each_gpu(|library| {
        let gpus = [0, 1].map(|ordinal| open_gpu(library, ordinal).unwrap());
        let classify = |address: *mut u8| gpus[0].classify(address).unwrap();
        let pinned =
            Registered::<Local>::new(Memory::host(1).unwrap(), &[gpus[0].clone()]).unwrap();
        for host in [ptr::null_mut(), &raw mut *Box::new(0), pinned.address()] {
            assert_eq!(classify(host), MemoryKind::Host);
        }
        for (ordinal, gpu) in (0..).zip(&gpus) {
            let device = DeviceId { vendor: gpus[0].device().vendor, ordinal };
            let (memory, managed) =
                (gpu.allocate(100, 1).unwrap(), Managed::new(library, ordinal as _));
            assert_eq!(memory.kind(), MemoryKind::Device(device));
            assert_eq!(classify(memory.address().wrapping_add(99)), MemoryKind::Device(device));
            assert_eq!(classify(managed.start().as_ptr()), MemoryKind::Managed(device));
        }
    });
}

#[test]
fn device_memory_is_aligned_zeroed_and_copies_both_ways() {
    with_each_gpu(|library| {
        let gpu = open_gpu(library, 1).unwrap();
        for (len, align) in [(0, 1), (1, 256), (1000, 512), (5000, 4096), (3, 2 << 20)] {
            let mut memory = gpu.allocate(len, align).unwrap();
            assert_eq!((memory.len(), memory.address().addr() % align), (len, 0));
            assert!(memory.as_mut_slice().is_none());

            let (zeros, tail) = (len / 3, pattern(len - len / 3));
            memory.copy_in(zeros, &tail).unwrap();
            let mut back = vec![0xff; len];
            memory.copy_out(0, &mut back).unwrap();
            assert_eq!(back, [vec![0; zeros], tail].concat());
            assert!(matches!(memory.copy_in(len, &[0]), Err(MemoryError::OutOfRange { .. })));
        }
    });
}

#[test]
fn a_request_that_cannot_be_met_says_why() {
    with_each_gpu(|library| {
        let gpu = open_gpu(library, 0).unwrap();
        for (len, align) in [(1 << 30, 1), (usize::MAX, 1), (1, 1 << (usize::BITS - 1))] {
            assert_eq!(gpu.allocate(len, align).unwrap_err(), MemoryError::OutOfMemory { len });
        }
        for align in [0, 3] {
            assert_eq!(gpu.allocate(1, align).unwrap_err(), MemoryError::BadAlignment(align));
        }
        let error = Registered::<Local>::new(gpu.allocate(1, 1).unwrap(), &[]).unwrap_err();
        assert_mentions(error, &["`Local` buffers give slices"]);
    });
}

#[test]
fn memory_outlives_its_domain_and_works_on_a_thread_that_never_chose_the_device() {
    with_each_gpu(|library| {
        let memory = open_gpu(library, 1).unwrap().allocate(4, 1).unwrap();
        let on_another_thread = thread::spawn(move || {
            let before = current_device(library);
            let mut back = [0; 4];
            memory.copy_in(0, b"ping").unwrap();
            memory.copy_out(0, &mut back).unwrap();
            drop(memory);
            assert_eq!((&back, current_device(library)), (b"ping", before));
        });
        on_another_thread.join().unwrap();
        assert_eq!(library.held(), 0);
    });
}

#[test]
fn a_shared_pin_lasts_until_its_last_user() {
    with_each_gpu(|library| {
        let [first, second] = [0, 1].map(|ordinal| open_gpu(library, ordinal).unwrap());
        let memory = Memory::host(2 * page_size()).unwrap();
        let (span, page) =
            (memory.span(), Span::new(memory.address(), page_size(), MemoryKind::Host));
        let unpinned = library.held();
        // SAFETY: `memory` outlives both registrations, and each is undone once.
        unsafe {
            let by_first = first.register(span, Access::LOCAL).unwrap();
            let by_second = second.register(span, Access::LOCAL).unwrap();
            second.deregister(page, &second.register(page, Access::LOCAL).unwrap()).unwrap();
            first.deregister(span, &by_first).unwrap();
            drop(first);
            assert_eq!(library.held(), unpinned + 1);
            second.deregister(span, &by_second).unwrap();
        }
        drop(second);
        assert_eq!(library.held(), 0);
    });
}

#[test]
fn the_applications_own_memory_is_adopted_and_kept_while_it_is_used() {
    with_each_gpu(|library| {
        let [gpu, other] = [0, 1].map(|ordinal| open_gpu(library, ordinal).unwrap());
        let owner = Arc::new(Managed::new(library, 0));
        // SAFETY: the one range that is accepted is all of `owner`'s, which nothing else touches.
        let memory = unsafe {
            let (start, mut on_host) = (owner.start(), 0);
            for refused in [
                gpu.adopt(NonNull::from(&mut on_host), 1, &owner),
                gpu.adopt(start, Managed::LEN + 1, &owner),
                other.adopt(start, Managed::LEN, &owner),
            ] {
                assert!(matches!(refused, Err(MemoryError::Unsuitable(_))));
            }
            gpu.adopt(start, Managed::LEN, &owner).unwrap()
        };
        assert_eq!(memory.kind(), MemoryKind::Managed(gpu.device()));
        let alive = Arc::downgrade(&owner);
        drop(owner);

        let (mut buffer, mut back) = (Registered::<Device>::new(memory, &[gpu]).unwrap(), [0; 4]);
        buffer.copy_in(996, b"tail").unwrap();
        buffer.copy_out(996, &mut back).unwrap();
        assert_eq!((&back, alive.strong_count()), (b"tail", 1));
        drop(buffer);
        assert_eq!(alive.strong_count(), 0);
    });
}

#[test]
fn a_hip_runtime_that_is_already_loaded_wins_over_a_newer_one() {
    let (newer, loaded) = (StandIn::Hip(7), StandIn::Hip(6));
    with(&[newer, loaded], || {
        let managed = Managed::new(loaded, 0);
        let gpu = Accelerator::open(Vendor::Hip, 0).unwrap();
        assert_eq!(gpu.classify(managed.start().as_ptr()), Ok(MemoryKind::Managed(gpu.device())));
    });
}

#[test]
fn a_hip_runtime_older_than_five_is_refused() {
    let old = StandIn::Hip(4);
    isolated(
        |command| _ = command.env("PINLANE_HIP", old.library().build().join(old.soname())),
        || assert_missing(open_gpu(old, 0), &["version 40221153", "5.0 is needed"]),
    );
}

#[test]
fn an_ordinal_beyond_the_last_device_gives_the_count() {
    with_each_gpu(|library| {
        for ordinal in [2, u32::MAX] {
            assert_missing(open_gpu(library, ordinal), &[&format!("no device {ordinal}: 2 were")]);
        }
    });
}

#[test]
fn a_missing_library_driver_or_device_is_named() {
    const CASES: [(StandIn, &str, &str, &str); 6] = [
        (StandIn::Cuda, "PINLANE_CUDA", "/nonexistent", "libcuda.so.1"),
        (StandIn::Cuda, "STAND_IN_DEVICES", "0", "no device was found"),
        (StandIn::Cuda, "STAND_IN_FAIL", "cuInit:34", "stub"),
        (StandIn::Cuda, "STAND_IN_FAIL", "cuInit:803", "driver does not match"),
        (StandIn::Hip(6), "PINLANE_HIP", "/nonexistent", "libamdhip64.so.6"),
        (StandIn::Hip(6), "STAND_IN_DEVICES", "0", "no device was found"),
    ];
    isolated_rounds(
        |command, round| {
            let (library, name, value, _) = CASES[round];
            StandIn::install(&[library], command);
            command.env(name, value);
        },
        |round| {
            let (library, .., missing) = CASES[round];
            assert_missing(open_gpu(library, 0), &[missing]);
            round + 1 < CASES.len()
        },
    );
}

#[test]
fn a_refused_pin_is_an_error_and_can_be_retried() {
    with_each_gpu(|library| {
        let gpu: [Arc<dyn Domain>; 1] = [open_gpu(library, 0).unwrap()];
        // Two calls set the device and the capture mode. HIP is first asked whether it has the page.
        library.fail(if library == StandIn::Cuda { 3 } else { 5 }, 2);
        let error = Registered::<Local>::new(Memory::host(1).unwrap(), &gpu).unwrap_err();
        assert_mentions(&error, &["HostRegister", "out of memory (2)"]);
        let has_limit = pinlane::domain::Host::lock_limit().is_some();
        assert_eq!(error.to_string().contains("ulimit -l"), has_limit);

        let unpinned = library.held();
        let _pinned = Registered::<Local>::new(error.into_memory().unwrap(), &gpu).unwrap();
        assert_eq!(library.held(), unpinned + 1);
    });
}

#[test]
fn the_current_device_is_the_threads_or_else_the_first() {
    with_each_gpu(|library| {
        let second = open_gpu(library, 1).unwrap();
        let current = || Accelerator::current(second.device().vendor).unwrap().device().ordinal;
        assert_eq!(current(), 0);
        // SAFETY: these are the types in `cuda.c` and `hip.c`.
        unsafe {
            if library != StandIn::Cuda {
                library.function::<extern "C" fn(c_int) -> c_int>("hipSetDevice")(1);
                return assert_eq!(current(), 1);
            }
            let (mut device, mut context) = (0, 0);
            library.function::<extern "C" fn(&mut c_int, c_int) -> c_int>("cuDeviceGet")(
                &mut device,
                1,
            );
            let retain = "cuDevicePrimaryCtxRetain";
            library.function::<extern "C" fn(&mut usize, c_int) -> c_int>(retain)(
                &mut context,
                device,
            );
            library.function::<extern "C" fn(usize) -> c_int>("cuCtxPushCurrent_v2")(context);
            assert_eq!(current(), 1);
            library.function::<extern "C" fn(c_int) -> c_int>("cuDevicePrimaryCtxRelease_v2")(
                device,
            );
        }
    });
}
