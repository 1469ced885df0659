use std::env;
use std::sync::LazyLock;

/// The real libfabric provider that the suites reach a network through: `tcp;ofi_rxm` on loopback,
/// unless `PINLANE_TEST_PROVIDER` names another to take its place.
pub fn network_provider() -> &'static str {
    static NAME: LazyLock<String> = LazyLock::new(|| match env::var("PINLANE_TEST_PROVIDER") {
        Err(env::VarError::NotPresent) => "tcp;ofi_rxm".to_owned(),
        name => name.expect("PINLANE_TEST_PROVIDER is a provider's name"),
    });
    &NAME
}
