//! Seeded bytes for the decoders.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(3),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn decoders_refuse_or_round_trip_any_bytes(data in prop::collection::vec(any::<u8>(), 0..64)) {
        pinlane_fuzz::decoders::run(&data);
    }
}
