//! The embedded transport's domain.

use pinlane::domain::Host;
use pinlane::transport::embedded::Network;

use crate::conformance;
use crate::support::{open_gpu, with_each_gpu};

#[test]
fn the_embedded_domain_conforms() {
    let port = Network::new().open().unwrap();
    conformance::check(&[port.domain().clone()]);
    conformance::check(&[Host::plain(), port.domain().clone()]);
}

#[test]
fn the_embedded_domain_conforms_together_with_a_gpu() {
    with_each_gpu(|library| {
        let port = Network::new().open().unwrap();
        conformance::check(&[open_gpu(library, 0).unwrap(), port.domain().clone()]);
    });
}
