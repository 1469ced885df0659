use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Barrier;
use std::{iter, thread};

use pinlane::buffer::{Buffer, SharedBuffers, SharedBuffersBuilder, SharedBuffersError};
use pinlane::memory::MemoryError;
use pinlane::progress::Direction::{Receive, Send};

use crate::doubles::{Exhausted, FakeDevice, KIB, Ledger, refusal};

fn six_slots() -> SharedBuffersBuilder {
    SharedBuffers::builder().channels(3).slots(6).slot_size(KIB)
}

#[test]
fn a_request_gets_the_shortest_run_that_holds_it() {
    let shared = six_slots().build().unwrap();
    for (len, slots) in [(0, 1), (1, 1), (KIB, 1), (KIB + 1, 2), (2 * KIB + 1, 4), (4 * KIB, 4)] {
        let run = shared.take(0, Send, len).unwrap();
        assert_eq!((run.len(), run.slots().len()), (len, slots));
    }
}

#[test]
fn full_too_large_and_a_bad_channel_are_different_errors() {
    let shared = six_slots().build().unwrap();
    let first = shared.take(2, Send, 4 * KIB).unwrap();
    let full = SharedBuffersError::Full { channel: 2, direction: Send, len: 4 * KIB };
    assert_eq!(shared.take(2, Send, 4 * KIB).unwrap_err(), full, "4 + 4 slots overrun 6");
    for len in [4 * KIB + 1, usize::MAX] {
        let too_large = SharedBuffersError::TooLarge { len, limit: 4 * KIB };
        assert_eq!(shared.take(2, Send, len).unwrap_err(), too_large);
    }
    for channel in [3, usize::MAX] {
        let unknown = SharedBuffersError::NoSuchChannel { channel, channels: 3 };
        assert_eq!(shared.take(channel, Send, 1).unwrap_err(), unknown);
    }
    drop(first);
    assert!(shared.take(2, Send, 4 * KIB).is_ok());
}

#[test]
fn every_channel_and_direction_has_its_own_part_of_one_region() {
    let ledger = Ledger::new();
    let shared = six_slots().domain(ledger.clone()).build().unwrap();
    let mut runs = Vec::new();
    for (channel, direction) in (0..3).flat_map(|channel| [(channel, Receive), (channel, Send)]) {
        runs.extend(iter::from_fn(|| shared.take(channel, direction, KIB).ok()));
    }
    let offsets: Vec<_> = runs.iter().map(Buffer::offset).collect();
    assert_eq!(offsets, Vec::from_iter((0..36).map(|slot| slot * KIB)));
    let base = shared.region().unwrap().address();
    assert!(runs.iter().all(|run| run.descriptor(&*ledger) == Some(base.cast())));
    assert_eq!(ledger.registrations(), 1);
}

#[test]
fn the_region_is_made_once_on_first_use_by_many_threads() {
    let ledger = Ledger::new();
    let shared = six_slots().slots(8).domain(ledger.clone()).build().unwrap();
    assert!(shared.take(9, Send, 1).is_err());
    assert_eq!(ledger.registrations(), 0);
    let start = Barrier::new(8);
    thread::scope(|scope| {
        for stamp in 0..8 {
            let (shared, start) = (&shared, &start);
            scope.spawn(move || {
                start.wait();
                for _ in 0..500 {
                    let mut run = shared.take(0, Send, KIB).unwrap();
                    run.fill(stamp);
                    thread::yield_now();
                    assert_eq!(run[..], [stamp; KIB]);
                }
            });
        }
    });
    assert_eq!(ledger.registrations(), 1);
}

#[test]
fn a_first_use_that_fails_or_panics_can_be_retried() {
    let (first, second) = (Ledger::new(), Ledger::new());
    let shared = six_slots().domain(first.clone()).domain(second.clone()).build().unwrap();
    second.refuse_next();
    let error = shared.take(0, Send, 1).unwrap_err();
    assert!(matches!(error, SharedBuffersError::Registration { cause, .. } if *cause == refusal()));
    second.before_next(|| panic!("a domain panics"));
    assert!(catch_unwind(AssertUnwindSafe(|| shared.take(0, Send, 1))).is_err());
    assert_eq!(first.bytes(), 0);

    let run = shared.take(0, Send, 1).unwrap();
    assert!(run.descriptor(&*first).is_some() && run.descriptor(&*second).is_some());
}

#[test]
fn a_source_with_no_memory_is_reported() {
    let error = six_slots().memory_source(Exhausted).build().unwrap().region().unwrap_err();
    let SharedBuffersError::Memory { len, cause } = error else { panic!("{error}") };
    assert_eq!(*cause, MemoryError::OutOfMemory { len });
}

#[test]
fn a_run_keeps_the_region_until_it_is_dropped_on_any_thread() {
    let ledger = Ledger::new();
    let mut run = six_slots().domain(ledger.clone()).build().unwrap().take(1, Send, 4).unwrap();
    run.copy_from_slice(b"late");
    assert!(ledger.bytes() > 0);
    thread::spawn(move || assert_eq!(&run[..], b"late")).join().unwrap();
    assert_eq!(ledger.bytes(), 0);
}

#[test]
fn device_memory_gives_copies_and_is_refused_where_slices_are_given() {
    let builder = six_slots().memory_source(FakeDevice);
    let error = builder.clone().build().unwrap().take(0, Send, 1).unwrap_err();
    assert!(error.to_string().contains("needs `Device` or `Exposed`"), "{error}");

    let mut run = builder.device().build().unwrap().take(2, Receive, 4).unwrap();
    let mut bytes = [0; 4];
    run.copy_in(0, b"dev!").unwrap();
    run.copy_out(0, &mut bytes).unwrap();
    assert_eq!(&bytes, b"dev!");
    assert!(run.copy_in(1, b"dev!").is_err());
}

#[test]
fn the_key_of_a_run_is_the_key_of_the_region_at_its_offset() {
    let ledger = Ledger::new();
    let shared = six_slots().domain(ledger.clone()).exposed().build().unwrap();
    let whole = shared.remote_key(&*ledger).unwrap();
    let run = shared.take(1, Send, 100).unwrap();
    assert_eq!(run.remote_key(&*ledger), whole.slice(run.offset() as u64, 100));
    assert!(matches!(shared.remote_key(&*Ledger::new()), Err(SharedBuffersError::Key(_))));
}

#[test]
fn a_bad_setting_is_named() {
    let cases = [
        (six_slots().channels(0), "channels"),
        (six_slots().channels(usize::MAX), "channels"),
        (six_slots().slots(0), "slots"),
        (six_slots().slots(1 << 20), "slots"),
        (six_slots().slot_size(0), "slot_size"),
        (six_slots().slot_size(usize::MAX / 36), "slot_size"),
        (six_slots().slot_size(usize::MAX), "slot_size"),
    ];
    for (builder, field) in cases {
        assert_eq!(builder.build().unwrap_err().field(), Some(field));
    }
}
