//! Seeded bytes for the reference models and the decoders.

use proptest::prelude::*;
use proptest::test_runner::{RngSeed, TestRunner};

/// Gives `run` inputs of fewer than `max_len` bytes, and shrinks the first on which it panics.
fn feed(run: fn(&[u8]), seed: u64, max_len: usize) {
    let mut runner = TestRunner::new(ProptestConfig {
        rng_seed: RngSeed::Fixed(seed),
        failure_persistence: None,
        ..ProptestConfig::default()
    });
    let outcome = runner.run(&prop::collection::vec(any::<u8>(), 0..max_len), |data| {
        run(&data);
        Ok(())
    });
    if let Err(error) = outcome {
        panic!("{error}");
    }
}

#[test]
fn the_bitmap_and_the_id_pool_agree_with_their_references() {
    feed(pinlane_fuzz::bitmap::run, 3, 1024);
}

#[test]
fn decoders_refuse_or_round_trip_any_bytes() {
    feed(pinlane_fuzz::decoders::run, 3, 64);
}

#[test]
fn the_lanes_agree_with_their_reference() {
    feed(pinlane_fuzz::lanes::run, 3, 1024);
}

#[test]
fn no_membership_record_harms_another_peer() {
    feed(pinlane_fuzz::membership::run, 3, 256);
}

#[test]
fn the_pool_agrees_with_a_count_of_its_entries() {
    feed(pinlane_fuzz::pool::run, 3, 1024);
}

#[test]
fn the_range_index_agrees_with_a_list_of_entries() {
    feed(pinlane_fuzz::ranges::run, 3, 2048);
}

#[test]
fn staging_agrees_with_a_list_of_live_ranges() {
    feed(pinlane_fuzz::staging::run, 2, 1024);
}

#[test]
fn the_table_agrees_with_a_map() {
    feed(pinlane_fuzz::table::run, 6, 1024);
}
