//! Registering through dma-bufs, on the double and the CUDA stand-in.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::sync::Arc;

use pinlane::buffer::{
    Buffer, Device, Exposed, Loan, Local, Pool, RegisterError, Registered, RegistrationCache,
};
use pinlane::domain::{Accelerator, Access, Dmabuf, Domain, Host, LibfabricOptions};
use pinlane::memory::{Memory, MemorySource, Span, Vendor, page_size};
use pinlane_libfabric_sys as sys;
use pinlane_test_support::{LibfabricDouble, StandIn, isolated};

use crate::job::{B, Job, contents, filled};
use crate::support::{SOFTWARE_PROVIDERS, device_page, on, on_each_hardware, open, real};

const WITH_DMABUF: &str = "fi_mr_regattr(dmabuf)";
/// The stand-in's device that exports dma-bufs. Device 0 does not.
const EXPORTER: u32 = 1;

fn with_gpus(double: &LibfabricDouble, provider: &str) -> LibfabricOptions {
    on(double, provider).device_memory(true)
}

/// The registrations asked for through a dma-buf, and by address.
fn ways(double: &LibfabricDouble) -> (usize, usize) {
    (double.calls(WITH_DMABUF), double.calls("fi_mr_regattr"))
}

/// What the double takes for a dma-buf of `len` bytes at `start`.
fn pretend_dmabuf(start: *mut u8, len: usize) -> File {
    let mut file = tempfile::tempfile().unwrap();
    file.set_len(len as u64).unwrap();
    file.write_all(&start.addr().to_ne_bytes()).unwrap();
    file
}

/// Registers a page as the second of a dma-buf, which it then closes.
fn register(
    page: Memory,
    domains: &[Arc<dyn Domain>],
) -> Result<Registered<Exposed>, RegisterError> {
    let file = pretend_dmabuf(page.address().wrapping_sub(page_size()), 2 * page_size());
    let dmabuf = Dmabuf::new(file.as_fd(), page_size() as u64);
    // SAFETY: no device reaches memory through this file.
    unsafe { Registered::with_dmabuf(page, dmabuf, domains, Access::all()) }
}

#[test]
fn a_peer_writes_memory_that_was_registered_through_the_callers_descriptor() {
    on_each_hardware(|double, provider| {
        let job = Job::new(&with_gpus(double, provider));
        let (page, (_, by_address)) = (device_page(double, Vendor::Cuda), ways(double));
        let target = register(page, &[job.b.domain().clone()]).unwrap();
        assert_eq!(ways(double), (1, by_address));
        let key = target.remote_key(&**job.b.domain()).unwrap().slice(100, 4).unwrap();
        job.run(job.a.write(B, &key, filled::<Local>(&job.a, b"ping"))).unwrap();
        job.settle();
        assert_eq!(&contents(&target)[100..104], b"ping");
    });
}

#[test]
fn the_address_is_used_where_libfabric_does_not_offer_dmabuf() {
    for (minor, device_memory, wanted, expected) in [
        (20, true, true, (1, 0)),
        (19, true, true, (0, 1)),
        (20, false, true, (0, 1)),
        (20, true, false, (0, 1)),
    ] {
        let double = LibfabricDouble::load();
        double.set_version(1, minor);
        let nic = open(&on(&double, "verbs").device_memory(device_memory).dmabuf(wanted));
        register(Memory::host(page_size()).unwrap(), &[Host::plain(), nic]).unwrap();
        assert_eq!(ways(&double), expected);
    }
    for provider in SOFTWARE_PROVIDERS {
        let domains = [open(&real(provider))];
        let buffer = register(Memory::host(page_size()).unwrap(), &domains).unwrap();
        assert_eq!(buffer.remote_key(&*domains[0]).unwrap().len(), page_size() as u64);
    }
}

#[test]
fn a_refused_dmabuf_falls_back_to_the_address_and_a_second_refusal_returns_the_memory() {
    on_each_hardware(|double, provider| {
        let domains = [open(&with_gpus(double, provider))];
        double.fail(WITH_DMABUF, 1, sys::FI_ENOSYS);
        register(device_page(double, Vendor::Cuda), &domains).unwrap();
        assert_eq!(ways(double), (1, 1));
        double.fail("", 2, sys::FI_EIO);
        let error = register(device_page(double, Vendor::Cuda), &domains).unwrap_err();
        assert!(error.to_string().contains("FI_EIO") && error.into_memory().is_some());
    });
}

#[test]
fn a_descriptor_that_cannot_hold_the_memory_is_refused_and_changes_nothing() {
    let double = LibfabricDouble::load();
    let domains = [open(&with_gpus(&double, "efa"))];
    let mut memory = Memory::host(page_size()).unwrap();
    let (file, (pipe, _)) = (pretend_dmabuf(memory.address(), page_size()), io::pipe().unwrap());
    let size = format!("it has {} bytes", page_size());
    for (fd, offset, says) in [
        (file.as_fd(), 1, &*size),
        (file.as_fd(), u64::MAX, &size),
        (pipe.as_fd(), 0, "not a dma-buf"),
    ] {
        let (dmabuf, all) = (Dmabuf::new(fd, offset), Access::all());
        // SAFETY: no device reaches memory through these descriptors, and the loan is refused.
        let (loan, owned) = unsafe {
            let loan = Loan::with_dmabuf(memory.span(), dmabuf, &domains, all, ()).unwrap_err();
            (loan, Registered::<Device>::with_dmabuf(memory, dmabuf, &domains, all).unwrap_err())
        };
        assert!(loan.to_string().contains(says) && owned.to_string().contains(says), "{owned}");
        memory = owned.into_memory().unwrap();
    }
    assert_eq!(ways(&double), (0, 0));
}

fn with_cuda(body: impl FnOnce()) {
    isolated(|command| StandIn::install(&[StandIn::Cuda], command), body);
}

fn open_descriptors() -> usize {
    fs::read_dir("/proc/self/fd").unwrap().count()
}

#[test]
fn cuda_memory_is_exported_in_whole_pages_and_its_descriptor_is_closed() {
    with_cuda(|| {
        on_each_hardware(|double, provider| {
            let gpu = Accelerator::open(Vendor::Cuda, EXPORTER).unwrap();
            let (nic, before) = (open(&with_gpus(double, provider)), open_descriptors());
            // The stand-in's addresses are never on a page boundary.
            let builder = Pool::builder(5000).growth_step(1).exposed().memory_source(gpu);
            let entry = builder.domain(nic.clone()).build().unwrap().take().unwrap();
            let base = entry.remote_key(&*nic).unwrap().base();
            assert_eq!(
                base,
                if provider.starts_with("cxi") { 0 } else { entry.address().addr() as u64 }
            );
            assert_eq!((ways(double), open_descriptors()), ((1, 0), before));
        });
        assert_eq!(StandIn::Cuda.held(), 0);
    });
}

#[test]
fn cuda_memory_is_registered_by_address_if_any_step_of_the_export_fails() {
    with_cuda(|| {
        let mut failed = Vec::new();
        for (ordinal, nth) in [(0, 0), (EXPORTER, 1), (EXPORTER, 2), (EXPORTER, 3)] {
            let double = LibfabricDouble::load();
            let gpu = Accelerator::open(Vendor::Cuda, ordinal).unwrap();
            let domains = [open(&with_gpus(&double, "verbs"))];
            let [first, second] = [(); 2].map(|()| gpu.allocate(100, 1).unwrap());
            let _first = Registered::<Device>::new(first, &domains).unwrap();
            let ((by_dmabuf, by_address), before) = (ways(&double), open_descriptors());
            assert_eq!(by_dmabuf, usize::from(ordinal == EXPORTER));

            StandIn::Cuda.fail(nth, 999);
            let _second = Registered::<Device>::new(second, &domains).unwrap();
            assert_eq!((ways(&double), open_descriptors()), ((by_dmabuf, by_address + 1), before));
            failed.extend(StandIn::Cuda.failed_call());
        }
        let steps =
            ["cuCtxPushCurrent_v2", "cuDeviceGetAttribute", "cuMemGetHandleForAddressRange"];
        assert_eq!(failed, steps);
    });
}

#[test]
fn a_loan_uses_the_callers_descriptor_and_otherwise_an_exported_one() {
    with_cuda(|| {
        let double = LibfabricDouble::load();
        let tensor = Accelerator::open(Vendor::Cuda, EXPORTER).unwrap().allocate(9000, 1).unwrap();
        let domains = [open(&with_gpus(&double, "efa"))];
        let row = Span::new(tensor.address().wrapping_add(4321), 1000, tensor.kind());
        let file = pretend_dmabuf(tensor.address(), 9000);
        // SAFETY: the tensor outlives the loans, and nothing touches it. No other thread of this
        // process reads the environment.
        unsafe {
            Loan::new(row, &domains, Access::all(), ()).unwrap();
            assert_eq!(ways(&double), (1, 0));
            // An export would now fail, and lead to the address.
            std::env::set_var("STAND_IN_FAIL", "cuMemGetHandleForAddressRange:999");
            let dmabuf = Dmabuf::new(file.as_fd(), 4321);
            Loan::with_dmabuf(row, dmabuf, &domains, Access::all(), ()).unwrap();
        }
        assert_eq!(ways(&double), (2, 0));
    });
}

#[test]
fn a_cache_uses_the_descriptor_on_a_miss_and_a_hit_registers_nothing() {
    let double = LibfabricDouble::load();
    assert!(!open(&on(&double, "verbs")).info().takes_dmabuf);
    let nic = open(&with_gpus(&double, "verbs"));
    assert!(nic.info().takes_dmabuf);
    let cache = RegistrationCache::builder().domain(nic).build().unwrap();
    let memory = Memory::host(100).unwrap();
    let file = pretend_dmabuf(memory.address(), 100);
    let _loans = [0, 40].map(|offset| {
        let span = Span::host(memory.address().wrapping_add(offset), 100 - offset);
        let dmabuf = Dmabuf::new(file.as_fd(), offset as u64);
        // SAFETY: the memory outlives the loans, and no device reaches it.
        unsafe { cache.lend_with_dmabuf(span, dmabuf, Access::LOCAL, ()) }.unwrap()
    });
    assert_eq!(ways(&double), (1, 0));
}
