//! Registering under each `mr_mode` and threading level.

use std::collections::HashSet;
use std::thread;

use pinlane::buffer::{Buffer, Device, Exposed, Local, Registered};
use pinlane::memory::Vendor;
use pinlane_libfabric_sys as sys;
use pinlane_test_support::{LibfabricDouble, isolated};
use rustix::process::{Resource, Rlimit, setrlimit};

use crate::support::{
    call_and_code, device_page, expose, key_number, on, on_each_hardware, open, register,
};

#[test]
fn a_key_starts_at_the_address_or_at_zero_as_the_provider_says() {
    on_each_hardware(|double, provider| {
        let domain = open(&on(double, provider));
        let buffer = expose(&domain);
        let key = buffer.remote_key(&*domain).unwrap();
        let base = if provider.starts_with("cxi") { 0 } else { buffer.address().addr() as u64 };
        assert_eq!((key.base(), key.len()), (base, 4096));
        assert_eq!(key.token().len(), if provider == "cxi-prov-key" { 8 } else { 4 });
    });
}

#[test]
fn local_memory_has_a_descriptor_and_no_key() {
    on_each_hardware(|double, provider| {
        let domain = open(&on(double, provider));
        let buffer = register::<Local>(&domain, 100).unwrap();
        let registration = buffer.region().registration(&*domain).unwrap();
        assert!(!registration.descriptor().is_null() && registration.key().is_none());
    });
}

#[test]
fn a_bound_registration_keeps_its_endpoint_open() {
    let double = LibfabricDouble::load();
    let buffer = expose(&open(&on(&double, "cxi")));
    assert_eq!(double.open_objects(), ["av", "cq", "domain", "ep", "fabric", "info", "mr"]);
    drop(buffer);
    assert_eq!(double.open_objects(), [""; 0]);
}

#[test]
fn only_providers_that_bind_regions_get_an_endpoint() {
    let double = LibfabricDouble::load();
    let _buffer = expose(&open(&on(&double, "verbs")));
    assert_eq!(double.open_objects(), ["domain", "fabric", "info", "mr"]);
}

#[test]
fn requested_keys_run_out_exactly_and_come_back() {
    let double = LibfabricDouble::load();
    let domain = open(&on(&double, "one-byte-keys"));
    assert_eq!(domain.info().max_registrations, Some(155));
    let mut held: Vec<_> = (0..155).map(|_| expose(&domain)).collect();
    let keys: HashSet<_> = held.iter().map(|buffer| key_number(buffer, &domain)).collect();
    assert_eq!(keys, (100..255).collect());

    let error = register::<Local>(&domain, 1).unwrap_err();
    assert!(error.to_string().contains("more than 155 registrations"), "{error}");
    for _ in 0..1000 {
        held.swap_remove(0);
        held.push(expose(&domain));
    }
}

#[test]
fn a_stale_key_does_not_name_the_next_registration() {
    let double = LibfabricDouble::load();
    let domain = open(&on(&double, "cxi"));
    let keys: HashSet<_> = (0..500).map(|_| key_number(&expose(&domain), &domain)).collect();
    assert_eq!(keys.len(), 500);
}

#[test]
fn a_failed_registration_gives_its_key_back() {
    let double = LibfabricDouble::load();
    let domain = open(&on(&double, "one-byte-keys"));
    double.fail("fi_mr_regattr", 200, sys::FI_EIO);
    for _ in 0..200 {
        let error = register::<Exposed>(&domain, 1).unwrap_err();
        assert_eq!(call_and_code(error.domain_error().unwrap()), ("fi_mr_regattr", sys::FI_EIO));
    }
    let _all: Vec<_> = (0..155).map(|_| expose(&domain)).collect();
}

#[test]
fn running_out_of_lockable_memory_names_the_limit() {
    isolated(
        |_| {},
        || {
            let limit = Some(32 << 10);
            setrlimit(Resource::Memlock, Rlimit { current: limit, maximum: limit }).unwrap();
            let double = LibfabricDouble::load();
            let domain = open(&on(&double, "verbs"));
            double.fail("fi_mr_regattr", 1, sys::FI_ENOMEM);
            let message = register::<Local>(&domain, 1 << 20).unwrap_err().to_string();
            for part in ["provider verbs", "fi_mr_regattr", "FI_ENOMEM", "32 KiB", "ulimit -l"] {
                assert!(message.contains(part), "{message}");
            }
        },
    );
}

#[test]
fn a_region_that_will_not_close_keeps_its_endpoint_and_domain_open() {
    let double = LibfabricDouble::load();
    let buffer = expose(&open(&on(&double, "cxi")));
    double.fail("fi_close(mr)", 1, sys::FI_EBUSY);
    assert_eq!(call_and_code(&buffer.into_memory().unwrap_err()), ("fi_close", sys::FI_EBUSY));
    assert_eq!(double.into_leaks(), ["av", "cq", "domain", "ep", "fabric", "info", "mr"]);
}

#[test]
fn device_memory_is_registered_with_its_vendor_and_ordinal() {
    on_each_hardware(|double, provider| {
        let domains = [open(&on(double, provider).device_memory(true))];
        for vendor in [Vendor::Cuda, Vendor::Hip] {
            let buffer = Registered::<Device>::new(device_page(double, vendor), &domains).unwrap();
            assert!(buffer.descriptor(&*domains[0]).is_some_and(|desc| !desc.is_null()));
        }
    });
}

#[test]
fn device_memory_is_refused_unless_it_was_asked_for() {
    let double = LibfabricDouble::load();
    let domains = [open(&on(&double, "efa"))];
    let error =
        Registered::<Device>::new(device_page(&double, Vendor::Cuda), &domains).unwrap_err();
    assert!(error.to_string().contains("CUDA device 3"), "{error}");
    assert_eq!(double.calls("fi_mr_regattr"), 0);
}

#[test]
fn calls_are_serialised_at_every_weaker_threading_level() {
    use sys::{FI_THREAD_COMPLETION, FI_THREAD_DOMAIN, FI_THREAD_ENDPOINT, FI_THREAD_FID};
    for level in [FI_THREAD_DOMAIN, FI_THREAD_COMPLETION, FI_THREAD_FID, FI_THREAD_ENDPOINT] {
        let double = LibfabricDouble::load();
        double.limit_threading(level);
        let domain = open(&on(&double, "cxi"));
        thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| (0..10).for_each(|_| drop(expose(&domain))));
            }
        });
        assert_eq!(double.calls("fi_close(mr)"), 40);
    }
}
