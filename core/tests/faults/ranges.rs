use std::ops::Range;
use std::sync::{Arc, Mutex};

use pinlane_core::ranges::{Index, Rights, Stamp, Writer};

use crate::inject::{failing_every_first_try, pausing_at_every_step};

const RANGE: Range<usize> = 100..200;

/// Entries for one range, each with a right of its own, so that they lie in a row in the table.
struct Fixture {
    writer: Mutex<Writer<Arc<()>>>,
    index: Index<Arc<()>>,
    /// Its count shows how many values there are.
    value: Arc<()>,
}

impl Fixture {
    fn new() -> Self {
        let writer = Writer::new();
        let fixture =
            Self { index: writer.index().clone(), writer: writer.into(), value: Arc::new(()) };
        (0..3).for_each(|bit| fixture.add(bit));
        fixture
    }

    fn add(&self, bit: u32) {
        let claim = self.writer.lock().unwrap().insert(RANGE, Rights(1 << bit), Stamp(bit.into()));
        drop(claim.publish(Arc::clone(&self.value), true));
    }

    fn has(&self, bit: u32) -> bool {
        self.index.get(150..160, Rights(1 << bit)).is_some()
    }

    /// Evicts the first entry, which shifts the others, and adds enough to grow the table.
    fn churn(&self) {
        self.writer.lock().unwrap().evict(Stamp(10));
        self.index.reap();
        self.writer.lock().unwrap().collect(drop);
        (3..8).for_each(|bit| self.add(bit));
    }

    fn finish(self) {
        self.index.invalidate(RANGE);
        self.index.reap();
        assert_eq!(Arc::strong_count(&self.value), 1);
    }
}

#[test]
fn a_stopped_writer_holds_up_no_hit_and_hides_no_entry() {
    let hits = |fixture: &Fixture| assert!(fixture.has(1) && fixture.has(2));
    pausing_at_every_step(Fixture::new, Fixture::churn, hits, Fixture::finish);
}

#[test]
fn a_stopped_writer_holds_up_no_invalidation() {
    let invalidate = |fixture: &Fixture| {
        assert!(fixture.index.invalidate(199..200) >= 2);
        fixture.index.reap();
        assert!(!fixture.has(1) && !fixture.has(2));
    };
    pausing_at_every_step(Fixture::new, Fixture::churn, invalidate, Fixture::finish);
}

#[test]
fn a_hit_that_was_stopped_still_finds_its_entry_and_held_nobody_up() {
    let hit = |fixture: &Fixture| assert!(fixture.has(2));
    pausing_at_every_step(Fixture::new, hit, Fixture::churn, Fixture::finish);
}

#[test]
fn a_cas_that_fails_for_no_reason_loses_no_hit_or_invalidation() {
    let fixture = Fixture::new();
    failing_every_first_try(|| {
        assert!(fixture.has(0));
        fixture.churn();
        assert_eq!(fixture.index.invalidate(RANGE), 7);
    });
    fixture.finish();
}
