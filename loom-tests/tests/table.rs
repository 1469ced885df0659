//! The once-per-rank table. Leaves have two slots here, so ranks 0 and 1 share one.

#![cfg(pinlane_loom)]

use std::sync::Arc;

use loom::cell::Cell;
use loom::thread;
use pinlane_core::Rank;
use pinlane_core::table::{Claim, Lookup, Table};
use pinlane_loom_tests::{check, check_outcomes, spawn};

const RANK: Rank = Rank::new(0);
const NEIGHBOUR: Rank = Rank::new(1);

/// Plain memory: loom fails the model if the table lets two threads reach it unordered.
struct Plain(Cell<u32>);

// SAFETY: the models order every access through the table, which is what loom checks.
unsafe impl Sync for Plain {}

impl Plain {
    fn new(value: u32) -> Self {
        Self(Cell::new(value))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Found {
    Built,
    Pending,
    Ready(u32),
}

fn table() -> Arc<Table<Plain>> {
    Arc::new(Table::new(4).unwrap())
}

fn claim(table: &Table<Plain>, rank: Rank) -> Claim<Plain> {
    match table.lookup(rank).unwrap() {
        Lookup::Claimed(claim) => claim,
        _ => panic!("rank {rank} was not empty"),
    }
}

/// Looks `rank` up, and publishes `value` if that falls to us.
fn contact(table: &Table<Plain>, rank: Rank, value: u32) -> Found {
    match table.lookup(rank).unwrap() {
        Lookup::Ready(value) => Found::Ready(value.0.get()),
        Lookup::Pending => Found::Pending,
        Lookup::Claimed(claim) => {
            claim.publish(Plain::new(value));
            Found::Built
        }
    }
}

#[test]
fn two_first_contacts_build_one_value() {
    use Found::{Built, Pending, Ready};
    let outcomes = [(Built, Pending), (Built, Ready(1)), (Pending, Built), (Ready(2), Built)];
    check_outcomes(3, outcomes, || {
        let table = table();
        let other = spawn(&table, |table| contact(table, RANK, 2));
        let found = (contact(&table, RANK, 1), other.join().unwrap());
        assert_eq!(table.get(RANK).unwrap().0.get(), if found.0 == Built { 1 } else { 2 });
        found
    });
}

#[test]
fn three_first_contacts_build_one_value() {
    check(2, || {
        let table = table();
        let others = [2, 3].map(|value| spawn(&table, move |table| contact(table, RANK, value)));
        let mut found = vec![contact(&table, RANK, 1)];
        found.extend(others.map(|other| other.join().unwrap()));
        assert_eq!(found.iter().filter(|&&found| found == Found::Built).count(), 1);
    });
}

#[test]
fn a_hit_sees_the_whole_value_or_nothing() {
    check_outcomes(3, [None, Some(7)], || {
        let table = table();
        let reader = spawn(&table, |table| table.get(RANK).map(|value| value.0.get()));
        claim(&table, RANK).publish(Plain::new(7));
        reader.join().unwrap()
    });
}

#[test]
fn a_lookup_that_loses_to_the_publisher_sees_the_whole_value() {
    check_outcomes(3, [Found::Pending, Found::Ready(7)], || {
        let table = table();
        let claim = claim(&table, RANK);
        let publisher = thread::spawn(move || claim.publish(Plain::new(7)));
        let found = contact(&table, RANK, 1);
        publisher.join().unwrap();
        found
    });
}

#[test]
fn neighbours_that_race_to_make_their_leaf_both_keep_their_values() {
    check(3, || {
        let table = table();
        let other = spawn(&table, |table| contact(table, NEIGHBOUR, 2));
        assert_eq!(contact(&table, RANK, 1), Found::Built);
        assert_eq!(other.join().unwrap(), Found::Built);
        let values: Vec<_> = table.iter().map(|(rank, value)| (rank, value.0.get())).collect();
        assert_eq!(values, [(RANK, 1), (NEIGHBOUR, 2)]);
    });
}

#[test]
fn a_retry_sees_what_the_failed_attempt_did() {
    check_outcomes(3, [false, true], || {
        let table = table();
        let attempts = Arc::new(Plain::new(0));
        let failing = claim(&table, RANK);
        let retry = spawn(&table, {
            let attempts = Arc::clone(&attempts);
            move |table| match table.lookup(RANK).unwrap() {
                Lookup::Claimed(_claim) => {
                    assert_eq!(attempts.0.replace(2), 1);
                    true
                }
                Lookup::Pending => false,
                Lookup::Ready(_) => panic!("nothing was published"),
            }
        });
        attempts.0.set(1);
        drop(failing);
        retry.join().unwrap()
    });
}
