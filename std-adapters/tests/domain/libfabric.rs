//! libfabric under the conformance suite. What is its own is in the `libfabric` tests.

use pinlane::domain::{Host, Libfabric, LibfabricOptions};
use pinlane_libfabric_sys::{FI_THREAD_DOMAIN, FI_THREAD_SAFE};
use pinlane_test_support::{LibfabricDouble, network_provider};

use crate::conformance;

#[test]
fn every_software_provider_conforms() {
    for provider in [network_provider(), "shm", "sockets"] {
        conformance::check(
            &[Libfabric::open(&LibfabricOptions::new().provider(provider)).unwrap()],
        );
    }
}

#[test]
fn every_hardware_mode_conforms_at_either_threading_level() {
    for threading in [FI_THREAD_SAFE, FI_THREAD_DOMAIN] {
        for provider in LibfabricDouble::PROVIDERS {
            let double = LibfabricDouble::load();
            double.limit_threading(threading);
            // SAFETY: the double keeps to libfabric's contract.
            let options = unsafe { LibfabricOptions::new().library(double.path()) };
            conformance::check(&[Libfabric::open(&options.provider(provider)).unwrap()]);
        }
    }
}

#[test]
fn two_providers_compose_with_another_domain() {
    let open = |provider| Libfabric::open(&LibfabricOptions::new().provider(provider)).unwrap();
    conformance::check(&[Host::plain(), open("shm"), open(network_provider())]);
}
