//! Seeded bytes for the lanes' reference model.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(3),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn the_lanes_agree_with_their_reference(data in prop::collection::vec(any::<u8>(), 0..1024)) {
        pinlane_fuzz::lanes::run(&data);
    }
}
