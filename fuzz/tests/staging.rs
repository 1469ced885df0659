//! Seeded bytes for the staging allocator's reference model.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(2),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn staging_agrees_with_a_list_of_live_ranges(data in prop::collection::vec(any::<u8>(), 0..1024)) {
        pinlane_fuzz::staging::run(&data);
    }
}
