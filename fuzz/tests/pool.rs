//! Seeded bytes for the pool's reference model.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(3),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn the_pool_agrees_with_a_count_of_its_entries(data in prop::collection::vec(any::<u8>(), 0..1024)) {
        pinlane_fuzz::pool::run(&data);
    }
}
