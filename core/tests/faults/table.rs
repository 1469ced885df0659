use pinlane_core::Rank;
use pinlane_core::table::{Lookup, Table};

use crate::inject::{pausing_at_every_step, without_retries};

/// Gives up one claim on `rank` and publishes with the next, unless somebody else has it.
fn build(table: &Table<u32>, rank: u32) {
    drop(table.lookup(Rank::new(rank)).unwrap());
    if let Lookup::Claimed(claim) = table.lookup(Rank::new(rank)).unwrap() {
        claim.publish(rank);
    }
    assert!(table.get(Rank::new(rank)).is_none_or(|&value| value == rank));
    assert!(table.iter().all(|(rank, &value)| rank.get() == value));
}

#[test]
fn a_stopped_builder_holds_up_only_its_own_rank_and_makes_nobody_wait() {
    pausing_at_every_step(
        || Table::new(200).unwrap(),
        |table| build(table, 7),
        |table| {
            [7, 8, 199].into_iter().for_each(|rank| build(table, rank));
            assert_eq!([8, 199].map(|rank| table.get(Rank::new(rank))), [Some(&8), Some(&199)]);
        },
        |table| assert!(table.iter().map(|(_, &value)| value).eq([7, 8, 199])),
    );
}

#[test]
fn wait_free_operations_never_retry() {
    let table = Table::new(200).unwrap();
    without_retries(|| build(&table, 7));
    assert_eq!(table.get(Rank::new(7)), Some(&7));
}
