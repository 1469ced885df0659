//! The stand-ins must really object, or passing on them would show nothing.

use std::ffi::c_int;
use std::os::unix::process::ExitStatusExt;
use std::process::Command;
use std::{env, mem, thread};

use pinlane::buffer::{Buffer, Local, Registered};
use pinlane::domain::{Access, Domain, Ugni};
use pinlane::memory::{Memory, MemorySource};
use pinlane_test_support::StandIn;
use rustix::process::{DumpableBehavior, set_dumpable_behavior};

use crate::support::{assert_mentions, open_gpu};

/// Checks that `misuse`, in a process of its own, dies of `signal` and says `complaint`.
fn dies(signal: c_int, complaint: &str, misuse: impl FnOnce()) {
    const CHILD: &str = "PINLANE_MISUSE";
    if env::var_os(CHILD).is_some() {
        set_dumpable_behavior(DumpableBehavior::NotDumpable).unwrap();
        return misuse();
    }
    let mut command = Command::new(env::current_exe().unwrap());
    StandIn::install(&[StandIn::Ugni, StandIn::Cuda], &mut command);
    // A sanitizer would turn the fault into an exit code.
    command.env("ASAN_OPTIONS", "handle_segv=0").env("TSAN_OPTIONS", "handle_segv=0");
    command.args([thread::current().name().unwrap(), "--exact"]).env(CHILD, "1");
    let output = command.output().unwrap();
    assert_eq!(output.status.signal(), Some(signal), "{output:?}");
    assert_mentions(String::from_utf8_lossy(&output.stderr), &[complaint]);
}

#[test]
fn a_leak_is_fatal() {
    dies(libc::SIGABRT, "leaked 1 resources", || mem::forget(Ugni::open().unwrap()));
}

#[test]
fn a_wrong_argument_is_fatal() {
    dies(libc::SIGABRT, "cuInit: wrong flags", || {
        // SAFETY: this is the type in `cuda.c`.
        unsafe { StandIn::Cuda.function::<extern "C" fn(u32) -> c_int>("cuInit")(1) };
    });
}

#[test]
fn a_concurrent_call_is_fatal() {
    dies(libc::SIGABRT, "concurrent call", || {
        type Count = extern "C" fn(&mut c_int) -> c_int;
        // SAFETY: this is the type in `ugni.c`.
        let count = unsafe { StandIn::Ugni.function::<Count>("GNI_GetNumLocalDevices") };
        let hammer = || (0..100_000).for_each(|_| _ = count(&mut 0));
        thread::scope(|scope| {
            scope.spawn(hammer);
            hammer();
        });
    });
}

#[test]
fn closing_before_deregistering_is_fatal() {
    dies(libc::SIGABRT, "GNI_CdmDestroy: 1 registrations are live", || {
        let (memory, nic) = (Memory::host(1).unwrap(), Ugni::open().unwrap());
        // SAFETY: the process ends before `memory` is dropped.
        unsafe { nic.register(memory.span(), Access::LOCAL) }.unwrap();
        drop(nic);
    });
}

#[test]
fn unmapping_before_unpinning_is_fatal() {
    dies(libc::SIGABRT, "the memory was unmapped first", || {
        let gpu = open_gpu(StandIn::Cuda, 0).unwrap();
        let pinned = Registered::<Local>::new(Memory::host(1).unwrap(), &[gpu]).unwrap();
        // SAFETY: nothing reads the page again, and the process ends before it is unmapped twice.
        unsafe { rustix::mm::munmap(pinned.address().cast(), 1) }.unwrap();
    });
}

#[test]
fn the_host_faults_if_it_touches_device_memory() {
    dies(libc::SIGSEGV, "", || {
        let memory = open_gpu(StandIn::Cuda, 0).unwrap().allocate(1, 1).unwrap();
        // SAFETY: the address is mapped without rights, so this ends the process, as intended.
        unsafe { memory.address().read_volatile() };
    });
}
