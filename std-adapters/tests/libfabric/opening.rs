//! Finding the library, the provider and the interface.

use std::collections::BTreeMap;
use std::{env, fs};

use pinlane::domain::{DomainError, Libfabric, LibfabricOptions};
use pinlane::transport::Transport;
use pinlane_libfabric_sys as sys;
use pinlane_test_support::{LibfabricDouble, isolated};

use crate::support::{SOFTWARE_PROVIDERS, expose, on, open, real};

fn unavailable(options: &LibfabricOptions) -> String {
    let error = Libfabric::open(options).unwrap_err();
    assert!(matches!(error, DomainError::Unavailable { .. }), "{error:?}");
    assert_eq!(Transport::libfabric(options).unwrap_err(), error);
    error.to_string()
}

#[test]
fn a_domain_opens_alone_on_every_software_provider() {
    let listed = Libfabric::providers(&LibfabricOptions::new()).unwrap();
    for provider in SOFTWARE_PROVIDERS {
        assert!(listed.iter().any(|name| name == provider), "{provider} is not in {listed:?}");
        let domain = open(&real(provider));
        assert_eq!(domain.info().name, format!("libfabric provider {provider}"));
        let key = expose(&domain).remote_key(&*domain).unwrap();
        assert_eq!(domain.unpack_key(&domain.pack_key(&key)), Ok(key));
        // With virtual addresses, shm would let a stale key through unchecked.
        assert_eq!(key.base(), 0, "{provider} works by offsets");
    }
}

#[test]
fn a_core_provider_brings_the_layer_that_it_needs() {
    assert!(Transport::libfabric(&real("tcp")).unwrap().name().starts_with("tcp"));
}

#[test]
fn an_unknown_provider_is_named_beside_those_that_exist() {
    for name in ["carrier-pigeon", "", "^shm", "tcp\0"] {
        let message = unavailable(&real(name));
        assert!(message.contains(&format!("no provider {name:?}")), "{message}");
        assert!(SOFTWARE_PROVIDERS.iter().all(|usable| message.contains(usable)), "{message}");
    }
}

#[test]
fn an_unknown_interface_is_named_beside_those_that_exist() {
    for (provider, existing) in [("tcp;ofi_rxm", "lo"), ("sockets", "lo"), ("shm", "shm")] {
        let message = unavailable(&real(provider).interface("wire9"));
        let (_, listed) = message.split_once("no interface \"wire9\"; it has ").expect(&message);
        assert!(listed.split(", ").any(|name| name == existing), "{message}");
        Libfabric::open(&real(provider).interface("lo")).unwrap();
    }
}

#[test]
fn hardware_opens_its_first_device_or_the_one_named() {
    let double = LibfabricDouble::load();
    open(&on(&double, "verbs"));
    open(&on(&double, "verbs").interface("nic0"));
    assert!(unavailable(&on(&double, "verbs").interface("lo")).ends_with("it has nic0"));
    assert_eq!(Libfabric::version(&on(&double, "verbs")), Ok((2, 6)));
}

#[test]
fn a_provider_without_device_memory_is_refused_when_that_is_wanted() {
    let double = LibfabricDouble::load();
    let message = unavailable(&on(&double, "one-byte-keys").device_memory(true));
    assert!(message.contains("for device memory") && message.contains("verbs"), "{message}");
}

#[test]
fn the_environment_names_the_library_and_the_option_overrides_it() {
    isolated(
        |command| _ = command.env(sys::LIBRARY_PATH_VARIABLE, "/nonexistent/libfabric.so"),
        || {
            let message = unavailable(&LibfabricOptions::new());
            assert!(message.contains("cannot load /nonexistent/libfabric.so"), "{message}");
            let double = LibfabricDouble::load();
            open(&on(&double, "efa"));
        },
    );
}

#[test]
fn opening_changes_no_signal_handler_or_environment_variable() {
    let handlers = || {
        (1..32).map(|signal| {
            // SAFETY: zeroes are a valid `sigaction`, and a null new action only reads.
            unsafe {
                let mut action: libc::sigaction = std::mem::zeroed();
                libc::sigaction(signal, std::ptr::null(), &mut action);
                action.sa_sigaction
            }
        })
    };
    let state = || (handlers().collect::<Vec<_>>(), env::vars_os().collect::<BTreeMap<_, _>>());
    isolated(
        |_| {},
        || {
            let before = state();
            for provider in SOFTWARE_PROVIDERS {
                let _transport = Transport::libfabric(&real(provider)).unwrap();
                assert_eq!(state(), before, "{provider}");
            }
        },
    );
}

#[test]
fn tcp_and_shm_start_no_thread_and_close_every_descriptor() {
    let count = |directory| fs::read_dir(directory).unwrap().count();
    isolated(
        |_| {},
        || {
            let threads = count("/proc/self/task");
            // The library keeps a few descriptors from its first use on.
            drop(Transport::libfabric(&real("tcp;ofi_rxm")).unwrap());
            let descriptors = count("/proc/self/fd");
            for provider in ["tcp;ofi_rxm", "shm"] {
                let transport = Transport::libfabric(&real(provider)).unwrap();
                assert_eq!(count("/proc/self/task"), threads, "{provider}");
                drop(transport);
                assert_eq!(count("/proc/self/fd"), descriptors, "{provider}");
            }
        },
    );
}

#[test]
fn a_domain_describes_its_nic() {
    let double = LibfabricDouble::load();
    let nic = open(&on(&double, "efa")).info().nic.clone().unwrap();
    assert_eq!((&*nic.provider, &*nic.interface), ("efa", "nic0"));
    assert_eq!(nic.pci_address.as_deref(), Some("0d0b:3b:1f.7"));
    assert_eq!(nic.bits_per_second, Some(100_000_000_000));

    let nic = open(&LibfabricOptions::new()).info().nic.clone().unwrap();
    assert_eq!((&*nic.interface, nic.sysfs_path, nic.bits_per_second), ("lo", None, None));
}
