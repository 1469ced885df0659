//! Seeded bytes for the table's reference model.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(6),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn the_table_agrees_with_a_map(data in prop::collection::vec(any::<u8>(), 0..1024)) {
        pinlane_fuzz::table::run(&data);
    }
}
