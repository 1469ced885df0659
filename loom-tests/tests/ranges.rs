//! The registration cache's index. Every value is a cell that holders read and its destructor
//! writes, so loom reports a value that is dropped without being ordered after its uses.

#![cfg(pinlane_loom)]

use std::ops::Range;
use std::sync::Arc;

use loom::cell::UnsafeCell;
use loom::sync::atomic::{AtomicBool, Ordering};
use loom::thread;
use pinlane_core::ranges::{Backlog, Eviction, Hold, Index, Rights, Stamp, Writer};
use pinlane_loom_tests::{check, check_outcomes};

const READ: Rights = Rights(1);
const WRITE: Rights = Rights(2);
/// Each of these is one cell.
const FIRST: Range<usize> = 16..32;
const SECOND: Range<usize> = 64..80;
/// So many cells that an invalidation goes through every node, not through the table.
const EVERYTHING: Range<usize> = 0..usize::MAX;

/// What a device knows of one registration.
#[derive(Clone)]
struct Device(Arc<IsRegistered>);

struct IsRegistered(UnsafeCell<bool>);

// SAFETY: loom checks every access.
unsafe impl Sync for IsRegistered {}

impl Device {
    fn is_registered(&self) -> bool {
        // SAFETY: loom checks it.
        self.0.0.with(|registered| unsafe { *registered })
    }
}

struct Value(Range<usize>, Device);

impl Drop for Value {
    fn drop(&mut self) {
        // SAFETY: loom checks it.
        assert!(self.1.0.0.with_mut(|registered| unsafe { registered.replace(false) }));
    }
}

fn add(writer: &mut Writer<Value>, range: Range<usize>, rights: Rights, keep: bool) -> Hold<Value> {
    let claim = writer.insert(range.clone(), rights, Stamp(0));
    claim.publish(Value(range, Device(Arc::new(IsRegistered(UnsafeCell::new(true))))), keep)
}

type Get = fn(&Index<Value>, Range<usize>, Rights) -> Option<Hold<Value>>;

/// The halves of `Index::get`. A large model checks each alone, since together they multiply its
/// interleavings.
const HALVES: [Get; 2] = [Index::get_by_hint, Index::get_by_search];

/// Uses the entry for `range`, if `get` finds one.
fn hit_by(get: Get, index: &Index<Value>, range: Range<usize>, rights: Rights) -> bool {
    let hold = get(index, range.clone(), rights);
    hold.inspect(|hold| assert!(hold.0 == range && hold.1.is_registered())).is_some()
}

fn hit(index: &Index<Value>, range: Range<usize>, rights: Rights) -> bool {
    hit_by(Index::get, index, range, rights)
}

fn on_a_thread<R: 'static>(
    writer: &Writer<Value>,
    work: impl FnOnce(&Index<Value>) -> R + 'static,
) -> thread::JoinHandle<R> {
    let index = writer.index().clone();
    thread::spawn(move || work(&index))
}

fn finish(mut writer: Writer<Value>) {
    writer.index().invalidate(EVERYTHING);
    writer.index().reap();
    writer.collect(drop);
    assert_eq!(writer.entries(), 0);
}

#[test]
fn a_hit_that_races_with_an_insertion_sees_the_whole_value() {
    for get in HALVES {
        check_outcomes(2, [false, true], move || {
            let mut writer = Writer::new();
            let reader = on_a_thread(&writer, move |index| hit_by(get, index, FIRST, READ));
            drop(add(&mut writer, FIRST, READ, true));
            let found = reader.join().unwrap();
            assert_eq!(writer.hits(), u64::from(found));
            finish(writer);
            found
        });
    }
}

#[test]
fn whichever_holder_is_last_drops_the_value_once() {
    for get in HALVES {
        check_outcomes(2, [false, true], move || {
            let mut writer = Writer::new();
            let hold = add(&mut writer, FIRST, READ, false);
            let device = hold.1.clone();
            let reader = on_a_thread(&writer, move |index| hit_by(get, index, FIRST, READ));
            assert!(hold.1.is_registered());
            drop(hold);
            // The node is reused at once if the reader has already given it back.
            writer.collect(drop);
            drop(add(&mut writer, SECOND, READ, false));
            let found = reader.join().unwrap();
            assert!(!device.is_registered());
            finish(writer);
            found
        });
    }
}

#[test]
fn a_hit_never_holds_the_entry_that_took_its_nodes_place() {
    for get in HALVES {
        check_outcomes(2, [false, true], move || {
            let mut writer = Writer::new();
            drop(add(&mut writer, FIRST, READ, true));
            let reader = on_a_thread(&writer, move |index| hit_by(get, index, FIRST, READ));
            writer.evict(Stamp(1));
            writer.index().reap();
            writer.collect(drop);
            drop(add(&mut writer, SECOND, READ, true));
            let found = reader.join().unwrap();
            finish(writer);
            found
        });
    }
}

#[test]
fn an_entry_in_use_is_not_evicted() {
    check_outcomes(3, [Eviction::Evicted, Eviction::Retiring, Eviction::AllInUse], || {
        let mut writer = Writer::new();
        drop(add(&mut writer, FIRST, READ, true));
        let reader = on_a_thread(&writer, |index| hit(index, FIRST, READ));
        let outcome = writer.evict(Stamp(1));
        writer.index().reap();
        assert!(reader.join().unwrap() || outcome == Eviction::Evicted);
        assert_eq!(hit(writer.index(), FIRST, READ), outcome != Eviction::Evicted);
        finish(writer);
        outcome
    });
}

#[test]
fn an_invalidated_value_goes_after_its_last_use_whoever_reaps() {
    check_outcomes(2, [false, true], || {
        let mut writer = Writer::new();
        let device = add(&mut writer, FIRST, READ, true).1.clone();
        let reader = on_a_thread(&writer, |index| hit(index, FIRST, READ));
        let watcher = on_a_thread(&writer, |index| index.invalidate(FIRST));
        writer.index().reap();
        assert_eq!(watcher.join().unwrap(), 1);
        assert!(!hit(writer.index(), FIRST, READ));
        writer.index().reap();
        let found = reader.join().unwrap();
        assert!(!device.is_registered());
        finish(writer);
        found
    });
}

/// Three entries share a cell, so removing the first moves the second while `look` seeks it, and
/// then the third into the second's slot.
fn during_a_shift(look: fn(&Index<Value>)) {
    check(2, move || {
        let mut writer = Writer::new();
        let first = add(&mut writer, FIRST, READ, false);
        drop(add(&mut writer, FIRST, WRITE, true));
        drop(add(&mut writer, FIRST, READ, true));
        drop(first);
        let reader = on_a_thread(&writer, look);
        writer.collect(drop);
        reader.join().unwrap();
        finish(writer);
    });
}

#[test]
fn a_hit_finds_an_entry_that_is_being_shifted() {
    during_a_shift(|index| assert!(hit_by(Index::get_by_search, index, FIRST, WRITE)));
}

#[test]
fn an_invalidation_finds_an_entry_that_is_being_shifted() {
    during_a_shift(|index| assert_eq!(index.invalidate(FIRST), 2));
}

#[test]
fn a_slot_that_is_reused_under_a_reader_leads_to_a_whole_node() {
    for get in HALVES {
        check(2, move || {
            let mut writer = Writer::new();
            // Room, so that the table is not replaced; and the freed node goes to another cell.
            drop(
                (0..3)
                    .map(|cell| add(&mut writer, 256 + 16 * cell..272 + 16 * cell, READ, true))
                    .last(),
            );
            drop(add(&mut writer, FIRST, READ, false));
            let reader = on_a_thread(&writer, move |index| hit_by(get, index, FIRST, WRITE));
            drop(add(&mut writer, FIRST, WRITE, true));
            writer.collect(drop);
            reader.join().unwrap();
            finish(writer);
        });
    }
}

#[test]
fn a_stale_hint_never_gives_rights_that_its_node_lacks() {
    check(2, || {
        let mut writer = Writer::new();
        drop(add(&mut writer, FIRST, WRITE, false));
        let reader = on_a_thread(&writer, |index| {
            assert!(!hit_by(Index::get_by_hint, index, FIRST, WRITE));
        });
        // The same node and the same hint now serve an entry with other rights.
        writer.collect(drop);
        drop(add(&mut writer, FIRST, READ, true));
        reader.join().unwrap();
        finish(writer);
    });
}

#[test]
fn a_hit_finds_an_entry_while_the_table_grows() {
    check(2, || {
        let mut writer = Writer::new();
        drop(add(&mut writer, FIRST, READ, true));
        let reader = on_a_thread(&writer, |index| {
            assert!(hit(index, FIRST, READ) && hit_by(Index::get_by_search, index, FIRST, READ));
        });
        drop(add(&mut writer, SECOND, READ, true));
        reader.join().unwrap();
        finish(writer);
    });
}

#[test]
fn an_entry_that_is_invalidated_while_pending_is_never_hit() {
    check_outcomes(2, [0, 1], || {
        let mut writer = Writer::new();
        let watcher = on_a_thread(&writer, |index| index.invalidate(EVERYTHING));
        let hold = add(&mut writer, FIRST, READ, true);
        let device = hold.1.clone();
        drop(hold);
        let count = watcher.join().unwrap();
        writer.index().reap();
        assert_eq!([hit(writer.index(), FIRST, READ), device.is_registered()], [count == 0; 2]);
        finish(writer);
        count
    });
}

#[test]
fn an_invalidation_spares_the_entry_that_took_its_nodes_place() {
    check(2, || {
        let mut writer = Writer::new();
        drop(add(&mut writer, FIRST, READ, false));
        let watcher = on_a_thread(&writer, |index| index.invalidate(FIRST));
        writer.collect(drop);
        drop(add(&mut writer, SECOND, READ, true));
        assert_eq!(watcher.join().unwrap(), 0);
        finish(writer);
    });
}

#[test]
fn once_nothing_is_retiring_the_value_has_gone() {
    for range in [FIRST, 0..SECOND.start] {
        check_outcomes(2, [false, true], move || {
            let mut writer = Writer::new();
            // It keeps the level in use, so that the reader looks at the table.
            drop(add(&mut writer, 256..272, READ, true));
            let device = add(&mut writer, FIRST, READ, true).1.clone();
            writer.index().invalidate(FIRST);
            let range = range.clone();
            let owner = on_a_thread(&writer, move |index| {
                let is_retiring = index.is_retiring(range);
                assert!(is_retiring || !device.is_registered());
                is_retiring
            });
            writer.index().reap();
            writer.collect(drop);
            drop(add(&mut writer, SECOND, READ, true));
            let was_retiring = owner.join().unwrap();
            finish(writer);
            was_retiring
        });
    }
}

#[test]
fn once_the_last_entry_of_a_level_is_not_retiring_its_value_has_gone() {
    check_outcomes(2, [false, true], || {
        let mut writer = Writer::new();
        let device = add(&mut writer, FIRST, READ, true).1.clone();
        writer.index().invalidate(FIRST);
        let owner = on_a_thread(&writer, move |index| {
            let is_retiring = index.is_retiring(FIRST);
            assert!(is_retiring || !device.is_registered());
            is_retiring
        });
        writer.index().reap();
        writer.collect(drop);
        let was_retiring = owner.join().unwrap();
        finish(writer);
        was_retiring
    });
}

#[test]
fn a_hold_outlives_its_index() {
    check(2, || {
        let mut writer = Writer::new();
        let hold = add(&mut writer, FIRST, READ, true);
        let device = hold.1.clone();
        let user = thread::spawn(move || assert!(hold.clone().1.is_registered()));
        writer.index().invalidate(EVERYTHING);
        writer.index().reap();
        drop(writer);
        user.join().unwrap();
        assert!(!device.is_registered());
    });
}

#[test]
fn an_event_that_has_left_its_queue_is_applied_before_the_backlog_is_clear() {
    check_outcomes(3, [false, true], || {
        let mut writer = Writer::new();
        drop(add(&mut writer, FIRST, READ, true));
        let shared = Arc::new((AtomicBool::new(true), Backlog::default()));
        let theirs = Arc::clone(&shared);
        let watcher = on_a_thread(&writer, move |index| {
            let (is_queued, backlog) = &*theirs;
            backlog.open();
            is_queued.store(false, Ordering::Release);
            index.invalidate(FIRST);
            backlog.close();
        });
        let is_settled = !shared.0.load(Ordering::Acquire) && shared.1.is_clear();
        assert!(!(is_settled && writer.index().peek(FIRST, READ).is_some()));
        watcher.join().unwrap();
        finish(writer);
        is_settled
    });
}
