//! Device buffers through `FI_HMEM`. The double objects to a missing context, `SYNC_MEMOPS` or
//! `FI_HMEM_DEVICE_ONLY`.

use std::ffi::c_int;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use pinlane::buffer::{Device, Exposed, Local, Registered};
use pinlane::domain::{Domain, Libfabric, LibfabricOptions};
use pinlane::memory::{Memory, MemoryKind, MemorySource};
use pinlane::progress::Engine;
use pinlane::transport::Transport;
use pinlane_test_support::{LibfabricDouble, StandIn};

use crate::support::{
    A, B, TAG, connect, contents, finish, host, pattern, run, start, with_each_gpu,
};

pub(crate) fn options(double: &LibfabricDouble, provider: &str) -> LibfabricOptions {
    // SAFETY: the double keeps to libfabric's contract.
    unsafe { LibfabricOptions::new().provider(provider).library(double.path()) }.device_memory(true)
}

pub(crate) fn transports(double: &LibfabricDouble, provider: &str) -> [Transport; 2] {
    [(); 2].map(|()| Transport::libfabric(&options(double, provider)).unwrap())
}

#[test]
fn a_progress_thread_sends_receives_reads_and_writes_the_memory_of_two_devices() {
    with_each_gpu(|gpu| {
        for provider in ["verbs", "efa", "cxi"] {
            let (double, other) = (LibfabricDouble::load(), gpu.other());
            let (engine, [a, b]) = (Engine::spawn().unwrap(), transports(&double, provider));
            let (bytes, zeros, before) = (pattern(9000), [0; 9000], gpu.library.current_device());
            let [at_a, at_b] = [&a, &b].map(|transport| [transport.domain().clone()]);
            let sent = gpu.registered::<Device>(&bytes, &at_a).unwrap();
            let read_into = other.registered::<Device>(&zeros, &at_a).unwrap();
            let [room, target] =
                [(); 2].map(|()| gpu.registered::<Exposed>(&zeros, &at_b).unwrap());
            let [a, b] = connect(&engine, [a, b]);

            let receive = start(&engine, b.recv(A, TAG, room));
            run(&engine, a.send(B, TAG, sent)).unwrap();
            let received = finish(receive).unwrap().into_buffer();
            let [from, to] =
                [&received, &target].map(|buffer| buffer.remote_key(&*at_b[0]).unwrap());
            let read = run(&engine, a.read(B, &from, read_into)).unwrap().into_buffer();
            run(&engine, a.write(B, &to, read)).unwrap();
            assert!(contents(&target) == bytes, "{provider}");
            assert_eq!((gpu.library.copies(), gpu.library.current_device()), (0, before));
        }
    });
}

#[test]
fn a_remote_write_is_visible_after_the_flush_on_a_device_that_needs_one() {
    with_each_gpu(|orders_writes| {
        for (gpu, needs_flush) in [(&orders_writes.other(), true), (orders_writes, false)] {
            let (double, engine) = (LibfabricDouble::load(), Engine::inline().unwrap());
            let [a, b] = connect(&engine, transports(&double, "efa"));
            let target = gpu.registered::<Exposed>(b"old", &[b.domain().clone()]).unwrap();
            let source = host::<Local>(b"new", &[a.domain().clone()]).unwrap();
            run(&engine, a.write(B, &target.remote_key(&**b.domain()).unwrap(), source)).unwrap();
            assert_eq!(contents(&target), if needs_flush { b"old" } else { b"new" });
            gpu.device.flush_remote_writes().unwrap();
            assert_eq!(contents(&target), b"new");
        }
    });
}

#[test]
fn managed_memory_is_not_called_device_only_and_a_provider_may_refuse_that_flag() {
    with_each_gpu(|gpu| {
        let double = LibfabricDouble::load();
        let nic: [Arc<dyn Domain>; 1] = [Libfabric::open(&options(&double, "verbs")).unwrap()];
        // SAFETY: these are the types in `gpu.h`, and the memory is freed after its last use.
        unsafe {
            let library = gpu.library;
            let start = library
                .function::<extern "C" fn(c_int, usize) -> usize>("stand_in_allocate_managed")(
                1, 8,
            );
            let address = NonNull::new(ptr::with_exposed_provenance_mut(start)).unwrap();
            let managed = gpu.device.adopt(address, 8, &Arc::new(())).unwrap();
            Registered::<Device>::new(managed, &nic).unwrap();
            library.function::<extern "C" fn(c_int, usize)>("stand_in_free_managed")(1, start);
        }
        drop(nic);
        double.set_version(1, 15);
        let nic: [Arc<dyn Domain>; 1] = [Libfabric::open(&options(&double, "verbs")).unwrap()];
        let before = double.calls("fi_mr_regattr");
        gpu.registered::<Device>(b"x", &nic).unwrap();
        assert_eq!(double.calls("fi_mr_regattr") - before, 2);
    });
}

#[test]
fn cuda_memory_with_no_sync_memops_of_its_own_gets_the_contexts() {
    with_each_gpu(|gpu| {
        let double = LibfabricDouble::load();
        let nic: [Arc<dyn Domain>; 1] = [Libfabric::open(&options(&double, "verbs")).unwrap()];
        // SAFETY: no other thread of this process reads the environment.
        unsafe { std::env::set_var("STAND_IN_FAIL", "cuPointerSetAttribute:801") };
        let _twice = [(); 2].map(|()| gpu.registered::<Device>(b"x", &nic).unwrap());
    });
}

#[test]
fn the_double_refuses_device_memory_when_its_context_is_not_current() {
    with_each_gpu(|gpu| {
        let double = LibfabricDouble::load();
        let nic: [Arc<dyn Domain>; 1] = [Libfabric::open(&options(&double, "verbs")).unwrap()];
        let (real, absent) = (gpu.device.allocate(1, 1).unwrap(), gpu.device.device());
        // pinlane cannot open the device if the driver says that there is none.
        // SAFETY: no other thread reads the environment, and `real` outlives the registration.
        let memory = unsafe {
            std::env::set_var("STAND_IN_DEVICES", "1");
            Memory::from_raw(
                NonNull::new(real.address()).unwrap(),
                1,
                MemoryKind::Device(absent),
                (),
            )
        };
        assert!(Registered::<Device>::new(memory, &nic).is_err());
        // SAFETY: as above.
        unsafe { std::env::remove_var("STAND_IN_DEVICES") };
        let current = if gpu.library == StandIn::Cuda { -1 } else { 0 };
        let complaint =
            format!("fi_mr_regattr: memory of device 1, with context {current} current");
        assert_eq!(double.take_violations(), [complaint]);
    });
}
